"""Are the files whole, and do they agree with the index?"""

from collections.abc import Iterable, Iterator

from layerproof.checkpoint.description import ADAPTER_FILES, INDEX, SINGLE_FILE, Checkpoint, Damage, DamageKind
from layerproof.core.findings import Finding, NotChecked, Rule, Severity, Violation
from layerproof.formats.grouping import owner_of
from layerproof.io.files import Files, LocalFiles
from layerproof.io.tensors import StoredTensor
from layerproof.stages.structure.context import Findings, StructureContext, graded

MISSING_FILE = Rule(
    "missing-file",
    summary="A shard or the config is absent.",
    why="The model cannot load. Without an index, an engine may load the shards that it finds and leave the rest of "
    "its weights uninitialised. Numbered shards that are all there but have no index draw a warning.",
    hint="Upload or download the file again.",
    repair="with --source, unless input scales are lost too",
)
TRUNCATED_FILE = Rule(
    "truncated-file",
    summary="A safetensors file ends before its last tensor does.",
    why="A copy or an upload broke off, or the disk filled. Loaders refuse the file.",
    hint="Copy the file again, and compare its size with the original's.",
    repair="with --source, unless input scales are lost too",
)
LFS_POINTER = Rule(
    "lfs-pointer",
    summary="A file holds a Git LFS pointer in place of its content.",
    why="The repository was cloned without git-lfs. Loaders report a header that is too large.",
    hint="Run `git lfs pull`, or download the model with `hf download`.",
    repair="with --source, unless input scales are lost too",
)
UNREADABLE_FILE = Rule(
    "unreadable-file",
    summary="A header or a JSON file is malformed, cannot be opened, or is over one of the stated limits.",
    why="Loaders refuse it, and nothing that it holds can be checked.",
    hint="Check the file's permissions, then write or copy it again.",
    repair="if only the encoding is wrong, and else with --source",
)
PATH_OUTSIDE_CHECKPOINT = Rule(
    "path-outside-checkpoint",
    summary="The index names a file outside the checkpoint's folder.",
    why="What is served then depends on the machine, and is not what was published. layerproof does not open the file.",
    hint="Move the shard into the checkpoint and name it in the index without a folder.",
    repair="if the index is left from another export",
)
RULE_FOR = {
    DamageKind.ABSENT: MISSING_FILE,
    DamageKind.TRUNCATED: TRUNCATED_FILE,
    DamageKind.LFS_POINTER: LFS_POINTER,
    DamageKind.UNREADABLE: UNREADABLE_FILE,
    DamageKind.OUTSIDE: PATH_OUTSIDE_CHECKPOINT,
}

COMPARED_BYTES = 2**20  # two copies are compared this much at a time; of a hub model's, no more is fetched


def damaged_files(context: StructureContext) -> Findings:
    yield from damage_findings(context.checkpoint.damage)
    if context.has_unread_shard:
        yield NotChecked(what="whether any tensor is absent", why="a shard cannot be read; mend it and run again")


def damage_findings(damage: Iterable[Damage]) -> Iterator[Finding]:
    """A finding for each kind. It counts files, and names them and then the tensors that are gone."""
    by_kind: dict[DamageKind, list[Damage]] = {}
    for each in damage:
        by_kind.setdefault(each.kind, []).append(each)
    for kind, files in by_kind.items():
        lost = [name for file in files for name in file.lost]
        message = f"{files[0].file} {files[0].detail}."
        if len(files) > 1:
            message += f" {len(files):,} files have this fault."
        if lost:
            message += f" Tensors lost: {len(lost):,}, from {lost[0]}."
        yield RULE_FOR[kind].at(message, [*(file.file for file in files), *lost], count=len(files))


BAD_OFFSETS = Rule(
    "bad-offsets",
    summary="Tensors overlap in their file, or leave bytes that belong to none.",
    why="The safetensors library refuses the file. Loaders that read byte ranges themselves take one tensor's bytes "
    "for another's.",
    hint="Write the file again with the safetensors library.",
    repair="if there is only padding after the last tensor",
)


def offsets(context: StructureContext) -> Findings:
    """The format wants the tensors back to back, from the header's end to the file's."""
    cases = []
    for file, header in context.checkpoint.headers.items():
        overlaps, holes = [], []
        end, previous = header.data_start, ""
        for tensor in header.tensors:
            if tensor.offset < end:
                overlaps += [
                    Violation(tensor.name, f"overlaps {previous} in {file}", subject=owner_of(tensor.name)),
                    Violation(previous, "is overlapped", subject=owner_of(previous)),
                ]
            elif tensor.offset > end:
                holes.append(
                    Violation(tensor.name, f"follows {tensor.offset - end:,} bytes of {file} that no tensor owns")
                )
            if tensor.offset + tensor.length > end:
                end, previous = tensor.offset + tensor.length, tensor.name
        if (spare := context.checkpoint.files.sizes[file] - end) > 0:
            holes.append(Violation(file, f"has {spare:,} bytes after its last tensor"))
        cases += overlaps or holes  # a tensor that moved onto another also left a hole
    yield from BAD_OFFSETS.over({case.tensor: case for case in cases}.values())


INDEX_MISMATCH = Rule(
    "index-mismatch",
    summary="The index and the shards disagree on where a tensor is, or on whether it exists.",
    why="Some loaders go by the index and some by the files, so they load different models. A stale total_size is "
    "harmless and is not reported.",
    hint="Write the index again from the shards' headers, and restore any tensor that is in none of them.",
    repair="if no tensor is lost, and else with --source",
)


