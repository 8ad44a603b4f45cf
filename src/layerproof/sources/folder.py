"""A folder on this machine. It is read in place and never written."""

import hashlib
import os
from pathlib import Path
from urllib.parse import unquote, urlsplit

from layerproof.checkpoint.description import INDEX
from layerproof.checkpoint.selection import (
    WEIGHTS,
    companions,
    own_stamps,
    refuse_other_formats,
    require_weights,
    weight_files,
)
from layerproof.core.errors import UsageError, did_you_mean
from layerproof.core.paths import expanded
from layerproof.io.files import LocalFiles, Stamp
from layerproof.sources.protocol import SPELLINGS, ChangedError, FindDownload, Listing, Location, Origin, json_digest

# The names under which a file grows before it is renamed into place. While a copy replaces an older checkpoint,
# nothing else shows that some of its files are still the old ones.
TEMPORARY_NAMES = (
    ".[!_]*.safetensors.*",  # rsync
    "*.safetensors." + "[0-9a-fA-F]" * 8,  # aws s3
    "*.safetensors*.part",
    "*.safetensors*.partial",  # rclone
    "*.safetensors*tmp",  # gsutil, and many a script
    ".tmp??????",  # safetensors itself
    ".cache/huggingface/download/*.incomplete",
)


def parse(model: str) -> Location | None:
    path = _path(model)
    if os.path.lexists(path):
        return Location(str(_folder_of(path)))
    if model.startswith("file://"):
        raise not_found(model)
    return None


def canonical_id(id: str) -> str | None:
    return id if Path(id).is_absolute() else None


def pin(location: Location, find_download: FindDownload) -> Origin:
    folder = Path(location.id)
    require_checkpoint(folder, location.id)
    return Origin(id=location.id, folder=folder, stamps=own_stamps(LocalFiles(folder)))


def require_unchanged(origin: Origin) -> None:
    try:
        now = own_stamps(LocalFiles(Path(origin.id)))
    except OSError as error:
        raise ChangedError(f"{origin.id} changed during the run: {error}. Run again once it is written.") from None
    if changed := sorted(name for name in now | origin.stamps if now.get(name) != origin.stamps.get(name)):
        raise ChangedError(f"{changed[0]} in {origin.id} changed during the run. Run again once it is written.")


def list_files(location: Location) -> Listing:
    folder = Path(location.id)
    return Listing(
        id=location.id,
        revision="",
        files=LocalFiles(folder),
        version=lambda name: _version(folder / name),
        temporary_files=lambda: (path.name for pattern in TEMPORARY_NAMES for path in folder.glob(pattern)),
    )


def stamp(location: Location) -> str:
    folder = Path(location.id)
    next(folder.iterdir(), None)  # raises for a folder that may not be read, which would otherwise look empty
    return json_digest(LocalFiles(folder).stamps)


def require_checkpoint(folder: Path, id: str) -> None:
    try:
        broken = [path for path in folder.iterdir() if path.name.endswith(WEIGHTS) and not path.exists()]
        names = LocalFiles(folder).sizes
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename or folder}: {error.strerror}.") from None
    if broken and not any(name == INDEX or name.endswith(WEIGHTS) for name in names):
        raise UsageError(f"{broken[0]} is a link to a file that is gone. Copy or download the checkpoint again.")
    require_weights(id, names)
    for name in (*weight_files(names, ()), *companions(names)):
        if not os.access(folder / name, os.R_OK):
            raise UsageError(f"Cannot read {folder / name}: Permission denied. Make it readable for this user.")


def not_found(model: str) -> UsageError:
    path = _path(model)
    return UsageError(f"There is no folder or file '{path}'. {nearest_folder(path) or SPELLINGS}")


def nearest_folder(path: Path) -> str | None:
    try:
        return did_you_mean(path.name, (entry.name for entry in path.parent.iterdir() if entry.is_dir()))
    except (OSError, ValueError):
        return None


def _path(model: str) -> Path:
    return expanded(unquote(urlsplit(model).path) if model.startswith("file://") else model)


def _folder_of(path: Path) -> Path:
    if not path.exists():
        raise UsageError(f"{path} is a link to {path.readlink()}, which does not exist.")
    if not path.is_dir():
        refuse_other_formats(str(path), [path.name])
        path = path.parent  # before links are followed: a file in the hub's cache is a link into a folder of blobs
    main = path / "refs" / "main"
    if os.path.isfile(main) and (snapshot := path / "snapshots" / main.read_text().strip()).is_dir():  # noqa: PTH113
        path = snapshot
    return path.resolve()


def _version(file: Path) -> object:
    """Weights are too large to read at every poll."""
    if file.name.endswith(WEIGHTS):
        return Stamp.of(file)
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
