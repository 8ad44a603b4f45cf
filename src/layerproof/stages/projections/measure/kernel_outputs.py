"""Runs a layer's weights through the linear kernel and the reference, without waiting for the device until the end."""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from layerproof.backends.linear import LinearKernel
from layerproof.formats.nvfp4.codec import Packed
from layerproof.formats.nvfp4.format import FULL_RANGE
from layerproof.report.ranking import nan_as_worst
from layerproof.settings.sections import ProjectionSettings
from layerproof.stages.kernels.case import CaseAborted, call
from layerproof.stages.kernels.tolerance import misshapen
from layerproof.stages.linear.reference import Expectation, expect, make_inputs
from layerproof.stages.projections.job import LayerJob
from layerproof.stages.projections.measurements import KernelMeasurement

ROWS = 16  # one tile of a decode kernel
PENDING_ROWS = 2**17  # of weights of one shape: their metrics then take about 150 MB to work out
# Between these, a product of two scales and a sum of codes stays well inside fp32.
USABLE_SCALES = (1e-14, 1e10)
# For a scale that is missing or unusable. That is the checkpoint's fault, or none, and must not fall on the kernel.
FALLBACK_SCALE = 4 / FULL_RANGE
# Added to the size of each row, so that zeros against zeros read as perfect agreement.
TINY = 1e-150


class KernelRun(NamedTuple):
    outputs: torch.Tensor  # [B, ROWS, N]; NaN where the kernel's had the wrong shape
    expected: Expectation
    declined: set[int]  # the weights that the kernel says it does not implement; their metrics mean nothing


def run_kernel(kernel: LinearKernel, weights: Sequence[Packed], seed: int) -> KernelRun:
    """Weights of one shape. Raises what the kernel does. One with NaN or negative block scales has no right output."""
    weights = [Packed(one.codes, one.scales, _usable(one.global_scale), _usable(one.input_scale)) for one in weights]
    inputs = make_inputs(ROWS, weights[0].shape[1], seed, weights[0].codes.device)
    given, expected = expect(weights, inputs, kernel.scheme, torch.float32)
    run = KernelRun(torch.full_like(expected.products, math.nan), expected, set())
    for index, (weight, x, kept) in enumerate(zip(weights, given.unbind(), run.outputs.unbind(), strict=True)):
        try:
            output = call(call(kernel.prepare, weight), x)
        except CaseAborted as aborted:
            if not aborted.result.skipped:
                raise aborted.__cause__ or aborted from None
            run.declined.add(index)
            continue
        if not misshapen(output, kept.shape, x.device):
            kept.copy_(output)  # a kernel may write its next output to the same memory
    return run


def error_metrics(runs: Sequence[KernelRun]) -> torch.Tensor:
    """For each weight, all of one shape: relative error, gain, worst row's error, cosine, MSE, the output's amax and
    the share of the tolerance used. They are worked out for all at once, since torch calls are what a run costs.
    """
    outputs, expectations, _ = zip(*runs, strict=True)
    expected = Expectation.joined(expectations)
    output, exact = torch.cat(outputs).double(), expected.exact  # [B, ROWS, N]
    by_row = torch.linalg.vector_norm(torch.stack([output - exact, output, exact]), dim=-1)  # [3, B, ROWS]
    by_row[1:].add_(TINY)
    totals = torch.linalg.vector_norm(by_row, dim=-1)
    error, growth, _ = totals / totals[2]
    gain = (1 + growth.square() - error.square()) / 2  # by the law of cosines
    columns = [
        error,
        gain,
        (by_row[0] / by_row[2]).amax(-1),
        gain / growth,
        totals[0].square() / exact[0].numel(),
        output.abs().amax((1, 2)),
        expected.errors(output).amax(-1),
    ]
    return torch.stack(columns, dim=-1).float()


def _usable(scale: float | None) -> float:
    return scale if scale is not None and USABLE_SCALES[0] <= scale <= USABLE_SCALES[1] else FALLBACK_SCALE


