"""What a stage is given, and hands on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from layerproof.checkpoint.description import Checkpoint
from layerproof.checkpoint.matching import Matching
from layerproof.report.record import Outcome
from layerproof.settings import Settings
from layerproof.sources.protocol import Origin

if TYPE_CHECKING:
    from layerproof.stages.projections.measurements import LayerResult


@dataclass(frozen=True)
class Request:
    """The model and its source, each pinned to one revision."""

    model: Origin
    source: Origin | None
    missing_source: str | None = None  # why there is none, though the settings name one
    base_model: str | None = None  # what `--source auto` would be, in a run that was given no source

    @property
    def is_local(self) -> bool:
        return all(origin.folder is not None for origin in (self.model, self.source) if origin)


@dataclass(frozen=True, repr=False)
class Context:
    """Pruning leaves the downloads and shards of these checkpoints alone for as long as they live."""

    settings: Settings
    request: Request | None = None  # None in a run that checks kernels alone
    cases: Sequence[str] = ()  # patterns of the kernel cases to run; none means all
    checkpoint: Checkpoint | None = None  # from `fetch`
    source: Checkpoint | None = None  # from `fetch`
    matching: Matching | None = None  # from `structure`: of the checkpoint's matrices with the source's
    shards: Checkpoint | None = None  # from `shard`
    measured: Sequence["LayerResult"] = ()  # from `shard`: the layers that `projections` need not read again
    cannot_stream: str | None = None  # why not; asked before `shard`


# Each stage's package has one of these, called `run`. It may also have `skip_reason(settings) -> str | None`.
StageFunction = Callable[[Context], tuple[Outcome, Context]]
