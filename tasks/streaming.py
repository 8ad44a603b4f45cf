"""The tasks that run the model layer by layer: generation and quality."""

import logging
from collections.abc import Sequence
from typing import Any

from layerproof.checks.fetch import Subject
from layerproof.checks.generation import check_generation
from layerproof.checks.generation import refusal as reason_to_refuse
from layerproof.checks.quality import check_quality
from layerproof.checks.stage import reason_for, skipped
from layerproof.errors import UsageError
from layerproof.settings import Settings
from layerproof.stages import Stage
from layerproof.tasks.shard import Sharded
from layerproof.tasks.stage import Step, attempt, stage_task, uncached_task, unfinished, without_input

log = logging.getLogger(__name__)


def streaming_refusal(settings: Settings, structured: Step[Subject]) -> str | None:
    """Why the checkpoint cannot stream. Asked before sharding, so that nobody waits hours to hear it."""
    streams = Stage.GENERATION in settings.stages or (Stage.QUALITY in settings.stages and settings.source is not None)
    if not streams or structured.product is None or _after_errors(Stage.GENERATION, settings, [structured]):
        return None
    return uncached_task(_ask, "can it stream")(settings, structured)


def _ask(settings: Settings, structured: Step[Subject]) -> str | None:
    assert structured.product is not None
    try:
        reason = reason_to_refuse(structured.product.checkpoint, settings)
    except UsageError:
        raise
    except Exception as error:
        reason = reason_for(error)
    if reason is not None:
        log.warning("This checkpoint cannot stream, so the run cannot pass: %s", reason)
    return reason


@stage_task(Stage.GENERATION)
def generation(
    settings: Settings, sharded: Step[Sharded], refusal: str | None, after: Sequence[Step[Any]]
) -> Step[None]:
    if held := _held_back(Stage.GENERATION, settings, sharded, refusal, after):
        return held
    model = sharded.product
    assert model is not None
    return attempt(Stage.GENERATION, settings, lambda: (check_generation(model.original, model.shards, settings), None))


@stage_task(Stage.QUALITY)
def quality(settings: Settings, sharded: Step[Sharded], refusal: str | None, after: Sequence[Step[Any]]) -> Step[None]:
    if settings.source is None:
        return Step(skipped(Stage.QUALITY, "there is no model to compare with (give --source)"))
    if held := _held_back(Stage.QUALITY, settings, sharded, refusal, after):
        return held
    model = sharded.product
    assert model is not None and model.source is not None
    source = model.source
    return attempt(Stage.QUALITY, settings, lambda: (check_quality(model.shards, source, settings), None))


def _held_back(
    stage: Stage, settings: Settings, sharded: Step[Sharded], refusal: str | None, after: Sequence[Step[Any]]
) -> Step[None] | None:
    """The stage's result if it is not to run."""
    if held := _after_errors(stage, settings, after):
        return held
    if refusal is not None:
        return unfinished(stage, settings, refusal)
    if sharded.product is None:
        return without_input(stage, settings, sharded)
    return None


def _after_errors(stage: Stage, settings: Settings, upstream: Sequence[Step[Any]]) -> Step[None] | None:
    failed = [step.stage for step in upstream if step.result.summary.status == "failed"]
    if not failed or settings.keep_going:
        return None
    return Step(skipped(stage, f"errors in {', '.join(failed)} (--keep-going runs it anyway)"))
