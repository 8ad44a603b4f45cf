"""Scans every stored value. A quick pass covers a whole read group; only what it flags is examined again."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain

import torch

from layerproof.formats.decoding import dense, global_multiplier, packed, scale_values
from layerproof.formats.nvfp4.codec import Packed, unpack
from layerproof.formats.nvfp4.format import (
    CODE_LOW_BITS,
    CODE_MAGNITUDES,
    MANTISSA_BITS,
    MAX_CODE,
    NAN_BYTE,
    ONE_BYTE,
    PLACEHOLDER_BYTES,
    SIGN_BIT,
    SMALLEST_NORMAL_BYTE,
)
from layerproof.formats.weight import Format, Weight
from layerproof.io.reader import Loaded
from layerproof.io.ring import can_use_triton
from layerproof.io.tensors import StoredTensor
from layerproof.stages.projections.measure.batching import RowBatch
from layerproof.stages.projections.measurements import MAX_LOCATIONS, Locations, ValueStats

PLACEHOLDER_BLOCKS = 8  # so many blocks of zeros, all under one scale, have another quantiser's placeholder
SCALE_VALUES: list[float] = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().tolist()


def scan_group(group: Sequence[RowBatch], loaded: Loaded) -> list[ValueStats]:
    order, summaries = zip(*_summaries([batch.weight for batch in group], loaded), strict=True)
    found = {}
    for index, (most, least, odd, faint) in zip(chain(*order), torch.cat(summaries).tolist(), strict=True):
        batch, valid = group[index], least > 0 and not odd
        if batch.weight.format is Format.NVFP4:
            scale, unit = SCALE_VALUES[int(most)], MAX_CODE * abs(global_multiplier(batch.weight, loaded))
            values = ValueStats(scale * unit, largest_scale=scale, faint_blocks=int(faint))
            found[index] = values if valid else _examine_nvfp4(values, packed(batch.weight, loaded), batch.first_row)
        else:
            values = ValueStats(most, quiet_row=least)
            found[index] = values if valid else _examine(values, batch, loaded)
    return [found[index] for index in range(len(group))]


def merge(above: ValueStats, below: ValueStats) -> ValueStats:
    """The statistics of two row batches of one matrix."""
    counts = filter(None, (above.subnormal_scales, below.subnormal_scales))
    return ValueStats(
        amax=max(above.amax, below.amax),
        quiet_row=min(above.quiet_row, below.quiet_row),
        non_finite=above.non_finite.plus(below.non_finite),
        negative_scales=above.negative_scales.plus(below.negative_scales),
        zero_rows=above.zero_rows.plus(below.zero_rows),
        wiped_rows=above.wiped_rows.plus(below.wiped_rows),
        wiped_blocks=above.wiped_blocks.plus(below.wiped_blocks),
        faint_blocks=above.faint_blocks + below.faint_blocks,
        largest_scale=max(above.largest_scale, below.largest_scale),
        subnormal_scales=tuple(map(sum, zip(*counts, strict=True))),
    )


def _summaries(weights: list[Weight], loaded: Loaded) -> Iterator[tuple[list[int], torch.Tensor]]:
    """Some weights' indices, and for each a row: largest magnitude, a quiet row's, if any is odd, faint blocks."""
    fused: list[int] = []
    alike: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for index, weight in enumerate(weights):
        if weight.format is not Format.NVFP4:
            yield [index], _summarise(weight, loaded)
        elif can_use_triton(loaded.buffer.device) and not (weight.transposed or weight.swizzled):
            fused.append(index)
        else:
            alike[weight.shape].append(index)
    for indices in alike.values():
        yield indices, summarise_alike([weights[index] for index in indices], loaded)
    if fused:
        from layerproof.stages.projections.measure import triton_scan  # a CPU build of torch may have no Triton

        yield fused, triton_scan.summarise([weights[index] for index in fused], loaded)


def summarise_alike(weights: list[Weight], loaded: Loaded) -> torch.Tensor:
    """NVFP4 matrices of one shape. Their magnitudes are the bytes of the scales of blocks that are not zero.

    The quiet row is the quietest.
    """

    def stacked(tensors: list[StoredTensor | None]) -> torch.Tensor:
        parts = [
            loaded[tensor].view(torch.uint8).T.flatten() if weight.transposed else loaded.raw(tensor)
            for weight, tensor in zip(weights, filter(None, tensors), strict=True)
        ]
        return torch.cat(parts).view(len(weights), weights[0].shape[0], -1)

    if any(weight.swizzled for weight in weights):
        scales = torch.stack([packed(weight, loaded).scales.view(torch.uint8) for weight in weights])
    else:
        scales = stacked([weight.scales for weight in weights])  # [B, N, K/16]
    blocks = stacked([weight.data for weight in weights]).view(torch.int64)  # [B, N, K/16]
    live = (blocks & CODE_MAGNITUDES).bool()
    rows = ((scales & NAN_BYTE) * live).amax(-1)  # each row's largest live scale
    # Zero and subnormal bytes wrap around to join NaN and the negative ones.
    odd = (scales - SMALLEST_NORMAL_BYTE).amax(-1).amax(-1) >= NAN_BYTE - SMALLEST_NORMAL_BYTE
    odd |= (~live & _has_real_scale(scales)).flatten(1).any(-1)
    # A code of 3 or more has its third bit set and one of the two below. A power of two may be MXFP4's scale, which
    # was made for 32 values, or a quantiser's least.
    reaches_three = (blocks >> 2 & (blocks | blocks >> 1) & CODE_LOW_BITS).bool()
    faint = live & ~reaches_three & (scales > SMALLEST_NORMAL_BYTE) & (scales & MANTISSA_BITS).bool()
    return torch.stack([rows.amax(-1), rows.amin(-1), odd, faint.sum((1, 2))], dim=-1).float()


def _has_real_scale(scales: torch.Tensor) -> torch.Tensor:
    """Above the least that a quantiser writes, and none of those that it gives a block of zeros."""
    eighth, one, largest = PLACEHOLDER_BYTES
    return (scales > SMALLEST_NORMAL_BYTE) & (scales < largest) & (scales != eighth) & (scales != one)


def _wiped_blocks(scales: torch.Tensor, live: torch.Tensor) -> torch.Tensor:
    wiped = ~live & _has_real_scale(scales)
    if scales.shape[1] % 2 == 0:  # half of an MXFP4 block may be zero, under the scale of the other half
        other_scale, other_is_live = (each.unflatten(1, (-1, 2)).flip(-1).flatten(1) for each in (scales, live))
        wiped &= ~(other_is_live & (other_scale == scales) & (scales & MANTISSA_BITS == 0))
    under = scales[wiped]
    if len(under) >= PLACEHOLDER_BLOCKS and (under == under[0]).all():
        return torch.zeros_like(wiped)
    return wiped


def _examine_nvfp4(values: ValueStats, weight: Packed, first_row: int) -> ValueStats:
    scales = weight.scales.view(torch.uint8)
    live = (weight.codes.view(torch.int64) & CODE_MAGNITUDES).bool()
    nan = (scales & NAN_BYTE) == NAN_BYTE
    zero = ~(live & (scales & NAN_BYTE).bool()).any(-1)
    # A quantiser gives a dead block a scale of at most 1, or else one placeholder for all of them.
    least, most = scales.aminmax(dim=-1)
    blocks = _wiped_blocks(scales, live)
    wiped = zero & (((least > ONE_BYTE) & (least != most)) | blocks.any(-1))
    # A scale that underflows to zero leaves codes of 0 and 6 only; any other was written for a real scale.
    unscaled = zero & live.any(-1)
    wiped[unscaled] |= (unpack(weight.codes[unscaled]) % MAX_CODE).any(-1)
    subnormal = scales[live & (scales < SMALLEST_NORMAL_BYTE)].bincount(minlength=SMALLEST_NORMAL_BYTE)[1:].tolist()
    return values._replace(
        non_finite=_locate(nan, first_row),
        negative_scales=_locate((scales > SIGN_BIT) & ~nan, first_row),
        zero_rows=_locate(zero, first_row),
        wiped_rows=_locate(wiped, first_row),
        wiped_blocks=_locate(blocks, first_row),
        subnormal_scales=tuple(subnormal) if any(subnormal) else (),
    )


def _summarise(weight: Weight, loaded: Loaded) -> torch.Tensor:
    least, most = _values(weight, loaded).aminmax(dim=-1)
    rows = torch.maximum(most, -least).float()  # NaN if the row holds one
    odd = ~(rows.isfinite() & (rows > 0)).all() | _negative_scales(weight, loaded).any()
    return torch.stack([rows.amax(), rows.kthvalue(1 + len(rows) // 4).values, odd, rows.new_zeros(())])[None]


def _examine(values: ValueStats, batch: RowBatch, loaded: Loaded) -> ValueStats:
    matrix = _values(batch.weight, loaded)
    return values._replace(
        non_finite=_locate(~matrix.isfinite(), batch.first_row),
        negative_scales=_locate(_negative_scales(batch.weight, loaded), batch.first_row),
        zero_rows=_locate(~matrix.any(-1), batch.first_row),
    )


def _values(weight: Weight, loaded: Loaded) -> torch.Tensor:
    stored_in_bf16 = weight.data is not None and weight.data.dtype == "BF16"
    return dense(weight, loaded, torch.bfloat16 if stored_in_bf16 else torch.float32)


def _negative_scales(weight: Weight, loaded: Loaded) -> torch.Tensor:
    if weight.is_awq_factors:
        return _values(weight, loaded) <= 0
    if weight.format is not Format.FP8 or weight.scales is None:
        return loaded.buffer.new_zeros(1, dtype=torch.bool)
    return torch.atleast_1d(scale_values(loaded[weight.scales]) < 0)


def _locate(mask: torch.Tensor, first_row: int) -> Locations:
    total = int(mask.count_nonzero())
    if total == 0:
        return Locations()
    rows = mask.reshape(len(mask), -1).any(-1).nonzero()[:MAX_LOCATIONS, 0].tolist()
    places = [(first_row + row, *rest) for row in rows for rest in mask[row].nonzero()[:MAX_LOCATIONS].tolist()]
    return Locations(total, tuple(places[:MAX_LOCATIONS]))
