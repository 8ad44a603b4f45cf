"""Holds the server's log-probabilities against our own passes. This runs in the worker."""

import re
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
from layerproof.stages.serving.clients.client import Client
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
# A KV cache that we cannot emulate may explain this many nats. FP8 adds 0.005 to a small model's.
MOST_FROM_A_CACHE = 0.1
_QUANTISED_CACHE = re.compile(r"fp[48]|int[48]|quant|k\dv\d")  # among the engines' names for --kv-cache-dtype


def evaluate_serving(
    device: torch.device, shards: Checkpoint, source: Checkpoint | None, answers: Answers, settings: Settings
) -> Outcome:
    scores = answers.scores
    assert scores is not None
    if scores.highest_id >= (vocabulary := make_plan(shards, settings.trust_remote_code).vocabulary):
        message = f"The server answers with the token {scores.highest_id:,}, and the checkpoint has {vocabulary:,} ids."
        return Outcome(findings=[SERVER_HAS_ANOTHER_CHECKPOINT.at(f"{message} It serves another checkpoint.")])
    passes, told = Passes(device, scores, settings), _as_the_server_tells(shards, answers, settings)
    found = explain(passes, told, hypotheses(shards, source, answers, settings))
    cache = answers.kv_cache_dtype or ""
    is_emulated = cache in KV_CACHE_DTYPES and passes.emulates_the_cache
    unfinished = None if is_emulated else _put_down_to(cache, found)
    findings = [] if unfinished else _mismatch(found, answers)
    if _is_unasked(cache, answers.engine, shards, settings) and SERVER_QUANTISES_KV_CACHE not in found.faults:
        findings.append(_unasked_cache(cache, found, is_emulated=is_emulated))
    whole = found.healthy.whole
    return Outcome(
        findings=findings,
        unfinished=unfinished,
        not_checked=[] if findings or unfinished else _not_checked(found, settings),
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
        # Engines merge a fused group's input scales, which is no fault. Merging unshared weight scales is a hypothesis.
        shared_scales=not quantisation_of(shards).shared_global_scales,
    )
    own, rope = own_rope(shards), {}
    trained = own["original_max_position_embeddings"] if "long_factor" in own else None
    if trained and answers.engine.longrope_by_max_model_len and (answers.card.max_model_len or 0) > trained:
        rope = {"short_factor": own["long_factor"]}
    return Setup(shards, settings.trust_remote_code, emulation, rope)


def _is_unasked(cache: str, engine: type[Client], shards: Checkpoint, settings: Settings) -> bool:
    meant = meant_kv_caches(shards, settings)
    if cache in KV_CACHE_DTYPES:
        return KV_CACHE_DTYPES[cache] not in meant
    return not meant and cache not in engine.own_kv_caches and bool(_QUANTISED_CACHE.search(cache))


def _unasked_cache(cache: str, found: Explanation, *, is_emulated: bool) -> Finding:
    kind = "an FP8" if "fp8" in cache else "a quantised"
    it_is = "With that replayed in our own pass, it is" if is_emulated else "It is"
    return SERVER_QUANTISES_KV_CACHE.at(
        f"The server says that it keeps {kind} KV cache ({cache}), which nobody asked for. "
        f"{it_is} {_figures(found.comparison.whole)}."
    )


def _put_down_to(cache: str, found: Explanation) -> str | None:
    """Why there is no verdict, if a cache that our floor leaves out may be all that puts the server over the limit."""
    excesses = [band.kl - band.limit for band in found.comparison.over_limit]
    if found.faults or not (_QUANTISED_CACHE.search(cache) and excesses and max(excesses) < MOST_FROM_A_CACHE):
        return None
    return (
        f"the server is {_figures(found.comparison.telling)}, but our pass cannot round as its {cache} KV cache does "
        "for this model; start it with a 16-bit cache to compare"
    )


SERVER_ANSWERS_DIFFER = Rule(
    "server-answers-differ",
    blame="engine",
    summary="The server's log-probabilities are further from the checkpoint's than rounding explains.",
    why="A wrong flag, a faulty kernel or other weights make right files give wrong answers.",
    hint="Check that the server was started from these very files, and after they were last written. Then try it with "
    "its default flags, with --enforce-eager, and with another attention or MoE backend.",
)


def _mismatch(found: Explanation, answers: Answers) -> list[Finding]:
    if not (found.faults or found.comparison.over_limit):
        return []
    before = found.healthy.telling
    after = next(band for band in found.comparison.bands if band.name == before.name)
    opening = f"Over {before.name}, the server is {_figures(before)}."
    if not found.healthy.over_limit:
        shown = "That is within the limit, but its errors are the very ones that this makes in our own pass."
        return [rule.at(f"The server runs with {words}. {opening} {shown}") for rule, words in found.faults.items()]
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
        message = f"{opening} No cause that we replayed explains it. {_where_to_look(found, answers)}"
    return [SERVER_ANSWERS_DIFFER.at(message, measured=before.kl, limit=before.limit)]


def _where_to_look(found: Explanation, answers: Answers) -> str:
    _, start, end, decoding = found.healthy.bands
    over = found.healthy.over_limit
    if start not in over and end not in over and decoding in over:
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
