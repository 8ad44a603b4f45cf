"""How well does the model predict as it will be served, how far is that from its source, and what adds the error?"""

from pathlib import Path

import torch

from layerproof.checkpoint.description import Checkpoint
from layerproof.checkpoint.selection import has_tokenizer
from layerproof.core.stages import Stage
from layerproof.report.record import Outcome
from layerproof.settings import Settings
from layerproof.stages.context import Context
from layerproof.stages.keeping import kept_outcome
from layerproof.stages.quality.fingerprints import fingerprint_of, is_as_hashed
from layerproof.stages.quality.metrics import QualityMetrics
from layerproof.stages.quality.text import read_text
from layerproof.store.digests import with_all_digests
from layerproof.store.home import area
from layerproof.streaming.watchdog import call_with_watchdog


class QualityOutcome(Outcome):
    metrics: QualityMetrics
    lacked_memory: bool = False  # so that another run may measure more


def skip_reason(context: Context) -> str | None:
    if context.request and context.request.missing_source:
        return "the source could not be fetched"
    if not context.settings.source and context.checkpoint and not has_tokenizer(context.checkpoint):
        return "the checkpoint has no tokenizer (give --source, whose tokenizer will do)"
    return None


def run(context: Context) -> tuple[Outcome, Context]:
    assert context.shards is not None
    return check_quality(context.shards, context.source, context.settings), context


def check_quality(shards: Checkpoint, source: Checkpoint | None, settings: Settings) -> QualityOutcome:
    text, timeout = read_text(settings.quality), ("quality.timeout_seconds", settings.quality.timeout_seconds)
    shards, source = with_all_digests(shards), source and with_all_digests(source)
    depends_on = [
        Stage.QUALITY,
        [fingerprint_of(each) for each in (shards, source) if each],
        text,
        settings.quality.model_dump(mode="json", exclude={"text", "timeout_seconds"}),
        settings.model_dump(mode="json", include={"targets", "rules"}),
    ]

    def measure() -> QualityOutcome:
        return call_with_watchdog(settings.device, *timeout, _quality, shards, source, text, area("results"), settings)

    def is_lasting(outcome: QualityOutcome) -> bool:
        return not outcome.lacked_memory and (source is None or is_as_hashed(source))

    outcome = kept_outcome(depends_on, settings, QualityOutcome, measure, is_lasting)
    if outcome.metrics.reused and source:
        outcome.metrics = outcome.metrics.model_copy(update={"source_reused": True})
    return outcome


def _quality(
    device: torch.device, shards: Checkpoint, source: Checkpoint | None, text: str, cache: Path, settings: Settings
) -> QualityOutcome:
    from layerproof.stages.quality.check import evaluate_quality  # only the worker imports transformers

    return evaluate_quality(device, shards, source, text, cache, settings)
