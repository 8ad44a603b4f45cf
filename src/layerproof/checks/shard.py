"""One file a module in AirLLM's layout, each byte-equal to the original tensors as they are now."""

import logging
from collections import Counter
from collections.abc import Mapping

from layerproof.checkpoint.content import THREADS, Advance, tensors_of
from layerproof.checkpoint.disk import require_room, writing
from layerproof.checkpoint.downloaded import DownloadedFiles, follow_stubs
from layerproof.checkpoint.freeing import Freeing
from layerproof.checkpoint.layout import Layout, lay_out, shard_name
from layerproof.checkpoint.model import Checkpoint
from layerproof.checkpoint.parallel import each
from layerproof.checkpoint.pruning import prune
from layerproof.checkpoint.shards import drafting, publish
from layerproof.checkpoint.store import Provided, Store
from layerproof.home import area
from layerproof.report.findings import Case, NotChecked
from layerproof.report.record import Outcome
from layerproof.report.rules.storage import ORIGINALS_KEPT
from layerproof.settings import Settings
from layerproof.settings.fields import GB

log = logging.getLogger(__name__)

# Linux lets one thread at a time write to a file, so several shards are written at once, each by a few threads.
MODULES_AT_ONCE = 4


def shard(checkpoint: Checkpoint, settings: Settings) -> tuple[Outcome, Checkpoint]:
    """Sets the `digests` of both checkpoints. Where originals are gone, `checkpoint` reads the shards from now on."""
    layouts = {module: lay_out(tensors_of(checkpoint, module)) for module in checkpoint.modules}
    freeing = Freeing(checkpoint, layouts) if settings.storage.delete_original else None
    with writing(area("shards")), drafting(checkpoint) as draft:
        store = Store()
        _require_room(checkpoint, store, layouts, freeing)

        def provide(module: str, advance: Advance) -> Provided:
            path = draft / shard_name(module)
            provided = store.provide(layouts[module], path, max(THREADS // MODULES_AT_ONCE, 1), advance)
            if freeing is not None:
                freeing.after(module, path, provided.digest, advance)
            return provided

        try:
            provided = dict(each("shard", _sizes_in_file_order(layouts), provide, MODULES_AT_ONCE))
        finally:
            if isinstance(checkpoint.files, DownloadedFiles):
                follow_stubs(checkpoint)  # also after a failure, as the stage may be tried again
        checkpoint.digests = {module: provided[module].digest for module in layouts}
        shards = publish(checkpoint, layouts, draft, code=settings.trust_remote_code)
    outcome = _outcome(checkpoint, shards, provided, freeing)
    if isinstance(checkpoint.files, DownloadedFiles) and checkpoint.files.stubs:
        checkpoint.read_from(shards)
    if settings.storage.budget_gb is not None:
        pruned = prune(int(settings.storage.budget_gb * GB))
        outcome.metrics["pruned_bytes"] = pruned.freed_bytes
    return outcome, shards


def _sizes_in_file_order(layouts: Mapping[str, Layout]) -> dict[str, int]:
    """So that the disk is read forwards, and each original file is done with as early as it can be."""

    def end(module: str) -> tuple[str, int]:
        return max((tensor.file, tensor.offset) for tensor in layouts[module].tensors)

    return {module: layouts[module].size for module in sorted(layouts, key=end)}


def _require_room(checkpoint: Checkpoint, store: Store, layouts: Mapping[str, Layout], freeing: Freeing | None) -> None:
    sizes = [layout.size for layout in layouts.values() if not store.may_hold(layout)]
    needed = sum(sizes)
    if sizes and freeing is not None and freeing.sizes:
        on_disk_twice = MODULES_AT_ONCE * max(sizes) + 2 * max(freeing.sizes)
        needed = min(needed, max(needed - sum(freeing.sizes), 0) + on_disk_twice)
    could_free = freeing is None and isinstance(checkpoint.files, DownloadedFiles)
    require_room(
        area("shards"), needed, f"Sharding {checkpoint.id}{' without --delete-original' if could_free else ''}"
    )


def _outcome(
    checkpoint: Checkpoint, shards: Checkpoint, provided: Mapping[str, Provided], freeing: Freeing | None
) -> Outcome:
    counts = Counter(how for _, how in provided.values())
    outcome = Outcome(
        metrics={
            "folder": str(shards.folder),
            "shards": len(provided),
            "bytes": sum(tensor.length for tensor in shards.tensors.values()),
            "written": counts["written"],
            "reused": counts["reused"],
            "rebuilt": counts["rebuilt"],
        },
        unfinished=None if provided else "no tensor of the checkpoint can be read",
    )
    # Not a finding: the checkpoint is not at fault, and the run must end as an unbroken one would.
    for module in (module for module, (_, how) in provided.items() if how == "rebuilt"):
        log.warning("The shard of %s was damaged on disk and has been written again.", module)
    if lost := {name for damage in checkpoint.damage for name in damage.lost} - checkpoint.tensors.keys():
        why = "their files are damaged or absent; mend those"
        outcome.not_checked.append(
            NotChecked(what=f"the shards of {len(lost):,} tensor{'s' if len(lost) > 1 else ''}", why=why)
        )
    if freeing is not None:
        outcome.metrics["freed_bytes"] = freeing.freed_bytes
        cases = (Case(name, f"was not deleted: it {why}") for name, why in sorted(freeing.kept.items()))
        outcome.findings += ORIGINALS_KEPT.over(cases)
    return outcome
