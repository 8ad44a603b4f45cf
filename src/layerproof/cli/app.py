"""Registers the commands, and maps errors to exit codes."""

import atexit
import gc
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

from cyclopts import App, CycloptsError, Group, Parameter

from layerproof import __version__
from layerproof.cli.check import check, inspect
from layerproof.cli.demo import demo
from layerproof.cli.deploy import deploy
from layerproof.cli.diff import diff
from layerproof.cli.earlier_report import remove_earlier_report
from layerproof.cli.explain import explain
from layerproof.cli.kernels import kernels
from layerproof.cli.repair import repair
from layerproof.cli.selftest import selftest
from layerproof.cli.storage import storage
from layerproof.cli.trigger import trigger
from layerproof.cli.up import up
from layerproof.cli.validate import validate
from layerproof.cli.webhook import webhook
from layerproof.core.errors import LayerproofError, UsageError
from layerproof.core.gc_pause import infrequent_gc
from layerproof.core.timing import command_started
from layerproof.report.record import EXIT_CODES, EXIT_MISUSE

EXIT_INTERRUPTED = 130

COMMANDS: dict[str, tuple[Callable[..., int], ...]] = {
    "Check": (inspect, check, validate, kernels),
    "Try it out": (demo, selftest),
    "Mend": (repair,),
    "Understand": (explain, diff),
    "Run unattended": (up, deploy, trigger, webhook, storage),
}

HELP = """\
Say whether an LLM checkpoint is safe to serve and, if not, which tensor, file or kernel is at fault.

`inspect` reads the headers, `check` reads every byte, and `validate` also runs the model. Each exits with 0 for a pass,
1 for a fail, 2 for misuse and 3 if it could not finish.
"""

app = App(
    name="layerproof",
    help=HELP,
    version=__version__,
    default_parameter=Parameter(negative=(), show_default=lambda default: default or None),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
for place, (title, commands) in enumerate(COMMANDS.items()):
    group = Group(title, sort_key=place)
    for order, command in enumerate(commands):
        app.command(command, group=group, sort_key=order)


def run(arguments: Sequence[str] | None = None) -> int:
    debug = bool(os.environ.get("LAYERPROOF_DEBUG"))
    if debug:
        logging.basicConfig()
        logging.getLogger("layerproof").setLevel(logging.DEBUG)
    try:
        return _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except CycloptsError:  # it has printed the message
        return EXIT_MISUSE
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except Exception as error:
        # Left alone, Python would exit with 1, which means that the checkpoint failed.
        logging.getLogger(__name__).debug("The command raised.", exc_info=error)
        known = isinstance(error, LayerproofError)
        message = str(error) if known else f"{type(error).__name__}: {error} (LAYERPROOF_DEBUG=1 shows the traceback)"
        print(f"error: {message}", file=sys.stderr)
        return EXIT_MISUSE if isinstance(error, UsageError) else EXIT_CODES["incomplete"]


def _dispatch(arguments: list[str]) -> int:
    is_trigger = arguments[:1] == ["trigger"]  # it may be given a run that has written its report already
    if not is_trigger:
        remove_earlier_report(arguments)
    try:
        return int(app(arguments, exit_on_error=False) or 0)
    except Exception:
        if is_trigger:
            remove_earlier_report(arguments)
        raise


def main() -> None:
    command_started.set(time.monotonic() - time.thread_time())  # so far, it has done nothing but import
    # A task may log just as Prefect closes its log, as at Ctrl-C. That is no reason to print a traceback.
    logging.raiseExceptions = bool(os.environ.get("LAYERPROOF_DEBUG"))
    with infrequent_gc():
        code = run()
        gc.freeze()  # or Python would look through all that the run made, on its way out
    if code in (EXIT_INTERRUPTED, EXIT_CODES["incomplete"]):
        _exit_without_teardown(code)
    sys.exit(code)


def _exit_without_teardown(code: int) -> NoReturn:
    """A stopped run leaves tasks behind in threads. Python's teardown aborts if one of them is inside torch."""
    try:
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)
