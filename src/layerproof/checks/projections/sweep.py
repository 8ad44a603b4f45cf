"""One pass over a layer, in the device's worker: scan, compare and probe each batch while the next ones load."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from layerproof.backends.linear import LinearKernel, load_linear_kernel
from layerproof.checkpoint.decoding import dense, multipliers, packed
from layerproof.checkpoint.reader import Loaded, Reader, reader_for
from layerproof.checkpoint.recipe import Recipe
from layerproof.checkpoint.weights import Format
from layerproof.checks.kernels.probe import probe
from layerproof.checks.projections import limits
from layerproof.checks.projections.awq_channels import with_channels
from layerproof.checks.projections.batches import Slab, batches, read_ahead, slabs
from layerproof.checks.projections.compare import agreement, row_sums, source_values
from layerproof.checks.projections.diagnosis import Diagnostician
from layerproof.checks.projections.plan import Item, LayerJob
from layerproof.checks.projections.readings import Agreement, KernelReading, LayerResult, Reading, Values
from layerproof.checks.projections.sampling import kernel_sample
from layerproof.checks.projections.scan import merge, scan
from layerproof.device.memory import peak_memory
from layerproof.settings.fields import GB
from layerproof.settings.projections import ProjectionSettings

PROBED_ROWS = 2**17  # of weights at once: their outputs and errors in fp64 then take about 150 MB


class SlabReading(NamedTuple):
    item: int
    values: Values
    scales: tuple[float | None, float | None]  # global, input
    sums: NDArray[np.float32] | None
    kernel: KernelReading | None


@torch.inference_mode()
def sweep(device: torch.device, job: LayerJob, settings: ProjectionSettings, kernel_ref: str | None) -> LayerResult:
    """With no `kernel_ref`, nothing goes through a kernel."""
    kernel = None if kernel_ref is None else load_linear_kernel(kernel_ref, device)
    with peak_memory(device) as peak:
        readings = list(_readings(job, settings, kernel, reader_for(device)))
        if job.recipe is Recipe.AWQ:
            readings = with_channels(job, readings, reader_for(device))
    return LayerResult.model_construct(
        module=job.module, readings=readings, peak_vram_gb=peak.bytes and peak.bytes / GB
    )


def _readings(
    job: LayerJob, settings: ProjectionSettings, kernel: LinearKernel | None, reader: Reader
) -> Iterator[Reading]:
    sample = set() if kernel is None else kernel_sample(job, settings)
    diagnostician = Diagnostician(job, reader)
    parts = (
        part
        for batch, loaded in read_ahead(batches(slabs(job.items)), reader)
        for part in _measure_batch(batch, loaded, job, kernel, sample, settings.seed)
    )
    for index, of_item in groupby(parts, key=lambda part: part.item):
        item = job.items[index]
        reading = _joined(item, list(of_item))
        if reading.agreement and _wants_diagnosis(item, reading.agreement, job.recipe):
            reading = reading._replace(agreement=reading.agreement._replace(diagnosis=diagnostician.diagnose(item)))
        yield reading


def _measure_batch(
    batch: list[Slab], loaded: Loaded, job: LayerJob, kernel: LinearKernel | None, sample: set[int], seed: int
) -> Iterator[SlabReading]:
    """Each of the three measurements comes back from the device once for the whole batch."""
    values = scan(batch, loaded)
    sums = _compare(batch, loaded, job)
    # A kernel is not to blame for what it makes of a broken weight.
    chosen = {place: slab for place, slab in enumerate(batch) if slab.item in sample and values[place].is_sound}
    probes = _probe(chosen, loaded, kernel, seed) if kernel else {}
    for place, slab in enumerate(batch):
        scales = multipliers(slab.weight, loaded) if slab.weight.format is Format.NVFP4 else (None, None)
        yield SlabReading(slab.item, values[place], scales, sums.get(place), probes.get(place))


def _compare(batch: list[Slab], loaded: Loaded, job: LayerJob) -> dict[int, NDArray[np.float32]]:
    def sums_of(slab: Slab) -> torch.Tensor:
        ours, theirs = dense(slab.weight, loaded, fast=True), source_values(slab.source, loaded)
        return row_sums(slab.weight, loaded, ours, theirs, job.items[slab.item].fit)

    sums = {place: sums_of(slab) for place, slab in enumerate(batch) if slab.source}
    if not sums:
        return {}
    ends = np.cumsum([len(rows) for rows in sums.values()])
    return dict(zip(sums, np.split(torch.cat(list(sums.values())).cpu().numpy(), ends[:-1]), strict=True))


def _probe(chosen: dict[int, Slab], loaded: Loaded, kernel: LinearKernel, seed: int) -> dict[int, KernelReading]:
    alike: dict[tuple[int, int], list[int]] = defaultdict(list)
    for place, slab in chosen.items():
        alike[slab.shape].append(place)
    groups = [group for shape, places in alike.items() if not kernel.refusal(shape) for group in _few(places, shape[0])]
    if not groups:
        return {}
    figures = [probe(kernel, [packed(chosen[place].weight, loaded) for place in group], seed) for group in groups]
    return dict(zip(chain(*groups), map(KernelReading._make, torch.cat(figures).tolist()), strict=True))


def _few(places: list[int], rows: int) -> list[list[int]]:
    count = max(1, PROBED_ROWS // rows)
    return [places[start : start + count] for start in range(0, len(places), count)]


def _joined(item: Item, parts: list[SlabReading]) -> Reading:
    values = parts[0].values
    for part in parts[1:]:
        values = merge(values, part.values)
    sums = [part.sums for part in parts if part.sums is not None]
    comparable = sums and not values.non_finite.total and math.isfinite(values.amax)
    probes = [part.kernel for part in parts if part.kernel is not None]
    return Reading(
        values,
        *parts[0].scales,
        agreement=agreement(np.concatenate(sums), item.weight.shape[1]) if comparable else None,
        kernel=max(probes, key=lambda probe: (math.isnan(probe.allowance_used), probe.allowance_used), default=None),
    )


def _wants_diagnosis(item: Item, found: Agreement, recipe: Recipe) -> bool:
    if item.is_vector:
        return False
    limit = max(item.limits(recipe).sqnr_db, limits.DIAGNOSE_BELOW_DB)
    return found.sqnr_db < limit and found.rescaled_sqnr_db < limit
