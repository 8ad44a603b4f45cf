"""`layerproof storage`: what is kept under LAYERPROOF_HOME, and pruning it."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Annotated

from cyclopts import Parameter
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from layerproof.core.errors import UsageError
from layerproof.core.units import GB
from layerproof.report.record import EXIT_CODES
from layerproof.settings.loading import parse
from layerproof.settings.sections import StorageSettings
from layerproof.store.home import home
from layerproof.store.pruning import StoredItem, inventory, prune, size_of


def storage(
    *,
    prune_to: Annotated[
        str | None, Parameter(metavar="SIZE", help="Remove the least recently used down to a size: 500GB, 0.")
    ] = None,
    dry_run: Annotated[bool, Parameter(help="Show what would be removed, and remove nothing.")] = False,
    sole_copies: Annotated[bool, Parameter(help="Also remove shards whose originals were deleted.")] = False,
) -> int:
    """List the downloads, shards and cached results that are kept, or prune them to a disk budget."""
    console = Console(highlight=False, markup=False, soft_wrap=True)
    budget_gb = parse(StorageSettings, {"budget_gb": prune_to}, origin="--prune-to").budget_gb
    if budget_gb is None:
        if dry_run or sole_copies:
            raise UsageError("--dry-run and --sole-copies go with --prune-to SIZE.")
        items = inventory()
        _show(console, "Kept", items)
        console.print(f"{decimal(size_of(items))} in {home()}, counting shared files once.")
        return 0
    budget = round(budget_gb * GB)
    pruned = prune(budget, sole_copies=sole_copies, dry_run=dry_run)
    _show(console, "Would remove" if dry_run else "Removed", pruned.removed)
    _show(console, "Spared", pruned.spared)
    console.print(
        f"{'Would free' if dry_run else 'Freed'} {decimal(pruned.freed_bytes)}, leaving {decimal(pruned.left_bytes)}."
    )
    if pruned.left_bytes <= budget:
        return 0
    console.print(f"That is over the budget of {decimal(budget)}.")
    if any(item.sole_copy and not item.in_use for item in pruned.spared):
        console.print("--sole-copies also removes shards whose originals were deleted; they must be downloaded again.")
    return EXIT_CODES["incomplete"]


def _show(console: Console, title: str, items: list[StoredItem]) -> None:
    if items:
        columns = (title, Column("model", overflow="fold"), Column("size", justify="right"), "last used", "note")
        table = Table(*columns, box=None, pad_edge=False)
        for row in _rows(items):
            table.add_row(*map(Text, row))
        console.print(table, soft_wrap=False)


def _rows(items: Iterable[StoredItem]) -> Iterator[tuple[str, ...]]:
    """A row for each folder, and one for all the single files of a kind."""
    groups: dict[object, list[StoredItem]] = {}
    for item in items:
        groups.setdefault(item.path if item.model else item.kind, []).append(item)
    for *others, last in groups.values():
        notes = {"in use": last.in_use, "originals deleted": last.sole_copy}
        yield (
            last.kind if last.model else f"{last.kind} x {len(others) + 1:,}",
            f"{last.model}@{last.revision[:7]}" if last.revision else last.model,
            decimal(size_of([*others, last])),
            f"{datetime.fromtimestamp(last.last_used):%Y-%m-%d %H:%M}",
            ", ".join(note for note, applies in notes.items() if applies),
        )
