"""`layerproof repair`: writes a mended copy of a checkpoint, and checks it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from cyclopts import Parameter
from rich.text import Text

from layerproof.cli.flags import DeviceFlags, InspectFlags, Model
from layerproof.cli.output import print_lines, progress_bars, show, text_width
from layerproof.core.stages import Stage
from layerproof.report.history import keep
from layerproof.report.record import EXIT_CODES
from layerproof.report.repairs import RepairRecord
from layerproof.report.terminal import wrapped
from layerproof.report.wording import visible

NAMES_SHOWN = 3


@dataclass(kw_only=True)
class RepairFlags(InspectFlags, DeviceFlags):
    pass


def repair(
    model: Model,
    *,
    to: Annotated[str, Parameter(metavar="DIR", help="A new or empty folder for the copy.")],
    bf16: Annotated[
        list[str] | None,
        Parameter(metavar="MODULE", help="Modules to put back from the source, by name or glob. Repeatable."),
    ] = None,
    dry_run: Annotated[bool, Parameter(help="Print what would be changed and what left, and write nothing.")] = False,
    flags: RepairFlags | None = None,
) -> int:
    """Write a copy of a checkpoint with its faults mended, and check the copy. The checkpoint is never changed."""
    settings = (flags or RepairFlags()).settings()
    modules = [name for given in bf16 or () for name in given.replace(",", " ").split() or [given]]

    from layerproof.pipeline.run import run_scope
    from layerproof.pipeline.warm_up import warming_up

    with warming_up([Stage.PROJECTIONS]), progress_bars(), run_scope():
        from layerproof.repair import RepairRun

        run = RepairRun(model, to, settings, modules, dry_run=dry_run)
        report = None if dry_run else run.write()
    if report is None:
        unmeasured = (
            _entry(("incomplete", "bold yellow"), "projections", run.unmeasured, [], 0) if run.unmeasured else ()
        )
        print_lines([*_lines(run.planned, planned=True), *unmeasured, Text("This was a dry run: nothing was written.")])
        if any(fault.is_error for fault in run.planned.left):
            return EXIT_CODES["fail"]
        return EXIT_CODES["incomplete" if run.unmeasured else "pass"]
    assert report.repair is not None
    print_lines(list(_lines(report.repair, planned=False)))
    return show(report, keep(report, settings.out))


def _lines(record: RepairRecord, *, planned: bool) -> Iterator[Text]:
    mended, left = ("would mend", "would leave") if planned else ("mended", "left")
    for change in record.changes:
        loss = "" if change.loss_db is None else f" The most that one of them loses is {change.loss_db:.2f} dB."
        title = f"{', '.join(change.rules) or '--bf16'}  ({change.fidelity})"
        yield from _entry((mended, "bold green"), title, change.what + loss, change.names, len(change.names))
    for fault in record.left:
        badge = left, "bold red" if fault.is_error else "bold yellow"
        yield from _entry(badge, fault.rule, fault.why, fault.names[:NAMES_SHOWN], 0)
    if not record.changes:
        yield from (Text(f"Nothing {'would be' if planned else 'was'} changed."), Text())


def _entry(badge: tuple[str, str], title: str, text: str, names: list[str], count: int) -> Iterator[Text]:
    yield Text.assemble(badge, "  ", (title, "bold"))
    yield from wrapped(text, text_width(), "  ")
    yield from (Text.assemble("  ", (visible(name), "cyan")) for name in names[:NAMES_SHOWN])
    if count > NAMES_SHOWN:
        yield Text(f"  and {count - NAMES_SHOWN:,} more")
    yield Text()
