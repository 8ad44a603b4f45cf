"""The validation of one checkpoint.

fetch -> structure -+-> shard -> projections (one task per layer) -+-> generation -> quality
                    +-> attention, mla, flex, linear --------------+
"""

from typing import Any

from layerproof.flows.supervision import supervised_flow
from layerproof.settings import Settings
from layerproof.stages import KERNEL_STAGES
from layerproof.tasks.fetch import fetch
from layerproof.tasks.kernels import kernel_stage
from layerproof.tasks.launch import VALIDATE
from layerproof.tasks.projections import each_layer, projections
from layerproof.tasks.shard import shard
from layerproof.tasks.stage import Step
from layerproof.tasks.streaming import generation, quality, streaming_refusal
from layerproof.tasks.structure import structure
from layerproof.tasks.verdict import Ending, verdict


@supervised_flow(VALIDATE)
def validate_checkpoint(model: str, settings: Settings = Settings()) -> Ending:  # noqa: B008 - it is frozen
    """Say whether a checkpoint is safe to serve and, if not, which tensor or kernel is at fault.

    Args:
        model: org/name, org/name@rev, a hub URL, or a folder on the worker.
        settings: What to check, and against what.
    """
    fetched = fetch(settings, model)
    structured = structure(settings, fetched)

    # Both branches need the same devices. This one goes first, so that the checkpoint's own faults show early.
    refusal = streaming_refusal(settings, structured)
    sharded = shard(settings, structured, refusal)
    layers = each_layer(settings, sharded)
    projected = projections(settings, sharded, layers)

    kernels = [kernel_stage(settings, stage, structured) for stage in KERNEL_STAGES]

    upstream: list[Step[Any]] = [fetched, structured, sharded, projected, *kernels]
    generated = generation(settings, sharded, refusal, after=upstream)
    compared = quality(settings, sharded, refusal, after=[*upstream, generated])
    return verdict(settings, [*upstream, generated, compared], model)
