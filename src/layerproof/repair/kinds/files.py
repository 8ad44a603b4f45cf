"""The index, stale copies of tensors, and files that are damaged in a way that lost nothing."""

import json
import re

from layerproof.checkpoint.description import ADAPTER_FILES, SINGLE_FILE, DamageKind
from layerproof.checkpoint.header import BadHeaderError, read_header
from layerproof.checkpoint.opening import open_checkpoint
from layerproof.checkpoint.selection import WEIGHTS, weight_files
from layerproof.formats.grouping import owner_of
from layerproof.io.tensors import StoredTensor
from layerproof.repair.context import RepairContext
from layerproof.repair.copy.content import Content
from layerproof.repair.copy.draft import Draft
from layerproof.repair.copy.edits import CannotMendError, Edits, index_file, index_name, overlap
from layerproof.repair.protocol import Left, Mend, Steps, mends, one_by_one

MAX_TEXT_BYTES = 2**28
ABSENCES = ("missing-weight", "missing-layer", "missing-expert", "missing-scale", "missing-mtp", "missing-input-scale")


@mends("unreadable-file")
def encodings(context: RepairContext, names: list[str]) -> Steps:
    def in_utf8(name: str) -> Mend | None:
        if not name.endswith(".json") or context.draft.sizes.get(name, MAX_TEXT_BYTES) >= MAX_TEXT_BYTES:
            return None
        data = context.draft.contents[name].read()
        try:
            text = data.decode(json.detect_encoding(data))
            json.loads(text)
        except (ValueError, RecursionError):
            return None
        return Mend("Saved as plain UTF-8.", [name], Edits(files={name: Content.of(text.encode())}))

    return one_by_one(names, in_utf8)


@mends("bad-offsets")
def spare_bytes(context: RepairContext, names: list[str]) -> Steps:
    """Bytes that lie anywhere but at the end may have been put into a tensor, and have moved all that follow it."""
    checkpoint = context.checkpoint
    yield Left("Which bytes are which tensor's is not known. Copy the shard again.")
    for file in filter(checkpoint.headers.__contains__, names):
        header, content = checkpoint.headers[file], context.draft.contents[file]
        end = header.data_start + sum(tensor.length for tensor in header.tensors)
        tail = content.cut(end, content.length - end)
        is_padding = all(not chunk.strip(b"\0 \r\n") for segment in tail.segments for chunk in segment.chunks())
        has_no_gap = all(each.offset + each.length <= end for each in header.tensors)
        if is_padding and has_no_gap and not overlap(checkpoint, file):
            yield Mend("Cut off the padding after the last tensor.", [file], Edits(files={file: content.cut(0, end)}))


@mends("index-mismatch", "missing-file", "unreadable-file", "path-outside-checkpoint", "unlisted-file")
def index(context: RepairContext, names: list[str]) -> Steps:
    """Written again from the headers. An entry whose tensor is in no shard stays, as the only sign of that loss."""
    draft, checkpoint, name = context.draft, context.checkpoint, index_name(context.draft)
    listed = dict(checkpoint.index or {})
    gone = {damage.file for damage in checkpoint.damage if damage.kind in (DamageKind.ABSENT, DamageKind.OUTSIDE)}
    if listed and gone.issuperset(listed.values()) and weight_files(draft.sizes, ()):
        without = Draft(draft.folder, {file: content for file, content in draft.contents.items() if file != name})
        found = open_checkpoint(without, checkpoint.id)
        if not found.damage and set(map(owner_of, listed)) <= set(map(owner_of, found.tensors)):
            yield Mend("Removed an index that was left from another export.", [name], Edits(files={name: None}))
            return
    if checkpoint.index is None and (any(each.file != name for each in checkpoint.damage) or _has_copies(context)):
        return
    tensors = {**_unlisted_but_needed(context), **checkpoint.tensors}
    weight_map = listed | {tensor.name: tensor.file for tensor in tensors.values()}
    if weight_map != listed and (listed or name in names):
        edits = Edits(files=dict(index_file(draft, weight_map, sum(tensor.length for tensor in tensors.values()))))
        yield Mend("Wrote the index again from the shards' headers.", [name], edits)


