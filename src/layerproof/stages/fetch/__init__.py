"""The `fetch` stage: downloads one pinned revision and verifies its hashes. A folder is read in place."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from layerproof.checkpoint.description import Checkpoint
from layerproof.checkpoint.opening import open_checkpoint, open_folder
from layerproof.core.errors import CannotRunError, LayerproofError, UsageError
from layerproof.core.findings import Rule, Violation
from layerproof.core.records import Metrics
from layerproof.report.record import Outcome
from layerproof.settings import Settings
from layerproof.sources import check_url, locate, pin, remote_of
from layerproof.sources.model_card import AUTO, base_model, card_of
from layerproof.sources.protocol import Origin, RemoteFiles
from layerproof.stages.context import Context, Request
from layerproof.store.downloads import Download, download, last_download, open_download

WRONG_HASH = "differs from the hub's hash, on two downloads"

# Whether to go on without the source after this error. If so, the model's own checks run, and the run is incomplete.
CanDoWithout = Callable[[LayerproofError], bool]


class FetchMetrics(Metrics, frozen=True):
    files: int
    bytes: int
    downloaded_bytes: int


def resolve(model: str, settings: Settings, can_do_without: CanDoWithout = lambda _: False) -> Request:
    """Pins both models to their commits. Whatever is wrong with either argument is raised here, before long work."""
    origin = pin(locate(model, settings.revision), last_download, code=settings.trust_remote_code)
    if settings.source is None:
        with suppress(LayerproofError):  # the card is no part of what is checked
            return Request(origin, None, base_model=base_model(origin.id, card_of(origin)).id)
        return Request(origin, None)
    try:
        return Request(origin, _pin_source(settings.source, origin, settings))
    except LayerproofError as error:
        if not can_do_without(error):
            raise
        check_url(settings.source)  # the report holds the settings, and must hold no credentials
        return Request(origin, None, str(error))


def _pin_source(name: str, model: Origin, settings: Settings) -> Origin:
    try:
        location = base_model(model.id, card_of(model)) if name == AUTO else locate(name)
        source = pin(location, last_download, code=settings.trust_remote_code)
    except UsageError as error:
        raise UsageError(f"--source: {error}") from None
    if source.folder is not None:
        _require_undamaged(open_folder(source.folder, source.id))
    return source


HASH_MISMATCH = Rule(
    "hash-mismatch",
    summary="A downloaded file does not have the hash that the hub lists for it.",
    why="The bytes that a server would get are not the bytes that were uploaded, so nothing in them can be trusted.",
    hint="Download it without any proxy or mirror. If it still differs, upload the file again.",
)


def run(context: Context, can_do_without: CanDoWithout = lambda _: False) -> tuple[Outcome, Context]:
    request = context.request
    assert request is not None
    try:
        source, source_downloaded = (None, 0) if request.source is None else _fetch_source(request.source)
    except LayerproofError as error:
        if not can_do_without(error):
            raise
        source, source_downloaded, request = None, 0, Request(request.model, None, str(error))
    checkpoint, downloaded, mismatched = _fetch(request.model)
    sizes = checkpoint.files.sizes
    outcome = Outcome(
        findings=HASH_MISMATCH.over(Violation(name, WRONG_HASH) for name in mismatched),
        not_checked=[*request.model.not_checked, *(request.source.not_checked if request.source else ())],
        unfinished=request.missing_source and f"Nothing was compared with the source. {request.missing_source}",
        metrics=FetchMetrics(
            files=len(sizes), bytes=sum(sizes.values()), downloaded_bytes=downloaded + source_downloaded
        ),
    )
    return outcome, replace(context, request=request, checkpoint=checkpoint, source=source)


def open_headers(request: Request) -> Checkpoint:
    """The model without its weights. A remote one is read by ranges, and nothing of it is stored."""
    return _open_headers(request.model)


def open_source_headers(request: Request) -> Checkpoint | None:
    """The source in the same way, if there is one."""
    if request.source is None:
        return None
    source = _open_headers(request.source)
    _require_undamaged(source)
    return source


def _open_headers(origin: Origin) -> Checkpoint:
    if origin.folder is not None:
        return open_folder(origin.folder, origin.id, origin.revision)
    remote = remote_of(origin)
    if remote.is_offline():
        checkpoint = open_download(origin)
    else:
        checkpoint = open_checkpoint(RemoteFiles(origin, remote.stream), origin.id, origin.revision)
    return replace(checkpoint, unfetched_code=origin.code)


def _fetch(origin: Origin) -> Download:
    if origin.folder is None:
        fetched = download(origin)
        return fetched._replace(checkpoint=replace(fetched.checkpoint, unfetched_code=origin.code))
    return Download(open_folder(origin.folder, origin.id, origin.revision), 0, [])


def _fetch_source(origin: Origin) -> tuple[Checkpoint, int]:
    source, downloaded, mismatched = _fetch(origin)
    if mismatched:
        raise CannotRunError(
            f"The source {source.id} is damaged: {mismatched[0]} {WRONG_HASH}. "
            "Try another network or mirror, or leave out --source."
        )
    _require_undamaged(source)
    return source, downloaded


def _require_undamaged(source: Checkpoint) -> None:
    """A comparison with a damaged source would blame the checkpoint for the source's faults."""
    if source.damage:
        first, others = source.damage[0], len(source.damage) - 1
        raise UsageError(
            f"The source {source.id} is damaged: {first.file} {first.detail}"
            f"{f' ({others} more of its files are too)' if others else ''}. Get it again, or leave out --source."
        )
