"""From a weight's stored tensors to its values, whatever its format."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace

import torch

from layerproof.formats.nvfp4.codec import Packed, decode_many
from layerproof.formats.nvfp4.format import BLOCK, TILE_ROWS
from layerproof.formats.nvfp4.swizzle import unswizzle
from layerproof.formats.weight import Format, Weight
from layerproof.io.reader import Loaded
from layerproof.io.ring import can_use_triton


def packed(weight: Weight, loaded: Loaded) -> Packed:
    """One NVFP4 matrix without a defect, as kernels take it."""
    assert weight.data and weight.scales
    codes, scales = loaded.raw(weight.data).view(weight.data.shape[0], -1), loaded[weight.scales]
    if weight.swizzled:
        scales = unswizzle(scales.view(len(scales) * TILE_ROWS, -1))[: len(codes), : weight.shape[1] // BLOCK]
        scales = scales.contiguous()
    if weight.transposed:
        codes, scales = codes.T.contiguous(), scales.T.contiguous()
    return Packed(codes, scales, *multipliers(weight, loaded))


def multipliers(weight: Weight, loaded: Loaded) -> tuple[float, float | None]:
    """An NVFP4 matrix's global scale and input scale, rounded to fp32 as an engine holds them."""
    input_scale = _fp32(weight.input_multiplier(loaded.scalar(weight.input_scale))) if weight.input_scale else None
    return global_multiplier(weight, loaded), input_scale


def global_multiplier(weight: Weight, loaded: Loaded) -> float:
    stored, divisor = (loaded.scalar(each) if each else 1.0 for each in (weight.global_scale, weight.global_divisor))
    return _fp32(weight.multiplier(stored, divisor))


def dense(weight: Weight, loaded: Loaded, dtype: torch.dtype = torch.float32, *, fast: bool = False) -> torch.Tensor:
    """The values of a weight without a defect; a stack of quantised experts must be unstacked first.

    SVDQuant's low-rank part is added back. AWQ's `pre_quant_scale` belongs to the input and is left to the caller.
    `fast` decodes NVFP4 on a GPU with the Triton kernel in place of the reference codec.
    """
    assert weight.data is not None
    if weight.shuffle is not None:
        stored = dense(replace(weight, shuffle=None), loaded, dtype, fast=fast)
        return stored.unflatten(0, (-1, *weight.shuffle)).transpose(1, 2).flatten(0, 2)
    if weight.lora_a is not None and weight.lora_b is not None:
        remainder = weight.format.spec.decode(weight, loaded, torch.float32, fast)
        return remainder.addmm(loaded[weight.lora_b].float(), loaded[weight.lora_a].float()).to(dtype)
    return weight.format.spec.decode(weight, loaded, dtype, fast)


def dense_together(weights: Sequence[Weight], loaded: Loaded, dtype: torch.dtype) -> torch.Tensor | None:
    """NVFP4 matrices of one shape as [matrices, N, K], from one launch of the Triton kernel. None for any others."""
    if not (_are_nvfp4_of_one_shape(weights) and can_use_triton(loaded.buffer.device)):
        return None
    from layerproof.formats.nvfp4 import triton_kernels  # Triton is not installed beside every CPU build of torch

    places = [loaded.places[tensor] for weight in weights for tensor in (weight.data, weight.scales) if tensor]
    global_scales = [global_multiplier(weight, loaded) for weight in weights]
    return triton_kernels.decode_many(loaded.buffer, places, global_scales, weights[0].shape, dtype)


def reference_together(weights: Sequence[Weight], loaded: Loaded, dtype: torch.dtype) -> torch.Tensor | None:
    """NVFP4 matrices of one shape as [matrices, N, K], from the reference codec. None for any others."""
    if not _are_nvfp4_of_one_shape(weights):
        return None
    return decode_many([packed(weight, loaded) for weight in weights], dtype)


def _are_nvfp4_of_one_shape(weights: Sequence[Weight]) -> bool:
    shapes = {weight.data.shape if weight.data and _is_bare_nvfp4(weight) else () for weight in weights}
    return len(shapes) == 1 and len(shapes.pop()) == 2


def _is_bare_nvfp4(weight: Weight) -> bool:
    """Its values are codes times scales, as those lie in the file."""
    extras = weight.swizzled, weight.transposed, weight.shuffle, weight.lora_a, weight.pre_quant_scale
    return weight.format is Format.NVFP4 and not any(extras)


def scale_values(scales: torch.Tensor) -> torch.Tensor:
    """Any scale tensor in fp32. Bytes are E8M0 exponents."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def _fp32(value: float) -> float:
    return ctypes.c_float(value).value
