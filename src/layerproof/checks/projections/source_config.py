"""A quantiser changes weights. Is the rest of the model, its config and its tokenizer, still the source's?"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from layerproof.checkpoint.dialects import nested_text_config
from layerproof.checkpoint.files import read_json
from layerproof.checkpoint.model import CONFIG, Checkpoint
from layerproof.checks.structure.architecture import Architecture
from layerproof.checks.structure.tokenizer import TOKENIZER
from layerproof.report.findings import Finding, Severity
from layerproof.report.rules.config import CONFIG_DIFFERS, TOKENIZER_DIFFERS

# These change what the same tensors compute. Saving a config adds, drops and renames keys, so one counts only if
# both configs give it.
COMPUTED_WITH = """
    num_attention_heads num_key_value_heads hidden_act hidden_activation swiglu_limit rms_norm_eps layer_norm_eps
    num_experts_per_tok n_group topk_group norm_topk_prob scoring_func routed_scaling_factor
    rope_interleave partial_rotary_factor sliding_window query_pre_attn_scalar attn_logit_softcapping
    final_logit_softcapping logit_scale logits_scaling attention_multiplier embedding_multiplier residual_multiplier
""".split()  # noqa: SIM905
# Loaders rewrite these names on the way.
SAME_ACTIVATION = {"swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu", "gelu_fast": "gelu"}
USUAL_ROPE_THETA = 10_000  # what loaders take if a config gives none


def against_source(checkpoint: Checkpoint, source: Checkpoint) -> Iterator[Finding]:
    changes = list(_changes(checkpoint, source)) if checkpoint.config else []
    for severity in dict.fromkeys(severity for severity, *_ in changes):
        told = [
            f"{key} is {ours} where the source's is {theirs}" for of, key, ours, theirs in changes if of == severity
        ]
        yield CONFIG_DIFFERS.at(f"In {CONFIG}, {'; '.join(told)}.", [CONFIG], count=len(told), severity=severity)
    with contextlib.suppress(ValueError, OSError):  # the structure stage reports a tokenizer that cannot be read
        yield from _other_tokens(checkpoint, source)


def _changes(checkpoint: Checkpoint, source: Checkpoint) -> Iterator[tuple[Severity, str, object, object]]:
    ours, theirs = checkpoint.text_config, source.text_config
    for key in COMPUTED_WITH:
        one, other = (SAME_ACTIVATION.get(str(config.get(key)), config.get(key)) for config in (ours, theirs))
        if None not in (one, other) and one != other:
            yield "error", key, ours[key], theirs[key]
    layers, their_layers = Architecture(ours).layers, Architecture(theirs).layers
    if layers and their_layers and layers != their_layers:
        yield "error", "the number of layers", layers, their_layers
    # A nested config is saved without its defaults, and transformers has moved the tie in and out of it.
    is_flat = not (nested_text_config(checkpoint.config) or nested_text_config(source.config))
    if is_flat and ours.get("tie_word_embeddings") is True and theirs.get("tie_word_embeddings") is False:
        yield "error", "tie_word_embeddings", True, False

    bases, their_bases = _rotary(ours, "rope_theta"), _rotary(theirs, "rope_theta")
    if (bases or is_flat) and not their_bases <= (bases or {USUAL_ROPE_THETA}):
        yield "error", "rope_theta", _listed(bases), _listed(their_bases)
    factors, their_factors = _rotary(ours, "factor") - {1}, _rotary(theirs, "factor") - {1}
    if not their_factors <= factors:  # another factor may be a longer context, on purpose
        yield "warning" if factors else "error", "the rotary scaling factor", _listed(factors), _listed(their_factors)


def _rotary(config: Mapping[str, Any], key: str) -> set[float]:
    """Its values at the top, in rope_scaling, and in rope_parameters, which may have a table for each kind of layer."""
    tables = [table for name in ("rope_scaling", "rope_parameters") if isinstance(table := config.get(name), dict)]
    tables += [inner for table in tables for inner in table.values() if isinstance(inner, dict)]
    return {table[key] for table in (config, *tables) if isinstance(table.get(key), int | float)}


def _listed(values: set[float]) -> str:
    return " and ".join(f"{value:,.10g}" for value in sorted(values)) or "absent"


def _other_tokens(checkpoint: Checkpoint, source: Checkpoint) -> Iterator[Finding]:
    if TOKENIZER not in source.files.sizes:
        return
    if TOKENIZER not in checkpoint.files.sizes:
        yield TOKENIZER_DIFFERS.at(f"{TOKENIZER} is absent, and the source has one.", [TOKENIZER], severity="warning")
        return
    (ours, our_added), (theirs, their_added) = _ids(checkpoint), _ids(source)
    # A reserved token may be given another name, so one that is gone counts only among the ordinary ones.
    ours, kept = ours | our_added, {token: id for token, id in their_added.items() if token in our_added}
    wanted = {token: id for token, id in theirs.items() if token not in their_added} | kept
    if moved := [token for token, id in wanted.items() if ours.get(token) != id]:
        token = moved[0]
        message = (
            f"{TOKENIZER} does not give {len(moved):,} of the source's {len(wanted):,} tokens their ids. "
            f"{token!a} is {ours.get(token, 'absent')} where the source's is {wanted[token]}."
        )
        yield TOKENIZER_DIFFERS.at(message, [TOKENIZER], count=len(moved))


def _ids(checkpoint: Checkpoint) -> tuple[dict[str, object], dict[str, object]]:
    """Of the ordinary tokens, and of the added ones."""
    tokenizer = read_json(checkpoint.files, TOKENIZER)
    try:
        vocabulary = tokenizer.get("model", {}).get("vocab", {})
        if isinstance(vocabulary, list):  # Unigram's, of tokens and their scores
            vocabulary = {token: id for id, (token, _) in enumerate(vocabulary)}
        return dict(vocabulary), {token["content"]: token["id"] for token in tokenizer.get("added_tokens", ())}
    except (AttributeError, KeyError, TypeError):
        return {}, {}
