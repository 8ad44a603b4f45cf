"""The tasks of the four kernel stages."""

from layerproof.checks.fetch import Subject
from layerproof.checks.kernels import check_kernel_stage
from layerproof.settings import Settings
from layerproof.stages import Stage
from layerproof.tasks.stage import Step, attempt, stage_task, without_input


def kernel_stage(settings: Settings, stage: Stage, structured: Step[Subject] | None = None) -> Step[None]:
    """Given a checkpoint, the stage adds that model's own shapes to its cases."""

    @stage_task(stage)
    def check(settings: Settings, structured: Step[Subject] | None) -> Step[None]:
        config = None
        if structured is not None:
            if structured.product is None:
                return without_input(stage, settings, structured)
            config = structured.product.checkpoint.text_config
        return attempt(stage, settings, lambda: (check_kernel_stage(stage, settings, config), None))

    return check(settings, structured)
