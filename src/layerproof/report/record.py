"""The one record of a run. The terminal, the files and the Prefect artifacts all render it."""

from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel, Field, JsonValue

from layerproof.report.details import GeneratedText, KernelCase, KernelIdentity, LayerDrift, ProjectionRow
from layerproof.report.findings import Finding, NotChecked, Severity
from layerproof.stages import Stage

Status = Literal["passed", "failed", "skipped", "error"]
Verdict = Literal["pass", "fail", "incomplete"]

EXIT_CODES: dict[Verdict, int] = {"pass": 0, "fail": 1, "incomplete": 3}
EXIT_MISUSE = 2


class Outcome(BaseModel):
    """What a check returns."""

    findings: list[Finding] = []
    not_checked: list[NotChecked] = []
    metrics: dict[str, JsonValue] = {}
    unfinished: str | None = None  # why a part that applies could not be done
    kernels: dict[str, KernelIdentity] = {}  # by what each was used for
    projections: list[ProjectionRow] = []
    kernel_cases: list[KernelCase] = []
    texts: list[GeneratedText] = []
    drift: list[LayerDrift] = []


class StageSummary(BaseModel):
    name: Stage
    status: Status
    reason: str | None = None
    seconds: float = 0.0
    metrics: dict[str, JsonValue] = {}


class StageResult(BaseModel):
    summary: StageSummary
    outcome: Outcome


class ModelIdentity(BaseModel, frozen=True):
    id: str = ""  # a hub repo or an absolute path; empty when only kernels were checked
    revision: str = ""  # the hub's commit
    fingerprint: str = ""  # a digest of the weights and configs; empty when the weights were not read


class Environment(BaseModel):
    device: str = ""
    driver: str = ""
    versions: dict[str, str] = {}
    kernels: dict[str, KernelIdentity] = {}


class Report(BaseModel):
    schema_version: Literal[1] = 1
    verdict: Verdict
    model: ModelIdentity
    source: ModelIdentity | None = None
    finished_at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    seconds: float = 0.0
    environment: Environment
    settings: dict[str, JsonValue] = {}
    stages: list[StageSummary]
    findings: list[Finding]
    not_checked: list[NotChecked]
    projections: list[ProjectionRow] = []  # of each layer and projection, the worst expert
    all_projections: list[ProjectionRow] = Field(default=[], exclude=True)  # stored in projections.csv
    kernel_cases: list[KernelCase] = []
    texts: list[GeneratedText] = []
    drift: list[LayerDrift] = []

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict]

    def count(self, severity: Severity) -> int:
        return sum(finding.severity == severity for finding in self.findings)
