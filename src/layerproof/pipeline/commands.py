"""The runs that need no Prefect: `inspect`, `check` and `kernels`."""

from collections.abc import Sequence
from dataclasses import replace

from layerproof.checkpoint.loader import start_loader
from layerproof.core.findings import NotChecked
from layerproof.core.stages import CHECK_STAGES, INSPECT_STAGES, KERNEL_STAGES, Stage
from layerproof.pipeline.preflight import require_kernels
from layerproof.pipeline.results import Results
from layerproof.pipeline.run import Run
from layerproof.report.record import Outcome, Report
from layerproof.settings import Settings
from layerproof.stages import structure
from layerproof.stages.context import Context
from layerproof.stages.fetch import open_headers, open_source_headers, resolve

LEFT_TO_CHECK = NotChecked(what="block scales and the values of all weights", why="run `layerproof check`")
LEFT_TO_VALIDATE = NotChecked(what="the kernel stages, generation and quality", why="run `layerproof validate`")


def inspect(model: str, settings: Settings) -> Report:
    """The structure and engine stages, on headers that are read where they lie."""
    # A config shared with `validate` may name a GPU, which is not wanted here.
    settings = settings.model_copy(update={"device": "cpu", "stages": list(INSPECT_STAGES)})
    run = Run(INSPECT_STAGES, settings)
    start_loader()
    request = resolve(model, settings)

    def on_headers(context: Context) -> tuple[Outcome, Context]:
        return structure.run(replace(context, checkpoint=open_headers(request), source=open_source_headers(request)))

    results = run.stage(Stage.STRUCTURE, Results(Context(settings, request)), on_headers)
    return run.report(run.stage(Stage.ENGINE, results), [LEFT_TO_CHECK, LEFT_TO_VALIDATE])


def check(model: str, settings: Settings) -> Report:
    """The checkpoint's own bytes, read from the original files."""
    own = {stage for stage in settings.stages if stage in CHECK_STAGES}
    # The config chooses among another command's stages. --engine-python adds its own to any choice.
    if not own or (own == {Stage.ENGINE} and own != set(settings.stages)):
        settings = settings.model_copy(update={"stages": list(CHECK_STAGES)})
    run = Run(CHECK_STAGES, settings)
    require_kernels(settings, CHECK_STAGES)
    start_loader()
    return run.report(run.in_order(Context(settings, resolve(model, settings))), [LEFT_TO_VALIDATE])


def kernels(settings: Settings, cases: Sequence[str] = ()) -> Report:
    """The kernel stages with no checkpoint. `cases` are patterns of the cases to run."""
    require_kernels(settings, KERNEL_STAGES)
    run = Run(KERNEL_STAGES, settings)
    return run.report(run.in_order(Context(settings, cases=cases)))
