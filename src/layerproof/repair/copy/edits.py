"""A change to the copy, as data, and the draft that it makes."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from itertools import pairwise
from typing import Any

from layerproof.checkpoint.description import CONSOLIDATED_INDEX, INDEX, Checkpoint
from layerproof.checkpoint.header import LENGTH_BYTES
from layerproof.checkpoint.selection import is_consolidated
from layerproof.io.tensors import DTYPES, StoredTensor
from layerproof.models.names import module_of
from layerproof.repair.copy.content import Content
from layerproof.repair.copy.draft import Draft

NEW = ""  # the `file` of a tensor that is to be added


class CannotMendError(Exception):
    """The fault is left as it is. The message is a sentence that says why."""


@dataclass
class Edits:
    files: dict[str, Content | None] = field(default_factory=dict)  # None removes the file
    tensors: dict[StoredTensor, Content] = field(default_factory=dict)  # new bytes for one, some rows, or a NEW one
    renamed: dict[str, str] = field(default_factory=dict)
    dropped: set[StoredTensor] = field(default_factory=set)
    rebuilt: set[str] = field(default_factory=set)  # damaged shards, to be made of the tensors that are whole
    forgotten: set[str] = field(default_factory=set)  # entries of the index whose tensors are gone and not needed

    def add(self, other: "Edits") -> None:
        for each in fields(self):
            getattr(self, each.name).update(getattr(other, each.name))


def new_tensor(name: str, dtype: str, shape: tuple[int, ...]) -> StoredTensor:
    tensor = StoredTensor(name, dtype, shape, NEW, 0, 0)
    return tensor._replace(length=tensor.numel * DTYPES[dtype].bits // 8)


def edited(draft: Draft, edits: Edits) -> Draft:
    """A shard keeps its header and its layout unless it gains, loses or renames a tensor."""
    checkpoint, contents = draft.checkpoint, dict(draft.contents)
    written: dict[str, list[tuple[int, Content]]] = defaultdict(list)
    added: dict[str, list[tuple[StoredTensor, Content]]] = defaultdict(list)
    homes = _homes(checkpoint, [tensor.name for tensor in edits.tensors if tensor.file == NEW], edits.rebuilt)
    for tensor, content in edits.tensors.items():
        assert content.length == tensor.length
        if tensor.file == NEW:
            added[homes[tensor.name]].append((tensor, content))
        else:
            written[tensor.file].append((tensor.offset, content))
    renaming = {
        file for file, header in checkpoint.headers.items() if any(t.name in edits.renamed for t in header.tensors)
    }
    laid_out = {*added, *edits.rebuilt, *renaming, *(tensor.file for tensor in edits.dropped)}
    for file in {*laid_out, *written} - edits.rebuilt:
        _require_sound(checkpoint, file)
    for file, parts in written.items():
        contents[file] = contents[file].overwritten(parts)
    dropped = {(tensor.name, tensor.file) for tensor in edits.dropped}
    for file in laid_out:
        header, old = checkpoint.headers.get(file), contents.get(file, Content())
        kept = [
            (tensor._replace(name=edits.renamed.get(tensor.name, tensor.name)), old.cut(tensor.offset, tensor.length))
            for tensor in (header.tensors if header else ())
            if (tensor.name, file) not in dropped and tensor.offset + tensor.length <= old.length
        ]
        contents[file] = _shard([*kept, *added[file]], header.metadata if header else {"format": "pt"})
    if checkpoint.index is not None and (laid_out or edits.forgotten):
        index = {
            edits.renamed.get(name, name): file
            for name, file in checkpoint.index.items()
            if (name, file) not in dropped and name not in edits.forgotten
        }
        for file in laid_out - {*index.values(), *homes.values()}:
            del contents[file]
        growth = sum(tensor.length for new in added.values() for tensor, _ in new)
        growth -= sum(each.length for each in edits.dropped if checkpoint.index.get(each.name) == each.file)
        size = growth + sum(tensor.length for tensor in checkpoint.tensors.values())
        if index | homes != checkpoint.index:
            contents |= index_file(draft, index | homes, size)
    changed = {**contents, **edits.files}
    return Draft(draft.folder, {name: content for name, content in changed.items() if content is not None})


def index_name(draft: Draft) -> str:
    return CONSOLIDATED_INDEX if is_consolidated(draft.sizes) else INDEX


def index_file(draft: Draft, weight_map: dict[str, str], size: int) -> dict[str, Content]:
    name = index_name(draft)
    table = {} if draft.checkpoint.index is None else draft.json(name)
    metadata = table["metadata"] if isinstance(table.get("metadata"), dict) else {}
    table |= {"metadata": metadata | {"total_size": size}, "weight_map": dict(sorted(weight_map.items()))}
    return {name: draft.as_json(name, table)}


def _homes(checkpoint: Checkpoint, names: list[str], rebuilt: set[str]) -> dict[str, str]:
    """The shard for each new tensor: the one that was to hold it, or else one that holds its module."""
    if not names:
        return {}
    by_module = {module_of(name): tensor.file for name, tensor in checkpoint.tensors.items()}
    index, spare = checkpoint.index or {}, min(rebuilt, default=None)
    return {
        name: index.get(name) or spare or by_module.get(module_of(name)) or max(checkpoint.headers) for name in names
    }


def overlap(checkpoint: Checkpoint, file: str) -> bool:
    tensors = checkpoint.headers[file].tensors
    return any(after.offset < before.offset + before.length for before, after in pairwise(tensors))


def _require_sound(checkpoint: Checkpoint, file: str) -> None:
    """Writing a damaged shard anew would hide the damage."""
    if any(damage.file == file for damage in checkpoint.damage) or overlap(checkpoint, file):
        raise CannotMendError(f"{file} would have to be written anew, and it is damaged.")


def _shard(tensors: Iterable[tuple[StoredTensor, Content]], metadata: dict[str, str]) -> Content:
    """The widest dtypes go first, which with no gaps leaves every tensor aligned."""
    ordered = sorted(tensors, key=lambda placed: -DTYPES[placed[0].dtype].bits)
    entries: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for tensor, _ in ordered:
        assert tensor.name not in entries
        entries[tensor.name] = {
            "dtype": tensor.dtype,
            "shape": tensor.shape,
            "data_offsets": (end, end + tensor.length),
        }
        end += tensor.length
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % LENGTH_BYTES)
    header = Content.of(len(text).to_bytes(LENGTH_BYTES, "little") + text)
    return Content.joined([header, *(content for _, content in ordered)])
