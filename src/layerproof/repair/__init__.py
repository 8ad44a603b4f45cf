"""`repair`: writes a mended copy of a checkpoint, and checks it.

The copy starts as a draft that only points at the original's bytes. Repairs edit the draft, and the checks run on it
as on any checkpoint, so faults that hide each other are mended before anything is written. Only a fault beneath a
changed matrix shows later, in the check of the copy; then the shards that hold it are written again, and no others.
"""

import json
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from layerproof import __version__
from layerproof.checkpoint.description import Checkpoint
from layerproof.checkpoint.loader import start_loader
from layerproof.core.errors import CannotRunError, UsageError
from layerproof.core.findings import REPAIR_HINT, Finding
from layerproof.core.identity import ModelIdentity
from layerproof.core.paths import expanded
from layerproof.core.stages import CHECK_STAGES, Stage
from layerproof.pipeline.commands import LEFT_TO_VALIDATE
from layerproof.pipeline.preflight import require_kernels
from layerproof.pipeline.results import Results
from layerproof.pipeline.run import Run
from layerproof.repair.context import RepairContext
from layerproof.repair.copy.content import Content
from layerproof.repair.copy.draft import Draft
from layerproof.repair.copy.originals import original_files
from layerproof.repair.copy.writer import Staging, require_destination
from layerproof.repair.kinds.bf16 import require_modules
from layerproof.repair.planning import RepairPlan
from layerproof.repair.source_trust import SourceTrust
from layerproof.report.record import Outcome, Report
from layerproof.report.repairs import RepairRecord
from layerproof.settings import Settings
from layerproof.sources.protocol import Origin
from layerproof.stages import fetch, projections
from layerproof.stages.context import Context, Request
from layerproof.store.digests import identity, tensors_of, with_all_digests

RECORD = "layerproof-repairs.json"  # no loader reads it, and it is no part of the fingerprint
MAX_PASSES = 4  # over the copy. A matrix with every known fault takes three.


