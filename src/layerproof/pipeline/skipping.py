"""Why a stage that was asked for does not run."""

import logging
import threading
from dataclasses import replace
from importlib import import_module
from types import ModuleType

from layerproof.core.errors import UsageError, reason_for
from layerproof.core.stages import Stage, Work
from layerproof.pipeline.results import Results, skipped, unfinished
from layerproof.report.record import StageResult
from layerproof.settings import Settings
from layerproof.stages.context import Context

log = logging.getLogger(__name__)

# Stages start side by side, and share modules. Imported from two threads at once, one can be seen half made.
_importing = threading.Lock()


def wanted_stages(settings: Settings) -> set[Stage]:
    """Those asked for, and what they require. Originals can be deleted only once there are shards."""
    asked = {*settings.stages}
    if settings.storage.delete_original and Stage.PROJECTIONS in asked:
        asked.add(Stage.SHARD)
    return asked.union(*(stage.requires for stage in asked))


def package_of(stage: Stage) -> ModuleType:
    """Imported only when it is needed, so that `inspect` does not wait for torch."""
    with _importing:
        return import_module(f"layerproof.stages.{stage}")


def result_without_running(stage: Stage, earlier: Results) -> StageResult | None:
    """None if the stage is to run."""
    context, settings = earlier.context, earlier.context.settings
    if reason := _skip_reason(stage, earlier):
        return skipped(stage, reason)
    if stage.work is Work.MODEL and context.cannot_stream is not None:
        return unfinished(stage, settings, context.cannot_stream)
    inputs = stage.requires if _is_not_worth_sharding(context) else stage.inputs
    needed = next((earlier.stages[name] for name in inputs if name in earlier.stages), None)
    nothing_to_shard = stage is Stage.SHARD and not (context.checkpoint and context.checkpoint.tensors)
    if needed and (needed.summary.name in earlier.without_output or nothing_to_shard):
        return _without_input(stage, settings, needed)
    if stage is Stage.SHARD and _is_not_worth_sharding(context):
        return skipped(stage, "only streaming would read the shards, and this checkpoint cannot stream")
    return None


def ask_if_it_streams(earlier: Results) -> Results:
    """Asked before sharding, so that nobody waits hours to hear that the model cannot be run."""
    context, settings = earlier.context, earlier.context.settings
    will_stream = any(stage.work is Work.MODEL and not _skip_reason(stage, earlier) for stage in settings.stages)
    if not will_stream or context.checkpoint is None:
        return earlier
    from layerproof.stages.generation import refusal

    try:
        reason = refusal(context.checkpoint, settings)
    except UsageError:
        raise
    except Exception as error:
        reason = reason_for(error)
    if reason is not None:
        log.warning("This checkpoint cannot stream, so the run cannot pass: %s", reason)
    return Results(replace(context, cannot_stream=reason), earlier.stages, earlier.without_output)


def _skip_reason(stage: Stage, earlier: Results) -> str | None:
    settings, own_reason = earlier.context.settings, getattr(package_of(stage), "skip_reason", None)
    if own_reason and (reason := own_reason(earlier.context)):
        return reason
    if stage.work is Work.MODEL and earlier.context.checkpoint and earlier.context.checkpoint.is_draft:
        return "a draft model does not run without its target"
    if stage.work is Work.MODEL and earlier.failed and not settings.keep_going:
        return f"errors in {', '.join(earlier.failed)} (--keep-going runs it anyway)"
    return None


def _without_input(stage: Stage, settings: Settings, needed: StageResult) -> StageResult:
    """Skipped only if what went wrong before it already rules out a pass."""
    name = needed.summary.name
    match needed.summary.status:
        case "passed":
            return unfinished(stage, settings, f"{name} left nothing to work on")
        case "failed":
            return skipped(stage, f"{name} left nothing to work on")
        case "error":
            return skipped(stage, f"{name} did not finish")
        case "skipped":
            return skipped(stage, str(needed.summary.reason))


def _is_not_worth_sharding(context: Context) -> bool:
    needing_shards = (stage for stage in context.settings.stages if Stage.SHARD in (stage, *stage.requires))
    return context.cannot_stream is not None and all(stage.work is Work.MODEL for stage in needing_shards)
