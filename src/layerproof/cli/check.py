"""`layerproof check`: the checkpoint's own bytes, without Prefect."""

from layerproof.cli.flags import CheckFlags, Model


def check(model: Model, *, flags: CheckFlags | None = None) -> int:
    """Check a checkpoint's files and values, and compare it with its source. Needs no Prefect and writes no shards."""
    from layerproof.checks import direct
    from layerproof.checks.preflight import preflight
    from layerproof.cli.output import progress_bars, show
    from layerproof.device.lease import release_devices
    from layerproof.report.history import keep

    settings = (flags or CheckFlags()).settings()
    preflight(settings)
    try:
        with progress_bars():
            report = direct.check(model, settings)
    finally:
        release_devices()
    return show(report, keep(report, settings.out))
