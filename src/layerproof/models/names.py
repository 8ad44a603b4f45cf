"""What a tensor is for, whatever a family or an exporter calls it."""

import functools
import re
from typing import NamedTuple

# Leading parts that wrap a language model without saying anything about the tensor.
WRAPPERS = frozenset({"model", "language_model", "text_model", "transformer", "backbone", "gpt_neox", "decoder"})
# Those of DDP, torch.compile, FSDP and activation checkpointing, which no loader knows.
TRAINING_WRAPPERS = frozenset({"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
WRAPPERS |= {"llm", "language", "thinker", "base_model"} | TRAINING_WRAPPERS
PEFT_LAYER = "base_layer"  # a projection inside its LoRA wrapper
DRAFT_LAYER = "midlayer"  # the only layer of an EAGLE-3 model, as SpecForge names it

# Native spellings, and what transformers calls the same thing.
SYNONYMS = {
    "h": "layers",
    "embed": "embed_tokens",
    "head": "lm_head",
    "attn": "self_attn",
    "ffn": "mlp",
    "feed_forward": "mlp",
    "block_sparse_moe": "mlp",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
    "w13_weight": "gate_up_proj",
    "w2_weight": "down_proj",
    "wgate": "gate_proj",
    "wq_a": "q_a_proj",
    "wq_b": "q_b_proj",
    "wkv": "kv_proj",
    "wkv_a_with_mqa": "kv_a_proj_with_mqa",
    "wo_a": "o_a_proj",
    "wo_b": "o_b_proj",
}
# DeepSeek-V4's renamings that span several parts, applied after the synonyms.
PHRASES = {
    "indexer.compressor.": "compressor.indexer.",
    "self_attn.indexer.weights_proj": "self_attn.compressor.indexer.scorer.weights_proj",
    "self_attn.indexer.q_b_proj": "self_attn.compressor.indexer.q_b_proj",
    "self_attn.norm": "self_attn.kv_norm",
    "compressor.norm": "compressor.kv_norm",
    "indexer.norm": "indexer.kv_norm",
    "self_attn.q_a_norm": "self_attn.q_norm",
    ".ape": ".position_bias",
    ".attn_sink": ".sinks",
    "gate.e_score_correction_bias": "gate.bias",
    "hc_attn_": "attn_hc.",
    "hc_ffn_": "ffn_hc.",
    "hc_head_": "hc_head.hc_",
}
# Mistral's own layout. Other families use these words in other places, so only a whole part is renamed.
WHOLE_PARTS = {
    "tok_embeddings": "embed_tokens",
    "output": "lm_head",
    "attention_norm": "input_layernorm",
    **{f"attention.w{letter}": f"self_attn.{letter}_proj" for letter in "qkvo"},
    **{f"attention.{leaf}": f"self_attn.{SYNONYMS[leaf]}" for leaf in ("wq_a", "wq_b", "wkv_a_with_mqa")},
    "attention.wkv_b": "self_attn.kv_b_proj",
    "attention.q_a_norm": "self_attn.q_a_layernorm",
    "attention.kv_a_norm": "self_attn.kv_a_layernorm",
    "gate": "mlp.gate",
    **{
        f"{experts}.{leaf}": f"mlp.{experts}.{SYNONYMS[leaf]}"
        for experts in ("experts", "shared_experts")
        for leaf in ("w1", "w2", "w3")
    },
    "vision_encoder.transformer.layers": "vision_tower.transformer.layers",
    "vision_encoder.patch_conv": "vision_tower.patch_conv",
    "vision_encoder.ln_pre": "vision_tower.ln_pre",
    "vision_language_adapter.w_in": "multi_modal_projector.linear_1",
    "vision_language_adapter.w_out": "multi_modal_projector.linear_2",
    "patch_merger.merging_layer": "multi_modal_projector.patch_merger.merging_layer",
    "pre_mm_projector_norm": "multi_modal_projector.norm",
}

_LAYER = re.compile(r"(?:^|\.)(?:layers?|blocks?|resblocks|h|mtp)\.(\d{1,9})(?=\.|$)")
_EXPERT = re.compile(r"\.(?<=experts\.)(\d{1,9})(?=\.|$)|\[(\d{1,9})\]$")


class Role(NamedTuple):
    """Two spellings of one tensor have equal roles."""

    stack: str  # "layers" for the decoder; else "mtp", "visual.blocks" and the like; "" outside any layer
    layer: int | None
    expert: int | None
    part: str  # the rest: "self_attn.q_proj", "mlp.experts.up_proj", "lm_head"

    @property
    def leaf(self) -> str:
        return self.part.rpartition(".")[2]

    @property
    def is_routed(self) -> bool:
        """Belongs to an expert that the router chooses, or to a stack of them."""
        return ".experts." in f".{self.part}"

    @property
    def is_router(self) -> bool:
        return self.leaf in ("gate", "router") and self.expert is None

    @property
    def is_router_bias(self) -> bool:
        return self.part.endswith(("gate.bias", "router.bias", "router_bias", "expert_bias", "score_correction_bias"))

    def sibling(self, leaf: str) -> "Role":
        return Role(self.stack, self.layer, self.expert, self.part.removesuffix(self.leaf) + leaf)


def role_of(name: str) -> Role:
    """`name` is a `Weight`'s: a module's, or one expert's of a stack (`experts.down_proj[3]`)."""
    holder, experts, rest = name.partition(".experts.")
    number, _, leaf = rest.partition(".")
    if number.isdecimal() and len(number) < 9 and "." not in leaf:  # nearly all of a large model's names
        stack, layer, expert, part = _parsed(f"{holder}{experts}0.{leaf}" if leaf else f"{holder}{experts}0")
        if expert == 0 and "experts" not in holder:
            return Role(stack, layer, int(number), part)
    return _parsed(name)


@functools.lru_cache(maxsize=4096)
def _parsed(name: str) -> Role:
    stack, layer, expert = "", None, None
    if match := _LAYER.search(name):
        stack, layer, name = _canonical(name[: match.start(1) - 1]), int(match[1]), name[match.end() + 1 :]
    elif name.startswith(f"{DRAFT_LAYER}."):
        stack, layer, name = "layers", 0, name.partition(".")[2]
    if match := _EXPERT.search(name):
        expert, name = int(match[1] or match[2]), name[: match.start()] + name[match.end() :]
    return Role(stack, layer, expert, _canonical(name))


def module_of(name: str) -> str:
    """The unit of sharding and streaming that a tensor belongs to: `model.layers.3`, `model.norm`, `lm_head`."""
    if layer := _layer_in(name.partition(".experts.")[0]) or _layer_in(name):
        return layer
    return DRAFT_LAYER if name.startswith(f"{DRAFT_LAYER}.") else name.rpartition(".")[0] or name


@functools.lru_cache(maxsize=4096)
def _layer_in(name: str) -> str:
    return name[: match.end()] if (match := _LAYER.search(name)) else ""


def holders_of(name: str) -> list[str]:
    """`name`, and each module that holds it: a rule may name a whole layer or expert."""
    return [name.rsplit(".", depth)[0] for depth in range(name.count(".") + 1)]


def usual_spelling(part: str) -> str:
    """One dotted part of a name, as transformers has it."""
    return SYNONYMS.get(part, part)


def with_expert(name: str, expert: int) -> str:
    """`name` as another expert of its layer has it."""
    return _EXPERT.sub(lambda match: f".{expert}" if match[1] else f"[{expert}]", name, count=1)


def natural_order(name: str) -> list[tuple[int, str]]:
    """A sort key that puts layer 2 before layer 10."""
    return list(map(_place, name.split(".")))


@functools.lru_cache(maxsize=4096)
def _place(part: str) -> tuple[int, str]:
    return len(part) if part.isdecimal() else 0, part


@functools.lru_cache(maxsize=4096)  # thousands of experts share a few dozen parts
def _canonical(name: str) -> str:
    parts = name.split(".")
    while len(parts) > 1 and parts[0] in WRAPPERS:
        del parts[0]
    leaf = [parts[-1]] if parts[-1] in ("weight", "bias") else []
    if whole := WHOLE_PARTS.get(".".join(parts[: len(parts) - len(leaf)])):
        return ".".join([whole, *leaf])
    name = ".".join(usual_spelling(part) for part in parts if part != PEFT_LAYER)
    for native, usual in PHRASES.items():
        name = name.replace(native, usual)
    return name
