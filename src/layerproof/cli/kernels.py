"""`layerproof kernels`: the kernel stages, with no checkpoint and no Prefect."""

from typing import Annotated

from cyclopts import Parameter

from layerproof.cli.flags import KernelFlags
from layerproof.core.errors import UsageError, did_you_mean
from layerproof.core.stages import KERNEL_STAGES, Stage
from layerproof.settings import Settings


def kernels(
    *,
    case: Annotated[
        list[str] | None,
        Parameter(metavar="CASE", help="Run only this case, afresh, such as mla/ragged or 'linear/*'. Repeatable."),
    ] = None,
    fresh: Annotated[bool, Parameter(help="Run every case again, though its result is kept.")] = False,
    flags: KernelFlags | None = None,
) -> int:
    """Check this device's attention, MLA, Flex and NVFP4 kernels."""
    flags = flags or KernelFlags()
    settings = flags.settings()
    stages = [stage for stage in KERNEL_STAGES if stage in settings.stages]
    others = [stage for stage in settings.stages if stage not in KERNEL_STAGES]
    if not stages or (others and flags.stages):
        raise UsageError(f"The stage {others[0]} checks no kernel. Choose from: {', '.join(KERNEL_STAGES)}.")
    for stage, ref in ((Stage.LINEAR, flags.linear_kernel), (Stage.MLA, flags.mla_kernel)):
        if ref and stage not in stages:
            raise UsageError(f"--{stage}-kernel would not be run. Add {stage} to --stages.")
    if case or fresh:
        settings = settings.model_copy(update={"kernels": settings.kernels.model_copy(update={"reuse": False})})

    from layerproof.cli.output import progress_bars, show
    from layerproof.pipeline import commands
    from layerproof.pipeline.run import run_scope
    from layerproof.report.history import keep

    if case:
        settings = settings.model_copy(update={"stages": _stages_with(case, settings)})
    with progress_bars(), run_scope():
        report = commands.kernels(settings, case or ())
    return show(report, keep(report, settings.out))


def _stages_with(patterns: list[str], settings: Settings) -> list[Stage]:
    """The stages that have a case which one of `patterns` matches. A pattern that matches none is refused."""
    from layerproof.device.inventory import devices
    from layerproof.pipeline.skipping import package_of
    from layerproof.stages.context import Context
    from layerproof.stages.kernels.runner import select

    context, on_gpu = Context(settings, cases=patterns), devices(settings.device)[0].is_cuda
    suites = [suite for stage in KERNEL_STAGES for suite in package_of(stage).suites(context, on_gpu)]
    for pattern in patterns:
        if not select(suites, [pattern]):
            ids = [suite.id_of(case) for suite in suites for case in suite.cases]
            examples = f"Cases have ids such as {ids[0]} and {ids[-1]}; 'mla/*' stands for many."
            raise UsageError(f"No case on this device is called '{pattern}'. {did_you_mean(pattern, ids) or examples}")
    return list(dict.fromkeys(suite.stage for suite in select(suites, patterns)))
