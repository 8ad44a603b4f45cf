"""Gives each row batch of a read group its table: a row's sums and, for NVFP4, its tallies. Nothing here waits."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from layerproof.formats.decoding import dense, global_multiplier, packed
from layerproof.formats.nvfp4.codec import Packed
from layerproof.formats.weight import Format
from layerproof.io.reader import Loaded
from layerproof.io.ring import can_use_triton
from layerproof.stages.projections.job import LayerJob, Matrix, Rescaling
from layerproof.stages.projections.measure.batching import RowBatch
from layerproof.stages.projections.measure.compare import SUMS, as_applied, row_sums, source_values, sums_and_strays
from layerproof.stages.projections.measure.departures import row_tallies

DIRECT_TYPES = ("BF16", "F16", "F32")  # of a source that the kernel reads where it lies


def row_tables(group: Sequence[RowBatch], loaded: Loaded, job: LayerJob) -> dict[int, torch.Tensor]:
    """By the place in the group, for the batches that have a source. On a GPU, most take one launch for each shape."""
    tables, device = {}, loaded.buffer.device
    alike: dict[tuple[tuple[int, ...], str], list[int]] = defaultdict(list)
    use_triton = can_use_triton(device)
    for place, batch in enumerate(group):
        if not batch.source:
            continue
        matrix = job.matrices[batch.matrix_index]
        if use_triton and (dtype := _direct_type(matrix, batch)):
            alike[batch.weight.shape, dtype].append(place)
        else:
            tables[place] = _decoded(matrix, batch, loaded, job, use_triton=use_triton)
    for (shape, dtype), places in alike.items():
        tables.update(zip(places, _direct([group[place] for place in places], loaded, shape, dtype), strict=True))
    return tables


def _has_tallies(matrix: Matrix) -> bool:
    """SVDQuant's codes hold only a part of the weight."""
    weight = matrix.weight
    return weight.format is Format.NVFP4 and weight.lora_a is None and weight.shuffle is None


def _direct_type(matrix: Matrix, batch: RowBatch) -> str | None:
    """The source's dtype, if both sides can be compared just as they are stored."""
    ours, (theirs, keep) = batch.weight, batch.source[0]
    if not _has_tallies(matrix) or matrix.rescaling is not Rescaling.NONE or ours.pre_quant_scale:
        return None
    if ours.transposed or ours.swizzled or theirs.transposed or theirs.shuffle or theirs.lora_a:
        return None
    if len(batch.source) > 1 or keep != range(theirs.shape[0]) or theirs.format is not Format.PLAIN:
        return None
    return theirs.data.dtype if theirs.data and theirs.data.dtype in DIRECT_TYPES else None


def _direct(batches: list[RowBatch], loaded: Loaded, shape: tuple[int, ...], dtype: str) -> tuple[torch.Tensor, ...]:
    from layerproof.stages.projections.measure import triton_compare  # a CPU build of torch may have no Triton

    start, pairs = loaded.buffer.data_ptr(), []
    for _, _, weight, [(source, _)] in batches:
        assert weight.data and weight.scales and source.data
        codes, scales, values = (start + loaded.places[each] for each in (weight.data, weight.scales, source.data))
        pairs.append(triton_compare.Pair(codes, scales, values, global_multiplier(weight, loaded)))
    return triton_compare.row_tables(pairs, shape, dtype, loaded.buffer.device).unbind()


def _decoded(matrix: Matrix, batch: RowBatch, loaded: Loaded, job: LayerJob, *, use_triton: bool) -> torch.Tensor:
    weight, theirs = batch.weight, source_values(batch.source, loaded)
    if not _has_tallies(matrix):
        ours = dense(weight, loaded, fast=True)
        return row_sums(weight, loaded, *as_applied(matrix, job, ours, theirs), matrix.rescaling)
    stored = packed(weight, loaded)
    quantised = theirs / loaded[weight.pre_quant_scale].float() if weight.pre_quant_scale else theirs
    if not use_triton:
        sums, strays = sums_and_strays(weight, loaded, dense(weight, loaded), theirs, matrix.rescaling)
        return torch.cat([sums, row_tallies(stored, quantised.contiguous(), strays)], dim=1)
    table = _fused(stored, quantised.contiguous())
    if matrix.rescaling is not Rescaling.NONE:
        table[:, :SUMS] = row_sums(weight, loaded, dense(weight, loaded, fast=True), theirs, matrix.rescaling)
    return table


def _fused(weight: Packed, theirs: torch.Tensor) -> torch.Tensor:
    from layerproof.stages.projections.measure import triton_compare

    pair = triton_compare.Pair(
        weight.codes.data_ptr(), weight.scales.data_ptr(), theirs.data_ptr(), weight.global_scale
    )
    return triton_compare.row_tables([pair], weight.shape, "F32", theirs.device)[0]
