"""Writes a draft so that its folder appears whole or not at all.

Until then the files lie in a hidden folder under numbers, where no loader or watcher takes them for a checkpoint.
"""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout
from rich.filesize import decimal

from layerproof.checkpoint.selection import WEIGHTS
from layerproof.core.errors import CannotRunError, UsageError
from layerproof.core.progress import Advance
from layerproof.io.parallel import each
from layerproof.repair.copy.content import Content, Segment
from layerproof.repair.copy.draft import Draft
from layerproof.store.disk import sync

PARTIAL, LOCK = ".layerproof-partial", "lock"
FILES_AT_ONCE = 4
COPY_BYTES = 64 * 2**20  # for one call to the kernel; Ctrl-C and the progress bar wait this long
FICLONE = 0x40049409  # Linux's ioctl for a reflink


def require_destination(to: Path, inputs: Iterable[Path]) -> None:
    """Refuses, before any long work, a folder that cannot take the copy. Creates nothing."""
    for folder in inputs:
        if to.is_relative_to(folder.resolve()):
            raise UsageError(f"{to} lies within {folder}, which is never changed. Give --to a folder elsewhere.")
    try:
        nearest = next(path for path in (to, *to.parents) if os.path.lexists(path))
        if not nearest.is_dir():
            raise UsageError(f"{nearest} is not a folder. Give --to a new or empty folder.")
        if nearest == to and any(path.name != PARTIAL for path in to.iterdir()):
            raise UsageError(f"{to} is not empty. Give --to a new or empty folder.")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    except OSError as error:
        raise UsageError(f"Cannot write to {to}: {error.strerror}. Give --to another folder.") from None


class Staging:
    def __init__(self, to: Path) -> None:
        # A mount point, such as a container's volume, cannot be replaced, and its parent is on another disk. Replacing
        # the working directory would leave the user's shell in one that is gone.
        is_fixed = os.path.ismount(to) or to == Path.cwd() or not os.access(to.parent, os.W_OK)
        self._is_inside = to.is_dir() and (is_fixed or (to / PARTIAL).exists())
        self.to, self.folder = to, to / PARTIAL if self._is_inside else to.with_name(f".{to.name[:200]}{PARTIAL}")
        self._numbers = count()
        self._written: dict[str, Content] = {}

    def write(self, draft: Draft) -> Draft:
        """The same files, on the disk. Those that an earlier call wrote are not written again."""
        wanted = {name: content for name, content in draft.contents.items() if content is not self._written.get(name)}
        paths = {name: self.folder / f"{next(self._numbers)}.partial" for name in wanted}
        with self._failures():
            sizes = {name: content.length for name, content in wanted.items() if not _cloned(content, paths[name])}
            if (size := sum(sizes.values())) > (free := shutil.disk_usage(self.folder).free):
                message = f"The copy needs {decimal(size)} of disk, and that of {self.to} has {decimal(free)} free."
                raise CannotRunError(f"{message} Free some, or give --to a folder on a larger one.")
            each(
                "write the copy", sizes, lambda name, advance: _write(wanted[name], paths[name], advance), FILES_AT_ONCE
            )
            for name in self._written.keys() - (draft.contents.keys() - wanted.keys()):
                self._path(name).unlink()
                del self._written[name]
        for name, content in wanted.items():
            self._written[name] = _WrittenFile(paths[name], content.length)
        return Draft(draft.folder, dict(self._written))

    def publish(self) -> None:
        """Where the folder itself cannot be renamed into place, the files that make it load come last."""
        folder = self.to if self._is_inside else self.folder / "copy"
        with self._failures():
            for name in self._written:
                sync(self._path(name))
            for name in sorted(self._written, key=lambda name: (name.endswith(".json"), not name.endswith(WEIGHTS))):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                self._path(name).rename(folder / name)
            sync(folder)
            if not self._is_inside:
                if self.to.is_dir():
                    shutil.copymode(self.to, folder)
                folder.rename(self.to)
                sync(self.to.parent)

    def _path(self, name: str) -> Path:
        written = self._written[name]
        assert isinstance(written, _WrittenFile)
        return written.path

    @contextmanager
    def held(self) -> Iterator["Staging"]:
        """Clears away what a killed run left, and leaves nothing itself however the block ends."""
        with self._failures():
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                lock = FileLock(self.folder / LOCK).acquire(blocking=False)
            except Timeout:
                raise UsageError(f"Another repair is writing to {self.to}. Give --to another folder.") from None
        with lock:
            try:
                shutil.rmtree(self.folder / "copy", ignore_errors=True)
                for path in self.folder.glob("*.partial"):
                    path.unlink()
                yield self
            finally:
                shutil.rmtree(self.folder, ignore_errors=True)

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"Cannot write the copy to {self.to}: {error.strerror}."
            raise CannotRunError(f"{message} Mend that, or give --to another folder.") from error


class _WrittenFile(Content):
    def __init__(self, path: Path, length: int) -> None:
        super().__init__([Segment(str(path), 0, length)])
        self.path = path


def _cloned(content: Content, path: Path) -> bool:
    """Whether the content is all of one file, and the file system has made `path` a reflink of it."""
    match content.segments:
        case [Segment(str(origin), 0, length)]:
            with suppress(OSError), Path(origin).open("rb") as original, path.open("wb") as copy:
                fcntl.ioctl(copy.fileno(), FICLONE, original.fileno())
                return os.fstat(copy.fileno()).st_size == length
    return False


def _write(content: Content, path: Path, advance: Advance) -> None:
    with path.open("wb") as file:
        for segment in content.segments:
            for chunk in _left_by_the_kernel(segment, file, advance).chunks():
                file.write(chunk)
                advance(len(chunk))


def _left_by_the_kernel(segment: Segment, file: BinaryIO, advance: Advance) -> Segment:
    """Has the kernel copy what it can. If it fails, reading and writing the rest tells which side is at fault."""
    origin, offset, length = segment
    if isinstance(origin, str) and hasattr(os, "copy_file_range"):  # macOS has none
        file.flush()
        with suppress(OSError), Path(origin).open("rb") as original:
            while done := os.copy_file_range(original.fileno(), file.fileno(), min(length, COPY_BYTES), offset):
                offset, length = offset + done, length - done
                advance(done)
    return Segment(origin, offset, length)
