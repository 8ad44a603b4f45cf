"""`fetch`, `structure` and `projections` on the original files, in this process and without Prefect."""

import time
from concurrent.futures import ThreadPoolExecutor

from layerproof import progress
from layerproof.checkpoint.content import identity
from layerproof.checks.environment import describe_environment
from layerproof.checks.fetch import Subject, fetch, resolve
from layerproof.checks.projections import LayerJob, LayerResult, judge, measure_layer, plan_layers
from layerproof.checks.stage import reason_for, run_stage, skipped
from layerproof.checks.structure import check_structure
from layerproof.device.inventory import devices
from layerproof.errors import TransientError
from layerproof.report.assembly import assemble
from layerproof.report.findings import NotChecked
from layerproof.report.record import ModelIdentity, Outcome, Report
from layerproof.settings import Settings
from layerproof.stages import Stage


def check(model: str, settings: Settings) -> Report:
    started = time.monotonic()
    environment = describe_environment(settings.device)
    request = resolve(model, settings)
    subject: Subject | None = None

    def bring() -> Outcome:
        nonlocal subject
        outcome, subject = fetch(request, settings)
        return outcome

    results = [run_stage(Stage.FETCH, settings, bring)]
    if (here := subject) is None:
        results += [skipped(stage, "the files could not be fetched") for stage in (Stage.STRUCTURE, Stage.PROJECTIONS)]
    else:
        results.append(run_stage(Stage.STRUCTURE, settings, lambda: check_structure(here.checkpoint, settings)))
        results.append(run_stage(Stage.PROJECTIONS, settings, lambda: check_projections(here, settings)))
    report = assemble(
        results,
        model=identity(here.checkpoint)
        if here
        else ModelIdentity(id=request.model.id, revision=request.model.revision),
        source=ModelIdentity(id=request.source.id, revision=request.source.revision) if request.source else None,
        environment=environment,
        settings=settings.model_dump(mode="json"),
        seconds=time.monotonic() - started,
    )
    report.not_checked.append(
        NotChecked(what="the kernel stages, generation and quality", why="run `layerproof validate`")
    )
    return report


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
