"""`layerproof trigger`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from cyclopts.validators import Number

from layerproof.cli.flags import Model, ValidateFlags
from layerproof.core.errors import UsageError
from layerproof.flows.trust import GUARDED, guarded_settings
from layerproof.report.files import load_report, remove_report
from layerproof.report.headline import headline
from layerproof.report.wording import visible
from layerproof.settings import Settings
from layerproof.settings.loading import WORKER_CONFIG


def trigger(
    model: Model,
    *,
    wait: Annotated[bool, Parameter(help="Wait for the run to end, and exit with its verdict's code.")] = False,
    timeout: Annotated[
        float | None, Parameter(help="Wait, but for at most this many seconds.", validator=Number(gt=0))
    ] = None,
    force: Annotated[bool, Parameter(help="Start a run even if this checkpoint and these settings had one.")] = False,
    flags: ValidateFlags | None = None,
) -> int:
    """Have a worker of the server at PREFECT_API_URL validate a checkpoint, unless one has already."""
    from layerproof.service.client import run_url
    from layerproof.service.launch import start_validation
    from layerproof.service.verdicts import errors_of, exit_code, final_state, stated_verdict
    from layerproof.service.watcher.snapshot import take_snapshot
    from layerproof.sources import locate
    from layerproof.stages.fetch import resolve

    settings = (flags or ValidateFlags()).settings()
    _refuse_code(settings)
    resolve(model, settings)  # a wrong model or source is told here, and not by a worker hours from now
    snapshot = take_snapshot(locate(model, settings.revision))
    launch = start_validation(snapshot, settings, by="force" if force else "trigger")
    run = launch.run
    if settings.out and run.state and not run.state.is_running():  # a run that is under way has done this itself
        _remove_another_runs_report(settings.out, run.state.message)
    if launch.is_new:
        print(f"Started {visible(run.name)}")
    else:
        print(f"{visible(run.name)} has a run with these settings ({run.state_name}). --force starts another.")
    print(run_url(run.id), flush=True)
    if not wait and timeout is None:
        return 0
    state = final_state(run.id, timeout)
    if stated_verdict(state) not in ("pass", "incomplete"):  # or else any error in its log was withdrawn later
        for error in errors_of(run.id):
            print(f"error  {visible(error)}")
    print(visible(state.message or f"It ended as {state.name}, with no verdict."))
    return exit_code(state)


def _remove_another_runs_report(out: Path, own_headline: str | None) -> None:
    """A run that is queued would remove it hours from now, and one that has ended never."""
    try:
        is_own = headline(load_report(out)) == own_headline
    except UsageError:
        is_own = False
    if not is_own:
        remove_report(out)


def _refuse_code(settings: Settings) -> None:
    """The run would refuse these too, but perhaps hours from now."""
    for name in guarded_settings(settings):
        raise UsageError(
            f"{name} {GUARDED[name]}, so it cannot be sent to a worker. "
            f"Set it in the worker's own config, the file that {WORKER_CONFIG} names there."
        )
