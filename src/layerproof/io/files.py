"""A checkpoint's files, wherever they are."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

MAX_JSON_BYTES = 256 * 2**20  # the largest tokenizers are about 30 MB
MAX_JSON_DEPTH = 64  # real configs and tokenizers nest under 10 deep
TEMPLATE_FOLDER = "additional_chat_templates"  # the one folder that transformers looks into

_TOO_DEEP = f"it is nested more than {MAX_JSON_DEPTH} deep"
_LFS_POINTER = b"version https://git-lfs"
_MAX_POINTER_BYTES = 1024  # Git LFS's own limit


class Files(Protocol):
    @property
    def sizes(self) -> Mapping[str, int]:
        """The size of each file by its name within the checkpoint."""

    def address(self, name: str) -> str:
        """What a `StoredTensor` in that file has as its `file`."""

    def read(self, file: str, offset: int, length: int) -> bytes:
        """`file` is a name or an address. Fewer bytes come back only at the file's end."""


class Stamp(NamedTuple):
    """Any write changes it: a writer can restore a file's size and modification time, but not its change time."""

    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, file: Path) -> "Stamp":
        status = file.stat()
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class LocalFiles:
    """A folder, read and never written. Links are followed, as the hub's cache is made of them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.stamps = {
            path.relative_to(self.folder).as_posix(): Stamp.of(path)
            for pattern in ("*", "[!.]*/*.safetensors", f"{TEMPLATE_FOLDER}/*.jinja")
            for path in sorted(self.folder.glob(pattern))
            if path.is_file() and not path.name.startswith(".")  # macOS leaves a ._ twin beside each file
        }
        self.sizes = {name: stamp.size for name, stamp in self.stamps.items()}

    def address(self, name: str) -> str:
        return str(self.folder / name)

    def read(self, file: str, offset: int, length: int) -> bytes:
        with (self.folder / file).open("rb") as stream:
            stream.seek(offset)
            return stream.read(length)


def read_json(files: Files, name: str, max_bytes: int | None = None) -> dict[str, Any]:
    """Raises ValueError with the reason if the file is not a JSON object of a sane size, in plain UTF-8."""
    size, max_bytes = files.sizes[name], max_bytes or MAX_JSON_BYTES
    if size > max_bytes:
        raise ValueError(f"it is {size:,} bytes, over the limit of {max_bytes:,}")
    try:
        data = json.loads(_as_text(files.read(name, 0, size)))
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if not isinstance(data, dict):
        raise ValueError("it is not a JSON object")
    if _is_too_deep(data):
        raise ValueError(_TOO_DEEP)
    return data


def is_lfs_pointer(files: Files, name: str) -> bool:
    """What a clone made without git-lfs holds in place of a large file."""
    return files.sizes[name] <= _MAX_POINTER_BYTES and files.read(name, 0, len(_LFS_POINTER)) == _LFS_POINTER


def _as_text(content: bytes) -> str:
    """Given bytes, json would take what loaders refuse: they open the file as UTF-8 text."""
    match json.detect_encoding(content):
        case "utf-8":
            return content.decode()
        case "utf-8-sig":
            raise ValueError("it begins with a byte-order mark, which loaders refuse; save it as plain UTF-8")
        case other:
            raise ValueError(f"it is in {other[:6].upper()}, which loaders refuse; save it as plain UTF-8")


def _is_too_deep(data: Any) -> bool:
    level = [data]
    for _ in range(MAX_JSON_DEPTH):
        members = (item.values() if isinstance(item, dict) else item for item in level)
        level = [value for values in members for value in values if type(value) in (dict, list)]
    return bool(level)
