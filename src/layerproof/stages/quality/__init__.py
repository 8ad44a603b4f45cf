"""How well does the model predict as it will be served, how far is that from its source, and what adds the error?"""

from functools import partial
from pathlib import Path

import torch

from layerproof.checkpoint.description import Checkpoint
from layerproof.device.inventory import devices
from layerproof.report.record import Outcome
from layerproof.settings import Settings
from layerproof.stages.context import Context
from layerproof.stages.quality.content import content_of, is_as_hashed, with_all_digests
from layerproof.stages.quality.metrics import QualityMetrics
from layerproof.stages.quality.text import read_text
from layerproof.store.cache import cache_key, cached
from layerproof.store.home import area
from layerproof.streaming.watchdog import call_with_watchdog


class QualityOutcome(Outcome):
    metrics: QualityMetrics
    lacked_memory: bool = False  # so that another run may measure more


def run(context: Context) -> tuple[Outcome, Context]:
    assert context.shards is not None
    return check_quality(context.shards, context.source, context.settings), context


def check_quality(shards: Checkpoint, source: Checkpoint | None, settings: Settings) -> QualityOutcome:
    """An unchanged rerun starts no worker."""
    text, timeout = read_text(settings.quality), ("quality.timeout_seconds", settings.quality.timeout_seconds)
    shards, source = with_all_digests(shards), source and with_all_digests(source)
    key = cache_key(
        "quality",
        [content_of(each) for each in (shards, source) if each],
        text,
        settings.quality.model_dump(mode="json", exclude={"text", "timeout_seconds"}),
        settings.model_dump(mode="json", include={"targets", "max_vram_gb", "trust_remote_code"}),
        sorted({device.kind for device in devices(settings.device)}),
    )

    def measure() -> QualityOutcome:
        return call_with_watchdog(settings.device, *timeout, _quality, shards, source, text, area("results"), settings)

    outcome, reused = cached(key, QualityOutcome, measure, keep=partial(_can_be_kept, source))
    if reused:
        outcome.metrics = outcome.metrics.model_copy(update={"reused": True, "source_reused": source and True})
    return outcome


def _can_be_kept(source: Checkpoint | None, outcome: QualityOutcome) -> bool:
    if any(finding.other_tensors for finding in outcome.findings):  # which would not be written with it
        return False
    return not outcome.lacked_memory and (source is None or is_as_hashed(source))


def _quality(
    device: torch.device, shards: Checkpoint, source: Checkpoint | None, text: str, cache: Path, settings: Settings
) -> QualityOutcome:
    from layerproof.stages.quality.check import evaluate_quality  # only the worker imports transformers

    return evaluate_quality(device, shards, source, text, cache, settings)
