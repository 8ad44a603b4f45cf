"""What every source of checkpoints provides, and the records that it works with."""

import contextlib
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from pydantic import BaseModel, Field

from layerproof.checkpoint.description import INDEX
from layerproof.checkpoint.selection import WEIGHTS, companions, require_weights, template_files, weight_files
from layerproof.core.errors import CannotRunError
from layerproof.core.findings import NotChecked
from layerproof.core.identity import ModelIdentity
from layerproof.io.files import Files, Stamp, read_json

MODEL_CARD = "README.md"
SPELLINGS = "Give org/name, org/name@revision, a hub URL, s3://bucket/prefix, a folder, or a file in that folder."
SECRET_IN_QUERY = re.compile(r"\?.*(x-amz-|signature|secret|access_?key|token|password)[\w-]*=", re.IGNORECASE)


class ChangedError(CannotRunError):
    """The files at a location are no longer the ones that were pinned."""


@dataclass(frozen=True)
class Location:
    """A parsed MODEL argument."""

    id: str  # a hub repo, an s3:// URL or an absolute path
    revision: str | None = None  # a branch, tag or commit; None for a folder or the default branch


class RemoteFile(BaseModel, frozen=True):
    size: int
    hash: str  # as its source lists it: a hash of the content, or only a tag that changes with it
    lfs: bool = False  # whether the hub keeps it in Git LFS


class Origin(BaseModel, frozen=True):
    """A location pinned to one revision. A download stores it as .origin.json."""

    id: str
    revision: str = ""  # 40 to 64 hex digits that stand for the content, such as a commit; empty for a folder
    asked_as: str = ""  # the branch, tag or commit that was pinned to it
    folder: Path | None = None  # where it is, if it is read in place
    files: dict[str, RemoteFile] = {}  # what to download, if it is not
    code: list[str] | None = None  # its Python files, downloaded or not; None in a record that did not list them
    card: RemoteFile | None = Field(default=None, exclude=True)  # its model card, which is not downloaded
    not_checked: list[NotChecked] = Field(default=[], exclude=True)
    stamps: dict[str, Stamp] = Field(default={}, exclude=True)  # of a folder's files, to tell if one is written to

    @property
    def identity(self) -> ModelIdentity:
        """With no fingerprint, which takes reading the weights."""
        return ModelIdentity(id=self.id, revision=self.revision)


@dataclass(frozen=True)
class Listing:
    """All the files at a location now, whether or not they make a checkpoint."""

    id: str
    revision: str
    files: Files
    version: Callable[[str], object]  # of a file: JSON that changes whenever its content does
    temporary_files: Callable[[], Iterable[str]] = tuple  # those that a copying tool is still writing


# The complete download, if there is one, that an id and a revision meant most recently.
FindDownload = Callable[[str, str], Origin | None]


class Source(Protocol):
    """A module of this package."""

    def parse(self, model: str) -> Location | None:
        """None if the argument is not written this source's way. Never asks the network."""

    def canonical_id(self, id: str) -> str | None:
        """One spelling for all the ids that mean the same model. None if the id is another source's."""

    def pin(self, location: Location, find_download: FindDownload) -> Origin:
        """The checkpoint that the location means now. Raises UsageError if there is none."""

    def require_unchanged(self, origin: Origin) -> None:
        """Raises ChangedError if the pinned files are no longer the ones to be had."""

    def list_files(self, location: Location) -> Listing: ...

    def stamp(self, location: Location) -> str:
        """Changes whenever a file may have, and costs less than a listing. Empty if there is no such shortcut."""


class Hasher(Protocol):
    def update(self, data: bytes, /) -> object: ...
    def hexdigest(self) -> str: ...


class Remote(Source, Protocol):
    """A source whose checkpoints are downloaded."""

    def stream(self, origin: Origin, name: str, start: int, stop: int) -> Iterator[bytes]:
        """Bytes `start` to `stop` of a file."""

    def hasher(self, file: RemoteFile) -> Hasher | None:
        """Gives `file.hash` once it has been fed the file's bytes. None if that is no hash of them."""

    def cached_file(self, origin: Origin, name: str) -> Path | None:
        """The file in the cache of the source's own client. It is linked to, and never written or deleted."""

    def is_offline(self) -> bool: ...


class Bucket(Remote, Protocol):
    """A remote whose ids are paths, so that one of them can be watched for the checkpoints below it."""

    SCHEME: str  # such as "s3://"

    def walk(self, id: str) -> Iterator[tuple[str, RemoteFile]]:
        """Every file below `id`, by its path from there."""

    def revision_of(self, files: Mapping[str, RemoteFile]) -> str:
        """What `pin` would give a checkpoint with these files."""


def json_digest(value: object) -> str:
    """Stored in the watcher's state and in idempotency keys: a change here validates everything again."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def stays_inside(name: str) -> bool:
    """Listed names become paths here. Those that begin with a dot are also kept for layerproof's own files."""
    return all(part and not part.startswith(".") for part in name.split("/")) and "\0" not in name


class RemoteFiles:
    """A revision's files, read by range and never stored."""

    def __init__(self, origin: Origin, stream: Callable[[Origin, str, int, int], Iterator[bytes]]) -> None:
        self.origin, self._stream = origin, stream
        self.sizes: Mapping[str, int] = {name: file.size for name, file in origin.files.items()}

    def address(self, name: str) -> str:
        return name

    def read(self, file: str, offset: int, length: int) -> bytes:
        return b"".join(self._stream(self.origin, file, offset, min(offset + length, self.sizes[file])))

    def checkpoint_only(self) -> Origin:
        """The origin, less the files that no loader reads."""
        require_weights(self.origin.id, self.sizes)
        all_weights = [name for name in self.sizes if name.endswith(WEIGHTS)]
        # The index can be 30 MB, so it is read only where it decides something.
        indexed = self.indexed() if weight_files(all_weights, ()) != all_weights else set()
        wanted = {INDEX, *companions(self.sizes, code=True), *weight_files(self.sizes, indexed)}
        wanted.update(template_files(self.sizes))
        files = {name: file for name, file in self.origin.files.items() if name in wanted}
        code = [name for name in files if name.endswith(".py")]
        return self.origin.model_copy(update={"files": files, "code": code, "card": self.origin.files.get(MODEL_CARD)})

    def indexed(self) -> set[str]:
        """The files that the index names."""
        if INDEX in self.sizes:
            with contextlib.suppress(ValueError):  # the structure stage reports a bad index
                if isinstance(index := read_json(self, INDEX).get("weight_map"), dict):
                    return {file.removeprefix("./") for file in index.values() if isinstance(file, str)}
        return set()
