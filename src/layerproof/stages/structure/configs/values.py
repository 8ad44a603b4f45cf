"""Does transformers load config.json, and can a model be run with its values?"""

import json
import math
from collections.abc import Iterator

from layerproof.checkpoint.description import CONFIG, PARAMS, Checkpoint
from layerproof.core.findings import NotChecked, Rule
from layerproof.engines import ENGINES
from layerproof.formats.weight import Weight
from layerproof.io.tensors import DTYPES, WIDE_FLOATS
from layerproof.models.config_keys import EXPERT_COUNTS, flattened
from layerproof.stages.structure.context import Findings, StructureContext

CONFIG_REFUSED = Rule(
    "config-refused",
    summary="transformers refuses config.json or generation_config.json: a wrong type, a list of the wrong length.",
    why="Engines read both through transformers, and do not start. It is a warning if the checkpoint's code or an "
    "engine has a config class of its own for the family, unless the source's config loads.",
    hint="Correct the value that is named, or take it from the source model's file.",
    repair="with --source",
)


def refusal(context: StructureContext) -> Findings:
    config = context.config
    if CONFIG not in context.checkpoint.files.sizes or context.text.is_damaged(CONFIG, PARAMS) or config.failure:
        return
    if not config.written:
        yield CONFIG_REFUSED.at(f"transformers refuses {CONFIG}: it has no keys.", [CONFIG])
    elif config.refusal is None and config.resolved is None:
        why = f"transformers has no class for the model type {str(config.written.get('model_type'))[:80]!r}"
        yield NotChecked(what=f"the types and defaults of the values in {CONFIG}", why=why)
    elif is_refused(context):
        if not any(key in str(config.refusal) for key in impossible_keys(context)):
            yield CONFIG_REFUSED.at(f"transformers refuses {CONFIG}: {config.refusal}.", [CONFIG])
    elif config.refusal and "model_type" in config.written:
        message = f"transformers' own class refuses {CONFIG}, so it takes another to load it: {config.refusal}."
        yield CONFIG_REFUSED.at(message, [CONFIG], severity="warning")


def is_refused(context: StructureContext) -> bool:
    """By transformers, and either no other class could take it or the source's needed none."""
    config, source = context.config, context.source_config
    is_speculators = context.checkpoint.is_draft and "model_type" not in config.written  # a format of vLLM's own
    if config.refusal is None or is_speculators:
        return False
    model_type = str(config.written.get("model_type"))
    has_other_class = config.has_own_class or any(model_type in engine.own_configs for engine in ENGINES.values())
    return not has_other_class or bool(source and source.resolved)


IMPOSSIBLE_CONFIG = Rule(
    "impossible-config",
    summary="A config has a value that no model can run with, such as NaN or more chosen experts than there are, or "
    "(a warning) ends texts outside the vocabulary.",
    why="The model fails at the first token or gives NaN; or generation never stops, unless the tokenizer says where.",
    hint="Take the values from the source model's config.",
    repair="with --source",
)


def impossible_values(context: StructureContext) -> Findings:
    architecture = context.architecture
    if parts := list(_impossible(context)):
        yield IMPOSSIBLE_CONFIG.at(f"In {CONFIG}, {'; '.join(parts[:5])}.", [CONFIG], count=len(parts))
    end, vocabulary = architecture.size("eos_token_id"), architecture.size("vocab_size")
    if end >= vocabulary > 0:
        message = f"{CONFIG} ends a text with the token {end:,}, and the vocabulary has {vocabulary:,}."
        yield IMPOSSIBLE_CONFIG.at(message, [CONFIG], severity="warning")


def impossible_keys(context: StructureContext) -> set[str]:
    return {message.partition(" ")[0] for message in _impossible(context)}


def _impossible(context: StructureContext) -> Iterator[str]:
    """Each begins with its key."""
    architecture = context.architecture
    config, experts = architecture.config, architecture.experts
    for key, value in flattened(context.checkpoint.config):
        if type(value) in (int, float) and not _is_in_range(key, value):
            yield f"{key} is {value}"
    if experts > 1 and type(chosen := config.get("num_experts_per_tok")) is int and not 0 < chosen <= experts:
        yield f"num_experts_per_tok is {chosen} of {experts} experts"
    groups, chosen_groups = architecture.size("n_group"), architecture.size("topk_group")
    if groups and experts % groups:
        yield f"n_group is {groups}, which does not divide the {experts} experts"
    elif experts and chosen_groups > groups > 0:
        yield f"topk_group is {chosen_groups} of {groups} groups"
    resolved = context.config.resolved_text
    if "sliding_attention" in str(resolved.get("layer_types")) and resolved.get("sliding_window", 1) is None:
        yield "sliding_window is null, though layer_types has sliding layers"
    if architecture.family.known_shapes and not context.config.has_own_class:
        yield from _sizes_of_nothing(context)


