"""report.md: a page for a pull request or a model card. It is read by others, so it names no place on this machine."""

import re
from collections.abc import Callable, Iterator
from pathlib import PurePath

from layerproof.core.identity import ModelIdentity
from layerproof.core.stages import Stage
from layerproof.report.advice import TITLE, advice_blocks
from layerproof.report.coverage import target_names
from layerproof.report.document import Badge, Block, Bullets, Folded, Heading, Inline, Line, Name, Table, hint_spans
from layerproof.report.figures import kl_of, measured_on, top1_of, ways_of, weight_figures
from layerproof.report.headline import finding_counts, model_name, subject
from layerproof.report.markdown import to_markdown
from layerproof.report.record import Report
from layerproof.report.summaries import not_checked_by_reason, status_word, summarise_stage, tensors_to_list
from layerproof.report.wording import counted, figure, flattened, moment, shortened
from layerproof.store.home import home

FINDINGS_SHOWN = 10
LONGEST_TEXT = 600  # a message can quote a checkpoint's text, of any length

_PLACE = re.compile(r"/|\w+://")  # how a path or a URL begins
_PLACES = re.compile(r"(?:\b\w{1,16}://|(?<![\w.*/<\])-])/(?=[^\s/]+/))[^\s'\"`,;)]+")

Redact = Callable[[str], str]


def to_brief(report: Report) -> str:
    redact = _redactor(report)
    name = _public_name(report.model) or subject(report)
    blocks: list[Block] = [Heading(Badge(report.verdict.upper()), Name(name)), _provenance(report)]
    if findings := list(_findings(report, redact)):
        blocks.append(Bullets(findings))
    blocks += _figures(report)
    if regraded := [f"{key[6:]} as {grade}" for key, grade in flattened(report.settings) if key.startswith("rules.")]:
        blocks.append(Line(f"The settings regraded {', '.join(regraded)}."))
    rows: list[list[Inline]] = [
        [stage.name, Badge(status_word(stage)), redact(summarise_stage(report, stage.name))]
        for stage in report.stages
        if stage.status != "skipped"
    ]
    if rows:
        blocks.append(Table(["stage", "status", "result"], rows).without_empty_columns())
    if (advice := report.advice) and dict(flattened(report.settings)).get("quality.advice") is not False:
        said = advice_blocks(advice.model_copy(update={"reason": redact(advice.reason or "")}))
        blocks.append(Folded(TITLE, list(said)))
    if entries := not_checked_by_reason(report):
        lines = [Line(redact(entry.what), "\N{EM DASH}", redact(entry.why)) for entry in entries]
        blocks.append(Folded("Not checked", [Bullets(lines)]))
    return to_markdown(blocks)


def _provenance(report: Report) -> Line:
    environment, targets = report.environment, target_names(report)
    return Line(
        f"{finding_counts(report)}. Checked by layerproof",
        environment.versions.get("layerproof", ""),
        *(("against", Name(_public_name(report.source))) if report.source else ()),
        f"for {', '.join(targets)}" if targets else "",
        environment.device and f"on {environment.device}",
        f"at {moment(report.finished_at)}.",
    )


def _findings(report: Report, redact: Redact) -> Iterator[Line]:
    for finding in report.findings[:FINDINGS_SHOWN]:
        tensors = [Name(redact(name)) for name in tensors_to_list(finding)]
        where = ("Worst:" if finding.count > 1 else "In:", *tensors) if tensors else ()
        hint = hint_spans(redact(finding.hint))
        yield Line(Badge(finding.severity), Name(finding.rule), redact(finding.message), *hint, *where)
    if more := len(report.findings[FINDINGS_SHOWN:]):
        yield Line(f"report.html has {counted(more, 'more finding')}.")
    for stage in report.unfinished:
        yield Line(Badge("unfinished"), Name(stage.name), redact(stage.reason or ""))


def _figures(report: Report) -> Iterator[Block]:
    if figures := {label: text for label, text in weight_figures(report).items() if text}:
        yield Table(list(figures), [list(figures.values())])
    if ways := ways_of(report):
        rows: list[list[Inline]] = [[way.name, ", ".join(way.targets), kl_of(way), top1_of(way)] for way in ways]
        yield Table(["served with", "on", "mean KL", "top-1 agreement"], rows).without_empty_columns()
        floor = report.metric(Stage.QUALITY, "noise_floor_kl")
        yield Line(
            f"Against the source, on {measured_on(report)}, with one standard error.",
            "" if floor is None else f"Another precision alone gives a KL of {figure(floor, '.2g')}.",
        )


def _public_name(model: ModelIdentity) -> str:
    """A hub repo by its name, and a folder or a bucket's prefix by its last part."""
    return model_name(model.model_copy(update={"id": _last_part(model.id)}) if _PLACE.match(model.id) else model)


def _redactor(report: Report) -> Redact:
    """Cuts each path and URL down to its last part. Those that the run was given are known even if they hold spaces."""
    ids = [model.id for model in (report.model, report.source) if model]
    given = (*ids, str(home()), *(value for _, value in flattened(report.settings) if isinstance(value, str)))
    places = sorted({place for place in given if _PLACE.match(place) and place != "/"}, key=len, reverse=True)

    def redact(text: str) -> str:
        for place in places:
            text = text.replace(place, _last_part(place))
        return shortened(_PLACES.sub(lambda match: _last_part(match[0]), text), LONGEST_TEXT)

    return redact


def _last_part(place: str) -> str:
    """Never a host, a bucket or a query."""
    path = re.sub(r"^\w+://[^/]*([^?]*).*", r"\1", place)
    return PurePath(path).name or "…"
