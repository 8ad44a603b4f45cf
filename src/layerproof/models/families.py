"""What is known of each model family, by its model_type. A family that has no row is checked by its peers alone."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Family:
    known_shapes: bool = False  # the formulas in architecture.py hold; elsewhere a weight may differ by design
    layer_parts: tuple[str, ...] = ()  # every layer has these
    all_or_none: tuple[str, ...] = ()  # if one layer has such a part, under any spelling, all do
    outer_parts: tuple[tuple[str, str], ...] = ()  # one outside the layers, and the part of a layer that calls for it
    first_layer_lacks: str | None = None  # with nothing in the config to say so
    own_names: bool = False  # some projections or norms are stored under other names than Llama's, such as w1
    router_bias: bool = False  # which balances the experts' load
    final_norm: bool = True
    counts_per_layer: int = 1  # the config may count a layer's attention and its MLP as two
    # Plain weights that are stored [inputs, outputs]. Quantisers turn them round, and shapes cannot tell if square.
    transposed_stacks: bool = False
    transposed_projections: bool = False  # Conv1D modules
    interleaved_gate_up: bool = False
    approximate_gelu: bool = False  # which its config calls "gelu"
    plain_norms: bool = False  # its norms are known to multiply by w, where some families' multiply by 1 + w
    offset_norms: bool = False  # known to multiply by 1 + w
    fp32_router_bias: bool = False  # as in every published checkpoint
    has_v4_cache: bool = False  # DeepSeek-V4's sparse attention, with its sliding window


_PRE_NORM = ("input_layernorm", "self_attn", "post_attention_layernorm", "mlp")
_LLAMA = Family(known_shapes=True, layer_parts=_PRE_NORM)
_QWEN3 = replace(_LLAMA, layer_parts=(*_PRE_NORM, "self_attn.q_norm", "self_attn.k_norm"))
_DEEPSEEK = replace(_LLAMA, layer_parts=(*_PRE_NORM, "self_attn.kv_a_layernorm"))
_HYPER_CONNECTIONS = tuple(f"{block}_hc.{leaf}" for block in ("attn", "ffn") for leaf in ("base", "fn", "scale"))

_ROWS = {
    "llama mistral phi3 qwen2 qwen2_moe gemma2": _LLAMA,
    "mixtral": replace(_LLAMA, own_names=True),
    "gemma": replace(_LLAMA, approximate_gelu=True),
    "llama4_text": replace(_LLAMA, transposed_stacks=True, own_names=True),
    "gpt_oss": replace(_LLAMA, transposed_stacks=True, interleaved_gate_up=True),
    "glm4_moe": replace(_LLAMA, router_bias=True),
    "qwen3 qwen3_moe qwen3_vl_text qwen3_vl_moe_text gemma3_text": _QWEN3,
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3 deepseek_v32 kimi_k2": replace(_DEEPSEEK, router_bias=True),
    "deepseek_v4": Family(
        known_shapes=True,
        all_or_none=("self_attn.sinks", "self_attn.q_norm", "self_attn.kv_norm", *_HYPER_CONNECTIONS),
        outer_parts=tuple((f"hc_head.hc_{leaf}", f"attn_hc.{leaf}") for leaf in ("base", "fn", "scale")),
        own_names=True,
        has_v4_cache=True,
    ),
    """ministral3 smollm3 granite olmo olmo2 olmo3 olmoe cohere cohere2 seed_oss qwen3_next qwen2_5_vl_text
    qwen3_5_text qwen3_5_moe_text glm4 glm4_moe_lite glm4v_moe_text glm_moe_dsa apertus arcee ernie4_5
    ernie4_5_moe exaone4 phi stablelm starcoder2""": Family(known_shapes=True),
    "granitemoe minimax_m2 phimoe": Family(known_shapes=True, own_names=True),
    "llama4 aria_text": Family(transposed_stacks=True),
    "gpt2": Family(transposed_projections=True),
    "openai-gpt": Family(transposed_projections=True, final_norm=False),
    "modernbert-decoder": Family(first_layer_lacks="input_layernorm"),
    "zaya": Family(first_layer_lacks="router_states_scale"),
    "inkling2_text inkling2_loop_text": Family(first_layer_lacks="attention_input"),
    "dory": Family(counts_per_layer=2),
}
_FAMILIES = {model_type: family for model_types, family in _ROWS.items() for model_type in model_types.split()}
# These have no norm in a layer but those among their layer_parts.
NO_OTHER_NORMS = ("llama", "mistral", "mixtral", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
# These compute alike wherever their keys agree.
SAME_MODEL_TYPE = {"mistral": "llama", "ministral": "llama", "kimi_k2": "deepseek_v3"}
# Engines serve all these with one class, which the config's keys steer.
DEEPSEEK_LINE = frozenset({"deepseek_v2", "deepseek_v3", "deepseek_v32", "glm_moe_dsa", "kimi_k2"})
# A draft model borrows its model_type, and is not built as that family is.
DRAFT = Family(final_norm=False, first_layer_lacks="input_layernorm")
EAGLE3 = replace(_LLAMA, layer_parts=(*_PRE_NORM, "hidden_norm"))
# These hold for a whole line of families, those without a row too.
_PLAIN_NORMS = re.compile(r"(llama|mistral|mixtral|qwen2|qwen3_vl|deepseek_v|glm4)\w*|qwen3(_moe)?|phi3|kimi_k2")
_OFFSET_NORMS = re.compile(r"(vault|t5|recurrent_)?gemma[23]?(_text)?|nemotron|(qwen3_next|qwen3_5|qwen4|step3p)\w*")
_FP32_ROUTER_BIAS = re.compile(r"(deepseek_v[34]|kimi_k2|glm4_moe|glm_moe|glm5|minimax_m|mimo_v2|nemotron_h|step3p)\w*")


def family_of(text_config: Mapping[str, Any]) -> Family:
    model_type = str(text_config.get("model_type"))
    family = _FAMILIES.get(model_type, Family())
    lines = {"plain_norms": _PLAIN_NORMS, "offset_norms": _OFFSET_NORMS, "fp32_router_bias": _FP32_ROUTER_BIAS}
    traits: dict[str, Any] = {trait: True for trait, line in lines.items() if line.fullmatch(model_type)}
    return replace(family, **traits)
