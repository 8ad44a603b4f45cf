"""Where checkpoints are fetched from. Each source is a module that follows `Remote` or `Bucket`, and a row below."""

import os

from layerproof.core.errors import UsageError
from layerproof.sources import folder, hub, s3
from layerproof.sources.protocol import SPELLINGS, Bucket, FindDownload, Location, Origin, Remote, Source

BUCKETS: list[Bucket] = [s3]
# Asked in order. A path that exists wins over a repo of its name, as in transformers; the hub takes any URL left.
REMOTES: list[Remote] = [*BUCKETS, hub]


def locate(model: str, revision: str | None = None) -> Location:
    """Parses a MODEL argument and its --revision, without the network."""
    model = model if os.path.lexists(model) else model.strip()
    if not model:
        raise UsageError(f"The model's name is empty. {SPELLINGS}")
    found = next(filter(None, (source.parse(model) for source in _sources())), None)
    if found is None:
        raise folder.not_found(model)
    if not revision or revision == found.revision:
        return found
    if source_of(found.id) not in REMOTES:
        raise UsageError(f"{found.id} is a folder, which has no revisions. Leave out --revision.")
    if found.revision is not None:
        raise UsageError(f"Two revisions of {found.id} are given, '{found.revision}' and '{revision}'. Keep one.")
    return Location(found.id, revision)


def check_url(model: str) -> None:
    """Refuses a URL that no machine could read, or that holds credentials. A folder need not be on this one."""
    if "://" in model and not model.startswith("file://"):
        locate(model)


def absolute(model: str) -> str:
    """A MODEL argument that means the same in any working directory."""
    id = locate(model).id
    return model if source_of(id) in REMOTES else id


def pin(location: Location, find_download: FindDownload, *, code: bool) -> Origin:
    """With `code`, Python files are among those to download."""
    origin = source_of(location.id).pin(location, find_download)
    files = {name: file for name, file in origin.files.items() if code or not name.endswith(".py")}
    return origin.model_copy(update={"files": files})


def require_unchanged(*origins: Origin | None) -> None:
    """Raises ChangedError if a folder or a remote no longer has the files that were pinned."""
    for origin in filter(None, origins):
        source_of(origin.id).require_unchanged(origin)


def source_of(id: str) -> Source:
    return next(source for source in _sources() if source.canonical_id(id))


def remote_of(origin: Origin) -> Remote:
    return next(remote for remote in REMOTES if remote.canonical_id(origin.id))


def bucket_of(url: str) -> Bucket | None:
    return next((bucket for bucket in BUCKETS if url.lower().startswith(bucket.SCHEME)), None)


def canonical_id(id: str) -> str:
    return source_of(id).canonical_id(id) or id


def _sources() -> list[Source]:
    return [folder, *REMOTES]
