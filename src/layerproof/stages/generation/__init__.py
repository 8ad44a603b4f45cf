"""Does layer-streamed generation equal a full load, within the cap on GPU memory?

transformers is imported in the worker alone: that takes seconds, and with --trust-remote-code it runs foreign code.
"""

from functools import partial

import torch

from layerproof.checkpoint.description import Checkpoint
from layerproof.core.records import FiniteOrNull, Metrics, Record
from layerproof.core.stages import Stage, Work
from layerproof.device.inventory import devices
from layerproof.report.record import Outcome
from layerproof.settings import Settings
from layerproof.stages.context import Context
from layerproof.stages.generation.keys import generation_inputs, is_lasting, refusal_key
from layerproof.stages.keeping import kept_outcome
from layerproof.store.cache import cached
from layerproof.streaming.watchdog import call_with_watchdog


class GenerationMetrics(Metrics, frozen=True):
    engine: str
    dtype: str
    streamed_seconds: float
    weights_gb_per_second: float | None = None  # these two are not known of AirLLM as shipped
    prefetch: bool | None = None
    peak_vram_gb: float | None = None
    reference: str | None = None  # the rest need a full load
    reference_seconds: float | None = None
    max_logit_difference: FiniteOrNull | None = None
    tokens_equal: bool | None = None
    compression_kl: FiniteOrNull | None = None
    reused: bool = False  # then the times and the memory are those of the run that it was kept from


class _KeptOutcome(Outcome):
    metrics: GenerationMetrics


class _Answer(Record):
    refusal: str | None


def run(context: Context) -> tuple[Outcome, Context]:
    checkpoint, shards, settings = context.checkpoint, context.shards, context.settings
    assert checkpoint is not None and shards is not None
    generate = partial(check_generation, checkpoint, shards, settings)
    if (depends_on := generation_inputs(checkpoint, shards, settings)) is None:
        return generate(), context
    kind: type[Outcome] = _KeptOutcome
    return kept_outcome(depends_on, settings, kind, generate, partial(is_lasting, checkpoint)), context


def refusal(checkpoint: Checkpoint, settings: Settings) -> str | None:
    """Why the checkpoint cannot stream, from its headers and configs alone.

    The worker that will stream it is asked, so that only one process imports transformers. A refusal is not kept.
    """
    stage = next((each for each in Stage if each.work is Work.MODEL and each in settings.stages), Stage.GENERATION)
    if stage is Stage.GENERATION and settings.generation.compression and not devices(settings.device)[0].is_cuda:
        return "--compression needs a GPU, as AirLLM compresses there"
    timeout = f"{stage}.timeout_seconds", getattr(settings, stage).timeout_seconds

    def ask() -> _Answer:
        return _Answer(refusal=call_with_watchdog(settings.device, *timeout, _refusal, checkpoint, settings))

    if (key := refusal_key(checkpoint, settings)) is None:
        return ask().refusal
    return cached(key, _Answer, ask, keep=lambda answer: answer.refusal is None)[0].refusal


def check_generation(checkpoint: Checkpoint, shards: Checkpoint, settings: Settings) -> Outcome:
    timeout = "generation.timeout_seconds", settings.generation.timeout_seconds
    return call_with_watchdog(settings.device, *timeout, _generation, checkpoint, shards, settings)


def _refusal(device: torch.device, checkpoint: Checkpoint, settings: Settings) -> str | None:
    from layerproof.stages.generation.loading import reason_to_refuse

    return reason_to_refuse(checkpoint, settings)


def _generation(device: torch.device, checkpoint: Checkpoint, shards: Checkpoint, settings: Settings) -> Outcome:
    from layerproof.stages.generation.check import evaluate_generation

    return evaluate_generation(device, checkpoint, shards, settings)
