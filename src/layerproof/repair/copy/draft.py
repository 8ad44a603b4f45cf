"""The copy before it is written. It opens as a checkpoint, so each repair is checked without writing any weights."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from layerproof.checkpoint.description import Checkpoint
from layerproof.checkpoint.opening import open_checkpoint
from layerproof.io.files import TEMPLATE_FOLDER, LocalFiles, read_json
from layerproof.io.reader import Loaded, arrange
from layerproof.io.scalars import read_scalars
from layerproof.io.tensors import StoredTensor
from layerproof.repair.copy.content import Content, Segment

MAX_NAME_BYTES = 255  # of every common file system
# What `LocalFiles` lists of a folder.
_LISTED = re.compile(rf"[^./][^/]*|[^./][^/]*/[^./][^/]*\.safetensors|{TEMPLATE_FOLDER}/[^./][^/]*\.jinja")


class Draft(LocalFiles):
    """The files that `folder` is to have. A tensor's `file` is a name among them, or else a path on the disk."""

    def __init__(self, folder: Path, contents: Mapping[str, Content]) -> None:
        self.folder, self.contents = folder, contents
        listed = sorted(filter(_LISTED.fullmatch, contents), key=PurePosixPath)
        self.sizes = {name: contents[name].length for name in listed}

    def address(self, name: str) -> str:
        return name

    def can_hold(self, name: str) -> bool:
        """Whether a file could be written under a name that an index gives, and would then be found."""
        path = PurePosixPath(name)
        is_taken = str(path.parent) in self.contents or any(each.startswith(f"{name}/") for each in self.contents)
        is_short = all(len(os.fsencode(part)) <= MAX_NAME_BYTES for part in path.parts)
        return bool(_LISTED.fullmatch(name)) and is_short and not is_taken

    def read(self, file: str, offset: int, length: int) -> bytes:
        return self._range(file, offset, length).read()

    def content_of(self, tensor: StoredTensor) -> Content:
        return self._range(tensor.file, tensor.offset, tensor.length)

    def _range(self, file: str, offset: int, length: int) -> Content:
        if file in self.contents:
            return self.contents[file].cut(offset, length)
        return Content([Segment(file, offset, length)])

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return open_checkpoint(self, str(self.folder))

    def on_disk(self, scratch: Path | None = None) -> Checkpoint:
        """With each tensor at a real path, as a device's worker needs. Any that lies in no file is put in `scratch`."""
        tensors, spilled = {}, bytearray()
        for name, tensor in self.checkpoint.tensors.items():
            match (content := self.content_of(tensor)).segments:
                case [Segment(str(path), offset, _)]:
                    tensors[name] = tensor._replace(file=path, offset=offset)
                case []:
                    tensors[name] = tensor._replace(file=os.devnull, offset=0)
                case _:
                    tensors[name] = tensor._replace(file=str(scratch), offset=len(spilled))
                    spilled += content.read()
        if spilled:
            assert scratch is not None
            scratch.write_bytes(spilled)
        return replace(self.checkpoint, tensors=tensors)

    def load(self, tensors: Iterable[StoredTensor]) -> Loaded:
        """As `Reader.read` does on the CPU."""
        places, scalars, size = arrange(dict.fromkeys(tensors))
        buffer = torch.empty(size, dtype=torch.uint8)
        for tensor, place in places.items():
            buffer.numpy().data[place : place + tensor.length] = self.content_of(tensor).read()
        return Loaded(buffer, places, read_scalars(self.read, scalars))

    def json(self, name: str) -> dict[str, Any]:
        """A table that the caller may change; empty if there is no such file. Raises ValueError for a damaged one."""
        return read_json(self, name, self.sizes[name]) if name in self.sizes else {}

    def as_json(self, name: str, table: Mapping[str, Any]) -> Content:
        """Indented as the file of that name is, so that a diff shows the change and nothing else."""
        old = self.contents.get(name, Content.of(b'{\n  "\n'))
        indent = re.match(rb"\{\r?\n([ \t]*)", old.cut(0, 80).read())
        text = json.dumps(table, indent=indent[1].decode() if indent else None, ensure_ascii=False)
        text += "\n" * (old.cut(old.length - 1, 1).read() == b"\n")
        return Content.of(text.encode(errors="backslashreplace"))
