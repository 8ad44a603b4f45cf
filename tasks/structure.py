"""The task that holds headers, index and config against each other."""

from layerproof.checks.fetch import Subject
from layerproof.checks.structure import check_structure
from layerproof.settings import Settings
from layerproof.stages import Stage
from layerproof.tasks.stage import Step, attempt, stage_task, without_input


@stage_task(Stage.STRUCTURE)
def structure(settings: Settings, fetched: Step[Subject]) -> Step[Subject]:
    """Hands the checkpoint on whatever it finds: the tensors that can be read are still worth checking."""
    subject = fetched.product
    if subject is None:
        return without_input(Stage.STRUCTURE, settings, fetched)
    step = attempt(Stage.STRUCTURE, settings, lambda: (check_structure(subject.checkpoint, settings), None))
    return Step(step.result, subject)
