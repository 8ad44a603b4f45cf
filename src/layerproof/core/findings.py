"""A rule is a thing that can be wrong; a finding says where it is."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from pydantic import Field

from layerproof.core.records import Number, Record, Text
from layerproof.core.stages import Stage

Severity = Literal["error", "warning", "info"]
Blame = Literal["checkpoint", "kernel", "streaming", "environment", "engine"]

# A finding names this many tensors, worst first, and counts the rest.
NAMED_TENSORS = 10
REPAIR_HINT = "`layerproof repair` can mend it"


class Finding(Record, frozen=True):
    rule: str
    severity: Severity
    stage: Stage | None = None  # set when the stage that found it ends
    blame: Blame
    message: Text
    hint: Text
    count: int = 1
    tensors: list[Text] = []
    """The worst few of `count`, worst first."""
    other_tensors: list[str] = Field(default=[], exclude=True, repr=False)  # the rest, for the maps and the CSV
    # What it is about, more exactly than `tensors` says: a token, or a config's key with the value that is due.
    subjects: frozenset[str] = Field(default=frozenset(), exclude=True, repr=False)
    measured: Number | None = None
    limit: Number | None = None


class NotChecked(Record, frozen=True):
    """A check that did not run, and so is no pass. `why` also says what would enable it."""

    what: Text
    why: Text
    stage: Stage | None = None  # set when the report is assembled


class Overruling(Record, frozen=True):
    """A stage has seen for itself that what an earlier stage's rule suspects is no fault."""

    rule: str
    reason: str  # a sentence, which is added to the finding's message
    severities: tuple[Severity, ...] = ("error",)
    subjects: frozenset[str] | None = None  # those that it has seen, if not all

    def covers(self, finding: Finding) -> bool:
        if finding.rule != self.rule or finding.severity not in self.severities:
            return False
        return self.subjects is None or (bool(finding.subjects) and finding.subjects <= self.subjects)


@dataclass(frozen=True)
class Violation:
    """One tensor that breaks a rule. `detail` reads on from its name: "has 3 NaN block scales"."""

    tensor: str
    detail: str
    measured: float | None = None
    limit: float | None = None
    badness: float = 0.0  # the highest is named first
    subject: str | None = None  # one of the finding's `subjects`


@dataclass(frozen=True)
class Rule:
    name: str
    _: KW_ONLY
    severity: Severity = "error"
    blame: Blame = "checkpoint"
    summary: str  # what is wrong, in a line
    why: str  # what it does to serving
    hint: str  # how to mend it
    repair: str | None = None  # when `repair` can mend it, reading on from "can mend it"; empty for always

    @property
    def repair_hint(self) -> str:
        return "" if self.repair is None else f"{REPAIR_HINT} {self.repair}".rstrip() + "."

    def at(
        self,
        message: str,
        tensors: Sequence[str] = (),
        *,
        count: int | None = None,
        measured: float | None = None,
        limit: float | None = None,
        severity: Severity | None = None,
        hint: str | None = None,
        repairable: bool = True,
        subjects: Iterable[str] = (),
    ) -> Finding:
        """A finding in the caller's words. Give `tensors` worst first, and say if the rule's repair cannot serve."""
        return Finding(
            rule=self.name,
            severity=severity or self.severity,
            blame=self.blame,
            message=message,
            hint=f"{hint or self.hint} {self.repair_hint if repairable else ''}".rstrip(),
            count=count or len(tensors) or 1,
            tensors=list(tensors[:NAMED_TENSORS]),
            other_tensors=list(tensors[NAMED_TENSORS:]),
            subjects=frozenset(subjects),
            measured=measured,
            limit=limit,
        )

    def over(self, cases: Iterable[Violation], *, severity: Severity | None = None) -> list[Finding]:
        """One finding for however many cases, told by the worst; none if there are none."""
        ranked = sorted(cases, key=lambda case: case.badness, reverse=True)
        if not ranked:
            return []
        worst, others = ranked[0], len(ranked) - 1
        message = f"{worst.tensor} {worst.detail}."
        if others:
            message += f" {others:,} more {'has' if others == 1 else 'have'} the same kind of fault."
        tensors = [case.tensor for case in ranked]
        subjects = [case.subject for case in ranked if case.subject]
        if len(subjects) < len(ranked):  # or what explains some of the cases would hide the others
            subjects = []
        return [
            self.at(message, tensors, measured=worst.measured, limit=worst.limit, severity=severity, subjects=subjects)
        ]
