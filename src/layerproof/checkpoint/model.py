"""A checkpoint as its headers and configs describe it. Opening one reads no weights and raises for no damage."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property, partial
from pathlib import Path, PureWindowsPath
from typing import Any

from layerproof.checkpoint.dialects import foreign_dialect, nested_text_config
from layerproof.checkpoint.files import Files, LocalFiles, is_lfs_pointer, read_json
from layerproof.checkpoint.grouping import group_weights
from layerproof.checkpoint.header import MAX_TENSORS, BadHeaderError, CutHeaderError, Header, read_header
from layerproof.checkpoint.names import module_of, natural_order
from layerproof.checkpoint.selection import weight_files
from layerproof.checkpoint.tensors import StoredTensor
from layerproof.checkpoint.weights import Format, Weight

CONFIG = "config.json"
QUANT_CONFIG = "hf_quant_config.json"
INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
CONCURRENT_READS = 8  # a hub model's headers cost a round trip each

_NUMBERED = re.compile(r"(.+)-(\d{1,6})-of-(0*\d{1,4})\.safetensors")


class DamageKind(StrEnum):
    UNREADABLE = "unreadable"
    ABSENT = "absent"
    TRUNCATED = "truncated"
    LFS_POINTER = "lfs-pointer"
    OUTSIDE = "outside"


@dataclass(frozen=True)
class Damage:
    """A file that could not be read, in whole or in part."""

    kind: DamageKind
    file: str
    detail: str  # reads on from the file's name
    lost: tuple[str, ...] = ()  # the tensors that are gone with it, where known


@dataclass(eq=False, repr=False)
class Checkpoint:
    id: str  # a hub repo or an absolute path
    revision: str  # the hub's commit; empty for a folder
    files: Files
    config: dict[str, Any] = field(default_factory=dict)
    index: dict[str, str] | None = None  # tensor name to file name
    headers: dict[str, Header] = field(default_factory=dict)
    tensors: dict[str, StoredTensor] = field(default_factory=dict)  # those whose bytes are all there
    damage: list[Damage] = field(default_factory=list)
    digests: dict[str, str] = field(default_factory=dict)  # of each module's content, once it has been read
    quant_config: dict[str, Any] | None = None  # hf_quant_config.json

    def __repr__(self) -> str:
        return f"Checkpoint({self.id!r}, {self.revision!r})"

    @property
    def folder(self) -> Path:
        assert isinstance(self.files, LocalFiles), "only `inspect` works on files that are not here"
        return self.files.folder

    @property
    def text_config(self) -> dict[str, Any]:
        """The language model's config, which a multimodal model nests."""
        return self.config | nested_text_config(self.config)

    def tensors_moved(self) -> None:
        """Call after changing `tensors`: what was derived from them holds their old addresses."""
        for derived in ("weights", "modules"):
            vars(self).pop(derived, None)

    def read_from(self, shards: "Checkpoint") -> None:
        """Takes the folder of its shards for its own, for loaders that go by the folder. Its damage stays known."""
        self.files, self.index, self.headers = shards.files, shards.index, shards.headers
        self.tensors, self.foreign_dialect = shards.tensors, shards.foreign_dialect
        self.tensors_moved()

    @cached_property
    def foreign_dialect(self) -> str | None:
        """The name of its way of storing quantised weights, if that is one that layerproof does not read."""
        metadata = {key: value for header in self.headers.values() for key, value in header.metadata.items()}
        return foreign_dialect(self.config, self.quant_config or {}, metadata, self.tensors)

    @cached_property
    def weights(self) -> dict[str, Weight]:
        weights = group_weights(self.tensors.values())
        if self.foreign_dialect:  # some look just like ModelOpt's, and would decode to nonsense
            for name, weight in weights.items():
                if weight.format is not Format.PLAIN:
                    weights[name] = replace(weight, format=Format.UNSUPPORTED, dialect=None)
        return weights

    @cached_property
    def modules(self) -> dict[str, list[Weight]]:
        """The weights of each layer, and of each module outside the layers. One module is one shard."""
        modules: dict[str, list[Weight]] = {}
        for weight in self.weights.values():
            owner = f"{weight.name}.weight" if weight.name != weight.tensors[0].name else weight.name
            modules.setdefault(module_of(owner), []).append(weight)
        return {
            name: sorted(modules[name], key=lambda weight: natural_order(weight.name))
            for name in sorted(modules, key=natural_order)
        }


def open_folder(folder: Path, id: str | None = None, revision: str = "") -> Checkpoint:
    files = LocalFiles(folder)
    return open_checkpoint(files, id or str(files.folder), revision)