def _has_copies(context: RepairContext) -> bool:
    """Writing an index would then choose between them."""
    return bool(context.named_by("duplicate-tensor"))


def _unlisted_but_needed(context: RepairContext) -> dict[str, StoredTensor]:
    """The tensors of files that the index leaves out, if no other file has them and the checks miss them."""
    checkpoint = context.checkpoint
    found: dict[str, StoredTensor] = {}
    absent = {*context.named_by(*ABSENCES), *context.structure.lost}
    series = {re.sub(r"\d+-of-", "", file) for file in checkpoint.headers if "-of-" in file}
    for file in context.named_by("unlisted-file") if checkpoint.index else ():
        tensors = _tensors_in(context.draft, file)
        holders = {tensor.name[: dot.start()] for tensor in tensors for dot in re.finditer(r"\.", tensor.name)}
        is_needed = re.sub(r"\d+-of-", "", file) in series or not absent.isdisjoint(holders)
        if is_needed and not any(tensor.name in checkpoint.tensors or tensor.name in found for tensor in tensors):
            found |= {tensor.name: tensor for tensor in tensors}
    return found


def _tensors_in(draft: Draft, file: str) -> list[StoredTensor]:
    try:
        return read_header(draft, file).tensors
    except BadHeaderError:
        return []


@mends("duplicate-tensor")
def duplicates(context: RepairContext, names: list[str]) -> Steps:
    checkpoint, draft, wanted = context.checkpoint, context.draft, set(names)
    for copy in (tensor for header in checkpoint.headers.values() for tensor in header.tensors):
        kept = checkpoint.tensors.get(copy.name)
        if copy.name not in wanted or kept is None or kept == copy:
            continue
        if (checkpoint.index or {}).get(copy.name) == kept.file or _are_equal(draft, copy, kept):
            yield Mend(
                "Removed the stale copy, and kept the one that the index names.", [copy.name], Edits(dropped={copy})
            )
        else:
            yield Left("The copies differ, and no index says which is the right one.", [copy.name])


@mends("unlisted-file", needs_measurements=True)
def stale_files(context: RepairContext, names: list[str]) -> Steps:
    """Only transformers reads model.safetensors beside an index, so where it differs either may be the newer."""
    checkpoint, draft = context.checkpoint, context.draft

    def removed(file: str) -> Mend:
        tensors = _tensors_in(draft, file)
        is_repeat = all(_are_equal(draft, tensor, checkpoint.tensors.get(tensor.name)) for tensor in tensors)
        if not tensors or any(owner_of(tensor.name) not in context.structure.roles for tensor in tensors):
            raise CannotMendError("It holds what the shards do not, so it may be needed.")
        if file == SINGLE_FILE and not is_repeat and not _is_unquantised_original(context, tensors):
            if context.source is None or context.faulty:
                raise CannotMendError("It differs from the shards, and either may be the newer. --source can tell.")
            context.trusted_source()
        return Mend("Removed a file that was left from another export.", [file], Edits(files={file: None}))

    if checkpoint.damage:
        raise CannotMendError("Other files are damaged, so this may be the only whole copy.")
    return one_by_one((name for name in names if name.endswith(WEIGHTS) and name not in ADAPTER_FILES), removed)


def _is_unquantised_original(context: RepairContext, tensors: list[StoredTensor]) -> bool:
    return bool(context.structure.schemes.declarations and context.structure.nvfp4) and not any(
        "scale" in tensor.name for tensor in tensors
    )


def _are_equal(draft: Draft, one: StoredTensor, other: StoredTensor | None) -> bool:
    if other is None or (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    return draft.content_of(one).equals(draft.content_of(other))
