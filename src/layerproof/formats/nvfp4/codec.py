"""The reference codec, in plain PyTorch. Every kernel is judged against it, so it shares no code with any."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch

from layerproof.formats.nvfp4.format import BLOCK, FULL_RANGE, MAGNITUDES, MAX_CODE, MAX_SCALE, MIN_SCALE


@dataclass(frozen=True)
class Packed:
    """An [N, K] matrix whose elements are code x block scale x global scale."""

    codes: torch.Tensor  # uint8 [N, K/2]; the even element is the low nibble
    scales: torch.Tensor  # float8_e4m3fn [N, K/16], row-major
    global_scale: float  # a multiplier, whatever the dialect stored
    input_scale: float | None = None  # the activations' global scale, also a multiplier

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1] * 2

    def rows(self, start: int, stop: int) -> "Packed":
        return replace(self, codes=self.codes[start:stop], scales=self.scales[start:stop])

    def to(self, device: torch.device | str) -> "Packed":
        return replace(self, codes=self.codes.to(device), scales=self.scales.to(device))


def decode(weight: Packed, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Code x block scale is exact in fp32; the global scale rounds it once, and the cast to `dtype` once more."""
    blocks = unpack(weight.codes).unflatten(-1, (-1, BLOCK))  # [N, K/16, 16]
    blocks *= weight.scales.float().unsqueeze(-1)
    if weight.global_scale != 1:  # a pass saved for callers that apply it themselves
        blocks *= weight.global_scale
    return blocks.flatten(-2).to(dtype)


def decode_many(weights: Sequence[Packed], dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Matrices of one shape as [matrices, N, K], each just as `decode` gives it."""
    values = decode_blocks(weights)
    values *= values.new_tensor([weight.global_scale for weight in weights]).view(-1, 1, 1)
    return values.to(dtype)


def decode_blocks(weights: Sequence[Packed], dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Code x block scale of matrices of one shape, as [matrices, N, K]. The global scales are left to the caller."""
    codes, scales = torch.cat([weight.codes for weight in weights]), torch.cat([weight.scales for weight in weights])
    return decode(Packed(codes, scales, 1.0), dtype).view(len(weights), *weights[0].shape)


def encode(matrix: torch.Tensor, global_scale: float | None = None) -> Packed:
    """Round to nearest as ModelOpt does. The members of a fused group pass in the global scale that they share."""
    blocks = matrix.float().unflatten(-1, (-1, BLOCK))
    if global_scale is None:
        global_scale = global_scale_for(matrix)
    amax = blocks.abs().amax(-1)
    scales = (amax / (MAX_CODE * global_scale)).clamp(MIN_SCALE, MAX_SCALE).masked_fill(amax == 0, 1.0)
    scales = scales.to(torch.float8_e4m3fn)
    codes = nearest_codes(blocks / (scales.float() * global_scale).unsqueeze(-1)).flatten(-2)
    return Packed(codes[..., 0::2] | codes[..., 1::2] << 4, scales, global_scale)


def global_scale_for(*matrices: torch.Tensor) -> float:
    """The fp32 scale that maps the largest magnitude in `matrices` to the top of the format's range."""
    amax = torch.stack([matrix.abs().amax().float() for matrix in matrices]).amax()
    return float(amax / FULL_RANGE) or 1.0


def round_activations(x: torch.Tensor, input_scale: float) -> torch.Tensor:
    """What a W4A4 kernel makes of its input, in fp32. A block whose scale rounds to zero vanishes."""
    blocks = x.float().unflatten(-1, (-1, BLOCK))
    scales = (blocks.abs().amax(-1, keepdim=True) / MAX_CODE / input_scale).clamp(max=MAX_SCALE)
    steps = scales.to(torch.float8_e4m3fn).float() * input_scale
    codes = nearest_codes(torch.where(steps > 0, blocks / steps, 0.0))
    return (_code_values(x.device)[codes.int()] * steps).flatten(-2)


def nearest_codes(values: torch.Tensor) -> torch.Tensor:
    """The 4-bit code of each value, one to a byte. Ties go to the even code; a small negative keeps its sign."""
    magnitudes = values.abs()
    codes = (values < 0).to(torch.uint8) << 3
    for below, (low, high) in enumerate(pairwise(MAGNITUDES)):
        midpoint = (low + high) / 2
        codes += magnitudes >= midpoint if below % 2 else magnitudes > midpoint
    return codes


def unpack(codes: torch.Tensor) -> torch.Tensor:
    """The unscaled values of packed codes: uint8 [..., K/2] to fp32 [..., K]."""
    pairs = _byte_values(codes.device).index_select(0, codes.flatten().int())
    return pairs.view(torch.float32).view(*codes.shape[:-1], codes.shape[-1] * 2)


@functools.cache
def _code_values(device: torch.device) -> torch.Tensor:
    return torch.tensor([*MAGNITUDES, *(-magnitude for magnitude in MAGNITUDES)], dtype=torch.float32, device=device)


@functools.cache
def _byte_values(device: torch.device) -> torch.Tensor:
    """Each byte's two fp32 values seen as one int64, so that one gather fetches both."""
    byte = torch.arange(256, device=device)
    values = _code_values(device)
    return torch.stack([values[byte & 15], values[byte >> 4]], dim=-1).view(torch.int64).flatten()
