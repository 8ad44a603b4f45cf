"""A run without Prefect: its stages in turn, then its report. Imports torch only if it is given a device."""

import time
from collections.abc import Callable, Iterable

from layerproof.checks.environment import describe_environment
from layerproof.checks.stage import run_stage, skipped
from layerproof.report.assembly import assemble
from layerproof.report.files import require_writable
from layerproof.report.findings import NotChecked
from layerproof.report.record import ModelIdentity, Outcome, Report, StageResult
from layerproof.settings import Settings
from layerproof.stages import Stage

LEFT_TO_CHECK = NotChecked(what="block scales and the values of all weights", why="run `layerproof check`")
LEFT_TO_VALIDATE = NotChecked(what="the kernel stages, generation and quality", why="run `layerproof validate`")


class Run:
    def __init__(self, settings: Settings, device: str | None) -> None:
        """Refuses an `--out` or a device that cannot be used, before any work."""
        require_writable(settings.out)
        self._settings = settings
        self._started = time.monotonic()
        self._environment = describe_environment(device)
        self._results: list[StageResult] = []

    def stage(self, stage: Stage, check: Callable[[], Outcome]) -> None:
        self._results.append(run_stage(stage, self._settings, check))

    def skip(self, stage: Stage, reason: str) -> None:
        self._results.append(skipped(stage, reason))

    def report(
        self, model: ModelIdentity, source: ModelIdentity | None = None, *, gaps: Iterable[NotChecked] = ()
    ) -> Report:
        """`gaps` are what this kind of run never checks."""
        report = assemble(
            self._results,
            model=model,
            source=source,
            environment=self._environment,
            settings=self._settings.model_dump(mode="json"),
            seconds=time.monotonic() - self._started,
        )
        report.not_checked += gaps
        return report
