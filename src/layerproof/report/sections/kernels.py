"""Which kernels were checked, on what, and how each case went."""

from collections.abc import Iterator, Sequence

from layerproof.core.stages import Stage
from layerproof.report.details import KernelCase
from layerproof.report.document import Badge, Block, Folded, Heading, Inline, Line, Name, ReportSection, Table, Verbatim
from layerproof.report.ranking import KERNEL_TOLERANCE, nan_as_worst
from layerproof.report.record import Report
from layerproof.report.sections.metrics import metric_tables, number
from layerproof.report.summaries import summarise_cases
from layerproof.report.wording import counted, format_value

REPEATS_SHOWN = 3


def kernels_section(report: Report) -> ReportSection | None:
    environment = report.environment
    if not report.kernel_cases:
        return None
    driver = environment.driver and f", driver {environment.driver}"
    blocks: list[Block] = [Line(f"On {environment.device}{driver}. A case fails above 100% of its tolerance.")]
    for stage in Stage:
        if cases := [case for case in report.kernel_cases if case.stage == stage]:
            blocks += _kernel_stage(report, stage, cases)
    if environment.kernels:
        rows: list[list[Inline]] = [
            [use, Name(kernel.name), kernel.origin, Name(kernel.version)] for use, kernel in environment.kernels.items()
        ]
        blocks += [Heading("What was checked"), Table(["used for", "kernel", "origin", "version"], rows)]
    return ReportSection("kernels", "Kernels", summarise_cases(report.kernel_cases), blocks)


def _kernel_stage(report: Report, stage: Stage, cases: Sequence[KernelCase]) -> Iterator[Block]:
    failed = [case for case in cases if not case.passed]
    failed.sort(key=lambda case: nan_as_worst(case.allowance_used or 0.0), reverse=True)
    passed = [case for case in cases if case.passed]
    yield Heading(Badge("failed") if failed else "", stage)
    yield Line(f"{', '.join(dict.fromkeys(case.kernel for case in cases))}: {summarise_cases(cases)}.")
    if failed:
        yield _cases_table(failed)
    if commands := list(dict.fromkeys(case.repeat for case in failed if case.repeat))[:REPEATS_SHOWN]:
        yield Line("To repeat the worst:")
        yield Verbatim("\n".join(commands))
    if passed:
        yield Folded(f"{counted(len(passed), 'case')} passed", [_cases_table(passed)])
    if measured := metric_tables(report, stage):
        yield Folded("Measurements", measured)


def _cases_table(cases: Sequence[KernelCase]) -> Table:
    several = len({case.kernel for case in cases}) > 1
    rows: list[list[Inline]] = [
        [
            case.kernel if several else "",
            Name(case.case),
            number(case.allowance_used, KERNEL_TOLERANCE.style),
            format_value(case.metrics) if case.metrics else "",
        ]
        for case in cases
    ]
    return Table(["kernel", "case", "tolerance", "figures"], rows).without_empty_columns()
