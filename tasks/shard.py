"""The task that writes one file per layer."""

from dataclasses import dataclass

from layerproof.checkpoint.model import Checkpoint
from layerproof.checks import shard as check
from layerproof.checks.fetch import Subject
from layerproof.checks.stage import skipped
from layerproof.report.record import Outcome
from layerproof.settings import Settings
from layerproof.stages import Stage
from layerproof.tasks.stage import Step, attempt, stage_task, without_input


@dataclass(frozen=True)
class Sharded:
    original: Checkpoint
    shards: Checkpoint
    source: Checkpoint | None


@stage_task(Stage.SHARD)
def shard(settings: Settings, structured: Step[Subject], refusal: str | None) -> Step[Sharded]:
    """`refusal` is why the checkpoint cannot stream."""
    subject = structured.product
    if subject is None or not subject.checkpoint.tensors:
        return without_input(Stage.SHARD, settings, structured)
    if refusal is not None and not {Stage.SHARD, Stage.PROJECTIONS}.intersection(settings.stages):
        return Step(skipped(Stage.SHARD, "only streaming would read the shards, and this checkpoint cannot stream"))

    def write() -> tuple[Outcome, Sharded]:
        outcome, shards = check.shard(subject.checkpoint, settings)
        return outcome, Sharded(subject.checkpoint, shards, subject.source)

    return attempt(Stage.SHARD, settings, write)
