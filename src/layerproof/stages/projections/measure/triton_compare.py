"""Compares NVFP4 matrices of one shape with their sources, and tallies their codes and scales, in one launch.

A program takes a row, and writes what `compare.row_sums` and `departures.row_tallies` give for it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from layerproof.formats.nvfp4 import format as nvfp4
from layerproof.formats.nvfp4.triton_kernels import e2m1_to_fp32, e4m3_to_fp32
from layerproof.stages.projections.measure import compare, departures

SOURCE_TYPES = {"BF16": tl.bfloat16, "F16": tl.float16, "F32": tl.float32}
TILE_BLOCKS, WARPS = 16, 1  # with one warp, no sum over a row goes through shared memory

# A kernel may read only those globals that are constexpr.
SUMS, KINDS, WIDTH = map(tl.constexpr, (compare.SUMS, departures.KINDS, compare.SUMS + departures.TALLIES))
EXACT, CAST, WIDE, EVEN_BELOW = map(
    tl.constexpr, (departures.EXACT, departures.CAST, departures.WIDE, departures.EVEN_BELOW)
)
FP16_ABSOLUTE, FOUR, OUT_OF_RANGE = map(
    tl.constexpr, (departures.FP16_ABSOLUTE, departures.FOUR, departures.OUT_OF_RANGE)
)
SIX, FULL_RANGE, MIN_NORMAL_SCALE = map(tl.constexpr, (nvfp4.MAX_CODE, nvfp4.FULL_RANGE, nvfp4.MIN_NORMAL_SCALE))
UNDERFLOW, STRAY_SHARE = map(tl.constexpr, (compare.UNDERFLOW, compare.STRAY_SHARE))


class Pair(NamedTuple):
    """The addresses of a matrix's parts and of its source. Each is row-major, and starts at a multiple of 16."""

    codes: int
    scales: int
    source: int
    global_scale: float


@triton.jit
def _code_slacks(codes: tl.tensor, theirs: tl.tensor, units: tl.tensor) -> tl.tensor:
    per_unit = 1 / tl.where(units == 0, 1.0, units)
    wanted = tl.where(codes > 7, -theirs, theirs) * per_unit  # as if every code were positive
    size = codes & 7
    value = e2m1_to_fp32(size)
    low = value - tl.where(size < 5, 0.25, tl.where(size < 7, 0.5, 1.0))
    high = value + tl.where(size < 4, 0.25, tl.where(size < 6, 0.5, 1.0))
    outside = tl.maximum(low - wanted, tl.where(size < 7, wanted - high, 0.0)) - per_unit * FP16_ABSOLUTE
    return tl.where(units == 0, 0.0, tl.maximum(outside, 0.0) / tl.maximum(tl.abs(wanted), EVEN_BELOW))