# The keys that can give a size, and a part that no model has if that size is 0.
_SIZED_PARTS = {
    ("num_hidden_layers",): "self_attn.",
    ("vocab_size",): "embed_tokens",
    ("hidden_size",): "embed_tokens",
    ("num_attention_heads",): "self_attn.",
    ("num_key_value_heads",): "self_attn.k_proj",
    ("q_lora_rank",): "self_attn.q_a_proj",
    ("kv_lora_rank",): "self_attn.kv_b_proj",
    ("v_head_dim",): "self_attn.kv_b_proj",
    ("intermediate_size", "intermediate_size_mlp", "dense_intermediate_size"): "mlp.down_proj",
    ("moe_intermediate_size",): "mlp.experts",
    EXPERT_COUNTS: "mlp.experts",
    ("n_shared_experts",): "mlp.shared_experts.",
    ("shared_expert_intermediate_size",): "mlp.shared_expert.",
}


def _sizes_of_nothing(context: StructureContext) -> Iterator[str]:
    """The other checks take a size that is not positive for one that is not given."""
    values = context.config.declared_text
    for keys, part in _SIZED_PARTS.items():
        given = {key: values[key] for key in keys if key in values and isinstance(values[key], int | None)}
        if given and all((size or 0) <= 0 for size in given.values()):
            roles = ((each.name, context.roles[each.name]) for each in context.condensed.weights if all(each.shape))
            sized = (name for name, role in roles if role.part.startswith(part) and role.stack in ("", context.decoder))
            if name := next(sized, None):
                key = max(given, key=context.architecture.config.__contains__)
                yield f"{key} is {json.dumps(given[key])}, though the checkpoint has {name}"


def _is_in_range(key: str, value: float) -> bool:
    if key.endswith(("rope_theta", "max_position_embeddings")) or ("rope" in key and key.endswith(".factor")):
        return 0 < value < math.inf
    if key.endswith(("norm_eps", "norm_epsilon", "partial_rotary_factor")):
        return 0 <= value <= 1
    return not (isinstance(value, float) and math.isnan(value))


WRONG_DTYPE = Rule(
    "wrong-dtype",
    severity="warning",
    summary="config.json makes engines run a bfloat16 model in float16, or (an error) names a dtype that torch lacks.",
    why="Engines compute in the config's dtype, and SGLang takes float32 to mean float16. Activations of a model "
    "trained in bfloat16 can overflow there.",
    hint='Set "dtype" in config.json to that of the unquantised weights.',
    repair="with --source",
)

_FLOATS = {"half", "float", "double", *(DTYPES[name].torch_name for name in WIDE_FLOATS)}


def dtype(context: StructureContext) -> Findings:
    declared = _declared_dtype(context.checkpoint)
    if declared is None:
        return
    if declared not in _FLOATS:
        is_torchs = any(declared == each.torch_name for each in DTYPES.values())
        problem = "in which no model is computed" if is_torchs else "which torch does not have"
        message = f"{CONFIG} gives the dtype {declared[:40]!r}, {problem}."
        yield WRONG_DTYPE.at(message, [CONFIG], severity="warning" if is_torchs else "error")
    elif declared != "bfloat16" and context.source and _declared_dtype(context.source) == "bfloat16":
        yield WRONG_DTYPE.at(f"In {CONFIG}, dtype is {declared} where the source's is bfloat16.", [CONFIG])
    elif declared in ("float16", "half") and (table := context.outer("embed_tokens")) and _is_bf16(table):
        yield WRONG_DTYPE.at(f"In {CONFIG}, dtype is {declared}, but {table.name} is bfloat16.", [CONFIG])


def _is_bf16(weight: Weight) -> bool:
    return weight.data is not None and weight.data.dtype == "BF16"


def _declared_dtype(checkpoint: Checkpoint) -> str | None:
    given = (
        table.get(key) for table in (checkpoint.config, checkpoint.text_config) for key in ("dtype", "torch_dtype")
    )
    return next((name for name in given if isinstance(name, str)), None)


CHECKS = [refusal, impossible_values, dtype]
