"""The rules that judge the measurements, on the host. A file of rules has one entry point, `check(evidence)`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from layerproof.core.findings import Finding, NotChecked, Rule, Severity
from layerproof.settings import Settings
from layerproof.stages.projections.job import Matrix
from layerproof.stages.projections.measurements import Measurement, Proved
from layerproof.stages.projections.plan import ProjectionsPlan

Measurements = Sequence[tuple[Matrix, Measurement]]


class Evidence(NamedTuple):
    plan: ProjectionsPlan
    measured: Measurements  # of every layer that finished
    settings: Settings
    proved: Mapping[str, Proved]  # by name


class TensorFault(NamedTuple):
    """One tensor that breaks a rule. Those of one rule and severity become one finding."""

    rule: Rule
    tensor: str
    detail: str  # this and the next three are as in Violation
    measured: float | None = None
    limit: float | None = None
    badness: float = 0.0
    severity: Severity | None = None  # the rule's own, unless given


CheckResults = Iterator[TensorFault | Finding | NotChecked]
