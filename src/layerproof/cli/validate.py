"""`layerproof validate`: the whole flow."""

import sys
from contextlib import ExitStack

from layerproof.cli.flags import Model, ValidateFlags
from layerproof.settings import Settings


def validate(model: Model, *, flags: ValidateFlags | None = None) -> int:
    """Run every stage as a Prefect flow, on the server at PREFECT_API_URL or else on an embedded one."""
    return run_validation(model, (flags or ValidateFlags()).settings())


def run_validation(model: str, settings: Settings) -> int:
    from layerproof.checks.fetch import resolve
    from layerproof.checks.preflight import preflight
    from layerproof.cli.output import progress_bars, show
    from layerproof.service.connection import connected
    from layerproof.service.recording import await_task_runs

    # The flow asks both again. Asked here, a mistake costs no server.
    resolve(model, settings)
    preflight(settings)

    with ExitStack() as server:
        with progress_bars():
            embedded = server.enter_context(connected(preload="layerproof.flows.validate"))
            from layerproof.flows.supervision import ending_of
            from layerproof.flows.validate import validate_checkpoint
            from layerproof.service.remote import run_url
            from layerproof.tasks.verdict import TASK_NAME

            state = validate_checkpoint(model, settings, return_state=True)
        ending = ending_of(state)
        exit_code = show(ending.report, ending.folder)
        if embedded:
            await_task_runs(ending.flow_run, last=TASK_NAME)
        else:
            print(run_url(ending.flow_run), file=sys.stderr)
        return exit_code
