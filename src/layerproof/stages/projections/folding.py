"""Where AWQ and SmoothQuant fold their factors: into a projection's columns, and out of the tensor that feeds it."""

from collections.abc import Container, Mapping

from layerproof.checkpoint.description import Checkpoint
from layerproof.formats.weight import Format, Weight
from layerproof.io.tensors import WIDE_FLOATS
from layerproof.models.names import Role, role_of
from layerproof.stages.projections.job import Matrix, Rescaling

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


def producer_of(matrix: Matrix, by_role: Mapping[Role, Matrix]) -> Matrix | None:
    """The norm or the projection whose outputs are the matrix's inputs, one for one."""
    role = matrix.role
    before = role.sibling(FOLDED_INTO[role.leaf]) if role.leaf in FOLDED_INTO else norm_before(role, by_role)
    producer = by_role.get(before) if before else None
    return producer if producer and producer.weight.shape[producer.is_vector] == matrix.weight.shape[1] else None


def feeder_of(matrix: Matrix, by_role: Mapping[Role, Matrix]) -> Matrix | None:
    """Its producer or, under grouped-query attention, the v_proj each of whose heads feeds several of o_proj's."""
    values = by_role.get(matrix.role.sibling("v_proj")) if matrix.role.leaf == "o_proj" else None
    if values and matrix.weight.shape[1] % values.weight.shape[0] == 0:
        return values
    return producer_of(matrix, by_role)


def norm_before(role: Role, present: Container[Role]) -> Role | None:
    if role.part != f"self_attn.{role.leaf}" and not role.part.startswith("mlp."):  # such as cross-attention
        return None
    norms = (Role(role.stack, role.layer, None, part) for part in INPUT_NORMS.get(role.leaf, ()))
    return next((norm for norm in norms if norm in present), None)


def rescaling_of(matrix: Matrix, layer: Mapping[Role, Weight], checkpoint: Checkpoint) -> Rescaling:
    """The factors that AWQ may have multiplied into a matrix without storing them."""
    weight, role = matrix.weight, matrix.role
    if matrix.is_plain:
        assert weight.data is not None
        outside_layers = role.layer is None and not (matrix.is_vector and _head_is_quantised(checkpoint))
        if outside_layers or weight.data.dtype not in WIDE_FLOATS:
            return Rescaling.NONE
        if matrix.is_vector:
            return Rescaling.ELEMENTS if _may_take_factors(role, layer) else Rescaling.NONE
    after = layer.get(role.sibling(FOLDED_FROM.get(role.leaf, "")))
    rows_untouched = role.leaf in ROWS_UNTOUCHED or (after is not None and after.pre_quant_scale is not None)
    if weight.pre_quant_scale is not None:  # the column factors are stored, so need no fitting
        return Rescaling.NONE if rows_untouched else Rescaling.ROWS
    return Rescaling.COLUMNS if rows_untouched else Rescaling.BOTH


def _may_take_factors(vector: Role, layer: Mapping[Role, Weight]) -> bool:
    """A norm that may feed a projection, or the bias of such a norm or of a projection whose rows are rescaled."""
    if vector.leaf == "bias":
        return vector.part.removesuffix(".bias").rpartition(".")[2] not in ROWS_UNTOUCHED
    if vector.leaf in ("q_norm", "k_norm"):  # DeepSeek-V4's q_norm comes before q_b_proj; others' come after q_proj
        return vector.sibling("q_proj") not in layer
    if vector.part.startswith("post_") and vector.sibling("pre_feedforward_layernorm") in layer:
        return False  # Gemma's come after their blocks
    return any(word in vector.part for word in ("norm", "ln_", "bias"))


def _head_is_quantised(checkpoint: Checkpoint) -> bool:
    heads = (weights for module, weights in checkpoint.modules.items() if role_of(module).leaf == "lm_head")
    return any(weight.format is not Format.PLAIN for weights in heads for weight in weights)
