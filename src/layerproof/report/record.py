"""The one record of a run. The terminal, the files and the Prefect artifacts all render it."""

from datetime import UTC, datetime
from typing import Literal

from pydantic import Field, JsonValue, SerializeAsAny

from layerproof.core.findings import Finding, NotChecked, Overruling, Severity
from layerproof.core.identity import KernelIdentity, ModelIdentity
from layerproof.core.records import NON_FINITE, Metrics, Record, Text, Tree
from layerproof.core.stages import Stage
from layerproof.report.details import Advice, GeneratedText, KernelCase, LayerDrift, ProjectionRow
from layerproof.report.repairs import RepairRecord

Status = Literal["passed", "failed", "skipped", "error"]
Verdict = Literal["pass", "fail", "incomplete"]
ChangeKind = Literal["new", "worse", "better", "gone", "changed", "not compared"]

EXIT_CODES: dict[Verdict, int] = {"pass": 0, "fail": 1, "incomplete": 3}
EXIT_MISUSE = 2


class Outcome(Record):
    """What a check returns."""

    findings: list[Finding] = []
    not_checked: list[NotChecked] = []
    metrics: SerializeAsAny[Metrics] = Metrics()
    unfinished: Text | None = None  # why a part that applies could not be done
    overrules: list[Overruling] = []
    kernels: dict[str, KernelIdentity] = {}  # by what each was used for
    projections: list[ProjectionRow] = []
    kernel_cases: list[KernelCase] = []
    texts: list[GeneratedText] = []
    drift: list[LayerDrift] = []
    advice: Advice | None = None


class StageSummary(Record):
    name: Stage
    status: Status
    reason: Text | None = None
    """Why it was skipped or could not finish."""
    seconds: float = 0.0
    metrics: Tree = {}


class StageResult(Record):
    summary: StageSummary
    outcome: Outcome


class Environment(Record):
    device: str = ""
    driver: str = ""
    versions: dict[str, str] = {}
    kernels: dict[str, KernelIdentity] = {}
    """By what each was used for."""


class Change(Record):
    kind: ChangeKind
    what: Text
    detail: Text


class Changes(Record):
    """How a run differs from an earlier one, in what both checked."""

    run: str
    """The earlier run's name."""
    finished_at: datetime
    """When the earlier run finished."""
    items: list[Change]


class Report(Record):
    """The verdict of one run of layerproof, and what it rests on. Later releases may add keys."""

    schema_version: Literal[1] = 1
    verdict: Verdict
    run: str = ""
    """The name that it is kept under, which `layerproof diff` takes."""
    model: ModelIdentity
    source: ModelIdentity | None = None
    finished_at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    seconds: float = 0.0
    environment: Environment
    stages: list[StageSummary]
    findings: list[Finding]
    not_checked: list[NotChecked]
    changes: Changes | None = None
    """Since the model's last passing run; null if there was none."""
    settings: Tree = {}
    projection_count: int = 0
    """How many rows projections.csv has."""
    projections: list[ProjectionRow] = []
    """Worst first: the worst overall, and of each layer and projection the worst expert by each measure."""
    all_projections: list[ProjectionRow] = Field(default=[], exclude=True)  # stored in projections.csv
    kernel_cases: list[KernelCase] = []
    texts: list[GeneratedText] = []
    drift: list[LayerDrift] = []
    advice: Advice | None = None
    """Null unless the quality of quantised weights was measured against a source."""
    repair: RepairRecord | None = None
    """What `repair` changed and left, in the report of the copy that it wrote."""

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict]

    @property
    def unfinished(self) -> list[StageSummary]:
        """The stages that apply but were not done in full, whether or not they also found an error."""
        return [stage for stage in self.stages if stage.status != "skipped" and stage.reason is not None]

    def count(self, severity: Severity) -> int:
        return sum(finding.severity == severity for finding in self.findings)

    def stage(self, name: Stage) -> StageSummary | None:
        return next((stage for stage in self.stages if stage.name == name), None)

    def metrics(self, stage: Stage) -> dict[str, JsonValue]:
        summary = self.stage(stage)
        return summary.metrics if summary else {}

    def metric(self, stage: Stage, key: str) -> float | None:
        """None unless the stage measured it and it is a number."""
        value = self.metrics(stage).get(key)
        if isinstance(value, int | float) or (isinstance(value, str) and value in NON_FINITE):
            return float(value)
        return None
