"""Measures real activations, keys and values against the ranges that their stored scales allow."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from layerproof.formats.nvfp4.format import BLOCK, MAX_CODE, MIN_SCALE
from layerproof.streaming.emulation.options import Rounding
from layerproof.streaming.emulation.quantiser import FP8_DTYPES, LARGEST, Quantiser, scales_by_row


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
    """Nothing waits for the device until `stats`. A scale that is measured at run time always fits, and is left out."""

    def __init__(self) -> None:
        self._quantisers: list[Quantiser] = []
        self._sums: list[torch.Tensor] = []  # a row for each of those

    def add(self, quantiser: Quantiser, x: torch.Tensor) -> None:
        if quantiser.scale is not None:
            by_row = _sums(quantiser.rounding, quantiser.scale_for(x), x)
            self._quantisers.append(quantiser)
            self._sums.append(torch.cat([by_row[:, :1].amax(0), by_row[:, 1:].sum(0)])[None])

    def add_each(self, quantisers: list[Quantiser], x: torch.Tensor, counts: list[int]) -> None:
        """Quantisers of one kind, each of which is given as many of the rows of `x` as its count."""
        if quantisers[0].scale is not None:
            by_row = _sums(quantisers[0].rounding, scales_by_row(quantisers, counts, x.device), x)
            lengths = torch.tensor(counts, device="cpu").to(x.device, non_blocking=True)
            reduce = partial(torch.segment_reduce, lengths=lengths, unsafe=True)
            self._quantisers += quantisers
            self._sums.append(torch.cat([reduce(by_row[:, :1], "max"), reduce(by_row[:, 1:], "sum")], dim=1))

    def stats(self) -> list[RangeStats]:
        given: dict[Quantiser, list[list[float]]] = {}
        for quantiser, sums in zip(self._quantisers, torch.cat(self._sums).tolist() if self._sums else [], strict=True):
            given.setdefault(quantiser, []).append(sums)
        return [_stats(quantiser, np.array(sums)) for quantiser, sums in given.items()]


def _sums(rounding: Rounding, scale: Any, x: torch.Tensor) -> torch.Tensor:
    """For each row, the overshoot and then the sums that `_stats` unpacks. `scale` broadcasts over the rows."""
    top, sizes = LARGEST[rounding], x.float().abs()
    excess = (sizes - top * scale).clamp_(min=0)
    if rounding is Rounding.NVFP4:  # a block vanishes whole, when its scale rounds to zero
        blocks = sizes.unflatten(-1, (-1, BLOCK))
        vanishing = (blocks * (blocks.amax(-1) <= MAX_CODE * scale * MIN_SCALE / 2)[..., None]).flatten(-2)
    else:
        info = torch.finfo(FP8_DTYPES[rounding])
        vanishing = sizes * (sizes <= scale * info.smallest_normal * info.eps / 2)
    overshoot = (sizes.amax(-1, keepdim=True) / scale)[..., 0] / top
    counts = [torch.full_like(overshoot, x.shape[-1]), excess.count_nonzero(-1), vanishing.count_nonzero(-1)]
    norms = [torch.linalg.vector_norm(each, dim=-1) for each in (sizes, excess, vanishing)]
    sums = torch.stack([overshoot, *counts, *norms], dim=-1).double().reshape(-1, 7)
    sums[:, 4:].square_()
    return sums


def _stats(quantiser: Quantiser, sums: np.ndarray) -> RangeStats:
    _, elements, clipped, flushed, energy, *lost = sums.sum(0).tolist()
    errors = ((each / energy) ** 0.5 if energy else 0.0 for each in lost)
    return RangeStats(
        quantiser, int(elements), float(sums[:, 0].max()), clipped / elements, flushed / elements, *errors
    )
