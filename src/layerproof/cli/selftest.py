"""`layerproof selftest`: plant each known fault, and show that this installation catches it."""

import textwrap
from collections.abc import Sequence
from itertools import chain
from typing import Annotated

from cyclopts import Parameter
from pydantic import TypeAdapter
from rich.text import Text

from layerproof.cli.flags import DeviceFlags
from layerproof.cli.output import print_lines, text_width
from layerproof.core.errors import UsageError, suggest
from layerproof.core.stages import KERNEL_STAGES
from layerproof.report.record import EXIT_CODES
from layerproof.selftest.result import SelftestResult

# By whether a fault was planted, and whether all went as it should.
RESULTS = {
    (True, True): ("caught", "green"),
    (True, False): ("MISSED", "bold red"),
    (False, True): ("passed", "green"),
    (False, False): ("ALARM", "bold red"),
}
NOT_RUN = ("not run", "yellow")
RESULT_WIDTH, NAME_WIDTH = 8, 42
REPORT = "selftest.json"


def selftest(
    *,
    only: Annotated[
        list[str] | None,
        Parameter(metavar="AREA", help="Run only this area, such as files, source or mla. Repeatable."),
    ] = None,
    flags: DeviceFlags | None = None,
) -> int:
    """Plant every known fault in small checkpoints and kernels, and show which are caught. Needs no network."""
    from layerproof.device.lease import release_devices
    from layerproof.pipeline.preflight import preflight
    from layerproof.selftest.checkpoints import AREAS, checkpoint_results
    from layerproof.selftest.kernels import kernel_results

    settings = (flags or DeviceFlags()).settings()
    areas = _chosen(only, [*AREAS, *KERNEL_STAGES])
    preflight(settings)
    results: list[SelftestResult] = []
    try:
        for result in chain(checkpoint_results(settings, areas), kernel_results(settings, areas)):
            heading = [] if results and results[-1].area == result.area else [Text(result.area, "bold")]
            print_lines([*heading, *_row(result, text_width())])
            results.append(result)
    finally:
        release_devices()
    passed = all(result.ok is not False for result in results)
    print_lines([Text(), Text.assemble(("PASS", "bold green") if passed else ("FAIL", "bold red"), _totals(results))])
    if settings.out is not None:
        settings.out.mkdir(parents=True, exist_ok=True)
        (settings.out / REPORT).write_bytes(TypeAdapter(list[SelftestResult]).dump_json(results, indent=2))
    return EXIT_CODES["pass" if passed else "fail"]


def _chosen(only: list[str] | None, known: list[str]) -> list[str]:
    areas = [area.strip().lower() for each in only or () for area in each.split(",")]
    for area in areas:
        if area not in known:
            raise UsageError(f"The self-test has no area '{area}'. {suggest(area, known)}")
    return areas or known


def _row(result: SelftestResult, width: int) -> list[Text]:
    word, style = NOT_RUN if result.ok is None else RESULTS[result.planted, result.ok]
    row = Text.assemble("  ", (word.ljust(RESULT_WIDTH), style), result.name.ljust(NAME_WIDTH), " ")
    if len(row) + len(result.detail) <= width:
        row.append(result.detail, "dim")
        row.rstrip()
        return [row]
    row.rstrip()
    indent = " " * (RESULT_WIDTH + 4)
    return [row, Text(textwrap.fill(result.detail, width, initial_indent=indent, subsequent_indent=indent), "dim")]


def _totals(results: Sequence[SelftestResult]) -> str:
    def score(planted: bool) -> str:
        run = [result.ok for result in results if result.planted is planted and result.ok is not None]
        return f"{sum(run)} of {len(run)}"

    not_run = sum(result.ok is None for result in results)
    totals = f"  {score(True)} faults caught, {score(False)} healthy controls passed"
    return totals + (f", {not_run} not run on this device" if not_run else "")
