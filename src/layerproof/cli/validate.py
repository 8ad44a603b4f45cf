"""`layerproof validate`: the whole flow."""

import sys
from contextlib import ExitStack

from layerproof.cli.flags import Model, ValidateFlags
from layerproof.settings import Settings


def validate(model: Model, *, flags: ValidateFlags | None = None) -> int:
    """Run all of `check`, the kernels, streamed generation and quality as served.

    It runs as a Prefect flow, on the server at PREFECT_API_URL or else on an embedded one.
    """
    return run_validation(model, (flags or ValidateFlags()).settings())


def run_validation(model: str, settings: Settings) -> int:
    from layerproof.cli.output import progress_bars, show
    from layerproof.pipeline.preflight import preflight, require_engine
    from layerproof.pipeline.warm_up import warming_up
    from layerproof.service.connection import await_task_runs, server_for_command
    from layerproof.stages.fetch import resolve

    # The flow repeats these. Here, they report a mistake before a server is started.
    resolve(model, settings)
    preflight(settings)
    require_engine(settings)

    with ExitStack() as server:
        with warming_up(settings.stages), progress_bars():
            embedded = server.enter_context(server_for_command(preload="layerproof.flows.validate"))
            from layerproof.flows.supervision import result_of
            from layerproof.flows.validate import validate_checkpoint
            from layerproof.service.client import run_url
            from layerproof.tasks.verdict import TASK_NAME

            state = validate_checkpoint(model, settings, return_state=True)
        result = result_of(state)
        exit_code = show(result.report, result.folder)
        if embedded:
            await_task_runs(result.flow_run, last=TASK_NAME)
        else:
            print(run_url(result.flow_run), file=sys.stderr)
        return exit_code
