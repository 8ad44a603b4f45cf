"""Measures a layer in the device's worker: scans, compares and multiplies each read group while the next ones load."""

import math
from collections.abc import Iterator
from functools import reduce
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from layerproof.backends.linear import load_linear_kernel
from layerproof.checkpoint.recipe import Recipe
from layerproof.core.errors import CannotRunError
from layerproof.core.units import GB
from layerproof.device.memory import peak_memory
from layerproof.formats.decoding import dense, multipliers, packed
from layerproof.formats.weight import Format
from layerproof.io.reader import Loaded, Reader, reader_for
from layerproof.settings.sections import ProjectionSettings
from layerproof.stages.projections.job import LayerJob, Matrix
from layerproof.stages.projections.measure.awq import with_channels
from layerproof.stages.projections.measure.batching import RowBatch, prefetch, read_groups, row_batches
from layerproof.stages.projections.measure.compare import as_applied, comparison, row_sums, source_values
from layerproof.stages.projections.measure.diagnosis import Diagnoser
from layerproof.stages.projections.measure.kernel import KernelCheck
from layerproof.stages.projections.measure.scan import merge, scan_group
from layerproof.stages.projections.measurements import LayerResult, Measurement, ValueStats


class BatchMeasurement(NamedTuple):
    matrix_index: int
    values: ValueStats
    scales: tuple[float | None, float | None]  # global, input
    sums: NDArray[np.float32] | None


@torch.inference_mode()
def measure_on_device(
    device: torch.device,
    job: LayerJob,
    settings: ProjectionSettings,
    kernel_ref: str | None,
    trusted: tuple[str, ...] = (),
    reader: Reader | None = None,
) -> LayerResult:
    """With no `kernel_ref`, nothing goes through a kernel."""
    reader = reader or reader_for(device)
    kernel = None if kernel_ref is None else KernelCheck(load_linear_kernel(kernel_ref, device, trusted), job, settings)
    try:
        with peak_memory(device) as peak:
            measurements = list(_measurements(job, kernel, reader))
            for index, found in (kernel.results() if kernel else {}).items():
                measurements[index] = measurements[index]._replace(kernel=found)
            if job.recipe is Recipe.AWQ:
                measurements = with_channels(job, measurements, reader)
    except torch.OutOfMemoryError:
        raise CannotRunError(f"{device} ran out of memory. Is another program using it?") from None
    return LayerResult.model_construct(
        module=job.module, measurements=measurements, peak_vram_gb=peak.bytes and peak.bytes / GB
    )


def _measurements(job: LayerJob, kernel: KernelCheck | None, reader: Reader) -> Iterator[Measurement]:
    diagnoser = Diagnoser(job, reader)
    parts = (
        part
        for group, loaded in prefetch(read_groups(row_batches(job.matrices)), reader)
        for part in _measure_group(group, loaded, job, kernel)
    )
    for index, of_matrix in groupby(parts, key=lambda part: part.matrix_index):
        yield _joined(job.matrices[index], list(of_matrix), diagnoser)


def _measure_group(
    group: list[RowBatch], loaded: Loaded, job: LayerJob, kernel: KernelCheck | None
) -> Iterator[BatchMeasurement]:
    """The scan and the comparison each come back from the device once for the whole group."""
    values, sums = scan_group(group, loaded), _compare(group, loaded, job)
    if kernel:  # a kernel is not to blame for what it makes of a broken weight
        valid = (batch for batch, found in zip(group, values, strict=True) if found.is_valid)
        sampled = (batch for batch in valid if batch.matrix_index in kernel.sample)
        kernel.add((batch.matrix_index, packed(batch.weight, loaded)) for batch in sampled)
    for place, batch in enumerate(group):
        scales = multipliers(batch.weight, loaded) if batch.weight.format is Format.NVFP4 else (None, None)
        yield BatchMeasurement(batch.matrix_index, values[place], scales, sums.get(place))


def _compare(group: list[RowBatch], loaded: Loaded, job: LayerJob) -> dict[int, NDArray[np.float32]]:
    def sums_of(batch: RowBatch) -> torch.Tensor:
        ours, theirs = dense(batch.weight, loaded, fast=True), source_values(batch.source, loaded)
        matrix = job.matrices[batch.matrix_index]
        return row_sums(batch.weight, loaded, *as_applied(matrix, job, ours, theirs), matrix.rescaling)

    sums = {place: sums_of(batch) for place, batch in enumerate(group) if batch.source}
    if not sums:
        return {}
    ends = np.cumsum([len(rows) for rows in sums.values()])
    return dict(zip(sums, np.split(torch.cat(list(sums.values())).cpu().numpy(), ends[:-1]), strict=True))


def _joined(matrix: Matrix, parts: list[BatchMeasurement], diagnoser: Diagnoser) -> Measurement:
    values = reduce(merge, (part.values for part in parts))
    sums = [part.sums for part in parts if part.sums is not None]
    comparable = sums and not values.non_finite.total and math.isfinite(values.amax)
    found = comparison(np.concatenate(sums), matrix.weight.shape[1]) if comparable else None
    if found and (diagnosis := diagnoser.diagnose(matrix, found)):
        found = found._replace(diagnosis=diagnosis)
    elif found and diagnoser.is_clipped_on_purpose(matrix, found):
        found = found._replace(clipped_on_purpose=True)
    return Measurement(values, *parts[0].scales, comparison=found)
