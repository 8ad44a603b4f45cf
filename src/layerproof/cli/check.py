"""`layerproof check`: the checkpoint's own bytes, without Prefect."""

from layerproof.cli.flags import CheckFlags, Model


def check(model: Model, *, flags: CheckFlags | None = None) -> int:
    """Check a checkpoint's files and values, and compare it with its source. Needs no Prefect and writes no shards."""
    settings = (flags or CheckFlags()).settings()

    from layerproof.checks.direct import check_and_keep
    from layerproof.cli.output import progress_bars, show

    with progress_bars():
        report, folder = check_and_keep(model, settings)
    return show(report, folder)
