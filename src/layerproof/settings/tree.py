"""The root of the settings, which is also the flows' parameter."""

import re
from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import Field, field_validator

from layerproof.core.catalogue import catalogue
from layerproof.core.errors import suggest
from layerproof.core.findings import Finding, Severity
from layerproof.core.stages import Stage
from layerproof.settings.fields import AnyCase, CommaSeparated, Gigabytes, LocalPath, PathAsText, Section
from layerproof.settings.sections import (
    EngineSettings,
    FlowSettings,
    GenerationSettings,
    KernelSettings,
    ProjectionSettings,
    QualitySettings,
    ServingSettings,
    StorageSettings,
)
from layerproof.settings.targets import Target


class Settings(Section):
    source: Annotated[str | None, PathAsText] = None
    """The model that the checkpoint was quantised from. `auto` is the `base_model` of its model card."""
    revision: str | None = None
    """The branch, tag or commit of a hub model."""
    stages: Annotated[list[Annotated[Stage, AnyCase]], Field(min_length=1), CommaSeparated] = list(Stage)
    """The stages to run. Those that make their inputs are added."""
    device: Annotated[str, AnyCase] = "auto"
    """`auto`, `cpu`, `cuda` (every free GPU) or `cuda:N`."""
    targets: Annotated[list[Target], CommaSeparated] = []
    """Where it will be served, as ENGINE:GPU[:tpN][:ep]. With none, what silently breaks any target is an error."""
    max_vram_gb: Annotated[Gigabytes, Field(gt=0)] | None = None
    """The most GPU memory that the streamed model and the attention ladder may use."""
    keep_going: bool = False
    """Run generation, quality and serving even after errors upstream."""
    trust_remote_code: bool = False
    """Let code that comes with the checkpoint run."""
    out: LocalPath | None = None
    """A folder for the report's files, besides the copy kept under LAYERPROOF_HOME."""
    rules: dict[Annotated[str, AnyCase], Annotated[Severity | Literal["ignore"], AnyCase]] = {}
    """Another severity, or `ignore`, by rule name."""

    engine: EngineSettings = EngineSettings()
    storage: StorageSettings = StorageSettings()
    projections: ProjectionSettings = ProjectionSettings()
    kernels: KernelSettings = KernelSettings()
    generation: GenerationSettings = GenerationSettings()
    quality: QualitySettings = QualitySettings()
    serving: ServingSettings = ServingSettings()
    flow: FlowSettings = FlowSettings()

    def severity_of(self, rule: str, usual: Severity) -> Severity | Literal["ignore"]:
        return self.rules.get(rule, usual)

    def graded(self, findings: Iterable[Finding]) -> list[Finding]:
        """With the severities that `rules` gives them, and without those that it ignores."""
        grades = ((finding, self.severity_of(finding.rule, finding.severity)) for finding in findings)
        return [finding.model_copy(update={"severity": grade}) for finding, grade in grades if grade != "ignore"]

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
            raise ValueError(f"'{device}' is not auto, cpu, cuda or cuda:N")
        return device

    @field_validator("rules")
    @classmethod
    def _known_rules(cls, rules: dict[str, str]) -> dict[str, str]:
        for name in rules:
            if name not in catalogue():
                raise ValueError(f"unknown rule '{name}'. {suggest(name, catalogue())}")
        return rules
