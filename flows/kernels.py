"""The qualification of a device's kernels, with no checkpoint."""

from layerproof.errors import UsageError
from layerproof.flows.supervision import supervised_flow
from layerproof.settings import Settings
from layerproof.stages import KERNEL_STAGES
from layerproof.tasks.kernels import kernel_stage
from layerproof.tasks.verdict import Ending, verdict


@supervised_flow("check-kernels")
def check_kernels(settings: Settings = Settings()) -> Ending:  # noqa: B008 - it is frozen
    """Say whether this worker's attention, MLA, Flex and NVFP4 kernels are right.

    Args:
        settings: Which kernels to check, and on what device.
    """
    if set(settings.stages).isdisjoint(KERNEL_STAGES):
        raise UsageError(f"None of the stages asked for checks a kernel. Choose from: {', '.join(KERNEL_STAGES)}.")
    return verdict(settings, [kernel_stage(settings, stage) for stage in KERNEL_STAGES])
