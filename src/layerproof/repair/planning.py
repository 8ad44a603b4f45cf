"""Applies repairs to the draft until none has more to do, and says why each fault that remains was left."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from layerproof.core.findings import NAMED_TENSORS, Finding
from layerproof.repair.context import RepairContext
from layerproof.repair.copy.edits import CannotMendError, Edits, edited
from layerproof.repair.kinds import NEVER_MENDED, REPAIRS
from layerproof.repair.protocol import Left, Mend, Repair
from layerproof.repair.source_trust import names_in
from layerproof.report.repairs import LeftFault, RepairChange

MAX_ROUNDS = 40  # each applies one kind of repair; a checkpoint that needs every kind takes about 20
NO_REPAIR = "No repair is known that would not be a guess."
NO_BETTER = "The repair that was tried did not remove it."


class RepairPlan:
    def __init__(self) -> None:
        self._changes: dict[str, RepairChange] = {}
        self._left: list[tuple[Repair, Left]] = []  # by the last round

    @property
    def changes(self) -> list[RepairChange]:
        return list(self._changes.values())

    def settle(self, context: RepairContext) -> RepairContext:
        """One fault can hide another, so after each change the draft is checked again and the repairs start over."""
        for _ in range(MAX_ROUNDS):
            self._left = []
            ready = (repair for repair in REPAIRS if context.measured or not repair.needs_measurements)
            after = next(filter(None, (self._tried(repair, context) for repair in ready)), None)
            if after is None:
                break
            context = after
        return context

    def _tried(self, repair: Repair, context: RepairContext) -> RepairContext | None:
        """The draft after a repair, unless that finds nothing to do or leaves its findings as they were."""
        findings = [finding for finding in context.findings if finding.rule in repair.rules]
        if repair.rules and not findings:
            return None
        edits, mends = Edits(), []
        try:
            for step in repair.mend(context, names_in(findings)):
                if isinstance(step, Left):
                    self._left.append((repair, step))
                else:
                    mends.append(step)
                    edits.add(step.edits)
            if not mends:
                return None
            names = {name for mend in mends for name in mend.names}
            mended = context.mended | names if repair.needs_measurements else context.mended
            after = replace(context, draft=edited(context.draft, edits), mended=mended)
            if findings and findings == [finding for finding in after.findings if finding.rule in repair.rules]:
                raise CannotMendError(NO_BETTER)
        except CannotMendError as error:
            self._left.append((repair, Left(str(error))))
            return None
        self._record(mends, findings)
        return after

    def _record(self, mends: Sequence[Mend], findings: Sequence[Finding]) -> None:
        alike: dict[str, list[Mend]] = {}
        for mend in mends:
            alike.setdefault(mend.what, []).append(mend)
        for what, group in alike.items():
            names = [name for mend in group for name in mend.names]
            answered = [finding for finding in findings if not set(names).isdisjoint(names_in([finding]))] or findings
            rules, losses = [finding.rule for finding in answered], [mend.loss_db for mend in group]
            if earlier := self._changes.get(what):
                names, rules, losses = earlier.names + names, earlier.rules + rules, [earlier.loss_db, *losses]
            self._changes[what] = RepairChange(
                rules=list(dict.fromkeys(rules)),
                fidelity=group[0].fidelity,
                what=what,
                names=list(dict.fromkeys(names)),
                loss_db=max((loss for loss in losses if loss is not None), default=None),
            )

    def why_left(self, finding: Finding) -> str:
        """The last repair to be tried has the last word, as it is the one that could have done the most."""
        names = set(names_in([finding]))
        for repair, left in reversed(self._left):
            if finding.rule in repair.rules and (not left.names or not names.isdisjoint(left.names)):
                return left.why
        return NEVER_MENDED.get(finding.rule, NO_REPAIR)

    def left(self, findings: Iterable[Finding]) -> list[LeftFault]:
        """The faults that remain, and what was asked for and not done."""
        faults = [
            LeftFault(
                rule=finding.rule,
                is_error=finding.severity == "error",
                why=self.why_left(finding),
                names=finding.tensors[:NAMED_TENSORS],
            )
            for finding in findings
            if finding.severity != "info"
        ]
        asked: dict[str, list[str]] = {}
        for _, left in (pair for pair in self._left if not pair[0].rules):
            asked.setdefault(left.why, []).extend(left.names)
        return faults + [
            LeftFault(rule="--bf16", is_error=False, why=why, names=names[:NAMED_TENSORS])
            for why, names in asked.items()
        ]
