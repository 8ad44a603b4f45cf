"""Gets child processes and the GPU ready beside a run's other work, since each takes seconds to start."""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import copy_context

from layerproof.checkpoint.loader import start_loader
from layerproof.core.stages import Stage
from layerproof.device.worker import spare_worker
from layerproof.settings import Settings

# What these stages import in the device's worker.
WORKER_MODULES = {
    Stage.PROJECTIONS: "layerproof.stages.projections.runner",
    Stage.GENERATION: "layerproof.stages.generation.check",
    Stage.QUALITY: "layerproof.stages.quality.check",
}


@contextmanager
def warming_up(stages: Collection[Stage]) -> Iterator[None]:
    """Starts the processes, which touch no GPU yet."""
    modules = [module for stage, module in WORKER_MODULES.items() if stage in stages]
    start_loader()
    with spare_worker(modules) if modules else nullcontext():
        yield


def warm_up_gpu(settings: Settings) -> None:
    """Returns at once. The run holds the GPU from here on, so call this only once the downloads are done."""
    import torch

    from layerproof.device.lease import lease
    from layerproof.stages.projections.runner import load_libraries

    def warm_up() -> None:
        with suppress(Exception), lease(settings.device) as worker:  # the first layer will meet any fault again
            worker.call(load_libraries, timeout=settings.kernels.timeout_seconds)

    if settings.device != "cpu" and settings.flow.ray_address is None and torch.version.cuda:
        threading.Thread(target=copy_context().run, args=[warm_up], daemon=True).start()
