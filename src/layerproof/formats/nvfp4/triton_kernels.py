"""Triton kernels: a decode that equals the reference codec bit for bit, and a matmul that decodes as it reads."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from layerproof.formats.nvfp4.codec import Packed
from layerproof.formats.nvfp4.format import BLOCK

BLOCKS_PER_PROGRAM = 256


@triton.jit
def e2m1_to_fp32(nibbles: tl.tensor) -> tl.tensor:
    """Placed at the foot of an fp16's exponent, a code's bits read as its value over 2^14, subnormals included."""
    bits = nibbles.to(tl.uint16)
    bits = ((bits & 7) << 9) | ((bits & 8) << 12)
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def e4m3_to_fp32(raw: tl.tensor) -> tl.tensor:
    """The same for a scale's byte, which thus needs no FP8 hardware."""
    bits = raw.to(tl.uint16)
    bits = ((bits & 127) << 7) | ((bits & 128) << 8)
    value = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return tl.where((raw & 127) == 127, float("nan"), value)


@triton.jit
def _decode(
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    global_scale: tl.tensor,
    blocks: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    inside = block < blocks
    packed = tl.load(codes + block * 8 + tl.arange(0, 8)[None, :], mask=inside, other=0)  # [BLOCKS, 8]
    scale = e4m3_to_fp32(tl.load(scales + block, mask=inside, other=0))  # [BLOCKS, 1]
    values = tl.interleave(e2m1_to_fp32(packed & 15), e2m1_to_fp32(packed >> 4))  # [BLOCKS, 16]
    tl.store(out + block * 16 + tl.arange(0, 16)[None, :], values * scale * global_scale, mask=inside)


def decode(weight: Packed, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    out = torch.empty(weight.shape, dtype=dtype, device=weight.codes.device)
    scales = weight.scales.view(torch.uint8).contiguous()
    grid = (triton.cdiv(scales.numel(), BLOCKS_PER_PROGRAM),)
    _decode[grid](weight.codes.contiguous(), scales, out, weight.global_scale, scales.numel(), BLOCKS_PER_PROGRAM)
    return out


@triton.jit
def _decode_many(
    buffer: tl.tensor,
    places: tl.tensor,
    global_scales: tl.tensor,
    out: tl.tensor,
    blocks: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    matrix = tl.program_id(1).to(tl.int64)
    codes, scales = buffer + tl.load(places + 2 * matrix), buffer + tl.load(places + 2 * matrix + 1)
    _decode(codes, scales, out + matrix * blocks * 16, tl.load(global_scales + matrix), blocks, BLOCKS)


def decode_many(
    buffer: torch.Tensor, places: list[int], global_scales: list[float], shape: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    """Matrices of one shape as [matrices, N, K], in one launch and with no wait for the device.

    `places` say where in the bytes of `buffer` the codes and then the scales of each one begin.
    """
    out = torch.empty(len(global_scales), *shape, dtype=dtype, device=buffer.device)
    tables = (
        torch.tensor(values, dtype=kind, device="cpu").to(buffer.device, non_blocking=True)
        for values, kind in ((places, torch.int64), (global_scales, torch.float32))
    )
    blocks = math.prod(shape) // BLOCK
    _decode_many[triton.cdiv(blocks, BLOCKS_PER_PROGRAM), len(out)](buffer, *tables, out, blocks, BLOCKS_PER_PROGRAM)
    return out


class Tiling(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int


# Few rows get narrow tiles, so that there are enough to fill a card. This was the fastest of 13 on an H100.
DECODE = Tiling(m=16, n=16, k=256, warps=2, stages=4)
PREFILL = Tiling(m=64, n=64, k=128, warps=4, stages=3)


@triton.jit(do_not_specialize=["M", "N", "steps"])
def _matmul(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    global_scale: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    steps: tl.tensor,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    n = (tl.program_id(0).to(tl.int64) * TILE_N + tl.arange(0, TILE_N))[:, None]
    m = (tl.program_id(1).to(tl.int64) * TILE_M + tl.arange(0, TILE_M))[None, :]
    total = tl.zeros((TILE_N, TILE_M), tl.float32)
    for step in range(steps):
        k = (step * TILE_K + tl.arange(0, TILE_K))[:, None]
        byte = (step * (TILE_K // 2) + tl.arange(0, TILE_K // 2))[None, :]
        block = (step * (TILE_K // 16) + tl.arange(0, TILE_K // 16))[None, :]
        inputs = tl.load(x + m * K + k, mask=(m < M) & (k < K), other=0.0)  # [TILE_K, TILE_M]
        packed = tl.load(codes + n * (K // 2) + byte, mask=(n < N) & (byte < K // 2), other=0)
        scale = e4m3_to_fp32(tl.load(scales + n * (K // 16) + block, mask=(n < N) & (block < K // 16), other=0))
        values = tl.interleave(e2m1_to_fp32(packed & 15), e2m1_to_fp32(packed >> 4))  # [TILE_N, TILE_K]
        values = tl.reshape(tl.reshape(values, (TILE_N, TILE_K // 16, 16)) * scale[:, :, None], (TILE_N, TILE_K))
        if WIDEN:
            total = tl.dot(values, inputs.to(tl.float32), total, input_precision="ieee")
        else:  # code x block scale has six significant bits and is at most 2688: exact in fp16 and in bf16
            total = tl.dot(values.to(inputs.dtype), inputs, total)
    tl.store(out + m * N + n, total * global_scale, mask=(m < M) & (n < N))


def matmul(x: torch.Tensor, weight: Packed) -> torch.Tensor:
    """x [M, K] times the weight's transpose, summed in fp32 in a fixed order and returned in x's dtype."""
    (m, k), (n, width) = x.shape, weight.shape
    if k != width:
        raise ValueError(f"x has {k} columns, but the weight has {width}")
    out = x.new_empty(m, n)
    tile = DECODE if m <= DECODE.m else PREFILL
    steps, widen = math.ceil(k / tile.k), x.dtype == torch.float32  # `triton.cdiv` is slow to call from the host
    if not x.is_cuda:  # Triton's interpreter cannot multiply bf16, and in 3.6 loops only to a constant
        steps, widen = tl.constexpr(steps), x.dtype != torch.float16
    codes, scales = weight.codes.contiguous(), weight.scales.view(torch.uint8).contiguous()
    grid = (math.ceil(n / tile.n), math.ceil(m / tile.m))
    operands = x.contiguous(), codes, scales, out, weight.global_scale
    _matmul[grid](
        *operands, m, n, k, steps, tile.m, tile.n, tile.k, widen, num_warps=tile.warps, num_stages=tile.stages
    )
    return out
