"""The projections stage: plan the layers, measure each on a device, then judge all the measurements together.

`plan` finds the recipe (`recipes/`) and makes a `job` of each layer. `runner` takes a job's `measurements` from the
cache, or has a device's worker make them (`measure/`). `verdict` applies the `rules/` to them, on the host.
"""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace

from layerproof.checkpoint.description import Checkpoint
from layerproof.core import progress
from layerproof.core.errors import TransientError
from layerproof.core.gil import switching_threads_often
from layerproof.device.inventory import devices
from layerproof.report.record import Outcome
from layerproof.settings import Settings
from layerproof.stages.context import Context
from layerproof.stages.projections.job import LayerJob
from layerproof.stages.projections.measurements import LayerResult
from layerproof.stages.projections.plan import plan_layers
from layerproof.stages.projections.runner import measure_or_explain
from layerproof.stages.projections.verdict import judge
from layerproof.store.digests import with_all_digests

# Gives a result for every job, in order, however any of them ends.
MeasureLayers = Callable[[Sequence[LayerJob], Settings], list[LayerResult]]


def layers_at_once(settings: Settings) -> int:
    """One more than there are devices, so that the next layer is made ready while the last is measured."""
    return len(devices(settings.device)) + 1


def measure_in_threads(jobs: Sequence[LayerJob], settings: Settings) -> list[LayerResult]:
    threads = ThreadPoolExecutor(layers_at_once(settings))
    try:
        with switching_threads_often(), progress.track("projections", len(jobs)) as advance:
            futures = [threads.submit(copy_context().run, measure_or_explain, job, settings) for job in jobs]
            results = []
            for future in futures:
                results.append(future.result())
                advance(1)
            return results
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def run(context: Context, measure_layers: MeasureLayers = measure_in_threads) -> tuple[Outcome, Context]:
    """Reads the shards if there are any, and else the original files. Hands both models on with their digests."""
    checkpoint, source, settings = context.checkpoint, context.source, context.settings
    assert checkpoint is not None
    plan = plan_layers(context.shards or checkpoint, source, settings, context.matching)
    by_module = {result.module: result for result in context.measured if not result.unfinished}
    left = [job for job in plan.jobs if job.module not in by_module]
    by_module |= {result.module: result for result in measure_layers(left, settings)}
    results = [by_module[job.module] for job in plan.jobs]
    checkpoint = checkpoint.with_digests({result.module: result.digest for result in results if result.digest})
    source = source and _hashed(source, results)
    return judge(plan, results, settings), replace(context, checkpoint=checkpoint, source=source)


def _hashed(source: Checkpoint, results: Sequence[LayerResult]) -> Checkpoint:
    """The layers have hashed most of the source's modules. The others are read here."""
    source = source.with_digests(dict(pair for result in results for pair in result.source_digests.items()))
    with contextlib.suppress(TransientError):  # the findings stand without a fingerprint
        return with_all_digests(source)
    return source
