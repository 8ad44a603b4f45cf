"""Wrong kernels that the kernel stages must catch, and right ones that they must pass. Each runs the real suite."""

import functools
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import torch

from layerproof.backends import flex as flex_backend
from layerproof.backends.attention import AttentionKernel
from layerproof.backends.linear import LinearKernel
from layerproof.backends.mla import MlaKernel
from layerproof.backends.refs import built_in
from layerproof.core.errors import CannotRunError
from layerproof.core.findings import Rule
from layerproof.core.stages import Stage
from layerproof.device.lease import lease
from layerproof.device.worker import Worker
from layerproof.pipeline.skipping import package_of
from layerproof.selftest.kernels import attention, flex, linear, mla, mla_fp8, mla_sparse
from layerproof.selftest.result import SelftestResult
from layerproof.settings import Settings
from layerproof.settings.sections import KernelSettings
from layerproof.stages.attention import MaxLengthSearch
from layerproof.stages.context import Context
from layerproof.stages.kernels.case import Suite
from layerproof.stages.kernels.runner import KERNEL_HUNG, SuiteRun

# MLA comes last, since its crashes cost the worker all that it has compiled.
FIXTURES = {
    Stage.ATTENTION: attention.FIXTURES,
    Stage.FLEX: flex.FIXTURES,
    Stage.LINEAR: linear.FIXTURES,
    Stage.MLA: [*mla_fp8.FIXTURES, *mla_sparse.FIXTURES, *mla.FIXTURES],
}
REPEATS = 100  # the planted races strike at the hundredth call
HANG_TIMEOUT_SECONDS = 5.0  # for the fixture that is known to hang


def kernel_results(settings: Settings, areas: Collection[str] = tuple(FIXTURES)) -> Iterator[SelftestResult]:
    """The kernels that the settings choose come first in each area, as healthy controls."""
    afresh = settings.kernels.model_copy(update={"reuse": False, "repeats": min(settings.kernels.repeats, REPEATS)})
    settings = settings.model_copy(update={"kernels": afresh})
    for stage in (stage for stage in FIXTURES if stage in areas):
        with lease(settings.device) as worker:
            yield from _stage_results(stage, worker, settings)


def _stage_results(stage: Stage, worker: Worker, settings: Settings) -> Iterator[SelftestResult]:
    suites = [
        replace(suite, cases=[case for case in suite.cases if not isinstance(case, MaxLengthSearch)])
        for suite in package_of(stage).suites(Context(settings), worker.device.is_cuda)
    ]
    for suite in suites:
        yield _run_to_first_fault(worker, suite, settings.kernels, None)
    for fixture in FIXTURES[stage]:
        if fixture.gpu_only and not worker.device.is_cuda:
            yield SelftestResult(stage, fixture.name, planted=True, ok=None, detail="needs a GPU")
            continue
        limits = settings.kernels
        if fixture.caught_by is KERNEL_HUNG:
            limits = limits.model_copy(update={"timeout_seconds": HANG_TIMEOUT_SECONDS})
        cases = [case for case in suites[0].cases if case.name.startswith(fixture.prefix)]
        suite = replace(suites[0], load=functools.partial(_load, stage), ref=fixture.name, cases=cases)
        yield _run_to_first_fault(worker, suite, limits, fixture.caught_by)


def _run_to_first_fault(
    worker: Worker, suite: Suite, settings: KernelSettings, expected: Rule | None
) -> SelftestResult:
    planted = expected is not None
    try:
        suite_run = SuiteRun(worker, suite, settings)
    except CannotRunError as error:
        return SelftestResult(suite.stage, suite.ref, planted, None, str(error))
    finish = functools.partial(SelftestResult, suite.stage, suite_run.identity.name, planted)
    errors, skipped = [], []
    for run in suite_run:
        result = run.result
        if run.unfinished:
            return finish(None, run.unfinished)
        if result.failed or (expected and result.rule):
            caught = expected is not None and result.rule == expected.name
            return finish(caught, f"{result.rule} in {run.case}" + ("" if caught else f": {result.detail}"))
        if result.skipped:
            skipped.append(f"{run.case} did not run: {result.skipped}")
        else:
            errors.append(result.badness)
    if skipped and (planted or not errors):  # the case that would have caught it may be among them
        return finish(None, skipped[0])
    return finish(not planted, f"passed {len(errors)} cases with at most {max(errors):.0%} of the tolerance")


def _load(stage: Stage, name: str, device: torch.device) -> Any:
    """In the worker."""
    code, identity = next(fixture.code for fixture in FIXTURES[stage] if fixture.name == name), built_in(name)
    match stage:
        case Stage.ATTENTION:
            return AttentionKernel(identity, code)
        case Stage.FLEX:
            return replace(flex_backend.load_flex_kernel(flex_backend.NAME, device), identity=identity, attend=code)
        case Stage.LINEAR:
            return LinearKernel(identity, code.SCHEME, repeatable=True, code=code)
        case _:
            return MlaKernel(identity, repeatable=True, code=code)
