"""A layer's matrices through the linear kernel as they pass by, with the figures worked out for many at a time."""

import functools
from collections import defaultdict

import torch

from layerproof.backends.linear import LinearKernel
from layerproof.checks.kernels.case import Interruption
from layerproof.checks.kernels.probe import Probe, figures, probe
from layerproof.checks.projections.plan import LayerJob
from layerproof.checks.projections.readings import KernelReading
from layerproof.checks.projections.sampling import kernel_sample
from layerproof.nvfp4.codec import Packed
from layerproof.report.ranking import nan_as_worst
from layerproof.settings.projections import ProjectionSettings

WAITING_ROWS = 2**17  # of weights of one shape: their figures then take about 150 MB to work out


class Prober:
    def __init__(self, kernel: LinearKernel, job: LayerJob, settings: ProjectionSettings) -> None:
        self._kernel, self._job, self._settings = kernel, job, settings
        self._waiting: dict[tuple[int, int], list[tuple[int, Probe]]] = defaultdict(list)
        self._items: list[int] = []
        self._figures: list[torch.Tensor] = []

    @functools.cached_property
    def sample(self) -> set[int]:
        """The items to add. Drawn when first asked for, by which time the reader is busy."""
        return kernel_sample(self._job, self._settings)

    def add(self, item: int, weight: Packed) -> None:
        """A matrix, or one slab of it. A shape that the kernel refuses is left out."""
        rows, columns = self._job.items[item].weight.shape
        if any(map(self._kernel.refusal, {(rows, columns), weight.shape})):
            return
        try:
            probed = probe(self._kernel, weight, self._settings.seed)
        except Interruption as interruption:
            if interruption.result.skipped:
                return
            raise interruption.__cause__ or interruption from None
        waiting = self._waiting[weight.shape]
        waiting.append((item, probed))
        if len(waiting) * weight.shape[0] >= WAITING_ROWS:
            self._work_out(weight.shape)

    def readings(self) -> dict[int, KernelReading]:
        """Each item's, from its worst slab. Only this waits for the device."""
        for shape in list(self._waiting):
            self._work_out(shape)
        rows = torch.cat(self._figures).tolist() if self._figures else []
        found = zip(self._items, map(KernelReading._make, rows), strict=True)
        return dict(sorted(found, key=lambda pair: nan_as_worst(pair[1].allowance_used)))

    def _work_out(self, shape: tuple[int, int]) -> None:
        items, probes = zip(*self._waiting.pop(shape), strict=True)
        self._items += items
        self._figures.append(figures(probes))
