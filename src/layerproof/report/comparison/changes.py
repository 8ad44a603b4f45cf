"""What is new, worse or changed between two runs. Only what both checked is compared."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import get_args

from pydantic import JsonValue

from layerproof.core.findings import Finding, Severity
from layerproof.core.stages import Stage
from layerproof.report.comparison.comparable import same_model
from layerproof.report.comparison.regressions import regressions
from layerproof.report.headline import model_name
from layerproof.report.record import Change, ChangeKind, Changes, Report
from layerproof.report.wording import DIGEST_SHOWN, counted, flattened, format_value, shortened

# `out` affects no result. The others are compared by their effect: the source, revision, stages and device used.
_UNCOMPARED_SETTINGS = frozenset({"out", "source", "revision", "stages", "device"})
_VALUE_LENGTH = 120
# The rules of `structure` that only a source can break. In `projections` a source bears on nearly all.
NEED_A_SOURCE = frozenset(
    """chat-template-differs config-differs experts-pruned missing-from-checkpoint source-shape-mismatch
    stop-tokens-differ tokenizer-differs unmatched-tensors weight-transposed wrong-source""".split()  # noqa: SIM905
)


def compare(before: Report, after: Report) -> Changes:
    items = [
        *_findings(before, after),
        *regressions(before, after),
        *_inputs(before, after),
        *_environment(before, after),
        *_coverage(before, after),
    ]
    items.sort(key=lambda change: get_args(ChangeKind).index(change.kind))
    return Changes(run=before.run, finished_at=before.finished_at, items=items)


def stages_run(report: Report) -> set[Stage]:
    return {stage.name for stage in report.stages if stage.status != "skipped"}


def _would_have_seen(report: Report, finding: Finding, other: Report) -> bool:
    """Whether `report` checked all that `other` did in the stage where `other` made this finding."""

    def not_checked(run: Report) -> set[str]:
        # Counts are dropped, since they vary between runs: "the kernel on 67,344 of 70,272 projections".
        entries = {re.sub(r"\d[\d,]*", "", entry.what) for entry in run.not_checked if entry.stage == finding.stage}
        needs_a_source = finding.stage == Stage.PROJECTIONS or finding.rule in NEED_A_SOURCE
        return entries | ({"source"} if needs_a_source and run.source is None else set())

    finished = finding.stage in stages_run(report) - {stage.name for stage in report.unfinished}
    ignored = dict(flattened(report.settings)).get(f"rules.{finding.rule}") == "ignore"
    return finished and not ignored and not_checked(report) <= not_checked(other)


def _findings(before: Report, after: Report) -> Iterator[Change]:
    old, new = _by_rule(before), _by_rule(after)
    for key, finding in new.items():
        what = f"{finding.severity} {finding.rule}"
        if key in old:
            yield from _finding_change(old[key], finding, before, after)
        elif _would_have_seen(before, finding, after):
            yield Change(kind="new", what=what, detail=_extent(finding))
        else:
            yield Change(kind="not compared", what=what, detail=f"may not be new: {finding.stage} checked less before")
    for key, finding in old.items():
        what = f"{finding.severity} {finding.rule}"
        if key not in new and _would_have_seen(after, finding, before):
            yield Change(kind="gone", what=what, detail=f"was {_extent(finding)}")
        elif key not in new:
            yield Change(kind="not compared", what=what, detail=f"may remain: {finding.stage} checked less this time")


def _by_rule(report: Report) -> dict[tuple[Stage | None, str], Finding]:
    """Merges a rule's findings in one stage into the most severe, which comes first."""
    merged: dict[tuple[Stage | None, str], Finding] = {}
    for finding in report.findings:
        key = finding.stage, finding.rule
        if first := merged.get(key):
            total = {"count": first.count + finding.count, "tensors": first.tensors + finding.tensors}
            finding = first.model_copy(update=total)
        merged[key] = finding
    return merged


def _extent(finding: Finding) -> str:
    if not finding.tensors:
        return f"in {finding.stage}"
    return f"in {finding.tensors[0]}" + (f" and {finding.count - 1:,} more" if finding.count > 1 else "")


