"""What may make a server answer otherwise than the checkpoint, each as a change to our own pass."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from layerproof.checkpoint.description import Checkpoint
from layerproof.checkpoint.opening import open_folder
from layerproof.core.errors import LayerproofError
from layerproof.core.findings import Rule
from layerproof.formats.weight import Format
from layerproof.models.names import role_of
from layerproof.models.rope import USUAL_THETA, rope_tables
from layerproof.settings import Settings
from layerproof.stages.serving.connection import quoted
from layerproof.stages.serving.passes import Setup, quantisation_of
from layerproof.stages.serving.questions import Answers
from layerproof.streaming.emulation import Rounding

KV_CACHE_DTYPES = {"fp8": Rounding.FP8, "fp8_e4m3": Rounding.FP8, "fp8_e5m2": Rounding.FP8_E5M2}
USUAL_FACTORS = (4.0, 2.0, 8.0)  # of rope scaling, the commonest first
MOST_VARIANTS = 8

Variant = Callable[[Setup], Setup]


@dataclass(frozen=True)
class Hypothesis:
    rule: Rule | None  # None for a way of serving that the checkpoint or the settings call for
    # Each under words that read on from "The server runs with". The rest are tried if the first is on the right track.
    variants: dict[str, Variant]
    is_suspected: bool = False  # from what the server says or the checkpoint holds: it is tried even within the limit


def hypotheses(
    checkpoint: Checkpoint, source: Checkpoint | None, answers: Answers, settings: Settings
) -> list[Hypothesis]:
    """Those that are no fault first. A cause comes before a checkpoint that would have it too."""
    found = [
        *_activations(checkpoint, settings),
        *_fused_scales(checkpoint),
        *_kv_caches(checkpoint, settings),
        *_ropes(checkpoint, answers.card.max_model_len or 0),
        *_other_checkpoints(answers.other_folder, source),
    ]
    return sorted(found, key=lambda hypothesis: hypothesis.rule is not None)


def _emulating(**changes: Any) -> Variant:
    return lambda setup: replace(setup, emulation=replace(setup.emulation, **changes))


SERVER_QUANTISES_ACTIVATIONS = Rule(
    "server-quantises-activations",
    blame="engine",
    summary="The server rounds activations to NVFP4, which the checkpoint or the targets do not call for.",
    why="That about doubles the loss from quantisation, and with input scales that were never calibrated it may clip.",
    hint="Have the engine use a weights-only kernel, such as Marlin. If the server is meant to be a Blackwell one, "
    "give it as a --target, and export the checkpoint with input scales.",
)


def _activations(checkpoint: Checkpoint, settings: Settings) -> Iterator[Hypothesis]:
    declared = quantisation_of(checkpoint).as_declared()
    in_fp4 = _emulating(fp4_activations=True, fp8_activations=declared.fp8_activations)
    if declared.fp4_activations:
        is_meant = not settings.targets or any(target.multiplies_fp4 for target in settings.targets)
        yield Hypothesis(None if is_meant else SERVER_QUANTISES_ACTIVATIONS, {"activations quantised to NVFP4": in_fp4})
    elif any(weight.format is Format.NVFP4 for weight in checkpoint.weights.values()):
        words = "activations quantised to NVFP4, under input scales of 1.0"
        yield Hypothesis(SERVER_QUANTISES_ACTIVATIONS, {words: lambda setup: replace(in_fp4(setup), rounds_all=True)})
    if declared.fp8_activations:
        yield Hypothesis(None, {"activations quantised to FP8": _emulating(fp8_activations=True)})


SERVER_MERGES_FUSED_SCALES = Rule(
    "server-merges-fused-scales",
    blame="engine",
    summary="The members of a fused group do not share a global scale, and the server decodes them under one.",
    why="The others' weights are then too large or too small by the ratio of the scales.",
    hint="Export again with one global scale for q, k and v, and one for gate and up.",
)
_MERGED = "one global scale for each fused group, whose members' scales are not shared"


def _fused_scales(checkpoint: Checkpoint) -> Iterator[Hypothesis]:
    are_routed = {role_of(name).is_routed for name in quantisation_of(checkpoint).shared_global_scales}
    variants = {_MERGED: _emulating(shared_scales=True, shared_expert_scales=True)}
    if len(are_routed) == 2:  # some kernels keep the experts' scales apart
        variants[f"{_MERGED} (but for the routed experts)"] = _emulating(shared_scales=True)
    if are_routed:
        yield Hypothesis(SERVER_MERGES_FUSED_SCALES, variants, is_suspected=True)


SERVER_QUANTISES_KV_CACHE = Rule(
    "server-quantises-kv-cache",
    blame="engine",
    summary="The server keeps a quantised KV cache that neither the checkpoint nor the settings ask for.",
    why="Keys and values lose most of their bits, under scales that nobody calibrated.",
    hint="Start the server without --kv-cache-dtype. If it is meant, say so: --set serving.kv_cache_dtype=fp8.",
)


def meant_kv_caches(checkpoint: Checkpoint, settings: Settings) -> set[Rounding]:
    declared = quantisation_of(checkpoint).as_declared().kv_cache
    return {each for each in (declared, KV_CACHE_DTYPES.get(settings.serving.kv_cache_dtype)) if each}


def _kv_caches(checkpoint: Checkpoint, settings: Settings) -> Iterator[Hypothesis]:
    meant = meant_kv_caches(checkpoint, settings)
    for rounding in dict.fromkeys([*meant, *KV_CACHE_DTYPES.values()]):
        rule = None if rounding in meant else SERVER_QUANTISES_KV_CACHE
        yield Hypothesis(rule, {f"an {rounding} KV cache": _emulating(kv_cache=rounding)})


SERVER_ROPE_DIFFERS = Rule(
    "server-rope-differs",
    blame="engine",
    summary="The server scales its rotary embedding otherwise than config.json says.",
    why="Rope scaling such as YaRN changes every position, so short prompts are answered worse too.",
    hint="Start the server without --hf-overrides (SGLang: --json-model-override-args). If the scaling is meant, put "
    "it into config.json and validate that.",
)


def own_rope(checkpoint: Checkpoint) -> dict[str, Any]:
    tables = rope_tables(checkpoint.text_config)
    return tables.get("full_attention") or next(iter(tables.values()))


def _ropes(checkpoint: Checkpoint, served_length: int) -> Iterator[Hypothesis]:
    def rope(**keys: Any) -> Variant:
        return lambda setup: replace(setup, rope=keys)

    own, positions = own_rope(checkpoint), checkpoint.text_config.get("max_position_embeddings")
    if own["rope_type"] != "default":
        yield Hypothesis(SERVER_ROPE_DIFFERS, {"no rope scaling": rope(rope_type="default")})
    if type(positions) is int and positions > 0:
        # Qwen's configs give 40,960 positions, and its cards tell YaRN that there were 32,768.
        trained = own.get("original_max_position_embeddings") or 2 ** (positions.bit_length() - 1)
        stretch = [served_length / trained] if served_length > positions else []
        factors = dict.fromkeys([*stretch, *USUAL_FACTORS])
        pairs = [(factor, original) for original in (trained, positions) for factor in factors]
        pairs += [(factor, int(positions / factor)) for factor in factors]
        yarn = {
            f"YaRN rope scaling by {factor:.3g} from {original:,} positions": rope(
                rope_type="yarn", factor=factor, original_max_position_embeddings=original
            )
            for factor, original in pairs
            if original and (own["rope_type"], own.get("factor"), trained) != ("yarn", factor, original)
        }
        yield Hypothesis(SERVER_ROPE_DIFFERS, dict(list(yarn.items())[:MOST_VARIANTS]), is_suspected=bool(stretch))
        linear = {f"linear rope scaling by {by:.3g}": rope(rope_type="linear", factor=by) for by in sorted(factors)}
        yield Hypothesis(SERVER_ROPE_DIFFERS, linear)
    if own["rope_theta"] not in (None, USUAL_THETA):
        words = f"a rope_theta of {USUAL_THETA:,}, which a loader takes if it does not find the config's"
        yield Hypothesis(SERVER_ROPE_DIFFERS, {words: rope(rope_theta=USUAL_THETA)})


SERVER_HAS_ANOTHER_CHECKPOINT = Rule(
    "server-has-another-checkpoint",
    blame="engine",
    summary="The server answers as another checkpoint does: another export, the source, or another model.",
    why="Whatever was found of this checkpoint says nothing of what is being served.",
    hint="Start the server from this checkpoint, or validate the one that it serves.",
)


def _other_checkpoints(folder: Path | None, source: Checkpoint | None) -> Iterator[Hypothesis]:
    """The folder that the server names, if it is on this machine, and the source. Neither's code is trusted."""
    others = {}
    if folder and (named := _checkpoint_at(folder)):
        others[f"another checkpoint, the export at {quoted(str(folder))}"] = named
    if source:
        others["another checkpoint, the source"] = source
    for words, other in others.items():
        merged = bool(quantisation_of(other).shared_global_scales)

        def instead(setup: Setup, other: Checkpoint = other) -> Setup:
            as_engines_do = _emulating(shared_scales=True, shared_expert_scales=True)
            return replace(as_engines_do(setup), checkpoint=other, trust_remote_code=False)

        variants: dict[str, Variant] = {f"{words}, and {_MERGED}" if merged else words: instead}
        yield Hypothesis(SERVER_HAS_ANOTHER_CHECKPOINT, variants, is_suspected=other is not source)


def _checkpoint_at(folder: Path) -> Checkpoint | None:
    try:
        found = open_folder(folder)
    except (OSError, ValueError, LayerproofError):
        return None
    return None if found.damage else found
