"""Compares the streamed run with the full load, and finds where they first differ."""

from collections.abc import Sequence

import torch

from layerproof.checkpoint.description import Checkpoint
from layerproof.core.findings import Finding, Rule
from layerproof.settings.sections import GenerationSettings
from layerproof.store.digests import digest
from layerproof.streaming.divergence import kl_divergence
from layerproof.streaming.greedy import Generation
from layerproof.streaming.plan import LoadPlan
from layerproof.streaming.tokens import Tokens


def logit_differences(streamed: Generation, full: Generation) -> torch.Tensor:
    """[prompts, steps]. A NaN on one side is infinitely far from a number, and no distance from another NaN."""
    same = streamed.logits.isclose(full.logits, rtol=0, atol=0, equal_nan=True)
    return (streamed.logits - full.logits).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0).amax(-1)


def comparable_kl(streamed: Generation, full: Generation) -> float:
    """The mean over the steps at which both runs had seen the same text."""
    differing = (streamed.tokens != full.tokens).int()
    same_history = differing.cumsum(1) - differing == 0
    return float(kl_divergence(full.logits[same_history], streamed.logits[same_history]).mean())


COMPRESSION_TOO_LOSSY = Rule(
    "compression-too-lossy",
    blame="streaming",
    summary="With AirLLM's compression the model predicts differently from the full load.",
    why="The compression rounds every tensor without calibration, norms and embeddings included.",
    hint="Use --compression 8bit or none, or raise generation.max_compression_kl if the texts are good enough.",
)


def compression_loss(kl: float, settings: GenerationSettings) -> list[Finding]:
    if kl <= settings.max_compression_kl:
        return []
    message = f"With {settings.compression} compression the mean KL divergence from the full load is {kl:.3g} nats."
    return [COMPRESSION_TOO_LOSSY.at(message, measured=kl, limit=settings.max_compression_kl)]


NON_FINITE_LOGITS = Rule(
    "non-finite-logits",
    summary="The model's logits hold NaN or infinity.",
    why="Sampling from them fails or returns one token for ever.",
    hint="Look at the named module's weights and scales. In a float16 model, try bfloat16 in config.json.",
)


def non_finite(generation: Generation, plan: LoadPlan) -> list[Finding]:
    bad = ~generation.logits.isfinite().all(-1)
    if not bad.any():
        return []
    first = next((trace for trace in generation.traces if not trace.sums.isfinite().all()), generation.traces[-1])
    module = plan.stored_name(first.module)
    message = (
        f"The logits of {int(bad.sum())} of {bad.numel()} tokens hold NaN or infinity. "
        f"The first such output is that of {module}, at token {first.step + 1}."
    )
    return [NON_FINITE_LOGITS.at(message, [module])]


STREAMING_MISMATCH = Rule(
    "streaming-mismatch",
    blame="streaming",
    summary="Layer-streamed generation does not equal the full load.",
    why="Both runs do the same arithmetic on the same weights, so any difference means that one had other weights.",
    hint="If a shard's tensor is named, run again: the shard stage rebuilds it. Else report the layer that is named.",
)


def mismatch(
    streamed: Generation, full: Generation, plan: LoadPlan, shards: Checkpoint, tokens: Tokens
) -> list[Finding]:
    differences = logit_differences(streamed, full)
    if not differences.any():
        return []
    step, prompt = differences.T.nonzero()[0].tolist()
    pairs = zip(streamed.traces, full.traces, strict=False)
    differing = (ours for ours, theirs in pairs if not ours.sums.allclose(theirs.sums, rtol=0, atol=0, equal_nan=True))
    path = next(differing, streamed.traces[-1]).module
    module, altered = plan.stored_name(path), _altered_in_shards(plan, path, shards)
    ours, theirs = (tokens.decode(run.tokens[prompt].tolist()) for run in (streamed, full))
    message = f"The logits first differ at token {step + 1} of prompt {prompt + 1}, and the outputs first in {module}"
    message += f", where the shard's {altered[0]} is not the original." if altered else "."
    message += f" Streamed: {ours!r}. Full load: {theirs!r}."
    return [STREAMING_MISMATCH.at(message, [module, *altered], count=1, measured=float(differences.max()), limit=0.0)]


def lost_in_sharding(checkpoint: Checkpoint, shards: Checkpoint) -> list[Finding]:
    def header(name: str, of: Checkpoint) -> Sequence[object]:
        return (tensor.dtype, tensor.shape) if (tensor := of.tensors.get(name)) else ()

    lost = [name for name in checkpoint.tensors if header(name, checkpoint) != header(name, shards)]
    if not lost:
        return []
    cause = f": {shards.damage[0].file} {shards.damage[0].detail}" if shards.damage else ""
    return [STREAMING_MISMATCH.at(f"The shards do not hold {lost[0]} as the checkpoint does{cause}.", lost)]


def _altered_in_shards(plan: LoadPlan, path: str, shards: Checkpoint) -> list[str]:
    parts = (part for binding in plan.bindings_under(path) for part in binding.parts)
    originals = (tensor for part in parts for tensor in part.weight.tensors)
    return [tensor.name for tensor in originals if digest([tensor]) != digest([shards.tensors[tensor.name]])]
