"""A fault that can be planted, and what must then be found."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from layerproof.core.catalogue import catalogue
from layerproof.core.findings import Finding, Rule, Severity
from layerproof.selftest.fixture import Fixture
from layerproof.settings import Settings
from layerproof.settings.targets import Target

# Damages a fixture. Returns the tensor, module or file that the finding must name, or "" if it is all of them.
Plant = Callable[[Fixture], str]


@dataclass(frozen=True)
class PlantedFault:
    plant: Plant
    rule: Rule
    severity: Severity
    target: str | None
    with_source: bool = False

    @property
    def area(self) -> str:
        return self.plant.__module__.rpartition(".")[2]

    @property
    def name(self) -> str:
        return self.plant.__name__.replace("_", " ")

    @property
    def needs_source(self) -> bool:
        return self.with_source or self.area == "source"

    def plant_in(self, fixture: Fixture) -> str:
        """Leaves the damaged checkpoint in the fixture's folder. Raises NoSiteError if it has no place for it."""
        culprit = self.plant(fixture)
        if not fixture.is_written:
            fixture.write()
        return culprit

    def settings(self, base: Settings, source: Path) -> Settings:
        """Only the faults that need a source get one: the rest must be found from the files alone."""
        return Settings(
            device=base.device,
            kernels=base.kernels,
            source=str(source) if self.needs_source else None,
            targets=[Target.model_validate(self.target)] if self.target else [],
        )

    def miss(self, culprit: str, findings: Sequence[Finding]) -> str | None:
        """How `findings` fall short; None if the fault was caught."""
        errors = sorted({finding.rule for finding in findings if finding.severity == "error"})
        if errors and self.severity != "error":
            return f"failed by {', '.join(errors)}, where a {self.severity} is due"
        hits = [finding for finding in findings if (finding.rule, finding.severity) == (self.rule.name, self.severity)]
        if not hits:
            found = ", ".join(f"{finding.rule} ({finding.severity})" for finding in findings) or "nothing"
            return f"expected {self.rule.name}, found {found}"
        named = [name for finding in hits for name in finding.tensors]
        if culprit and not any(f"{name}.".startswith(f"{culprit}.") for name in named):
            return f"{self.rule.name} does not name {culprit}"
        return None


def fault(
    rule: str, severity: Severity = "error", *, target: str | None = None, with_source: bool = False
) -> Callable[[Plant], PlantedFault]:
    """Declares a planted fault. The function gives its name, and the function's module its area."""
    return lambda plant: PlantedFault(plant, catalogue()[rule], severity, target, with_source)
