"""What one layer's task has to measure, small enough to send to another machine."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from layerproof.checkpoint.recipe import Recipe
from layerproof.formats.matrices import Rows
from layerproof.formats.weight import Format, Weight
from layerproof.io.tensors import WIDE_FLOATS, StoredTensor
from layerproof.models.names import Role
from layerproof.stages.projections.limits import Limits, limits_for

# AWQ folds a layer's input factors into the rows of the projection before it, which none of these ever is.
ROWS_UNTOUCHED = frozenset({"q_proj", "k_proj", "o_proj", "gate_proj", "down_proj", "gate", "router"})
# A projection whose column factors are folded into the rows of another, unless they are stored.
FOLDED_INTO = {"o_proj": "v_proj", "down_proj": "up_proj"}
FOLDED_FROM = {before: after for after, before in FOLDED_INTO.items()}
# The norm that feeds a projection: the first of these that its layer has.
ATTENTION_NORMS, MLP_NORMS = ("input_layernorm",), ("pre_feedforward_layernorm", "post_attention_layernorm")
INPUT_NORMS = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "qkv_proj"), ATTENTION_NORMS),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa", "kv_proj"), ATTENTION_NORMS),
    **dict.fromkeys(("gate_proj", "up_proj", "gate_up_proj"), MLP_NORMS),
    "q_b_proj": ("self_attn.q_a_layernorm",),
    "kv_b_proj": ("self_attn.kv_a_layernorm",),
}


class Rescaling(Enum):
    """The factors by which a valid matrix may differ from its source."""

    NONE = auto()
    COLUMNS = auto()
    ROWS = auto()
    BOTH = auto()
    ELEMENTS = auto()  # a norm or a bias


class Matrix(NamedTuple):
    """One matrix to measure."""

    weight: Weight
    role: Role
    source: tuple[Rows, ...] = ()
    rescaling: Rescaling = Rescaling.NONE
    source_columns: Sequence[int] = ()  # all, unless these are given

    @property
    def name(self) -> str:
        return self.weight.name

    @property
    def is_plain(self) -> bool:
        return self.weight.format is Format.PLAIN

    @property
    def is_vector(self) -> bool:
        return self.is_plain and self.weight.shape[0] == 1

    @property
    def is_norm(self) -> bool:
        return self.is_vector and "norm" in self.role.leaf

    @property
    def is_learnt_weight(self) -> bool:
        """Not a bias, a table or a buffer, for which zero is a natural value."""
        assert self.weight.data is not None
        named_so = self.weight.data.name.endswith((".weight", "_proj")) or self.weight.is_awq_factors
        return not self.is_plain or (named_so and self.weight.data.dtype in WIDE_FLOATS)

    def limits(self, recipe: Recipe) -> Limits:
        return limits_for(recipe, self.weight.format, self.source[0].weight.format, math.prod(self.weight.shape))


@dataclass(frozen=True, repr=False)
class LayerJob:
    run: str  # shared by the jobs of one plan
    module: str
    label: str
    matrices: list[Matrix]
    recipe: Recipe
    digest: str | None  # of the module's content, if sharding has read it already
    tensors: list[StoredTensor]  # all of the module's
    source_modules: dict[str, list[StoredTensor]]  # all of each that it is compared with
    plain_norms: bool  # its norms are known to multiply by w, where some families' multiply by 1 + w
    offset_norms: bool  # smoothing has folded its factors into 1 + w

    def __repr__(self) -> str:
        return f"LayerJob({self.module!r})"


def producer_of(matrix: Matrix, by_role: Mapping[Role, Matrix]) -> Matrix | None:
    """The norm or the projection whose outputs are the matrix's inputs, one for one."""
    role = matrix.role
    before = role.sibling(FOLDED_INTO[role.leaf]) if role.leaf in FOLDED_INTO else norm_before(role, by_role)
    producer = by_role.get(before) if before else None
    return producer if producer and producer.weight.shape[producer.is_vector] == matrix.weight.shape[1] else None


def norm_before(role: Role, present: Container[Role]) -> Role | None:
    if role.part != f"self_attn.{role.leaf}" and not role.part.startswith("mlp."):  # such as cross-attention
        return None
    norms = (Role(role.stack, role.layer, None, part) for part in INPUT_NORMS.get(role.leaf, ()))
    return next((norm for norm in norms if norm in present), None)
