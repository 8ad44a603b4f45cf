"""Measures real activations, keys and values against the ranges that their stored scales allow."""

from dataclasses import dataclass

import torch

from layerproof.formats.nvfp4.format import BLOCK, MAX_CODE, MIN_SCALE
from layerproof.streaming.emulation.quantiser import FP8_DTYPES, LARGEST, Quantiser
from layerproof.streaming.emulation.way import Rounding


@dataclass(frozen=True)
class RangeStats:
    """All that one scale was given."""

    quantiser: Quantiser
    elements: int
    overshoot: float  # the largest value over the top of the range
    clipped: float  # shares of the elements
    flushed: float
    clip_error: float  # relative L2 errors, from each cause alone
    flush_error: float

    @property
    def name(self) -> str:
        return self.quantiser.name


class Ranges:
    def __init__(self) -> None:
        self._sums: dict[Quantiser, list[torch.Tensor]] = {}

    def add(self, quantiser: Quantiser, x: torch.Tensor) -> None:
        if quantiser.scale is not None:  # one that is measured at run time always fits
            self._sums.setdefault(quantiser, []).append(_sums(quantiser, x))

    def stats(self) -> list[RangeStats]:
        return [_stats(quantiser, torch.stack(sums).cpu()) for quantiser, sums in self._sums.items()]


def _sums(quantiser: Quantiser, x: torch.Tensor) -> torch.Tensor:
    """In the order in which `_stats` unpacks it. Nothing here waits for the device."""
    scale, top = quantiser.scale_for(x), LARGEST[quantiser.rounding]
    sizes = x.float().abs()
    excess = (sizes - top * scale).clamp_(min=0)
    if quantiser.rounding is Rounding.NVFP4:  # a block vanishes whole, when its scale rounds to zero
        amax = sizes.unflatten(-1, (-1, BLOCK)).amax(-1, keepdim=True)
        vanishing = (sizes.unflatten(-1, (-1, BLOCK)) * (amax <= MAX_CODE * scale * MIN_SCALE / 2)).flatten(-2)
    else:
        info = torch.finfo(FP8_DTYPES[quantiser.rounding])
        vanishing = sizes * (sizes <= scale * info.smallest_normal * info.eps / 2)
    counts = [sizes.new_full((), x.numel()), excess.count_nonzero(), vanishing.count_nonzero()]
    norms = [torch.linalg.vector_norm(each) for each in (sizes, excess, vanishing)]
    overshoot = (sizes.amax((-2, -1), keepdim=True) / scale).max() / top
    return torch.stack([value.double() for value in (overshoot, *counts, *norms)])


def _stats(quantiser: Quantiser, sums: torch.Tensor) -> RangeStats:
    elements, clipped, flushed = sums[:, 1:4].sum(0).tolist()
    norm, *lost = sums[:, 4:].norm(dim=0).tolist()
    errors = (each / norm if norm else 0.0 for each in lost)
    return RangeStats(
        quantiser, int(elements), float(sums[:, 0].max()), clipped / elements, flushed / elements, *errors
    )
