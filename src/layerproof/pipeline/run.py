"""One run: which stages it has, running one of them, and its report. The flows and the plain commands both use it."""

import platform
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from layerproof import __version__
from layerproof.core import progress, timing
from layerproof.core.errors import LayerproofError, is_for_the_caller, reason_for
from layerproof.core.findings import NotChecked
from layerproof.core.identity import ModelIdentity
from layerproof.core.stages import Stage, Work
from layerproof.pipeline.duplicates import duplicates_as_info
from layerproof.pipeline.preflight import require_engine
from layerproof.pipeline.results import Results, conclude, skipped, unfinished
from layerproof.pipeline.skipping import ask_if_it_streams, package_of, result_without_running, wanted_stages
from layerproof.pipeline.warm_up import warm_up_gpu
from layerproof.report.assembly import assemble
from layerproof.report.files import remove_report, require_writable
from layerproof.report.record import Environment, Outcome, Report
from layerproof.settings import Settings
from layerproof.sources import locate, require_unchanged
from layerproof.sources.protocol import ChangedError
from layerproof.stages.context import Context, StageFunction
from layerproof.stages.engine.duplicates import merged_with_loader
from layerproof.stages.structure.tensors.source_tensors import WRONG_SOURCE
from layerproof.store.cache import library_versions
from layerproof.store.digests import identity


class Run:
    """`offered` are the stages that this command or flow has. The settings choose among them."""

    def __init__(self, offered: Sequence[Stage], settings: Settings, model: str | None = None) -> None:
        """Refuses an `--out` or a device that cannot be used, before any work. Removes an earlier report."""
        remove_report(settings.out)
        require_writable(settings.out)
        self.settings, self.model = settings, model
        self.stages = [stage for stage in offered if stage in wanted_stages(settings)]
        if Stage.ENGINE in self.stages:
            require_engine(settings)
        self._offered = offered
        self._started = timing.command_started.get() or time.monotonic()
        self._environment = _environment(settings.device if any(stage.uses_device for stage in self.stages) else None)

    def stage(
        self, stage: Stage, earlier: Results, function: StageFunction | None = None, *, will_retry: bool = False
    ) -> Results:
        """Runs or skips one stage. `function` stands in for the `run` of the stage's package.

        Only misuse is raised from here, and a transient fault if the caller `will_retry`.
        """
        if stage is Stage.SHARD:
            earlier = ask_if_it_streams(earlier)
        if result := result_without_running(stage, earlier):
            return earlier.then(result)
        request = earlier.context.request
        first_without_downloads = Stage.FETCH if request and request.is_local else Stage.STRUCTURE
        if stage is first_without_downloads and Stage.PROJECTIONS in self.stages:
            warm_up_gpu(self.settings)
        started = time.monotonic() - timing.seconds_waited()
        context: Context | None
        try:
            outcome, context = (function or package_of(stage).run)(earlier.context)
        except (Exception, SystemExit) as error:  # or some library would choose the command's exit code
            if is_for_the_caller(error, will_retry=will_retry):
                raise
            outcome = Outcome(unfinished=reason_for(error))
            context = None if stage.work is Work.FILES else earlier.context  # a broken check takes nothing away
        seconds = time.monotonic() - timing.seconds_waited() - started
        return earlier.then(conclude(stage, self.settings, outcome, seconds), context)

    def in_order(self, context: Context) -> Results:
        """Runs the stages one after another, in this thread."""
        results = Results(context)
        for stage in self.stages:
            results = self.stage(stage, results)
        return results

    def report(self, results: Results, not_checked: Sequence[NotChecked] = ()) -> Report:
        """`not_checked` is what this kind of run never checks."""
        results = self._without_a_wrong_source(results)
        left_out = [skipped(s, "left out by --stages or the config") for s in self._offered if s not in self.stages]
        model, source = self._identities(results.context)
        results, unconfirmed = self._unless_changed(results)
        report = assemble(
            [*(results.stages[stage] for stage in self.stages), *left_out],
            model=model,
            source=source,
            environment=self._environment,
            settings=self.settings.model_dump(mode="json"),
            seconds=time.monotonic() - self._started,
        )
        report.findings = merged_with_loader(duplicates_as_info(report.findings))
        report.not_checked += [*not_checked, *unconfirmed]
        if (request := results.context.request) and request.base_model:
            report.not_checked = _naming_base_model(report.not_checked, request.base_model)
        return report

    def _unless_changed(self, results: Results) -> tuple[Results, list[NotChecked]]:
        """Nothing stands of a run whose files were replaced under it: it may have read some of each upload."""
        try:
            if request := results.context.request:
                require_unchanged(request.model, request.source)
        except ChangedError as error:
            first, *others = self.stages
            void = {stage: skipped(stage, "the files changed during the run") for stage in others}
            return Results(results.context, {first: unfinished(first, self.settings, str(error)), **void}), []
        except LayerproofError as error:
            return results, [NotChecked(what="whether the files changed after they were read", why=str(error))]
        return results, []

    def _without_a_wrong_source(self, results: Results) -> Results:
        """If the values show the source to be another model, what structure made of the differences is withdrawn."""
        projections = results.stages.get(Stage.PROJECTIONS)
        if not projections or all(finding.rule != WRONG_SOURCE.name for finding in projections.outcome.findings):
            return results
        again = self.stage(Stage.STRUCTURE, Results(replace(results.context, source=None)))
        return results if again.stages[Stage.STRUCTURE].summary.status == "error" else results.joined(again)

    def _identities(self, context: Context) -> tuple[ModelIdentity, ModelIdentity | None]:
        """Of the model and its source, as far as the run came to know them."""
        if context.checkpoint is not None:
            return identity(context.checkpoint), identity(context.source) if context.source else None
        if (request := context.request) is not None:
            return request.model.identity, request.source.identity if request.source else None
        return ModelIdentity(id=locate(self.model, self.settings.revision).id if self.model else ""), None


def _naming_base_model(not_checked: list[NotChecked], repo: str) -> list[NotChecked]:
    """Wherever a source is asked for, says which one the model card names."""
    ask = "give --source"
    if not any(ask in entry.why for entry in not_checked):
        not_checked = [*not_checked, NotChecked(what="the differences from the source", why=ask)]
    named = f"{ask} auto for {repo}, the model card's base_model"
    return [entry.model_copy(update={"why": entry.why.replace(ask, named)}) for entry in not_checked]


@contextmanager
def run_scope(*, keep_warm: bool = True) -> Iterator[None]:
    """Wrap a run that uses devices in this. However it ends, its threads and worker processes stop, and no others."""
    from layerproof.device.lease import own_workers  # imports torch

    with own_workers(keep_warm=keep_warm), progress.cancel_on_exit():
        yield


def _environment(device: str | None) -> Environment:
    """`device` is the `--device` choice, or None for a run that uses none."""
    versions = {"layerproof": __version__, "python": platform.python_version(), **library_versions()}
    if device is None:
        return Environment(versions=versions)
    from layerproof.device.inventory import devices  # imports torch
    from layerproof.io.ring import warn_if_no_ring

    found = devices(device)
    if found[0].is_cuda:
        warn_if_no_ring()
    models = ", ".join(dict.fromkeys(each.model for each in found))
    return Environment(device=models, driver=found[0].driver, versions=versions)
