"""Two small random models and their NVFP4 copies, built on the spot so that the self-test needs no files."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from layerproof.checkpoint.description import CONFIG, SINGLE_FILE
from layerproof.checkpoint.opening import open_folder
from layerproof.formats.weight import Dialect
from layerproof.selftest.export import write_nvfp4_copy
from layerproof.selftest.tokenizer import VOCABULARY, write_tokenizer

# 128 rows, so that swizzled scales keep their shape; as many inputs, so that a transposed o_proj keeps its own.
HIDDEN, HEADS, HEAD, LAYERS = 128, 4, 32, 2
DENSE_WIDTH, EXPERT_WIDTH, EXPERTS = 256, 64, 4
RANK, ROPE = 64, 16  # of MLA
INPUT_AMAX = 4.0

TensorShapes = dict[str, tuple[int, ...]]


class TinyModel(StrEnum):
    DENSE = "dense"  # as Llama
    MOE = "moe"  # as DeepSeek-V3, with MLA


def write_source(model: TinyModel, folder: Path) -> Path:
    generator = torch.Generator().manual_seed(0)
    config, layer = _dense() if model is TinyModel.DENSE else _moe()
    layer |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,), "self_attn.o_proj": (HIDDEN, HIDDEN)}
    shapes: TensorShapes = {
        "model.embed_tokens": (VOCABULARY, HIDDEN),
        "model.norm": (HIDDEN,),
        "lm_head": (VOCABULARY, HIDDEN),
    }
    shapes |= {f"model.layers.{number}.{part}": shape for number in range(LAYERS) for part, shape in layer.items()}
    config |= {
        "hidden_size": HIDDEN,
        "hidden_act": "silu",
        "intermediate_size": DENSE_WIDTH,
        "num_attention_heads": HEADS,
        "num_hidden_layers": LAYERS,
        "max_position_embeddings": 1024,
        "vocab_size": VOCABULARY,
        "tie_word_embeddings": False,
    }
    tensors = {
        name if "bias" in name else f"{name}.weight": _random(shape, generator) for name, shape in shapes.items()
    }
    tensors |= {name: tensor.float() for name, tensor in tensors.items() if "bias" in name}
    folder.mkdir(parents=True)
    save_file(tensors, folder / SINGLE_FILE)
    (folder / CONFIG).write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder


def write_quantised(source: Path, folder: Path, dialect: Dialect) -> Path:
    write_nvfp4_copy(open_folder(source), folder, dialect, input_amax=INPUT_AMAX)
    return folder


def _dense() -> tuple[dict[str, Any], TensorShapes]:
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_key_value_heads": HEADS // 2}
    rows = {"q_proj": HEADS * HEAD, "k_proj": HEADS // 2 * HEAD, "v_proj": HEADS // 2 * HEAD}
    return config, {f"self_attn.{leaf}": (count, HIDDEN) for leaf, count in rows.items()} | _mlp("mlp", DENSE_WIDTH)


def _moe() -> tuple[dict[str, Any], TensorShapes]:
    config = {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "first_k_dense_replace": 0,
        "n_routed_experts": EXPERTS,
        "n_shared_experts": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "moe_intermediate_size": EXPERT_WIDTH,
        "q_lora_rank": RANK,
        "kv_lora_rank": RANK,
        "qk_rope_head_dim": ROPE,
        "qk_nope_head_dim": HEAD - ROPE,
        "v_head_dim": HEAD,
    }
    shapes: TensorShapes = {
        "self_attn.q_a_proj": (RANK, HIDDEN),
        "self_attn.q_a_layernorm": (RANK,),
        "self_attn.q_b_proj": (HEADS * HEAD, RANK),
        "self_attn.kv_a_proj_with_mqa": (RANK + ROPE, HIDDEN),
        "self_attn.kv_a_layernorm": (RANK,),
        "self_attn.kv_b_proj": (HEADS * (2 * HEAD - ROPE), RANK),
        "mlp.gate": (EXPERTS, HIDDEN),
        "mlp.gate.e_score_correction_bias": (EXPERTS,),
    }
    for block in ("mlp.shared_experts", *(f"mlp.experts.{expert}" for expert in range(EXPERTS))):
        shapes |= _mlp(block, EXPERT_WIDTH)
    return config, shapes


def _mlp(block: str, width: int) -> TensorShapes:
    return {
        f"{block}.gate_proj": (width, HIDDEN),
        f"{block}.up_proj": (width, HIDDEN),
        f"{block}.down_proj": (HIDDEN, width),
    }


def _random(shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    """Norms near 1. Matrices whose rows differ in size, as trained ones do."""
    noise = torch.randn(shape, generator=generator)
    if len(shape) == 1:
        return (1 + 0.1 * noise).bfloat16()
    return (0.02 * noise * (0.3 * torch.randn(shape[0], 1, generator=generator)).exp()).bfloat16()
