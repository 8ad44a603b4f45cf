"""Rounds a projection's input, or a layer's keys or values, as an engine's kernel does."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from layerproof.formats.nvfp4.codec import round_activations
from layerproof.formats.nvfp4.format import FULL_RANGE
from layerproof.streaming.emulation.options import Rounding

FP8_DTYPES = {Rounding.FP8: torch.float8_e4m3fn, Rounding.FP8_E5M2: torch.float8_e5m2}
LARGEST = {Rounding.NVFP4: FULL_RANGE} | {rounding: torch.finfo(dtype).max for rounding, dtype in FP8_DTYPES.items()}


@dataclass(frozen=True)
class Quantiser:
    name: str  # of the weight whose input it rounds, or of the KV scale
    rounding: Rounding
    scale: float | tuple[float, ...] | None  # a multiplier, or one for each head; None is measured at run time
    group: int | None = None  # the inputs under one dynamic FP8 scale, if fewer than all of a token's
    power_of_two: bool = False  # whether that scale is rounded up to one

    def scale_for(self, x: torch.Tensor) -> Any:
        """The stored scale, ready to divide by. Keys and values are [windows, heads, tokens, width]."""
        return (
            x.new_tensor(self.scale, dtype=torch.float32)[:, None, None]
            if isinstance(self.scale, tuple)
            else self.scale
        )

    def round(self, x: torch.Tensor) -> torch.Tensor:
        if x.numel() == 0:
            return x
        if self.rounding is Rounding.NVFP4:
            scale = self._measured_scale(x.float().abs().amax()) if self.scale is None else self.scale_for(x)
            return round_activations(x, scale).to(x.dtype)
        if self.scale is not None:
            return self._round_fp8(x.float(), self.scale_for(x)).to(x.dtype)
        width = x.shape[-1]
        group = self.group or width
        groups = F.pad(x.float(), (0, -width % group)).unflatten(-1, (-1, group))
        rounded = self._round_fp8(groups, self._measured_scale(groups.abs().amax(-1, keepdim=True)))
        return rounded.flatten(-2)[..., :width].to(x.dtype)

    def _measured_scale(self, amax: torch.Tensor) -> Any:
        scale = (amax / LARGEST[self.rounding]).clamp(min=torch.finfo(torch.float32).tiny)
        return scale.log2().ceil().exp2() if self.power_of_two else scale

    def _round_fp8(self, x: torch.Tensor, scale: Any) -> torch.Tensor:
        """Kernels saturate, where torch's cast would give NaN."""
        top = LARGEST[self.rounding]
        rounded: torch.Tensor = (x / scale).clamp_(-top, top).to(FP8_DTYPES[self.rounding]).float() * scale
        return rounded


def scales_by_row(quantisers: Sequence[Quantiser], counts: list[int], device: torch.device) -> torch.Tensor:
    """Each one's stored scale, as many times as its count: [rows, 1]. Nothing here waits for the device."""
    scales = np.repeat(np.array([each.scale for each in quantisers], np.float32), counts)
    return torch.from_numpy(scales).to(device, non_blocking=True)[:, None]


def can_round_together(quantisers: Sequence[Quantiser]) -> bool:
    """Whether they differ in no more than one stored scale each, and none measures a scale over several rows."""
    kinds = {(each.rounding, type(each.scale), each.group, each.power_of_two) for each in quantisers}
    first = quantisers[0]
    by_row = isinstance(first.scale, float) or (first.scale is None and first.rounding is not Rounding.NVFP4)
    return len(kinds) == 1 and by_row


def round_together(quantisers: Sequence[Quantiser], x: torch.Tensor, counts: list[int]) -> torch.Tensor:
    """Each rounds its own rows of `x`, as many as its count."""
    first = quantisers[0]
    if first.scale is None:
        return first.round(x)
    scales: Any = scales_by_row(quantisers, counts, x.device)
    if first.rounding is Rounding.NVFP4:
        return round_activations(x, scales[..., None]).to(x.dtype)
    return first._round_fp8(x.float(), scales).to(x.dtype)
