"""Each stage's result in a phrase, for the terminal, the summary and the artifacts' cards."""

import math
from collections import defaultdict
from collections.abc import Sequence

from layerproof.report.details import GeneratedText, KernelCase, LayerDrift
from layerproof.report.findings import NotChecked
from layerproof.report.ranking import KERNEL_ALLOWANCE, SQNR, nan_as_worst
from layerproof.report.record import Report, StageSummary
from layerproof.report.wording import counted, figure
from layerproof.stages import KERNEL_STAGES, Stage


def status_word(stage: StageSummary) -> str:
    """To a reader, "error" is a finding's severity."""
    return "unfinished" if stage.status == "error" else stage.status


def gaps(report: Report) -> list[NotChecked]:
    """What was not checked, with all that share a reason as one entry."""
    by_reason: dict[str, dict[str, None]] = defaultdict(dict)
    for gap in report.not_checked:
        by_reason[gap.why][gap.what] = None
    return [NotChecked(what=", ".join(whats), why=why) for why, whats in by_reason.items()]


def stage_gist(report: Report, stage: StageSummary) -> str:
    if stage.name in KERNEL_STAGES and (cases := [case for case in report.kernel_cases if case.stage == stage.name]):
        return cases_gist(cases)
    if stage.name == Stage.PROJECTIONS and report.projections:
        return projections_gist(report)
    if stage.name == Stage.GENERATION and report.texts:
        return texts_gist(report.texts)
    if stage.name == Stage.QUALITY and report.drift:
        return drift_gist(report.drift)
    return ""


def projections_gist(report: Report) -> str:
    parts = [counted(report.projection_count, "projection")]
    if (sqnr := SQNR.worst(report.projections)) is not None:
        parts.append("all equal to the source" if sqnr == math.inf else f"lowest SQNR {figure(sqnr, '.1f')} dB")
    if (used := KERNEL_ALLOWANCE.worst(report.projections)) is not None:
        parts.append(f"kernel at {figure(used, '.0%')} of its allowance")
    return ", ".join(parts)


def cases_gist(cases: Sequence[KernelCase]) -> str:
    total = counted(len(cases), "case")
    if failed := sum(not case.passed for case in cases):
        return f"{failed:,} of {total} failed"
    used = [case.allowance_used for case in cases if case.allowance_used is not None]
    return f"{total}, at most {figure(max(used, key=nan_as_worst), '.0%')} of the allowance" if used else total


def texts_gist(texts: Sequence[GeneratedText]) -> str:
    total = counted(len(texts), "text")
    if any(text.reference is None for text in texts):
        return f"{total}, with no full load to compare"
    if differing := sum(text.streamed != text.reference for text in texts):
        return f"{differing} of {total} unlike the full load's"
    return f"{total}, equal to the full load's"


def drift_gist(layers: Sequence[LayerDrift]) -> str:
    return f"final drift {figure(layers[-1].drift, '.1%')}, worst layer {worst_layers(layers)[0].layer}"


def worst_layers(layers: Sequence[LayerDrift]) -> list[LayerDrift]:
    return sorted(layers, key=lambda layer: nan_as_worst(layer.own_error), reverse=True)
