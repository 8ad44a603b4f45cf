"""`layerproof check` and `layerproof inspect`, which run without Prefect. `inspect` does not import torch either."""

from layerproof.cli.flags import CheckFlags, InspectFlags, Model
from layerproof.cli.output import progress_bars, show
from layerproof.core.errors import UsageError
from layerproof.core.stages import CHECK_STAGES
from layerproof.report.history import keep


def check(model: Model, *, flags: CheckFlags | None = None) -> int:
    """Check a checkpoint's files and values, and compare it with its source. Needs no Prefect and writes no shards."""
    flags = flags or CheckFlags()
    settings = flags.settings()
    # A config may be shared with `validate`, so only the flag is refused for naming other stages.
    if flags.stages and (others := [stage for stage in settings.stages if stage not in CHECK_STAGES]):
        raise UsageError(f"`check` has no stage {others[0]}. Use `validate`, or {', '.join(CHECK_STAGES)}.")

    from layerproof.pipeline.warm_up import warming_up

    with warming_up({*settings.stages} & {*CHECK_STAGES}), progress_bars():
        from layerproof.pipeline import commands  # while the child processes start
        from layerproof.pipeline.run import run_scope

        with run_scope():
            report = commands.check(model, settings)
    return show(report, keep(report, settings.out))


def inspect(model: Model, *, flags: InspectFlags | None = None) -> int:
    """Check a checkpoint's headers, configs and scalar scales. A hub model is read in place, not downloaded."""
    from layerproof.pipeline import commands

    flags = flags or InspectFlags()
    # A config shared with `validate` may name a source that is out of reach here.
    settings = flags.settings().model_copy(update={"source": flags.overrides().get("source")})
    report = commands.inspect(model, settings)
    return show(report, keep(report, settings.out))
