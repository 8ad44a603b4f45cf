"""Scales that a converter stored as their reciprocals.

A damaged scale may have a plausible reciprocal too. What tells them apart is the last bits: a quantiser makes a scale
from a 16-bit magnitude, and few fp32 numbers can be made so.
"""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median

import torch

from layerproof.io.tensors import StoredTensor
from layerproof.repair.context import RepairContext
from layerproof.repair.copy.content import Content
from layerproof.repair.copy.edits import Edits
from layerproof.repair.encoding import torch_dtype
from layerproof.repair.protocol import Left, Mend, Steps, mends
from layerproof.repair.quantiser_scales import is_formed, partners_scales, reciprocals
from layerproof.stages.structure.context.scale_values import GLOBAL, INPUT, ScalarScale
from layerproof.stages.structure.quantisation.scales import RECIPROCAL_WITHIN

NEEDS_CALIBRATION = "The right value could only be found by calibrating again."
SAMPLED_PEERS = 8


@mends("absurd-scale")
def turned_back(context: RepairContext, names: list[str]) -> Steps:
    flagged = set(names)
    scales = [scale for scale in context.structure.scalar_scales if scale.is_valid and _tensor_of(context, scale)]
    turned = {*_global_scales(context, scales, flagged), *_input_scales(scales, flagged)}
    for scale in scales:
        if scale in turned:
            tensor = _tensor_of(context, scale)
            assert tensor is not None
            content = Content.of(torch.tensor(_original(context, scale)).to(torch_dtype(tensor)))
            what = f"Turned back the {scale.kind.name} scale, which was its reciprocal."
            yield Mend(what, [scale.name], Edits(tensors={tensor: content}))
        elif scale.name in flagged and not scale.is_plausible:
            why = "It is absurd, but nothing shows that it is the reciprocal of the right one. Give --source."
            yield Left(NEEDS_CALIBRATION if scale.kind is INPUT else why, [scale.name])


def _global_scales(context: RepairContext, scales: list[ScalarScale], flagged: set[str]) -> Iterator[ScalarScale]:
    """Where the peers were measured in fp32, and have no telling bits, it is enough to fit in among them."""
    suspects, peers = [], defaultdict(list)
    for scale in (scale for scale in scales if scale.kind is GLOBAL):
        if scale.name in flagged and _may_be_turned(scale):
            suspects.append(scale)
        elif scale.is_plausible:
            peers[context.structure.roles[scale.weight].part].append(scale)
    for scale in suspects:
        alike = peers[context.structure.roles[scale.weight].part][:SAMPLED_PEERS]
        usual = median(peer.multiplier for peer in alike) if alike else 1 / scale.multiplier
        fits = 1 / RECIPROCAL_WITHIN < usual * scale.multiplier < RECIPROCAL_WITHIN
        has_no_telling_bits = not (alike and all(map(_is_formed, alike)))
        if _formed_reciprocals(scale) or _partners_reciprocals(context, scale) or (fits and has_no_telling_bits):
            yield scale


def _input_scales(scales: list[ScalarScale], flagged: set[str]) -> list[ScalarScale]:
    """The reciprocal of a large one draws no finding. So if most were turned over, all were."""
    inputs = [scale for scale in scales if scale.kind is INPUT]
    suspects = (scale for scale in inputs if _may_be_turned(scale) and _formed_reciprocals(scale))
    turned = [
        scale for scale in suspects if not _is_formed(scale) or (scale.name in flagged and not scale.is_plausible)
    ]
    if len(turned) <= len(inputs) / 2:
        return turned
    return [scale for scale in inputs if _formed_reciprocals(scale) or not _is_formed(scale)]


def _may_be_turned(scale: ScalarScale) -> bool:
    return scale.multiplier > 1 and scale._replace(multiplier=1 / scale.multiplier).is_plausible


def _is_formed(scale: ScalarScale) -> bool:
    return is_formed(scale.stored, divisor=scale.multiplier != scale.stored)


def _formed_reciprocals(scale: ScalarScale) -> list[float]:
    return [value for value in reciprocals(scale.stored) if is_formed(value, divisor=scale.multiplier != scale.stored)]


def _partners_reciprocals(context: RepairContext, scale: ScalarScale) -> list[float]:
    """Those that a fused partner has as its global scale."""
    matrix = context.matrices[scale.name]
    shared = set(map(float, partners_scales(context, matrix))) if matrix.global_scale else set()
    return [value for value in reciprocals(scale.stored) if value in shared]


def _original(context: RepairContext, scale: ScalarScale) -> float:
    """Of two numbers with the same reciprocal, the one that a quantiser would give, or that a fused partner has."""
    return (_formed_reciprocals(scale) or _partners_reciprocals(context, scale) or reciprocals(scale.stored))[0]


def _tensor_of(context: RepairContext, scale: ScalarScale) -> StoredTensor | None:
    """None if the multiplier is not simply the stored number or its reciprocal."""
    matrix = context.matrices.get(scale.name)
    if matrix is None or matrix.global_divisor:
        return None
    if scale.kind is INPUT:
        return matrix.input_scale if not matrix.dialect or matrix.dialect.spec.input_divisor == 1 else None
    return matrix.global_scale or matrix.scales
