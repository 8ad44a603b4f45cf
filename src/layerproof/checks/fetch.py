"""Are the files of one pinned revision here, and are they the hub's? A local folder is used where it lies."""

from dataclasses import dataclass

from layerproof.checkpoint.downloaded import open_download
from layerproof.checkpoint.location import locate
from layerproof.checkpoint.model import Checkpoint, open_checkpoint, open_folder
from layerproof.checkpoint.origin import Origin
from layerproof.checkpoint.pinning import pin
from layerproof.errors import CannotRunError, UsageError
from layerproof.report.findings import Case, NotChecked
from layerproof.report.record import Outcome
from layerproof.report.rules.storage import HASH_MISMATCH
from layerproof.settings import Settings

WRONG_HASH = "differs from the hub's hash, on two downloads"


@dataclass(frozen=True)
class Request:
    model: Origin
    source: Origin | None


@dataclass(frozen=True)
class Subject:
    """Pruning leaves the downloads of these checkpoints alone for as long as they live."""

    checkpoint: Checkpoint
    source: Checkpoint | None


def resolve(model: str, settings: Settings) -> Request:
    """Pins both models to their commits. Whatever is wrong with either argument is raised here, before long work."""
    location = locate(model, settings.revision)
    source = None
    if settings.source is not None:
        try:
            source = pin(locate(settings.source), code=settings.trust_remote_code)
        except UsageError as error:
            raise UsageError(f"--source: {error}") from None
        if source.folder is not None:
            _require_sound(open_folder(source.folder, source.id))
    return Request(pin(location, code=settings.trust_remote_code), source)


def fetch(request: Request, settings: Settings) -> tuple[Outcome, Subject]:
    source, source_downloaded = (None, 0) if request.source is None else _bring_source(request.source)
    checkpoint, downloaded, mismatched = _bring(request.model)
    sizes = checkpoint.files.sizes
    outcome = Outcome(
        findings=HASH_MISMATCH.over(Case(name, WRONG_HASH) for name in mismatched),
        not_checked=[
            NotChecked(what=f"{origin.id} against the hub's hashes", why="HF_HUB_OFFLINE is set; unset it")
            for origin in (request.model, request.source)
            if origin is not None and origin.folder is not None and origin.revision
        ],
        metrics={"files": len(sizes), "bytes": sum(sizes.values()), "downloaded_bytes": downloaded + source_downloaded},
    )
    return outcome, Subject(checkpoint, source)


def open_headers(request: Request) -> Checkpoint:
    """The model without its weights. One on the hub is read by ranges, and nothing of it is stored."""
    origin = request.model
    if origin.folder is not None:
        return open_folder(origin.folder, origin.id, origin.revision)
    from huggingface_hub import constants

    from layerproof.checkpoint.hub import HubFiles

    if constants.is_offline_mode():
        return open_download(origin)
    return open_checkpoint(HubFiles(origin), origin.id, origin.revision)


def _bring(origin: Origin) -> tuple[Checkpoint, int, list[str]]:
    """The checkpoint, the bytes downloaded for it, and its files whose hash is wrong."""
    if origin.folder is not None:
        return open_folder(origin.folder, origin.id, origin.revision), 0, []
    from layerproof.checkpoint.download import download

    return download(origin)


def _bring_source(origin: Origin) -> tuple[Checkpoint, int]:
    source, downloaded, mismatched = _bring(origin)
    if mismatched:
        raise CannotRunError(
            f"The source {source.id} is damaged: {mismatched[0]} {WRONG_HASH}. "
            "Try another network or mirror, or leave out --source."
        )
    _require_sound(source)
    return source, downloaded


def _require_sound(source: Checkpoint) -> None:
    """A comparison with a damaged source would blame the checkpoint for the source's faults."""
    if source.damage:
        first, others = source.damage[0], len(source.damage) - 1
        raise UsageError(
            f"The source {source.id} is damaged: {first.file} {first.detail}"
            f"{f' ({others} more of its files are too)' if others else ''}. Get it again, or leave out --source."
        )
