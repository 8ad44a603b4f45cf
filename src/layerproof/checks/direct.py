"""`fetch`, `structure` and `projections` on the original files, in this process and without Prefect."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from layerproof import progress
from layerproof.checkpoint.content import identity
from layerproof.checks.fetch import Subject, fetch, resolve
from layerproof.checks.projections import LayerJob, LayerResult, judge, measure_layer, plan_layers
from layerproof.checks.run import LEFT_TO_VALIDATE, Run
from layerproof.checks.stage import reason_for
from layerproof.checks.structure import check_structure
from layerproof.device.inventory import devices
from layerproof.device.lease import release_devices
from layerproof.errors import TransientError
from layerproof.report.history import keep
from layerproof.report.record import Outcome, Report
from layerproof.settings import Settings
from layerproof.stages import Stage


def check_and_keep(model: str, settings: Settings) -> tuple[Report, Path | None]:
    """The report, and the folder of its files."""
    try:
        report = check(model, settings)
    finally:
        release_devices()
    return report, keep(report, settings.out)


def check(model: str, settings: Settings) -> Report:
    """Leaves the device's process warm for the next call."""
    run = Run(settings, settings.device)
    request = resolve(model, settings)
    subject: Subject | None = None

    def bring() -> Outcome:
        nonlocal subject
        outcome, subject = fetch(request, settings)
        return outcome

    run.stage(Stage.FETCH, bring)
    if (here := subject) is None:
        for stage in (Stage.STRUCTURE, Stage.PROJECTIONS):
            run.skip(stage, "the files could not be fetched")
    else:
        run.stage(Stage.STRUCTURE, lambda: check_structure(here.checkpoint, settings))
        run.stage(Stage.PROJECTIONS, lambda: check_projections(here, settings))
    checked = identity(here.checkpoint) if here else request.model.identity
    return run.report(checked, request.source.identity if request.source else None, gaps=[LEFT_TO_VALIDATE])


def check_projections(subject: Subject, settings: Settings) -> Outcome:
    plan = plan_layers(subject.checkpoint, subject.source, settings)
    with progress.track("projections", len(plan.jobs)) as advance:

        def measure(job: LayerJob) -> LayerResult:
            try:
                return measure_layer(job, settings)
            except TransientError as error:
                return LayerResult(module=job.module, unfinished=reason_for(error))
            finally:
                advance(1)

        # One thread more than devices, so that the next layer is hashed while the last is measured.
        threads = ThreadPoolExecutor(len(devices(settings.device)) + 1)
        try:
            return judge(plan, list(threads.map(measure, plan.jobs)), settings)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
