"""--delete-original: a downloaded file goes once its shards are synced and shown to give back every byte of it."""

import functools
import threading
from collections.abc import Mapping
from pathlib import Path

from layerproof.checkpoint.claims import changing, used_by_others
from layerproof.checkpoint.content import Advance
from layerproof.checkpoint.disk import link, sync
from layerproof.checkpoint.downloaded import FREED, DownloadedFiles, Extent, Stub, stub_path
from layerproof.checkpoint.layout import Layout
from layerproof.checkpoint.model import Checkpoint
from layerproof.home import write_atomically


class Freeing:
    def __init__(self, checkpoint: Checkpoint, layouts: Mapping[str, Layout]) -> None:
        self.checkpoint = checkpoint
        self.freed_bytes = 0
        self.kept: dict[str, str] = {}  # why, by file; it reads on from the file's name
        self._module_of = {tensor.name: module for module, layout in layouts.items() for tensor in layout.tensors}
        self._layouts = layouts
        self._shards: dict[str, tuple[Path, str]] = {}  # each finished module's file and digest
        self._waiting: dict[str, set[str]] = {}  # the modules that each file still waits for
        self._lock = threading.Lock()
        for name, header in checkpoint.headers.items():
            if why := self._reason_to_keep(name):
                self.kept[name] = why
            elif (checkpoint.folder / name).exists():
                self._waiting[name] = {self._module_of[tensor.name] for tensor in header.tensors}

    @property
    def sizes(self) -> list[int]:
        """Of the files that are yet to be freed."""
        return [self.checkpoint.files.sizes[name] for name in self._waiting]

    def after(self, module: str, shard: Path, digest: str, advance: Advance) -> None:
        """Frees the files that waited only for this module. Any thread may call it."""
        with self._lock:
            self._shards[module] = shard, digest
            ready = [name for name, modules in self._waiting.items() if modules <= self._shards.keys()]
            modules_of = {name: self._waiting.pop(name) for name in ready}
        for name, modules in modules_of.items():
            self._free(name, modules, advance)

    def _reason_to_keep(self, name: str) -> str | None:
        if not isinstance(self.checkpoint.files, DownloadedFiles):
            return "was not downloaded by layerproof"
        if (self.checkpoint.folder / name).is_symlink():
            return "belongs to the hub's cache, which other programs share"
        if any(tensor.name not in self._module_of for tensor in self.checkpoint.headers[name].tensors):
            return "is damaged"
        return None

    def _free(self, name: str, modules: set[str], advance: Advance) -> None:
        files = self.checkpoint.files
        assert isinstance(files, DownloadedFiles)
        shards = dict(self._shards[module][::-1] for module in modules)
        stub, freed = self._stub(name, modules), files.folder / FREED
        drafts = stub.model_copy(update={"extents": [e._replace(shard=str(shards[e.shard])) for e in stub.extents]})
        for shard in shards.values():
            sync(shard)
        if not files.origin.files[name].matches(functools.partial(drafts.read, freed), advance):
            self.kept[name] = "does not have the hub's hash when put together again from its shards"
            return
        with self._lock, changing(files.folder):
            if used_by_others(files.folder, files):
                self.kept[name] = "is in use by another run"
                return
            freed.mkdir(exist_ok=True)
            for digest, shard in shards.items():
                if not ((freed / digest).exists() and (freed / digest).samefile(shard)):
                    link(shard, freed / "draft")
                    sync(freed / "draft")
                    (freed / "draft").replace(freed / digest)
            write_atomically(stub_path(files.folder, name), stub.model_dump_json())
            for path in (stub_path(files.folder, name), freed, files.folder):
                sync(path)
            files.stubs[files.address(name)] = stub
            (files.folder / name).unlink()
            self.freed_bytes += files.sizes[name]

    def _stub(self, name: str, modules: set[str]) -> Stub:
        header = self.checkpoint.headers[name]
        places = {
            tensor.name: (self._shards[module][1], tensor.offset)
            for module in modules
            for tensor in self._layouts[module].placed_in(self._shards[module][0]).tensors
        }
        extents = [Extent(t.offset, t.length, *places[t.name]) for t in header.tensors if t.length]
        return Stub(header=self.checkpoint.files.read(name, 0, header.data_start), extents=extents)
