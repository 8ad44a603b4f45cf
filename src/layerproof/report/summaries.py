"""One-line summaries of each stage's result, for the terminal, the summary page and the artifacts' cards."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from rich.filesize import decimal

from layerproof.core.findings import Finding, NotChecked
from layerproof.core.stages import KERNEL_STAGES, Stage
from layerproof.report.details import GeneratedText, KernelCase, LayerDrift
from layerproof.report.figures import all_ways, ways_of
from layerproof.report.ranking import KERNEL_TOLERANCE, SQNR, nan_as_worst
from layerproof.report.record import Report, StageSummary
from layerproof.report.wording import counted, duration, figure

TENSORS_SHOWN = 3  # of a finding's ten

# The metrics that a stage's summary quotes. A stage needs no row: all of its metrics are in the report's tables.
HIGHLIGHTS: dict[Stage, dict[str, Callable[[float], str]]] = {
    Stage.FETCH: {"files": lambda count: counted(int(count), "file"), "bytes": lambda size: decimal(int(size))},
    Stage.STRUCTURE: {
        "layers": lambda count: counted(int(count), "layer"),
        "tensors": lambda count: counted(int(count), "tensor"),
    },
    Stage.SHARD: {"shards": lambda count: counted(int(count), "shard"), "reused": "{:,.0f} reused".format},
    Stage.GENERATION: {
        "max_logit_difference": "logit difference {:.3g}".format,
        "streamed_seconds": lambda seconds: f"streamed in {duration(seconds)}",
        "peak_vram_gb": "peak VRAM {:.3g} GB".format,
        "reused": lambda _: "reused",
    },
    Stage.SERVING: {
        "mean_kl": "mean KL {:.2g}".format,
        "floor_kl": "floor {:.2g}".format,
        "limit_kl": "limit {:.2g}".format,
    },
}


def status_word(stage: StageSummary) -> str:
    """Shows the status "error" as "unfinished", so that it is not taken for a finding's severity."""
    return "unfinished" if stage.status == "error" else stage.status


def tensors_to_list(finding: Finding) -> list[str]:
    """Empty if there is only one and the message starts with it."""
    return [] if finding.message.split()[:1] == finding.tensors else finding.tensors[:TENSORS_SHOWN]


def not_checked_by_reason(report: Report) -> list[NotChecked]:
    """What was not checked, with all that share a reason as one entry."""
    by_reason: dict[str, dict[str, None]] = defaultdict(dict)
    for unchecked in report.not_checked:
        by_reason[unchecked.why][unchecked.what] = None
    return [NotChecked(what=", ".join(whats), why=why) for why, whats in by_reason.items()]


def summarise_stage(report: Report, stage: Stage) -> str:
    highlights = ((report.metric(stage, key), render) for key, render in HIGHLIGHTS.get(stage, {}).items())
    parts = [render(value) for value, render in highlights if value is not None]
    if stage in KERNEL_STAGES and (cases := [case for case in report.kernel_cases if case.stage == stage]):
        kernel = report.environment.kernels.get(stage)
        parts.append(f"{kernel.name}: {summarise_cases(cases)}" if kernel else summarise_cases(cases))
    elif stage == Stage.PROJECTIONS and report.projections:
        parts.append(_summarise_projections(report))
    elif stage == Stage.GENERATION and report.texts:
        parts.insert(0, _summarise_texts(report.texts))
    elif stage == Stage.QUALITY:
        parts += _summarise_ways(report)
        parts += [f"worst layer {layer.layer}" for layer in worst_layers(report.drift)[:1]]
        parts += ["reused"] * bool(report.metric(stage, "reused"))
    return ", ".join(parts)


def _summarise_projections(report: Report) -> str:
    parts = [counted(report.projection_count, "projection")]
    if (sqnr := SQNR.worst(report.projections)) is not None:
        parts.append("all equal to the source" if sqnr == math.inf else f"lowest SQNR {SQNR.format(sqnr)} dB")
    if proved := report.metric(Stage.PROJECTIONS, "codes_proved"):  # if none were, `not checked` says why
        parts.append(f"{math.floor(proved * 1000) / 10:g}% of codes proved")  # never rounded up to 100%
    if (used := KERNEL_TOLERANCE.worst(report.projections)) is not None:
        parts.append(f"kernel at {KERNEL_TOLERANCE.format(used)} of its tolerance")
    return ", ".join(parts)


def summarise_cases(cases: Sequence[KernelCase]) -> str:
    total = counted(len(cases), "case")
    if failed := sum(not case.passed for case in cases):
        return f"{failed:,} of {total} failed"
    used = [case.allowance_used for case in cases if case.allowance_used is not None]
    return (
        f"{total}, at most {KERNEL_TOLERANCE.format(max(used, key=nan_as_worst))} of the tolerance" if used else total
    )


def _summarise_texts(texts: Sequence[GeneratedText]) -> str:
    total = counted(len(texts), "text")
    if any(text.reference is None for text in texts):
        return f"{total}, with no full load to compare"
    if differing := sum(text.streamed != text.reference for text in texts):
        return f"{differing} of {total} unlike the full load's"
    return f"{total} equal to the full load's"


def _summarise_ways(report: Report) -> list[str]:
    """The targets' ways. With no target, the first and the last: the weights alone, and all that can be rounded."""
    texts = {
        way.name: f"mean KL {figure(way.mean_kl, '.3g')}, top-1 agreement {figure(way.top1_agreement, '.1%')}"
        for way in ways_of(report)
    }
    ways = [way for way in all_ways(report) if way.judged]
    if len(ways) > 2 and not ways[0].targets and not ways[-1].targets:
        ways = [ways[0], ways[-1]]
    parts = [
        texts.get(way.name, f"perplexity {figure(way.perplexity, ',.1f')}")
        + (f" ({', '.join(way.targets) or way.name})" if way.targets or len(ways) > 1 else "")
        for way in ways
    ]
    context = report.metric(Stage.QUALITY, "context")
    return parts + [f"context {figure(context, ',.0f')}"] * bool(context)


def worst_layers(layers: Sequence[LayerDrift]) -> list[LayerDrift]:
    return sorted(layers, key=lambda layer: nan_as_worst(layer.own_error), reverse=True)
