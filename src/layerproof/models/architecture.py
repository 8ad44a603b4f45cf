"""What config.json says of the model's build, under the names that families give it, and the shapes that follow."""

import json
import re
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

from layerproof.models.config_keys import EXPERT_COUNTS
from layerproof.models.drafts import is_eagle3
from layerproof.models.families import DRAFT, EAGLE3, family_of

MAX_COUNT = 10_000  # of layers or of a layer's experts; a larger one is no real count and is not believed

# Keys that give a number of leading or trailing layers which are built differently.
_LEADING = re.compile(r"first_k_dense|dense_layers|hash_layers|layer\w*_(start|end)")
_TRAILING = re.compile(r"kv_shared_layers")
# Keys that make every nth layer different.
_PERIODIC = re.compile(r"(layer|attention|attn|moe|sparse)\w*_(period|interval|freq|step)$")
_ADAPTER = re.compile(r"_lora$|lora_adapt")


class Architecture:
    """A size that the config does not give as a positive integer is 0."""

    def __init__(self, config: Mapping[str, Any], *, is_draft: bool = False) -> None:
        self.config = config
        self.model_type, self.family = str(config.get("model_type")), family_of(config)
        self.is_draft, self.is_eagle3 = is_draft, is_draft and is_eagle3(config)
        if is_draft:
            self.family = replace(EAGLE3, known_shapes=self.model_type == "llama") if self.is_eagle3 else DRAFT
        # A decoder's own count comes first: encoder-decoder families keep the encoder's in num_hidden_layers.
        self.layers = self.count("decoder_layers", "num_layers", "num_hidden_layers", "n_layer", "n_layers")
        if isinstance(types := config.get("layers_block_type"), list):
            self.layers = self.layers or len(types)
        self.layers //= self.family.counts_per_layer
        self.mtp_layers = self.count(
            "num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers", "n_mtp_layers"
        )
        # num_mtp_modules tells how a model was trained. Those that have it are published without the modules.
        self.possible_mtp_layers = self.mtp_layers or self.count("num_mtp_modules")
        self.experts = self.count(*EXPERT_COUNTS)
        self.hidden = self.size("hidden_size")
        self.heads = self.size("num_attention_heads")
        self.kv_heads = self.size("num_key_value_heads", "num_attention_groups") or self.heads
        # As Phi-4-multimodal and Granite Speech have.
        self.has_own_adapters = any(value and _ADAPTER.search(key) for key, value in config.items())
        self._kinds: dict[int, Hashable] = {}

    @property
    def head(self) -> int:
        return self.size("head_dim") or (self.heads and self.hidden // self.heads)

    @property
    def value_head(self) -> int:
        return self.size("v_head_dim") or self.head

    def size(self, *keys: str) -> int:
        values = (self.config.get(key) for key in keys)
        return next((value for value in values if type(value) is int and value > 0), 0)

    def count(self, *keys: str) -> int:
        count = self.size(*keys)
        return count if count <= MAX_COUNT else 0

    def sizes_named(self, word: str) -> set[int]:
        """The sizes under every key that has this word in it, whether or not the key is known."""
        return {self.size(key) for key in self.config if word in key} - {0}

    def pools_keys(self, layer: int) -> bool:
        """A compressor that keeps every token has nothing to weigh, and so no gate."""
        ratios = self.config.get("compress_ratios")
        return not isinstance(ratios, list) or ratios[layer : layer + 1] != [1]

    def borrows_keys(self, layer: int) -> bool:
        match self.config.get("kv_source_layers"):
            case list(sources) if layer < len(sources):
                return bool(sources[layer] != layer)
        return self.layers - self.size("num_kv_shared_layers") <= layer < self.layers

    def kind_of(self, layer: int) -> Hashable:
        """Equal for two decoder layers unless something in the config could set them apart, as in a hybrid."""
        if layer not in self._kinds:
            self._kinds[layer] = tuple(self._trait(key, value, layer) for key, value in self.config.items())
        return self._kinds[layer]

    def _trait(self, key: str, value: Any, layer: int) -> Hashable:
        match value:
            case list() if key.endswith(("_layers", "_ids", "_indices", "_idx")) and len(value) < self.layers:
                return layer in value
            case list() if len(value) >= self.layers > 0:
                return json.dumps(value[layer : layer + 1], sort_keys=True)
            case list() | str() if value and "pattern" in key:
                return str(value[layer % len(value)])
            case dict() if "layer" in key:
                return json.dumps(value.get(str(layer), value.get(f"{layer:02}")), sort_keys=True)
            case int() if value > 0 and _LEADING.search(key):
                return layer < value
            case int() if value > 0 and _TRAILING.search(key):
                return layer < self.layers - value
            case int() if value > 0 and _PERIODIC.search(key):
                return layer % value
        return None


AllowedShapes = dict[str, list[tuple[int, ...]]]


def declared_shapes(architecture: Architecture) -> AllowedShapes:
    """By a role's part, the usual shape first. A shape with a size that the config does not give is left out."""
    hidden, vocabulary = architecture.hidden, architecture.size("vocab_size")
    shapes: AllowedShapes = {
        "embed_tokens": [(vocabulary, hidden)],
        "lm_head": [(vocabulary, hidden)],
        "norm": [(hidden,)],
        "input_layernorm": [(hidden,)],
        "post_attention_layernorm": [(hidden,)],
        "pre_feedforward_layernorm": [(hidden,)],
        "post_feedforward_layernorm": [(hidden,)],
        "mlp.gate": [(architecture.experts, hidden)],
        "mlp.router": [(architecture.experts, hidden)],
        "mlp.gate.bias": [(architecture.experts,)],
        **{f"self_attn.{leaf}": allowed for leaf, allowed in _attention(architecture).items()},
    }
    dense = architecture.size("intermediate_size_mlp", "dense_intermediate_size", "intermediate_size")
    if architecture.config.get("block_auto_adjust_ff_dim"):  # LFM2 derives the width from that figure
        dense = 0
    expert = architecture.size("moe_intermediate_size", "intermediate_size")
    shared = architecture.size("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size")
    shared = shared or expert * (
        architecture.size("n_shared_experts", "num_shared_experts", "moe_num_shared_experts") or 1
    )
    widths = {"mlp": dense, "mlp.experts": expert, "mlp.shared_expert": shared, "mlp.shared_experts": shared}
    for block, width in widths.items():
        shapes[f"{block}.gate_proj"] = shapes[f"{block}.up_proj"] = [(width, hidden)]
        shapes[f"{block}.gate_up_proj"] = [(2 * width, hidden)]
        shapes[f"{block}.down_proj"] = [(hidden, width)]
    if architecture.is_draft:
        shapes |= _draft(architecture, shapes)
    return {part: allowed for part, allowed in shapes.items() if all(allowed[0])}


def _draft(architecture: Architecture, usual: AllowedShapes) -> AllowedShapes:
    hidden, vocabulary = architecture.hidden, architecture.size("draft_vocab_size", "vocab_size")
    shapes: AllowedShapes = {"lm_head": [(vocabulary, hidden)], "hidden_norm": [(hidden,)], "d2t": [(vocabulary,)]}
    shapes["t2d"] = [(architecture.size("vocab_size"),)]
    if architecture.is_eagle3:  # its first layer reads a token's embedding beside the target's state
        widths = (2 * hidden, hidden) if architecture.layers > 1 else (2 * hidden,)
        for leaf in ("q_proj", "k_proj", "v_proj", "qkv_proj", "q_a_proj", "kv_a_proj_with_mqa"):
            part = f"self_attn.{leaf}"
            shapes[part] = [(rows, width) for rows, _ in usual[part] for width in widths]
    return shapes


def _attention(architecture: Architecture) -> AllowedShapes:
    size, hidden, heads, kv_heads = architecture.size, architecture.hidden, architecture.heads, architecture.kv_heads
    q_rank, kv_rank, rope, nope = map(size, ("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim"))
    key = nope + rope if kv_rank else architecture.head
    value = size("v_head_dim") or key
    groups, o_rank = size("o_groups"), size("o_lora_rank")
    return {
        "q_proj": [(heads * key, hidden), (2 * heads * key, hidden)],  # twice with an output gate
        "k_proj": [(0 if kv_rank else kv_heads * key, hidden)],
        "v_proj": [(0 if kv_rank else kv_heads * value, hidden)],
        "qkv_proj": [(heads * key + kv_heads * (key + value), hidden)],
        "o_proj": [(hidden, heads * value)],
        "q_a_proj": [(q_rank, hidden)],
        "q_b_proj": [(heads * key, q_rank)],
        "kv_a_proj_with_mqa": [(kv_rank and kv_rank + rope, hidden)],
        "kv_b_proj": [(heads * (nope + value), kv_rank)],
        "kv_proj": [(groups and key, hidden)],
        "o_a_proj": [(groups * o_rank, groups and heads * key // groups)],
        "o_b_proj": [(hidden, groups * o_rank)],
        "q_a_layernorm": [(q_rank,)],
        "kv_a_layernorm": [(kv_rank,)],
        # Over one head, over all of them, or over each by itself. DeepSeek-V4's is over the query's latent.
        "q_norm": [(q_rank or key,), (heads * key,), (heads, key)],
        "k_norm": [(0 if kv_rank else key,), (kv_heads * key,), (kv_heads, key)],
        "sinks": [(heads,)],
    }