def index_agreement(context: StructureContext) -> Findings:
    checkpoint = context.checkpoint
    if checkpoint.index is None:
        files = checkpoint.headers
        is_sharded = len(files) > 1 or any("-of-" in name for name in files)
        if INDEX not in checkpoint.files.sizes and is_sharded and SINGLE_FILE not in files:
            message = f"{INDEX} is absent. Engines then load every safetensors file; transformers loads none."
            yield MISSING_FILE.at(message, [INDEX], severity="warning")
        return
    index, headers = checkpoint.index, checkpoint.headers.items()
    listed = (index.get(tensor.name) == file for file, header in headers for tensor in header.tensors)
    if _copies(checkpoint) == len(index) and all(listed):
        return
    holders = _holders(checkpoint)
    cases = []
    for name, file in checkpoint.index.items():
        if file in checkpoint.headers and file not in holders.get(name, ()):
            truth = f"it is in {next(iter(holders[name]))}" if name in holders else "no shard holds it"
            cases.append(Violation(name, f"is in {file} by the index, but {truth}", badness=name not in holders))
    for name in sorted(holders.keys() - checkpoint.index.keys()):
        cases.append(Violation(name, f"is in {next(iter(holders[name]))} but not in the index"))
    yield from INDEX_MISMATCH.over(cases)


DUPLICATE_TENSOR = Rule(
    "duplicate-tensor",
    summary="Two shards hold a tensor of one name.",
    why="vLLM, SGLang and transformers load every tensor of every shard, so the copy that is read last wins, "
    "whatever the index says. Copies with equal bytes draw a warning.",
    hint="Remove the stale copy from its shard.",
    repair="if the index says which copy is right",
)


def duplicates(context: StructureContext) -> Findings:
    checkpoint = context.checkpoint
    if _copies(checkpoint) == len(checkpoint.tensors):
        return
    cases: list[tuple[Violation, Severity]] = []
    unsure = []
    for name, holders in _holders(checkpoint).items():
        if len(holders) == 1:
            continue
        *_, last = holders
        verdicts = {_equal(checkpoint.files, tensor, holders[last]) for tensor in list(holders.values())[:-1]}
        detail = f"is in {' and '.join(holders)}"
        if False in verdicts:
            detail += f" with different contents. A loader that reads the shards in order takes the copy in {last}"
            if listed := (checkpoint.index or {}).get(name):
                detail += f"; one that goes by the index takes that in {listed}"
        cases.append((Violation(name, detail), "error" if False in verdicts else "warning"))
        if verdicts == {None}:
            unsure.append(name)
    yield from graded(DUPLICATE_TENSOR, cases)
    if unsure:
        what = f"whether the copies of {len(unsure):,} tensors are equal, from {unsure[0]}"
        yield NotChecked(what=what, why="only their first bytes were fetched; run `check`")


UNLISTED_FILE = Rule(
    "unlisted-file",
    severity="warning",
    summary="A safetensors file lies beside an index that does not name it.",
    why="Engines skip it, and so does layerproof. It is an error if the file is model.safetensors, which transformers "
    "loads in preference to the index.",
    hint="Delete the file if it is left from another export, or add its tensors to the index.",
    repair="if the file is plainly stale, or plainly needed",
)


def unlisted_files(context: StructureContext) -> Findings:
    checkpoint = context.checkpoint
    if checkpoint.index is None:
        read = {*checkpoint.headers, *(damage.file for damage in checkpoint.damage)}
        if others := sorted(name for name in checkpoint.files.sizes.keys() - read if name.endswith(".safetensors")):
            why = "in a subfolder, or a second copy in Mistral's layout"
            yield NotChecked(what=_some(others), why=why)
        return
    unlisted = sorted(
        name for name in checkpoint.files.sizes.keys() - checkpoint.index.values() if name.endswith(".safetensors")
    )
    if SINGLE_FILE in unlisted:
        unlisted.remove(SINGLE_FILE)
        message = f"{SINGLE_FILE} is not in the index: transformers loads it alone, and engines load the shards."
        yield UNLISTED_FILE.at(message, [SINGLE_FILE], severity="error")
    strays = (name for name in unlisted if "/" not in name and name not in ADAPTER_FILES)
    yield from UNLISTED_FILE.over(Violation(name, "is not in the index") for name in strays)
    if unlisted:
        yield NotChecked(what=_some(unlisted), why="not named by the index")


def _some(files: list[str]) -> str:
    return files[0] if len(files) == 1 else f"{len(files):,} files, from {files[0]}"


def _copies(checkpoint: Checkpoint) -> int:
    return sum(len(header.tensors) for header in checkpoint.headers.values())


def _holders(checkpoint: Checkpoint) -> dict[str, dict[str, StoredTensor]]:
    """Each tensor's copies by file, in the order in which the files are loaded."""
    holders: dict[str, dict[str, StoredTensor]] = {}
    for file, header in checkpoint.headers.items():
        for tensor in header.tensors:
            holders.setdefault(tensor.name, {})[file] = tensor
    return holders


def _equal(files: Files, one: StoredTensor, other: StoredTensor) -> bool | None:
    """None if they are equal as far as they were read."""
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    for start in range(0, one.length, COMPARED_BYTES):
        if start and not isinstance(files, LocalFiles):
            return None
        length = min(COMPARED_BYTES, one.length - start)
        if files.read(one.file, one.offset + start, length) != files.read(other.file, other.offset + start, length):
            return False
    return True


CHECKS = [damaged_files, offsets, index_agreement, duplicates, unlisted_files]
