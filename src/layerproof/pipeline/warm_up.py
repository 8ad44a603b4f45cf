"""Starts a run's child processes before anything else, since each spends seconds on its imports."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext

from layerproof.checkpoint.loader import start_loader
from layerproof.core.stages import Stage
from layerproof.device.worker import spare_worker

# What these stages import in the device's worker.
WORKER_MODULES = {
    Stage.PROJECTIONS: "layerproof.stages.projections.layer",
    Stage.GENERATION: "layerproof.stages.generation.check",
    Stage.QUALITY: "layerproof.stages.quality.check",
}


@contextmanager
def warming_up(stages: Collection[Stage]) -> Iterator[None]:
    modules = [module for stage, module in WORKER_MODULES.items() if stage in stages]
    start_loader()
    with spare_worker(modules) if modules else nullcontext():
        yield
