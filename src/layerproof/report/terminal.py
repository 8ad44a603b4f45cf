"""The report as lines for a terminal or a log. They are built as styled text, never parsed as markup."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.text import Text

from layerproof.core.findings import Finding
from layerproof.report.advice import promise, spellings
from layerproof.report.coverage import ignored_rules, source_and_targets, what_passed
from layerproof.report.details import Advice
from layerproof.report.document import Badge, Tone
from layerproof.report.headline import headline, subject
from layerproof.report.record import Change, ChangeKind, Changes, Report
from layerproof.report.summaries import not_checked_by_reason, status_word, summarise_stage, tensors_to_list
from layerproof.report.wording import duration, flattened, moment, visible

STYLES: dict[Tone, str] = {"good": "bold green", "bad": "bold red", "caution": "bold yellow", "muted": "bold"}

# What is kept on one line if it fits: a command, to be copied; and each phrase of a list.
_COMMAND = re.compile("`[^`]+`")
_PHRASE = re.compile(r"\S.*?(?:,(?= )|(?=  )|$)")
_NO_BREAK = "\0"  # stands for a space that must not break; visible text never holds one
_NEXT_WAY = re.compile(r"(?<=\),) ")  # each way of serving ends with its name in brackets, and gets a line
_NEUTRAL: tuple[ChangeKind, ...] = ("changed", "not compared")


def report_lines(report: Report, folder: Path | None, width: int) -> list[Text]:
    paragraphs = [
        list(verdict_lines(report, width)),
        *(list(_finding(finding, width)) for finding in report.findings),
        list(_stages(report, width)),
        list(_coverage(report, width)),
    ]
    if report.advice is not None and dict(flattened(report.settings)).get("quality.advice") is not False:
        paragraphs.append(list(_advice(report.advice, width)))
    if report.changes is not None:
        title = Text(f"since the last pass, {moment(report.changes.finished_at)}:")
        items = report.changes.items
        paragraphs.append([title, *_changes(_abridged(items) if report.verdict == "pass" else items, width)])
    if folder is not None:
        paragraphs.append([Text(f"report: {visible(str(folder / 'report.html'))}")])
    return [line for lines in paragraphs if lines for line in (Text(), *lines)][1:]


def diff_lines(before: Report, after: Report, changes: Changes, width: int) -> list[Text]:
    lines = []
    for label, report in (("before", before), ("after", after)):
        when = visible(report.run) or moment(report.finished_at)
        lines.append(Text.assemble(f"{label:<8}", badge(report.verdict.upper()), f"  {subject(report)}   {when}"))
    return [*lines, Text(), *_changes(changes.items, width)]


def verdict_lines(report: Report, width: int) -> Iterator[Text]:
    word = report.verdict.upper()
    return wrapped(headline(report).removeprefix(f"{word}  "), width, badge(word) + "  ", len(word) + 2, whole=_PHRASE)


def _finding(finding: Finding, width: int) -> Iterator[Text]:
    yield Text.assemble(badge(finding.severity), "  ", (visible(finding.rule), "bold"), f"  ({finding.blame})")
    yield from wrapped(finding.message, width, "  ")
    for position, name in enumerate(tensors_to_list(finding)):
        label = "" if position else "worst:" if finding.count > 1 else "in:"
        yield Text.assemble(f"  {label:<{7 if finding.count > 1 else 4}}", (visible(name), "cyan"))
    yield from wrapped(finding.hint, width, "  ")


def _stages(report: Report, width: int) -> Iterator[Text]:
    ran = [stage for stage in report.stages if stage.status != "skipped"]
    columns = [(stage.name, status_word(stage), duration(stage.seconds)) for stage in ran]
    widths = [max(map(len, column)) for column in zip(*columns, strict=True)]
    for stage, (name, status, time) in zip(ran, columns, strict=True):
        lead = Text.assemble(f"{name:<{widths[0]}}  ", badge(status), " " * (widths[1] - len(status)))
        lead += f"  {time:>{widths[2]}}  "
        for position, part in enumerate(_NEXT_WAY.split(summarise_stage(report, stage.name))):
            yield from wrapped(part, width, " " * len(lead) if position else lead, len(lead), whole=_PHRASE)


def _coverage(report: Report, width: int) -> Iterator[Text]:
    if report.verdict == "pass":
        yield from _with_remark(f"checked: {what_passed(report)}", source_and_targets(report), width)
    for entry in (*not_checked_by_reason(report), *ignored_rules(report)):
        yield from _with_remark(f"not checked: {entry.what}", entry.why, width)


def _with_remark(text: str, remark: str, width: int) -> list[Text]:
    """The remark is in brackets, and begins a line of its own unless both fit on one."""
    if not remark:
        return list(wrapped(text, width))
    remark = f"({remark.strip().removesuffix('.')})"
    together = list(wrapped(f"{text} {remark}", width))
    return together if len(together) == 1 else [*wrapped(text, width), *wrapped(remark, width, "  ")]


def _advice(advice: Advice, width: int) -> Iterator[Text]:
    said = advice.reason if advice.measured is None else promise(advice, advice.measured)
    yield from wrapped(f"what to keep in BF16: {said}", width)
    for where, entries in spellings(advice).items() if advice.measured else ():
        yield from wrapped(where, width, "  ")
        yield from wrapped(entries, width, "    ", 5)


def _abridged(changes: Sequence[Change]) -> list[Change]:
    """One entry for all that changed, and one for all that was not compared: after a pass, neither needs explaining."""
    abridged = [change for change in changes if change.kind not in _NEUTRAL]
    for kind in _NEUTRAL:
        if names := [change.what for change in changes if change.kind == kind]:
            abridged.append(Change(kind=kind, what=", ".join(names), detail=""))
    return abridged


def _changes(changes: Sequence[Change], width: int) -> Iterator[Text]:
    if not changes:
        yield Text("  nothing is new, worse or changed")
    column = max((len(change.kind) for change in changes), default=0) + 2
    for change in changes:
        lead = Text.assemble("  ", badge(change.kind), " " * (column - len(change.kind)))
        yield from wrapped(f"{change.what}: {change.detail}".removesuffix(": "), width, lead, len(lead))


def wrapped(
    text: str, width: int, lead: Text | str = "", indent: int = 2, *, whole: re.Pattern[str] = _COMMAND
) -> Iterator[Text]:
    """Breaks only at spaces, so that a name stays whole for grep and for a double click, however long it is."""

    def tie(match: re.Match[str]) -> str:
        return match[0].replace(" ", _NO_BREAK) if len(match[0]) <= width - indent else match[0]

    wrapper = textwrap.TextWrapper(width, " " * len(lead), " " * indent, break_long_words=False, break_on_hyphens=False)
    tied = whole.sub(tie, visible(" ".join(line.strip() for line in text.splitlines())))
    first, *rest = [line.replace(_NO_BREAK, " ") for line in wrapper.wrap(tied)] or [""]
    opening = Text.assemble(lead, first[len(lead) :])
    opening.rstrip()
    return iter([opening, *map(Text, rest)])


def badge(word: str) -> Text:
    return Text.assemble((word, STYLES[Badge(word).tone]))
