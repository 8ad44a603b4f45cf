"""A model of Qwen3-30B-A3B's shapes that runs, with random weights: in BF16, and rounded to NVFP4 as ModelOpt does."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import Qwen3MoeConfig

from layerproof.checkpoint.description import INDEX, QUANT_CONFIG
from layerproof.formats.nvfp4.codec import encode, global_scale_for

Tensors = dict[str, torch.Tensor]

HIDDEN, EXPERT_WIDTH, EXPERTS, VOCABULARY = 2048, 768, 128, 151936
HEADS, KV_HEADS, HEAD_WIDTH = 32, 4, 128
LARGEST = 0.1
TOKENIZER = Path(__file__).parents[1] / "tests" / "checkpoints" / "qwen3-moe-bf16"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KINDS = "nvfp4", "bf16"


def write_models(scratch: Path, depths: list[int]) -> None:
    """Writes `scratch/DEPTH/nvfp4` and `scratch/DEPTH/bf16`. The depths share their files."""
    files = scratch / "files"
    files.mkdir(parents=True)
    outside = {
        "model.embed_tokens.weight": 50 * _noise(VOCABULARY, HIDDEN),
        "model.norm.weight": _ones(HIDDEN),
        "lm_head.weight": _noise(VOCABULARY, HIDDEN),
    }

    def write(part: int | str) -> None:
        both = _layer(part) if isinstance(part, int) else (outside, outside)
        for kind, tensors in zip(KINDS, both, strict=True):
            save_file(tensors, files / f"{kind}-{part}.safetensors", {"format": "pt"})

    with ThreadPoolExecutor(6) as writers:
        list(writers.map(write, ["outside", *range(max(depths))]))
    for depth in depths:
        for kind in KINDS:
            names = [f"{kind}-{part}.safetensors" for part in ("outside", *range(depth))]
            _assemble(scratch / str(depth) / kind, [files / name for name in names], depth)
        routers = [f"model.layers.{layer}.mlp.gate" for layer in range(depth)]
        scheme = {"quant_algo": "NVFP4", "kv_cache_quant_algo": None, "group_size": 16}
        declared = {
            "producer": {"name": "modelopt"},
            "quantization": scheme | {"exclude_modules": ["lm_head", *routers]},
        }
        (scratch / str(depth) / "nvfp4" / QUANT_CONFIG).write_text(json.dumps(declared))


def _layer(number: int) -> tuple[Tensors, Tensors]:
    shapes = {  # matrices, rows, columns
        "self_attn.q_proj": (1, HEADS * HEAD_WIDTH, HIDDEN),
        "self_attn.k_proj": (1, KV_HEADS * HEAD_WIDTH, HIDDEN),
        "self_attn.v_proj": (1, KV_HEADS * HEAD_WIDTH, HIDDEN),
        "self_attn.o_proj": (1, HIDDEN, HEADS * HEAD_WIDTH),
        "mlp.experts.{}.gate_proj": (EXPERTS, EXPERT_WIDTH, HIDDEN),
        "mlp.experts.{}.up_proj": (EXPERTS, EXPERT_WIDTH, HIDDEN),
        "mlp.experts.{}.down_proj": (EXPERTS, HIDDEN, EXPERT_WIDTH),
    }
    source = {
        "input_layernorm.weight": _ones(HIDDEN),
        "post_attention_layernorm.weight": _ones(HIDDEN),
        "self_attn.q_norm.weight": _ones(HEAD_WIDTH),
        "self_attn.k_norm.weight": _ones(HEAD_WIDTH),
        "mlp.gate.weight": _noise(EXPERTS, HIDDEN),
    }
    rounded, global_scale = dict(source), global_scale_for(torch.tensor(LARGEST))
    input_scale = global_scale_for(torch.tensor(12.0))
    for pattern, shape in shapes.items():
        matrices = _noise(*shape)
        packed = encode(matrices, global_scale)
        for expert, matrix in enumerate(matrices):
            name = pattern.format(expert)
            source[f"{name}.weight"] = matrix
            rounded |= {
                f"{name}.weight": packed.codes[expert],
                f"{name}.weight_scale": packed.scales[expert],
                f"{name}.weight_scale_2": torch.tensor(global_scale),
                f"{name}.input_scale": torch.tensor(input_scale),
            }
    prefix = f"model.layers.{number}."
    return {prefix + name: rounded[name] for name in rounded}, {prefix + name: source[name] for name in source}


def _assemble(folder: Path, files: list[Path], depth: int) -> None:
    Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"],
        dtype="bfloat16",
        eos_token_id=257,  # the tokenizer's
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        num_hidden_layers=depth,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        head_dim=HEAD_WIDTH,
        num_experts=EXPERTS,
        num_experts_per_tok=8,
        moe_intermediate_size=EXPERT_WIDTH,
    ).save_pretrained(folder)
    for file in TOKENIZER.glob("tokenizer*.json"):
        shutil.copy(file, folder)
    weight_map = {}
    for file in files:
        (folder / file.name).hardlink_to(file)
        with safe_open(file, "pt") as opened:
            weight_map |= dict.fromkeys(opened.keys(), file.name)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def _noise(*shape: int) -> torch.Tensor:
    return (0.02 * torch.randn(shape, device=DEVICE)).clamp(-LARGEST, LARGEST).bfloat16()


def _ones(size: int) -> torch.Tensor:
    return torch.ones(size, dtype=torch.bfloat16)