Indexed = tuple[int, Packed]  # a matrix's index, and its weight or one row batch of that
Scales = Mapping[int, tuple[float, float | None]]  # by the index of each NVFP4 matrix, its global and input scale


class KernelCheck:
    """Takes matrices as they are loaded, and computes the error metrics of many at a time."""

    def __init__(self, kernel: LinearKernel, job: LayerJob, settings: ProjectionSettings, scales: Scales) -> None:
        self.sample = kernel_sample(job, settings, scales)  # the matrices to add
        self._kernel, self._job, self._settings = kernel, job, settings
        self._pending: dict[tuple[int, int], list[tuple[list[int | None], KernelRun]]] = defaultdict(list)
        self._indices: list[int | None] = []  # for each row of the metrics; None if the kernel declined it
        self._metrics: list[torch.Tensor] = []

    def add(self, weights: Iterable[Indexed]) -> None:
        """A shape that the kernel refuses is left out."""
        alike: dict[tuple[int, int], list[Indexed]] = defaultdict(list)
        for index, weight in weights:
            rows, columns = self._job.matrices[index].weight.shape
            if not any(map(self._kernel.refusal, {(rows, columns), weight.shape})):
                alike[weight.shape].append((index, weight))
        for shape, found in alike.items():
            size = max(1, PENDING_ROWS // max(shape))  # so many columns bound the inputs too
            for start in range(0, len(found), size):
                self._run(found[start : start + size])
        if self._pending and not alike:  # there is time to spare, and at the end the reader would stand idle
            self._reduce(next(iter(self._pending)))

    def results(self) -> dict[int, KernelMeasurement]:
        """Each matrix's, from its worst row batch. Only this waits for the device."""
        for shape in list(self._pending):
            self._reduce(shape)
        rows = torch.cat(self._metrics).tolist() if self._metrics else []
        found = ((at, KernelMeasurement(*row)) for at, row in zip(self._indices, rows, strict=True) if at is not None)
        return dict(sorted(found, key=lambda pair: nan_as_worst(pair[1].allowance_used)))

    def _run(self, group: list[Indexed]) -> None:
        weights = [weight for _, weight in group]
        shape = weights[0].shape
        waiting = sum(len(indices) for indices, _ in self._pending[shape])
        if waiting and (waiting + len(group)) * shape[0] > PENDING_ROWS:
            self._reduce(shape)
        run = run_kernel(self._kernel, weights, self._settings.seed)
        indices = [None if at in run.declined else index for at, (index, _) in enumerate(group)]
        self._pending[shape].append((indices, run))

    def _reduce(self, shape: tuple[int, int]) -> None:
        groups, runs = zip(*self._pending.pop(shape), strict=True)
        self._indices += [index for indices in groups for index in indices]
        self._metrics.append(error_metrics(runs))


def kernel_sample(job: LayerJob, settings: ProjectionSettings, scales: Scales) -> set[int]:
    """Indices of matrices: every dense NVFP4 projection, the experts with extreme scales, and more by the seed."""
    experts = {index: job.matrices[index].role.expert for index in scales}
    numbers = sorted({expert for expert in experts.values() if expert is not None})
    if settings.kernel_experts == "all" or len(numbers) <= settings.kernel_experts:
        return set(experts)
    random.Random(f"{settings.seed} {job.module}").shuffle(numbers)
    chosen = list(dict.fromkeys([*_extremes(job, scales), *numbers]))[: settings.kernel_experts]
    return {index for index, expert in experts.items() if expert is None or expert in chosen}


def _extremes(job: LayerJob, scales: Scales) -> list[int]:
    """For each projection of the experts, those with its least and greatest global scale, then input scale."""
    groups = defaultdict(list)
    for kind in range(2):
        for index, both in scales.items():
            role = job.matrices[index].role
            if role.expert is not None and (scale := both[kind]) is not None:
                groups[kind, role.part].append((scale, role.expert))
    return [pick(group)[1] for group in groups.values() for pick in (min, max)]
