"""A checkpoint as its headers and configs describe it. Opening one reads no weights and raises for no damage."""

from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any

from layerproof.checkpoint.files import Files, LocalFiles, read_json
from layerproof.checkpoint.header import BadHeaderError, Header, read_header
from layerproof.checkpoint.names import module_of, natural_order
from layerproof.checkpoint.tensors import StoredTensor
from layerproof.checkpoint.weights import Weight, group_weights

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"


class DamageKind(StrEnum):
    UNREADABLE = "unreadable"
    ABSENT = "absent"
    TRUNCATED = "truncated"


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

    def __repr__(self) -> str:
        return f"Checkpoint({self.id!r}, {self.revision!r})"

    @property
    def folder(self) -> Path:
        assert isinstance(self.files, LocalFiles), "only `inspect` works on files that are not here"
        return self.files.folder

    @property
    def text_config(self) -> dict[str, Any]:
        """The language model's config, which a multimodal model nests."""
        nested = self.config.get("text_config")
        return self.config | nested if isinstance(nested, dict) else self.config

    @cached_property
    def weights(self) -> dict[str, Weight]:
        return group_weights(self.tensors.values())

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
    if INDEX in files.sizes:
        checkpoint.index = _read_index(checkpoint)
    if checkpoint.index is None:
        names = [name for name in files.sizes if name.endswith(".safetensors") and "/" not in name]
    else:
        names = sorted(set(checkpoint.index.values()))
    for name in names:
        _add_file(checkpoint, name)
    return checkpoint


def _json_or_damage(checkpoint: Checkpoint, name: str) -> dict[str, Any] | None:
    if name not in checkpoint.files.sizes:
        checkpoint.damage.append(Damage(DamageKind.ABSENT, name, "is absent"))
        return None
    try:
        return read_json(checkpoint.files, name)
    except (ValueError, OSError) as error:
        checkpoint.damage.append(Damage(DamageKind.UNREADABLE, name, f"cannot be read: {error}"))
        return None


def _read_index(checkpoint: Checkpoint) -> dict[str, str] | None:
    match _json_or_damage(checkpoint, INDEX):
        case None:
            return None
        case {"weight_map": dict(index)} if index and all(isinstance(file, str) for file in index.values()):
            return index
    checkpoint.damage.append(Damage(DamageKind.UNREADABLE, INDEX, "has no weight_map of tensors to file names"))
    return None


def _add_file(checkpoint: Checkpoint, name: str) -> None:
    index = checkpoint.index or {}

    def lose(kind: DamageKind, detail: str) -> None:
        checkpoint.damage.append(Damage(kind, name, detail, tuple(key for key, file in index.items() if file == name)))

    # Only listed files are opened, so an index cannot lead outside the checkpoint.
    if name not in checkpoint.files.sizes:
        return lose(DamageKind.ABSENT, "is named by the index but is not in the checkpoint")
    try:
        header = checkpoint.headers[name] = read_header(checkpoint.files, name)
    except BadHeaderError as error:
        return lose(DamageKind.UNREADABLE, str(error))
    size = checkpoint.files.sizes[name]
    cut = []
    for tensor in header.tensors:
        if tensor.offset + tensor.length > size:
            cut.append(tensor)
        elif tensor.name not in checkpoint.tensors or index.get(tensor.name, name) == name:
            checkpoint.tensors[tensor.name] = tensor
    if cut:
        detail = f"ends at byte {size:,} of {max(tensor.offset + tensor.length for tensor in cut):,}"
        checkpoint.damage.append(Damage(DamageKind.TRUNCATED, name, detail, tuple(tensor.name for tensor in cut)))
    return None