class RepairRun:
    """Making one fetches and measures the checkpoint, and plans its repair. Only `write` touches `to`."""

    def __init__(
        self,
        model: str,
        to: str | os.PathLike[str],
        settings: Settings,
        bf16: Sequence[str] = (),
        *,
        dry_run: bool = False,
    ) -> None:
        if not os.fspath(to):
            raise UsageError("--to is empty. Give it a new or empty folder.")
        if bf16 and settings.source is None:
            raise UsageError("--bf16 takes its modules from the model that was quantised. Give --source.")
        self._to = Path(os.path.realpath(expanded(to)))
        out = None if dry_run else settings.out  # a run removes the report that is there
        self._settings = settings = settings.model_copy(update={"stages": list(CHECK_STAGES), "out": out})
        # A model's own code is copied with it, and never run.
        request = fetch.resolve(model, settings.model_copy(update={"trust_remote_code": True}))
        self._require_paths([origin.folder for origin in (request.model, request.source) if origin and origin.folder])
        self._run = Run(CHECK_STAGES, settings)
        require_kernels(settings, CHECK_STAGES)
        start_loader()
        self._fetch_outcome, self._fetched = fetch.run(Context(settings, request))
        for finding in self._fetch_outcome.findings:  # the copy would pass, with nothing left to show it
            raise CannotRunError(f"{finding.message} {finding.hint}")
        original, source = self._fetched.checkpoint, self._fetched.source
        assert original is not None
        self._require_paths([each.folder for each in (original, source) if each])

        self._plan = RepairPlan()
        context = self._plan.settle(RepairContext(Draft(self._to, original_files(original)), settings, source, bf16))
        require_modules(context)
        with tempfile.TemporaryDirectory(prefix="layerproof-repair-") as scratch:
            trust, hashed = _measure(replace(self._fetched, checkpoint=context.draft.on_disk(Path(scratch, "scalars"))))
        assert hashed.checkpoint is not None
        self._original = _identity(original, hashed.checkpoint)
        self._source = identity(hashed.source) if hashed.source else None
        self._context = self._plan.settle(replace(context, measured=trust))

    @property
    def planned(self) -> RepairRecord:
        return self._record(self._context.findings)

    @property
    def unmeasured(self) -> str | None:
        """Why some weights could not be measured, if so."""
        return self._context.trust.outcome.unfinished

    def write(self) -> Report:
        """Writes the copy, and returns the report of its check."""
        context = self._context
        with Staging(self._to).held() as staging:
            for passes_left in reversed(range(MAX_PASSES)):
                written = staging.write(context.draft)
                report, trust = self._check(written)
                if not (report.findings and passes_left and trust):
                    break
                context = self._plan.settle(replace(context, draft=written, measured=trust, mended=frozenset()))
                if context.draft is written:
                    break
            report.repair = self._record(report.findings)
            if report.repair.changes:
                staging.write(Draft(self._to, {**written.contents, RECORD: _with_record(written, report.repair)}))
            staging.publish()
        report.findings = list(map(self._with_reason, report.findings))
        return report

    def _require_paths(self, inputs: list[Path]) -> None:
        require_destination(self._to, inputs)
        out = self._settings.out
        if out and (within := next((each for each in inputs if out.resolve().is_relative_to(each.resolve())), None)):
            raise UsageError(f"{out} lies within {within}, which is never changed. Give --out a folder elsewhere.")

    def _check(self, written: Draft) -> tuple[Report, SourceTrust | None]:
        """What `check` does, on files that do not have their names yet. Unchanged layers are only hashed."""
        assert self._fetched.request is not None
        copy, trust = written.on_disk(), None
        request = Request(Origin(id=copy.id, folder=self._to), self._fetched.request.source)
        sizes = {"files": len(written.sizes), "bytes": sum(written.sizes.values())}
        fetched = Outcome(metrics=self._fetch_outcome.metrics.model_copy(update=sizes))

        def measure(context: Context) -> tuple[Outcome, Context]:
            nonlocal trust
            trust, hashed = _measure(context)
            return trust.outcome, hashed

        functions = {Stage.FETCH: lambda context: (fetched, context), Stage.PROJECTIONS: measure}
        results = Results(replace(self._fetched, request=request, checkpoint=copy))
        for stage in self._run.stages:
            results = self._run.stage(stage, results, functions.get(stage))
        return self._run.report(results, [LEFT_TO_VALIDATE]), trust

    def _record(self, remaining: Sequence[Finding]) -> RepairRecord:
        return RepairRecord(
            version=__version__,
            original=self._original,
            source=self._source,
            targets=list(map(str, self._settings.targets)),
            changes=self._plan.changes,
            left=self._plan.left(remaining),
        )

    def _with_reason(self, finding: Finding) -> Finding:
        """The hint says why the fault is still there, in place of its offer to mend it."""
        if finding.severity == "info":
            return finding
        hint = finding.hint.partition(f" {REPAIR_HINT}")[0]
        return finding.model_copy(update={"hint": f"Not repaired. {self._plan.why_left(finding)} {hint}"})


def _measure(context: Context) -> tuple[SourceTrust, Context]:
    """Hands both models on with their digests."""
    assert context.checkpoint is not None
    outcome, hashed = projections.run(context)
    return SourceTrust(context.checkpoint, outcome, has_source=hashed.source is not None), hashed


def _identity(original: Checkpoint, measured: Checkpoint) -> ModelIdentity:
    """Measuring the draft has hashed every module that was not changed first. The others are read here."""
    tensors = {module: tensors_of(original, module) for module in original.modules}
    digests = {
        module: known
        for module, known in measured.digests.items()
        if set(tensors.get(module, ())) == set(tensors_of(measured, module))
    }
    return identity(with_all_digests(original.with_digests(digests)))


def _with_record(draft: Draft, record: RepairRecord) -> Content:
    """A copy that was repaired before keeps those records."""
    try:
        earlier = draft.json(RECORD).get("repairs")
    except ValueError:
        earlier = None
    repairs = [*(earlier if isinstance(earlier, list) else ()), record.model_dump(mode="json")]
    return Content.of(f"{json.dumps({'repairs': repairs}, indent=2)}\n".encode())
