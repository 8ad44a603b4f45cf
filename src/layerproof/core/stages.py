"""The stages of a validation. Each has a package of its name in `stages/`."""

from enum import Enum, StrEnum, auto
from typing import Self


class Work(Enum):
    """What a stage does, which decides when the pipeline skips it."""

    FILES = auto()  # writes files that later stages read
    HEADERS = auto()  # checks headers and configs
    WEIGHTS = auto()  # checks the weights, on a device
    KERNELS = auto()  # checks a device's kernels, with or without a checkpoint
    MODEL = auto()  # runs the model, on a device


class Stage(StrEnum):
    """The stages, in running order."""

    # The stage's name, its work, and the stage whose output it reads.
    FETCH = "fetch", Work.FILES
    STRUCTURE = "structure", Work.HEADERS, "fetch"
    ENGINE = "engine", Work.HEADERS, "structure"
    SHARD = "shard", Work.FILES, "structure"
    PROJECTIONS = "projections", Work.WEIGHTS, "shard"
    ATTENTION = "attention", Work.KERNELS, "structure"
    MLA = "mla", Work.KERNELS, "structure"
    FLEX = "flex", Work.KERNELS, "structure"
    LINEAR = "linear", Work.KERNELS, "structure"
    GENERATION = "generation", Work.MODEL, "shard"
    QUALITY = "quality", Work.MODEL, "shard"
    SERVING = "serving", Work.MODEL, "shard"

    work: Work
    _needs: str | None

    def __new__(cls, name: str, work: Work = Work.HEADERS, needs: str | None = None) -> Self:
        stage = str.__new__(cls, name)
        stage._value_, stage.work, stage._needs = name, work, needs
        return stage

    @property
    def inputs(self) -> list["Stage"]:
        """The stages whose output it reads, directly or not, the nearest first."""
        return [Stage(self._needs), *Stage(self._needs).inputs] if self._needs else []

    @property
    def requires(self) -> list["Stage"]:
        """The inputs that it cannot do without. Weights are checked in the original files if there are no shards."""
        return [stage for stage in self.inputs if stage is not Stage.SHARD or self.work is Work.MODEL]

    @property
    def uses_device(self) -> bool:
        return self.work not in (Work.FILES, Work.HEADERS)


# The stages of the commands that run without Prefect.
INSPECT_STAGES = (Stage.STRUCTURE, Stage.ENGINE)
CHECK_STAGES = (Stage.FETCH, Stage.STRUCTURE, Stage.ENGINE, Stage.PROJECTIONS)
KERNEL_STAGES = tuple(stage for stage in Stage if stage.work is Work.KERNELS)
