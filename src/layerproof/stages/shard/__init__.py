"""The `shard` stage: writes one file a module in AirLLM's layout, each byte-equal to the original tensors."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from layerproof.checkpoint.description import Checkpoint
from layerproof.core.findings import NotChecked, Rule, Violation
from layerproof.core.progress import Advance
from layerproof.core.records import Metrics
from layerproof.core.units import GB
from layerproof.io.parallel import each
from layerproof.report.record import Outcome
from layerproof.report.wording import counted
from layerproof.settings import Settings
from layerproof.stages.context import Context
from layerproof.stages.shard.batches import batch_bytes, in_batches
from layerproof.store.delete_originals import OriginalsDeleter
from layerproof.store.digests import THREADS, tensors_of
from layerproof.store.disk import require_room, writing
from layerproof.store.downloads import DownloadedFiles, following_stubs
from layerproof.store.home import area
from layerproof.store.layout import Layout, lay_out, shard_name
from layerproof.store.pruning import prune
from layerproof.store.shards import ShardStore, StoredShard, drafting, publish

if TYPE_CHECKING:  # sharding by itself needs no torch
    from layerproof.stages.projections.during_sharding import EarlyMeasurement

log = logging.getLogger(__name__)

# Linux lets one thread at a time write to a file, so several shards are written at once, each by a few threads.
MODULES_AT_ONCE = 4


class ShardMetrics(Metrics, frozen=True):
    folder: str
    shards: int
    bytes: int
    written: int
    reused: int
    rebuilt: int
    freed_bytes: int | None = None  # with --delete-original
    pruned_bytes: int | None = None  # with storage.budget_gb


def run(
    context: Context, measure_early: Callable[[Context], "EarlyMeasurement"] | None = None
) -> tuple[Outcome, Context]:
    """Given `measure_early`, it also measures all but the last batch of a checkpoint too large for the page cache."""
    assert context.checkpoint is not None
    checkpoint = following_stubs(context.checkpoint)  # an earlier try may have deleted some originals
    limit, early = batch_bytes(_size(checkpoint), _size(context.source)), None
    if measure_early and _size(checkpoint) > limit:
        early = measure_early(replace(context, checkpoint=checkpoint))
        outcome, shards = shard(checkpoint, context.settings, limit, early.measure)
    else:
        outcome, shards = shard(checkpoint, context.settings)
    if isinstance(checkpoint.files, DownloadedFiles) and checkpoint.files.stubs:
        checkpoint = replace(shards, damage=checkpoint.damage)  # its originals are gone, and loaders go by the folder
    checkpoint = checkpoint.with_digests(shards.digests)
    return outcome, replace(context, checkpoint=checkpoint, shards=shards, measured=early.results if early else ())


def shard(
    checkpoint: Checkpoint,
    settings: Settings,
    batch_limit: float = math.inf,
    between_batches: Callable[[Mapping[str, str]], None] = lambda _: None,
) -> tuple[Outcome, Checkpoint]:
    """`between_batches` is given the digests of the modules just written, before their originals are deleted."""
    checkpoint = following_stubs(checkpoint)
    layouts = {module: lay_out(tensors_of(checkpoint, module)) for module in checkpoint.modules}
    deleter = OriginalsDeleter(checkpoint, layouts) if settings.storage.delete_original else None
    *batches, last = in_batches(_sizes_in_file_order(layouts), batch_limit)
    with writing(area("shards")), drafting(checkpoint) as draft:
        store, stored = ShardStore(), dict[str, StoredShard]()
        _require_room(checkpoint, store, layouts, deleter, max((sum(batch.values()) for batch in batches), default=0))

        def write(module: str, advance: Advance) -> None:
            path, threads = draft / shard_name(module), max(THREADS // MODULES_AT_ONCE, 1)
            stored[module] = store.put(layouts[module], path, threads, advance)

        def delete(module: str, advance: Advance) -> None:
            if deleter is not None:
                deleter.shard_done(module, draft / shard_name(module), stored[module].digest, advance)

        def write_and_delete(module: str, advance: Advance) -> None:
            write(module, advance)
            delete(module, advance)

        for batch in batches:
            each("shard", batch, write, MODULES_AT_ONCE)
            between_batches({module: stored[module].digest for module in batch})
            each("delete originals", batch if deleter else {}, delete, MODULES_AT_ONCE)
        each("shard", last, write_and_delete, MODULES_AT_ONCE)
        hashed = checkpoint.with_digests({module: stored[module].digest for module in layouts})
        shards = publish(hashed, layouts, draft, code=settings.trust_remote_code)
    budget_gb = settings.storage.budget_gb
    pruned_bytes = None if budget_gb is None else prune(int(budget_gb * GB)).freed_bytes
    return _outcome(checkpoint, shards, stored, deleter, pruned_bytes), shards


def _size(checkpoint: Checkpoint | None) -> int:
    return sum(tensor.length for tensor in checkpoint.tensors.values()) if checkpoint else 0


def _sizes_in_file_order(layouts: Mapping[str, Layout]) -> dict[str, int]:
    """So that the disk is read forwards, and each original file is done with as early as it can be."""

    def end(module: str) -> tuple[str, int]:
        return max((tensor.file, tensor.offset) for tensor in layouts[module].tensors)

    return {module: layouts[module].size for module in sorted(layouts, key=end)}


def _require_room(
    checkpoint: Checkpoint,
    store: ShardStore,
    layouts: Mapping[str, Layout],
    deleter: OriginalsDeleter | None,
    batch: int,
) -> None:
    sizes = [layout.size for layout in layouts.values() if not store.may_hold(layout)]
    needed = sum(sizes)
    if sizes and deleter is not None and deleter.sizes:
        on_disk_twice = max(MODULES_AT_ONCE * max(sizes), batch) + 2 * max(deleter.sizes)
        needed = min(needed, max(needed - sum(deleter.sizes), 0) + on_disk_twice)
    could_delete = deleter is None and isinstance(checkpoint.files, DownloadedFiles)
    require_room(
        area("shards"), needed, f"Sharding {checkpoint.id}{' without --delete-original' if could_delete else ''}"
    )


ORIGINALS_KEPT = Rule(
    "originals-kept",
    severity="info",
    blame="environment",
    summary="--delete-original left some files in place.",
    why=(
        "It does nothing to serving. A file is deleted only if layerproof downloaded it, no other run is reading it, "
        "and its shards give back every byte of it."
    ),
    hint="Delete your own files yourself. `layerproof storage` lists and prunes layerproof's.",
)


def _outcome(
    checkpoint: Checkpoint,
    shards: Checkpoint,
    stored: Mapping[str, StoredShard],
    deleter: OriginalsDeleter | None,
    pruned_bytes: int | None,
) -> Outcome:
    counts = Counter(how for _, how in stored.values())
    metrics = ShardMetrics(
        folder=str(shards.folder),
        shards=len(stored),
        bytes=sum(tensor.length for tensor in shards.tensors.values()),
        written=counts["written"],
        reused=counts["reused"],
        rebuilt=counts["rebuilt"],
        freed_bytes=None if deleter is None else deleter.freed_bytes,
        pruned_bytes=pruned_bytes,
    )
    outcome = Outcome(metrics=metrics, unfinished=None if stored else "no tensor of the checkpoint can be read")
    # Not a finding: the checkpoint is not at fault, and the run must end as an unbroken one would.
    for module in (module for module, (_, how) in stored.items() if how == "rebuilt"):
        log.warning("The shard of %s was damaged on disk and has been written again.", module)
    if lost := {name for damage in checkpoint.damage for name in damage.lost} - checkpoint.tensors.keys():
        why = "their files are damaged or absent; mend those"
        outcome.not_checked.append(NotChecked(what=f"the shards of {counted(len(lost), 'tensor')}", why=why))
    if deleter is not None:
        cases = (Violation(name, f"was not deleted: it {why}") for name, why in sorted(deleter.kept.items()))
        outcome.findings += ORIGINALS_KEPT.over(cases)
    return outcome
