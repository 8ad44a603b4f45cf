"""Which files are copied, and where their bytes lie."""

import logging
import os
from pathlib import Path

from layerproof.checkpoint.description import Checkpoint
from layerproof.checkpoint.selection import WEIGHTS, companions, template_files
from layerproof.io.files import Files
from layerproof.io.ranges import reading
from layerproof.repair.copy.content import Content, Segment
from layerproof.store.downloads import STUBS, DownloadedFiles

log = logging.getLogger(__name__)


def content_of_file(files: Files, name: str) -> Content:
    path = files.address(name)
    if isinstance(files, DownloadedFiles) and (stub := files.stubs.get(path)):  # --delete-original left its shards
        segments = (
            Segment(str(files.folder / STUBS / each.shard), each.shard_offset, each.length) for each in stub.extents
        )
        return Content([Segment(stub.header, 0, len(stub.header)), *segments])
    return Content([Segment(path, 0, files.sizes[name])])


def original_files(checkpoint: Checkpoint) -> dict[str, Content]:
    """All that was downloaded, or all of a folder but for hidden folders such as .git.

    A link is followed if loaders follow it, or if it leads where those do. Any other could put a private file in a
    copy that is about to be published.
    """
    files, folder = checkpoint.files, checkpoint.folder
    if isinstance(files, DownloadedFiles):
        return {name: content_of_file(files, name) for name in files.sizes}
    weights = [name for name in files.sizes if name.endswith((WEIGHTS, f"{WEIGHTS}.index.json"))]
    needed = {*weights, *companions(files.sizes, code=True), *template_files(files.sizes), checkpoint.config_file}
    contents = {name: content_of_file(files, name) for name in files.sizes if name in needed}
    root = folder.resolve()
    homes = {_linked_folder(folder / name) for name in weights}
    homes = {home for home in homes if not home.is_relative_to(root)}
    with reading(str(folder)):
        for parent, folders, names in os.walk(folder):
            folders[:] = [name for name in folders if not name.startswith(".")]
            for path in (Path(parent, name) for name in (*names, *folders)):
                name, real = path.relative_to(folder).as_posix(), Path(os.path.realpath(path))
                if name in contents or (path.is_dir() and not path.is_symlink()):
                    continue
                if real.is_file() and (real.is_relative_to(root) or _linked_folder(path) in homes):
                    contents[name] = Content([Segment(str(path), 0, real.stat().st_size)])
                else:
                    log.warning("%a is not copied: it is no file, or a link that leads out of the model.", name)
    return contents


def _linked_folder(path: Path) -> Path:
    """Where a link leads in one step. In the hub's cache that is the repo's blobs, which may lead further."""
    return (path.parent / path.readlink() if path.is_symlink() else path).parent.resolve()
