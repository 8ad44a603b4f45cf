"""Tensors that no loader has a place for. One that may carry a part of the model is left."""

import re

import torch

from layerproof.formats.grouping import owner_of
from layerproof.formats.matrices import matrices, whole
from layerproof.formats.nvfp4.format import MAX_SCALE
from layerproof.formats.weight import Format, Weight
from layerproof.io.tensors import StoredTensor
from layerproof.models.names import role_of
from layerproof.repair.context import RepairContext
from layerproof.repair.copy.edits import CannotMendError, Edits
from layerproof.repair.protocol import Mend, Steps, mends, one_by_one
from layerproof.repair.values import sample_of

# What calibration saw, and the shape before packing. No loader computes with these.
RECORDS = re.compile(r"[._](amax|min_vals?|max_vals?|weight_shape)$")
MAX_ZERO_POINT_BYTES = 2**26
LARGEST_WEIGHT = MAX_SCALE / 4  # trained matrices stay under 100, and FP8's codes reach 448


@mends("stray-tensor", needs_measurements=True)
def stray_tensors(context: RepairContext, names: list[str]) -> Steps:
    checkpoint = context.checkpoint

    def removed(name: str) -> Mend:
        tensor, owner = checkpoint.tensors[name], checkpoint.weights.get(owner_of(name))
        if owner and owner.input_scale == tensor:
            return Mend("Removed an input scale that the config does not use.", [name], Edits(dropped={tensor}))
        if len(tensor.shape) > 1 and role_of(name).layer is None and context.named_by("missing-weight"):
            raise CannotMendError("It may be the absent weight, under another name.")
        is_foreign = role_of(name).layer is None and name.partition(".")[0] not in ("model", "lm_head")
        if not (
            RECORDS.search(name) or is_foreign or _is_zero_point_of_zero(context, tensor) or _is_unused(context, name)
        ):
            raise CannotMendError("It may be needed to decode its layer. --source can tell.")
        return Mend("Removed a tensor that no loader has a place for.", [name], Edits(dropped={tensor}))

    return one_by_one(filter(checkpoint.tensors.__contains__, names), removed)


def _is_zero_point_of_zero(context: RepairContext, tensor: StoredTensor) -> bool:
    is_small = tensor.name.endswith("zero_point") and tensor.length <= MAX_ZERO_POINT_BYTES
    return is_small and not context.draft.content_of(tensor).read().strip(b"\0")


def _is_unused(context: RepairContext, name: str) -> bool:
    """The source lacks it, and the layer that holds it is the source's without it."""
    if context.source is None or owner_of(name) in context.structure.matching.pairs:
        return False
    context.trust.require_restorable(name)
    holders = {name[: dot.start()] for dot in re.finditer(r"\.", name)}
    return role_of(name).layer is None or (
        holders.isdisjoint(context.faulty) and not holders.isdisjoint(context.trust.compared)
    )


@mends("stray-scale", needs_measurements=True)
def stray_scales(context: RepairContext, names: list[str]) -> Steps:
    if all(weight.format is Format.PLAIN for weight in context.structure.weights):
        raise CannotMendError("No weight was packed. Export it again in compressed form.")

    def removed(name: str) -> Mend:
        weight = context.checkpoint.weights[name]
        if holds_codes(context, weight) or name in context.faulty or weight.pre_quant_scale:
            raise CannotMendError("Its scales may never have been applied to it. --source can tell.")
        scales = {tensor for tensor in weight.tensors if tensor != weight.data}
        return Mend("Removed the scales of an unquantised weight.", [name], Edits(dropped=scales))

    return one_by_one(names, removed)


def holds_codes(context: RepairContext, weight: Weight) -> bool:
    """Whether a plain weight looks like FP8's or NVFP4's codes, cast up. If it equals the source's, it is not."""
    matrix, trust = next(matrices(weight)), context.measured
    if trust and matrix.name not in context.faulty and (matrix.name in trust.compared or matrix.name in context.mended):
        return False
    values = sample_of(context.draft, (whole(matrix),))
    is_on_the_grid = torch.equal(values.to(torch.float8_e4m3fn).float(), values) and values.abs().amax() >= 1
    return bool(is_on_the_grid or values.abs().amax() > LARGEST_WEIGHT)
