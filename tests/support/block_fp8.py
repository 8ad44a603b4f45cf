"""Checkpoints in block FP8, at sizes where a fused group or a split over GPUs cuts a tile, and where none does."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support.families import ROUTED, save_family

TILE = 128
PLAIN = ["lm_head", "model.layers.0.mlp.gate", "model.layers.0.mlp.shared_expert_gate"]
FP8 = {"type": "float", "num_bits": 8, "symmetric": True}
GROUP = {
    "targets": ["Linear"],
    "weights": FP8 | {"strategy": "block", "block_structure": [TILE, TILE]},
    "input_activations": FP8 | {"strategy": "group", "group_size": TILE, "dynamic": True},
}
CONFIGS = {
    "fp8": {"activation_scheme": "dynamic", "weight_block_size": [TILE, TILE], "modules_to_not_convert": PLAIN},
    "compressed-tensors": {
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": GROUP},
        "ignore": PLAIN,
    },
}
SIZES = {
    "num_hidden_layers": 1,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
}
MOE = {"family": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2}
PHI3 = {"family": "phi3", "head_dim": 64}
SHARED = {"family": "qwen2_moe", "moe_intermediate_size": 256, "mlp_only_layers": [], "hidden_size": 512}
MLA = ROUTED | {"family": "deepseek_v3", "num_key_value_heads": 4, "head_dim": 64, "kv_lora_rank": 512}

# The target's split, what differs from SIZES, and the methods under which vLLM refuses it.
CASES = {
    "whole tiles, and copies of the keys": ("tp4", {}, ()),
    "keys of half a tile": ("tp1", {"head_dim": 64, "num_key_value_heads": 1}, CONFIGS),
    "keys of one tile": ("tp1", {"head_dim": 64}, ()),
    "keys of one tile on two ranks": ("tp2", {"head_dim": 64}, CONFIGS),
    "a gate that ends within a tile": ("tp1", {"intermediate_size": 320}, CONFIGS),
    "three tiles on two ranks": ("tp2", {"intermediate_size": 384}, CONFIGS),
    "keys of a tile and a half on each rank": ("tp2", {"head_dim": 192}, CONFIGS),
    "stored fused": ("tp1", PHI3, ()),
    "stored fused, with keys of one tile on two ranks": ("tp2", PHI3, CONFIGS),
    "stored fused, with a gate that ends within a tile": ("tp1", PHI3 | {"intermediate_size": 320}, ()),
    "a shared expert of two tiles on two ranks": ("tp2", SHARED | {"shared_expert_intermediate_size": 256}, ()),
    "a shared expert of three": ("tp2", SHARED | {"shared_expert_intermediate_size": 384}, CONFIGS),
    "MLA's queries of one tile": ("tp1", MLA | {"q_lora_rank": 128}, ()),
    "MLA's queries of a tile and a half": ("tp1", MLA | {"q_lora_rank": 192}, CONFIGS),
    "experts whose outputs end within a tile": (
        "tp2",
        MOE | {"moe_intermediate_size": 384, "hidden_size": 320},
        CONFIGS,
    ),
    "experts that end within a tile": ("tp1", MOE | {"moe_intermediate_size": 192}, CONFIGS),
    "experts of three tiles on two ranks": ("tp2", MOE | {"moe_intermediate_size": 384}, ["compressed-tensors"]),
    "the same experts, left whole": ("tp2:ep", MOE | {"moe_intermediate_size": 384}, ()),
}


def write(folder, method, family="qwen3", **sizes):
    save_family(family, folder, **SIZES | sizes)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("_proj.weight", "_mqa.weight"))]:
        scale = (values := tensors[name].float()).abs().max() / 448
        tensors[name] = (values / scale).to(torch.float8_e4m3fn)
        scales = scale.expand([-(-size // TILE) for size in values.shape]).contiguous()
        tensors[f"{name}_scale_inv" if method == "fp8" else f"{name}_scale"] = scales
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": method} | CONFIGS[method]
    (folder / "config.json").write_text(json.dumps(config))
    return folder