@triton.jit
def _scale_slacks(scales: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    byte = tl.minimum(scales & 127, 126)
    value = e4m3_to_fp32(byte)
    low = (value + e4m3_to_fp32(tl.maximum(byte - 1, 0))) / 2
    high = (value + e4m3_to_fp32(tl.minimum(byte + 1, 126))) / 2
    outside = tl.maximum(low - wanted, tl.where(byte < 126, wanted - high, 0.0))
    return tl.where(wanted > MIN_NORMAL_SCALE, outside / tl.maximum(wanted, MIN_NORMAL_SCALE), 0.0)


@triton.jit(do_not_specialize=["height", "width"])
def _compare(
    addresses: tl.tensor,  # [matrices, 3]
    global_scales: tl.tensor,
    out: tl.tensor,  # [matrices, height, WIDTH]
    height: tl.tensor,
    width: tl.tensor,  # in blocks
    SOURCE: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    matrix, before = program // height, program % height * width
    words = tl.load(addresses + matrix * 3).to(tl.pointer_type(tl.int32)) + before * 2  # eight codes each
    scale_bytes = tl.load(addresses + matrix * 3 + 1).to(tl.pointer_type(tl.uint8)) + before
    source = tl.multiple_of(tl.load(addresses + matrix * 3 + 2).to(tl.pointer_type(SOURCE)), 16) + before * 16
    global_scale = tl.load(global_scales + matrix)
    floor = global_scale * FULL_RANGE * UNDERFLOW
    floor = 16 * floor * floor

    zeros = tl.zeros((BLOCKS,), tl.float32)
    signal, energy, dot, error, avoidable, strays = zeros, zeros, zeros, zeros, zeros, zeros
    inexact, moved, lost = zeros, zeros, zeros
    lane, kind = tl.arange(0, 16)[None, :], tl.arange(0, 8)[None, :]
    counts = tl.zeros((BLOCKS, 8), tl.int32)
    firsts = counts + width * 16
    left = width * 0
    while left < width:
        block = left + tl.arange(0, BLOCKS)
        inside = block < width
        word = tl.load(words + block[:, None] * 2 + lane // 8, mask=inside[:, None], other=0)
        codes = (word >> (lane % 8 * 4)) & 15  # [BLOCKS, 16]
        scales = tl.load(scale_bytes + block, mask=inside, other=0).to(tl.int32)
        theirs = tl.load(source + block[:, None] * 16 + lane, mask=inside[:, None], other=0.0).to(tl.float32)
        scale = e4m3_to_fp32(scales)
        ours, units = e2m1_to_fp32(codes) * scale[:, None] * global_scale, scale * global_scale

        block_signal, block_error = tl.sum(theirs * theirs, 1), tl.sum((ours - theirs) * (ours - theirs), 1)
        is_stray = block_error > block_signal * STRAY_SHARE + floor
        signal += block_signal
        energy += tl.sum(ours * ours, 1)
        dot += tl.sum(ours * theirs, 1)
        error += block_error
        avoidable += tl.where(block_error < floor, 0.0, block_error - floor)  # a NaN stays one
        strays += is_stray.to(tl.float32)

        slacks = _code_slacks(codes, theirs, units[:, None])
        slack, largest = tl.max(slacks, 1), tl.max(tl.abs(theirs), 1) / global_scale
        to_six, to_four = _scale_slacks(scales, largest / SIX), _scale_slacks(scales, largest / FOUR)
        bits = tl.where(slack > EXACT, 1, 0) | tl.where(slack > CAST, 2, 0) | tl.where(slack > WIDE, 4, 0)
        bits |= tl.where(to_six > EXACT, 8, 0) | tl.where(to_six > CAST, tl.where(to_four > CAST, 48, 16), 0)
        departs = (bits[:, None] >> kind) & 1  # [BLOCKS, 8], in the order of Departures
        worst = tl.min(tl.where(slacks == slack[:, None], lane, 15), 1)
        column = block * 16 + tl.where(slack > EXACT, worst, 0)
        counts += departs
        firsts = tl.where(departs == 1, tl.minimum(firsts, column[:, None]), firsts)
        inexact += tl.sum((slacks > EXACT).to(tl.float32), 1)
        moved += tl.sum((slacks > CAST).to(tl.float32), 1)
        lost += (is_stray & ((slack > CAST) | (units == 0) | (largest > OUT_OF_RANGE * FULL_RANGE))).to(tl.float32)
        left += BLOCKS

    sums = out + program * WIDTH
    tl.store(sums, tl.sum(signal))
    tl.store(sums + 1, tl.sum(energy))
    tl.store(sums + 2, tl.sum(dot))
    tl.store(sums + 3, tl.sum(error))
    tl.store(sums + 4, tl.sum(avoidable))
    tl.store(sums + 5, tl.sum(strays))
    tl.store(sums + 6, tl.sum(dot) / tl.sum(signal))
    tallies, each = sums + SUMS, tl.arange(0, 8)
    tl.store(tallies + each, tl.sum(counts, 0).to(tl.float32), mask=each < KINDS)
    tl.store(tallies + KINDS + each, tl.min(firsts, 0).to(tl.float32), mask=each < KINDS)
    tl.store(tallies + 2 * KINDS, tl.sum(inexact))
    tl.store(tallies + 2 * KINDS + 1, tl.sum(inexact - moved))
    tl.store(tallies + 2 * KINDS + 2, tl.sum(lost))


def row_tables(pairs: Sequence[Pair], shape: tuple[int, ...], dtype: str, device: torch.device) -> torch.Tensor:
    """[len(pairs), rows, SUMS + TALLIES]. `dtype` is the sources'. What the pairs point to must live until now."""
    rows, columns = shape
    addresses = torch.tensor([pair[:3] for pair in pairs], dtype=torch.int64, device="cpu")
    scales = torch.tensor([pair.global_scale for pair in pairs], dtype=torch.float32, device="cpu")
    out = torch.empty(len(pairs), rows, compare.SUMS + departures.TALLIES, dtype=torch.float32, device=device)
    tables = addresses.to(device, non_blocking=True), scales.to(device, non_blocking=True), out
    sizes = rows, columns // nvfp4.BLOCK, SOURCE_TYPES[dtype], TILE_BLOCKS
    # Unfused, a weight that decodes to its source exactly has an error of exactly zero, as in the reference.
    _compare[len(pairs) * rows,](*tables, *sizes, num_warps=WARPS, enable_fp_fusion=False)
    return out
