"""The stages of a validation, and what each needs from the others."""

from collections.abc import Iterable
from enum import StrEnum


class Stage(StrEnum):
    FETCH = "fetch"
    STRUCTURE = "structure"
    SHARD = "shard"
    PROJECTIONS = "projections"
    ATTENTION = "attention"
    MLA = "mla"
    FLEX = "flex"
    LINEAR = "linear"
    GENERATION = "generation"
    QUALITY = "quality"


KERNEL_STAGES = (Stage.ATTENTION, Stage.MLA, Stage.FLEX, Stage.LINEAR)

# The stage that makes each stage's input.
INPUT_FROM = {
    Stage.STRUCTURE: Stage.FETCH,
    Stage.SHARD: Stage.STRUCTURE,
    Stage.PROJECTIONS: Stage.SHARD,
    Stage.GENERATION: Stage.SHARD,
    Stage.QUALITY: Stage.SHARD,
    **dict.fromkeys(KERNEL_STAGES, Stage.STRUCTURE),
}


def with_inputs(stages: Iterable[Stage]) -> list[Stage]:
    """`stages` and those that make their inputs, in running order."""
    wanted = set(stages)
    for stage in reversed(Stage):
        if stage in wanted and stage in INPUT_FROM:
            wanted.add(INPUT_FROM[stage])
    return [stage for stage in Stage if stage in wanted]