def open_checkpoint(files: Files, id: str, revision: str = "") -> Checkpoint:
    checkpoint = Checkpoint(id, revision, files)
    checkpoint.config = _json_or_damage(checkpoint, CONFIG) or {}
    if QUANT_CONFIG in files.sizes:
        checkpoint.quant_config = _json_or_damage(checkpoint, QUANT_CONFIG)
    if INDEX in files.sizes:
        checkpoint.index = _read_index(checkpoint)
    listed: dict[str, list[str]] = {}
    for tensor, file in (checkpoint.index or {}).items():
        listed.setdefault(file, []).append(tensor)
    names = sorted(listed or _without_index(files))
    if not names:
        checkpoint.damage.append(
            Damage(DamageKind.ABSENT, SINGLE_FILE, "is absent, and so is any other safetensors file")
        )
    with ThreadPoolExecutor(CONCURRENT_READS) as threads:
        for name, header in zip(names, threads.map(partial(_header_or_damage, files), names), strict=True):
            if isinstance(header, Damage):
                checkpoint.damage.append(replace(header, lost=tuple(listed.get(name, ()))))
            elif len(checkpoint.tensors) + len(header.tensors) > MAX_TENSORS:
                detail = f"takes the checkpoint over the limit of {MAX_TENSORS:,} tensors"
                checkpoint.damage.append(Damage(DamageKind.UNREADABLE, name, detail))
                threads.shutdown(cancel_futures=True)
                break
            else:
                _add_tensors(checkpoint, name, header)
    return checkpoint


def unreadable(files: Files, name: str, error: ValueError | OSError) -> Damage:
    """What is wrong with a file whose reading raised `error`."""
    if isinstance(error, OSError):
        return Damage(DamageKind.UNREADABLE, name, f"cannot be read: {error.strerror or error}")
    if is_lfs_pointer(files, name):
        return Damage(DamageKind.LFS_POINTER, name, "is a Git LFS pointer, not the file that it stands for")
    if isinstance(error, CutHeaderError):
        return Damage(DamageKind.TRUNCATED, name, str(error))
    detail = str(error) if isinstance(error, BadHeaderError) else f"cannot be read: {error}"
    return Damage(DamageKind.UNREADABLE, name, detail)


def _json_or_damage(checkpoint: Checkpoint, name: str) -> dict[str, Any] | None:
    if name not in checkpoint.files.sizes:
        checkpoint.damage.append(Damage(DamageKind.ABSENT, name, "is absent"))
        return None
    try:
        return read_json(checkpoint.files, name)
    except (ValueError, OSError) as error:
        checkpoint.damage.append(unreadable(checkpoint.files, name, error))
        return None


def _read_index(checkpoint: Checkpoint) -> dict[str, str] | None:
    match _json_or_damage(checkpoint, INDEX):
        case None:
            return None
        case {"weight_map": dict(index)} if index and all(
            isinstance(file, str) and (tensor + file).isprintable() for tensor, file in index.items()
        ):
            return {tensor: file.removeprefix("./") for tensor, file in index.items()}
    checkpoint.damage.append(Damage(DamageKind.UNREADABLE, INDEX, "has no weight_map of tensors to file names"))
    return None


def _without_index(files: Files) -> set[str]:
    """The files at the top of the folder, and those that their numbering says should be there."""
    names = set(weight_files(files.sizes, ()))
    series = {(match[1], len(match[2]), match[3]) for match in map(_NUMBERED.fullmatch, names) if match}
    for stem, digits, total in series:
        numbered = [f"{stem}-{number:0{digits}}-of-{total}.safetensors" for number in range(int(total) + 1)]
        names.update(numbered[:-1] if numbered[0] in names else numbered[1:])  # some writers count from 0
    return names


def _header_or_damage(files: Files, name: str) -> Header | Damage:
    # Only listed files are opened, so an index cannot lead outside the checkpoint.
    if name not in files.sizes:
        path = PureWindowsPath(name)  # which knows both kinds of slash
        if path.anchor or ".." in path.parts:
            return Damage(DamageKind.OUTSIDE, name, "is named by the index and lies outside the checkpoint")
        return Damage(DamageKind.ABSENT, name, "is one of the checkpoint's shards but is absent")
    try:
        return read_header(files, name)
    except (BadHeaderError, OSError) as error:
        return unreadable(files, name, error)


def _add_tensors(checkpoint: Checkpoint, name: str, header: Header) -> None:
    checkpoint.headers[name] = header
    index, size = checkpoint.index or {}, checkpoint.files.sizes[name]
    cut = []
    for tensor in header.tensors:
        if tensor.offset + tensor.length > size:
            cut.append(tensor)
        elif tensor.name not in checkpoint.tensors or index.get(tensor.name, name) == name:
            checkpoint.tensors[tensor.name] = tensor
    if cut:
        detail = f"ends at byte {size:,} of {max(tensor.offset + tensor.length for tensor in cut):,}"
        checkpoint.damage.append(Damage(DamageKind.TRUNCATED, name, detail, tuple(tensor.name for tensor in cut)))
