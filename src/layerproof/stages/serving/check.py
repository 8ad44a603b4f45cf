"""Holds the server's log-probabilities against our own passes. This runs in the worker."""

from dataclasses import replace

import torch

from layerproof.checkpoint.description import Checkpoint
from layerproof.core.findings import Finding, NotChecked, Rule
from layerproof.report.record import Outcome
from layerproof.settings import Settings
from layerproof.stages.serving.causes import (
    KV_CACHE_DTYPES,
    SERVER_HAS_ANOTHER_CHECKPOINT,
    SERVER_QUANTISES_KV_CACHE,
    hypotheses,
    meant_kv_caches,
    own_rope,
)
from layerproof.stages.serving.comparison import Band
from layerproof.stages.serving.connection import quoted
from layerproof.stages.serving.metrics import BandMetrics, ServingMetrics
from layerproof.stages.serving.passes import Passes, Setup, quantisation_of
from layerproof.stages.serving.questions import Answers
from layerproof.stages.serving.replay import Explanation, explain
from layerproof.streaming.emulation import Emulation
from layerproof.streaming.plan import make_plan

# Hypotheses that do not bring the server within the limit are named if they explain this share of the excess.
MOSTLY_EXPLAINED = 0.8
_PLAIN_CACHES = (None, "auto", "bfloat16", "bf16", "float16")


def evaluate_serving(
    device: torch.device, shards: Checkpoint, source: Checkpoint | None, answers: Answers, settings: Settings
) -> Outcome:
    scores = answers.scores
    assert scores is not None
    if scores.highest_id >= (vocabulary := make_plan(shards, settings.trust_remote_code).vocabulary):
        message = f"The server answers with the token {scores.highest_id:,}, and the checkpoint has {vocabulary:,} ids."
        return Outcome(findings=[SERVER_HAS_ANOTHER_CHECKPOINT.at(f"{message} It serves another checkpoint.")])
    passes, told = Passes(device, scores, settings), _as_the_server_tells(shards, answers, settings)
    found = explain(passes, told, hypotheses(shards, source, answers.card, settings))
    findings = _mismatch(found, answers, passes)
    if (cache := told.emulation.kv_cache) and cache not in meant_kv_caches(shards, settings):
        findings.append(SERVER_QUANTISES_KV_CACHE.at(_of_the_cache(answers, found)))
    whole = found.healthy.whole
    return Outcome(
        findings=findings,
        not_checked=[] if findings else _not_checked(found, settings),
        metrics=ServingMetrics(
            served_with=str(replace(found.setup.emulation, shared_scales=False, shared_expert_scales=False)),
            tokens=whole.tokens,
            context=scores.sequences.shape[1],
            mean_kl=whole.kl,
            floor_kl=whole.floor,
            limit_kl=whole.limit,
            smallest_visible_kl=whole.limit - whole.floor,
            passes=len(passes.made),
            bands=[BandMetrics(**vars(band)) for band in found.healthy.bands],
            replayed=found.replayed,
        ),
    )


def _as_the_server_tells(shards: Checkpoint, answers: Answers, settings: Settings) -> Setup:
    """What is known of its way of serving before any pass."""
    emulation = Emulation(
        kv_cache=KV_CACHE_DTYPES.get(answers.kv_cache_dtype or ""),
        shared_scales=not quantisation_of(shards).shared_global_scales,  # then it only merges input scales
    )
    own, rope = own_rope(shards), {}
    # vLLM chooses LongRoPE's factors by its longest context, and transformers by the text's length.
    trained = own["original_max_position_embeddings"] if "long_factor" in own else None
    if trained and answers.card.owned_by == "vllm" and (answers.card.max_model_len or 0) > trained:
        rope = {"short_factor": own["long_factor"]}
    return Setup(shards, settings.trust_remote_code, emulation, rope)


def _of_the_cache(answers: Answers, found: Explanation) -> str:
    return (
        f"The server says that it keeps an FP8 KV cache ({answers.kv_cache_dtype}), which nobody asked for. With that "
        f"replayed in our own pass, it is {_figures(found.comparison.whole)}."
    )


SERVER_ANSWERS_DIFFER = Rule(
    "server-answers-differ",
    blame="engine",
    summary="The server's log-probabilities are further from the checkpoint's than rounding explains.",
    why="A wrong flag, a faulty kernel or other weights make right files give wrong answers.",
    hint="Check that the server was started from these very files, and after they were last written. Then try it with "
    "its default flags, with --enforce-eager, and with another attention or MoE backend.",
)


def _mismatch(found: Explanation, answers: Answers, passes: Passes) -> list[Finding]:
    if not (found.faults or found.comparison.over_limit):
        return []
    before = found.healthy.telling
    after = next(band for band in found.comparison.bands if band.name == before.name)
    opening = f"Over {before.name}, the server is {_figures(before)}."
    is_mended = not found.comparison.over_limit
    if found.faults and (is_mended or after.kl - after.floor < (1 - MOSTLY_EXPLAINED) * (before.kl - before.floor)):
        rest = "" if is_mended else " That explains most of it, but not all."
        replayed = f"With {'that' if len(found.faults) == 1 else 'each cause'} replayed in our own pass"
        return [
            rule.at(
                f"The server runs with {words}. {opening} {replayed}, it is {_figures(after)}.{rest}",
                measured=before.kl,
                limit=before.limit,
            )
            for rule, words in found.faults.items()
        ]
    if found.faults:
        message = f"{opening} It seems to run with {' and with '.join(found.faults.values())}, which explains a part."
    else:
        message = f"{opening} No cause that we replayed explains it. {_suspects(found, answers, passes)}"
    return [SERVER_ANSWERS_DIFFER.at(message, measured=before.kl, limit=before.limit)]


def _suspects(found: Explanation, answers: Answers, passes: Passes) -> str:
    _, start, end, _ = bands = found.healthy.bands
    over = [band for band in bands if band in found.healthy.over_limit]
    if answers.kv_cache_dtype not in _PLAIN_CACHES and not passes.emulates_the_cache:
        return f"Its KV cache is {answers.kv_cache_dtype}, whose rounding our pass does not emulate for this model."
    if start not in over and end not in over and bands[-1] in over:
        return "The prompt is scored rightly, so suspect the kernels that decode, CUDA graphs or speculative decoding."
    if start not in over:
        return "The start of the prompt is right, so suspect rope, a sliding window, chunked prefill or the KV cache."
    loaded = quoted(answers.card.root or answers.card.id)
    return f"It is there from the start, so suspect another checkpoint or export (it loaded {loaded}), or a kernel."


def _figures(band: Band) -> str:
    return f"at a mean KL divergence of {band.kl:.2g} nats (our floor is {band.floor:.2g}, the limit {band.limit:.2g})"


def _not_checked(found: Explanation, settings: Settings) -> list[NotChecked]:
    whole, way = found.comparison.whole, found.setup.emulation
    unseen = [
        NotChecked(
            what=f"a fault of the server that adds less than {whole.limit - whole.floor:.2g} nats of KL divergence",
            why="a healthy server's rounding varies that much" + " with NVFP4 activations" * way.fp4_activations,
        )
    ]
    is_due = quantisation_of(found.setup.checkpoint).as_declared().fp4_activations and not way.fp4_activations
    if is_due and (targets := [str(target) for target in settings.targets if target.multiplies_fp4]):
        unseen.append(NotChecked(what=f"serving as {targets[0]}", why="this server does not quantise activations"))
    return unseen
