"""What one layer's task has to measure, small enough to send to another machine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from layerproof.checkpoint.recipe import Recipe
from layerproof.formats.matrices import Rows
from layerproof.formats.weight import Format, Weight
from layerproof.io.tensors import WIDE_FLOATS, StoredTensor
from layerproof.models.names import Role
from layerproof.stages.projections.limits import Limits, limits_for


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
    value_head: int  # the width of one head of v_proj; 0 if the config does not say

    def __repr__(self) -> str:
        return f"LayerJob({self.module!r})"
