"""The validation of one checkpoint.

fetch -> structure -+-> shard -> projections (one task per layer) -+-> generation -+-> quality
                    +-> attention, mla, flex, linear --------------+               +-> serving
                    +-> engine ------------------------------------+
"""

from layerproof.core.stages import Stage
from layerproof.flows.supervision import supervised_flow
from layerproof.pipeline.run import Run
from layerproof.service.definitions import VALIDATE
from layerproof.settings import Settings
from layerproof.tasks.stages import (
    attention,
    engine,
    fetch,
    flex,
    generation,
    linear,
    mla,
    projections,
    quality,
    serving,
    shard,
    structure,
)
from layerproof.tasks.verdict import RunResult, verdict


@supervised_flow(VALIDATE)
def validate_checkpoint(model: str, settings: Settings = Settings()) -> RunResult:  # noqa: B008 - it is frozen
    """Say whether a checkpoint is safe to serve and, if not, which tensor or kernel is at fault.

    Args:
        model: org/name, org/name@rev, a hub URL, s3://bucket/prefix, or a folder's absolute path on the worker.
        settings: What to check, and against what.
    """
    run = Run(list(Stage), settings, model)
    fetched = fetch(run)
    structured = structure(run, fetched)
    sharded = shard(run, structured)
    projected = projections(run, sharded)
    kernels = [stage(run, structured) for stage in (attention, mla, flex, linear)]
    loaded = engine(run, structured)
    generated = generation(run, projected, *kernels, loaded)
    measured = quality(run, generated)
    served = serving(run, generated)
    return verdict(run, measured, served)
