"""Measures a layer in the device's worker: scans, compares and multiplies each read group while the next ones load."""

import math

import torch

from layerproof.backends.linear import LinearKernel, load_linear_kernel
from layerproof.checkpoint.recipe import Recipe
from layerproof.core.units import GB
from layerproof.device.memory import peak_memory
from layerproof.formats.decoding import multipliers, packed
from layerproof.formats.weight import Format
from layerproof.io.reader import Reader, reader_for
from layerproof.settings.sections import ProjectionSettings
from layerproof.stages.projections.job import LayerJob, Matrix
from layerproof.stages.projections.measure.batching import prefetch, read_groups, row_batches
from layerproof.stages.projections.measure.channels import ChannelCheck, producers_first
from layerproof.stages.projections.measure.diagnosis import Diagnoser
from layerproof.stages.projections.measure.kernel_outputs import KernelCheck, Scales
from layerproof.stages.projections.measure.scan import merge, scan_group
from layerproof.stages.projections.measure.summary import Summaries
from layerproof.stages.projections.measure.tables import row_tables
from layerproof.stages.projections.measurements import LayerResult, Measurement, ValueStats


@torch.inference_mode()
def measure_on_device(
    device: torch.device,
    job: LayerJob,
    settings: ProjectionSettings,
    kernel_ref: str | None,
    trusted: tuple[str, ...] = (),
    reader: Reader | None = None,
) -> LayerResult:
    """With no `kernel_ref`, nothing goes through a kernel. Every byte comes from `reader`, or else the device's own."""
    kernel = None if kernel_ref is None else load_linear_kernel(kernel_ref, device, trusted)
    with peak_memory(device) as peak:
        measurements = _measurements(job, settings, kernel, reader or reader_for(device))
    return LayerResult.model_construct(
        module=job.module,
        measurements=measurements,
        peak_vram_gb=peak.bytes and peak.bytes / GB,
        kernel=kernel.identity if kernel else None,
    )


def _experts_last(matrices: list[Matrix]) -> list[int]:
    """Dense projections keep the kernel check busiest. Taken first, they are checked while the experts load."""
    return sorted(range(len(matrices)), key=lambda index: matrices[index].role.expert is not None)


def _measurements(
    job: LayerJob, settings: ProjectionSettings, kernel: LinearKernel | None, reader: Reader
) -> list[Measurement]:
    """One pass, in which only the scan waits for the device, once a group. A matrix at fault may be read again."""
    matrices = job.matrices
    order = producers_first(matrices) if job.recipe is Recipe.AWQ else _experts_last(matrices)
    nvfp4 = {index: matrix.weight for index, matrix in enumerate(matrices) if matrix.weight.format is Format.NVFP4}
    scalars = [
        tensor
        for weight in nvfp4.values()
        for tensor in (weight.global_scale, weight.input_scale, weight.global_divisor)
        if tensor
    ]
    scales: Scales = {}
    probes = None
    channels = ChannelCheck(job) if job.recipe is Recipe.AWQ else None
    summaries = Summaries()
    values: dict[int, ValueStats] = {}

    for group, loaded in prefetch(read_groups(row_batches(matrices, order), early=scalars), reader):
        if not values:  # the kernel's sample is drawn by the scales of the whole layer, which came with this group
            scales = {index: multipliers(weight, loaded) for index, weight in nvfp4.items()}
            probes = kernel and KernelCheck(kernel, job, settings, scales)
        scanned, tables = scan_group(group, loaded), row_tables(group, loaded, job)
        for place, (batch, found) in enumerate(zip(group, scanned, strict=True)):
            index = batch.matrix_index
            values[index] = merge(values[index], found) if batch.first_row else found
            if place in tables:
                table = summaries.add(index, matrices[index].weight.shape, batch.first_row, tables[place])
                if channels:
                    channels.add(batch, loaded, table)
        if probes:  # a kernel is not to blame for what it makes of a broken weight
            sampled = (pair for pair in zip(group, scanned, strict=True) if pair[0].matrix_index in probes.sample)
            probes.add((batch.matrix_index, packed(batch.weight, loaded)) for batch, found in sampled if found.is_valid)
        del loaded  # before the next read is given its memory

    compared = {
        index: found
        for index, found in summaries.results().items()
        if not values[index].non_finite.total and math.isfinite(values[index].amax)
    }
    outputs = probes.results() if probes else {}
    compared = Diagnoser(job, compared, reader, recipe_is_set=settings.recipe != "auto").explained()
    if channels:
        compared = channels.filled_in(compared)
    measurements = []
    for index in range(len(matrices)):
        global_scale, input_scale = scales.get(index, (None, None))
        measurements.append(
            Measurement(values[index], global_scale, input_scale, compared.get(index), outputs.get(index))
        )
    return measurements