def _finding_change(old: Finding, new: Finding, before: Report, after: Report) -> Iterator[Change]:
    what = f"{new.severity} {new.rule}"
    more_severe = get_args(Severity).index(old.severity) - get_args(Severity).index(new.severity)
    counts = f"from {old.count:,} to {counted(new.count, 'case')}"
    if more_severe:
        yield Change(kind="worse" if more_severe > 0 else "better", what=what, detail=f"was {old.severity}")
    elif new.count > old.count and _would_have_seen(before, new, after):
        yield Change(kind="worse", what=what, detail=counts)
    elif new.count < old.count and _would_have_seen(after, old, before):
        yield Change(kind="better", what=what, detail=counts)
    elif new.count != old.count:
        yield Change(kind="not compared", what=what, detail=f"{counts}, but the runs did not check the same")
    elif len(old.tensors) == old.count and (moved := [name for name in new.tensors if name not in old.tensors]):
        yield Change(kind="new", what=what, detail=f"now in {moved[0]}")


def _inputs(before: Report, after: Report) -> Iterator[Change]:
    old, new = before.model, after.model
    if old.id != new.id:
        yield from _differences({"model": old.id}, {"model": new.id})
    yield from _differences({"revision": old.revision[:DIGEST_SHOWN]}, {"revision": new.revision[:DIGEST_SHOWN]})
    if old.fingerprint and new.fingerprint:
        what = "weights or config"
        yield from _differences({what: old.fingerprint[:DIGEST_SHOWN]}, {what: new.fingerprint[:DIGEST_SHOWN]})
    elif new.id and not (new.revision and new.revision == old.revision):
        yield Change(kind="not compared", what="weights", detail="not both runs read all of them")
    if not same_model(before.source, after.source):
        yield from _differences({"source": _source(before)}, {"source": _source(after)})
    old_settings, new_settings = (
        {f"setting {key}": value for key, value in flattened(run.settings) if key not in _UNCOMPARED_SETTINGS}
        for run in (before, after)
    )
    # Only a rule's grade comes and goes. Any other setting that a run lacks was not in its release.
    unshared = {key for key in old_settings.keys() ^ new_settings.keys() if not key.startswith("setting rules.")}
    yield from (change for change in _differences(old_settings, new_settings) if change.what not in unshared)


def _source(report: Report) -> str | None:
    if report.source is None:
        return None
    digest = report.source.fingerprint[:DIGEST_SHOWN]
    return (model_name(report.source) if report.source.revision else report.source.id) + (digest and f" ({digest})")


def _environment(before: Report, after: Report) -> Iterator[Change]:
    """A run that used no device or no kernel says nothing about it."""

    def facts(report: Report) -> dict[str, str]:
        used = report.environment
        return {"device": used.device, "driver": used.driver, **used.versions}

    old, new = facts(before), facts(after)
    both = [key for key in new if old.get(key) and new[key]]
    yield from _differences({key: old[key] for key in both}, {key: new[key] for key in both})

    # A new torch is a new version of every built-in kernel, which is said once.
    moved: dict[tuple[str, str], list[str]] = defaultdict(list)
    for use, kernel in after.environment.kernels.items():
        earlier = before.environment.kernels.get(use, kernel)
        if earlier.name != kernel.name:
            moved[earlier.name, kernel.name].append(use)
        elif earlier.version != kernel.version:
            moved[earlier.version, kernel.version].append(use)
    for (was, now), uses in moved.items():
        what = f"kernel for {', '.join(uses)}"
        yield from _differences({what: was}, {what: now})


def _coverage(before: Report, after: Report) -> Iterator[Change]:
    old, new = stages_run(before), stages_run(after)
    for stages, detail in ((new - old, "not run before"), (old - new, "not run this time")):
        if stages:
            yield Change(kind="not compared", what=", ".join(s for s in Stage if s in stages), detail=detail)
    for stage in after.stages:
        earlier = before.stage(stage.name)
        if earlier and stage.name in old & new and (earlier.reason is None) != (stage.reason is None):
            if stage.reason is None:
                yield Change(kind="better", what=stage.name, detail="now finishes")
            else:
                yield Change(kind="worse", what=stage.name, detail="no longer finishes")


def _differences(old: Mapping[str, JsonValue], new: Mapping[str, JsonValue]) -> Iterator[Change]:
    for key in {**new, **old}:
        if old.get(key) != new.get(key):
            was, now = (shortened(format_value(side.get(key)) or "none", _VALUE_LENGTH) for side in (old, new))
            yield Change(kind="changed", what=key, detail=f"from {was} to {now}")
