"""Checkpoints of any size that are only headers: every weight reads as zeros, and every F32 scalar as SCALAR."""

import json
import math
import struct

from layerproof.checkpoint.opening import open_checkpoint
from layerproof.io.tensors import DTYPES
from layerproof.settings import Settings
from layerproof.stages.structure import check_structure
from tests.support.tokenizer import SMALL_TOKENIZER

SCALAR = 2.0**-12


def safetensors_bytes(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


class MemoryFiles:
    """`Files` over bytes by name. A file whose size is set larger goes on with SCALAR, again and again."""

    def __init__(self, contents):
        self.contents = contents
        self.sizes = {name: len(content) for name, content in contents.items()}

    def address(self, name):
        return name

    def read(self, file, offset, length):
        stored = self.contents[file][offset : offset + length]
        rest = min(length, self.sizes[file] - offset) - len(stored)
        return stored + struct.pack("<f", SCALAR) * (max(rest, 0) // 4)


def header_files(config, tensors, **json_files):
    """`tensors` gives each one's dtype and shape."""
    header, end = {}, 0
    for name, (dtype, shape) in sorted(tensors.items(), key=lambda item: -DTYPES[item[1][0]].bits):
        start, end = end, end + math.prod(shape) * DTYPES[dtype].bits // 8
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    tables = SMALL_TOKENIZER | json_files | {"config": config}
    contents = {f"{name}.json": json.dumps(table).encode() for name, table in tables.items()}
    files = MemoryFiles(contents | {"model.safetensors": safetensors_bytes(header)})
    files.sizes["model.safetensors"] += end
    return files


def from_headers(config, tensors, **json_files):
    return open_checkpoint(header_files(config, tensors, **json_files), "headers")


def verdicts(config, tensors, **json_files):
    """The rule, severity and tensors of each finding."""
    findings = check_structure(from_headers(config, tensors, **json_files), Settings()).findings
    return [(each.rule, each.severity, *each.tensors) for each in findings]


def without(tensors, text):
    return {name: entry for name, entry in tensors.items() if text not in name}


def llama(layers=2):
    shapes = {"model.embed_tokens": [272, 64], "lm_head": [272, 64], "model.norm": [64]}
    layer = {"input_layernorm": [64], "post_attention_layernorm": [64]}
    layer |= {f"self_attn.{leaf}_proj": [rows, 64] for leaf, rows in zip("qkvo", (64, 32, 32, 64), strict=True)}
    layer |= {"mlp.gate_proj": [128, 64], "mlp.up_proj": [128, 64], "mlp.down_proj": [64, 128]}
    shapes |= {f"model.layers.{number}.{part}": shape for number in range(layers) for part, shape in layer.items()}
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "tie_word_embeddings": False}
    config |= {"num_hidden_layers": layers, "hidden_size": 64, "intermediate_size": 128, "vocab_size": 272}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_act": "silu"}
    return config, {f"{name}.weight": ("BF16", shape) for name, shape in shapes.items()}


def nvfp4(name, rows, columns):
    """A W4A4 weight in ModelOpt's dialect."""
    return {
        f"{name}.weight": ("U8", [rows, columns // 2]),
        f"{name}.weight_scale": ("F8_E4M3", [rows, columns // 16]),
        f"{name}.weight_scale_2": ("F32", []),
        f"{name}.input_scale": ("F32", []),
    }


def deepseek_v4(layers, experts):
    """The layout of NVIDIA's release: NVFP4 experts, FP8 attention with E8M0 scales, and MXFP4 in the MTP layer."""
    hidden, width, vocabulary = 7168, 3072, 129280
    attention = {"wq_a": (1536, hidden), "wq_b": (65536, 1536), "wkv": (512, hidden)}
    attention |= {"wo_a": (16384, 4096), "wo_b": (hidden, 16384)}
    mlp = {"w1": (width, hidden), "w2": (hidden, width), "w3": (width, hidden)}
    fp8 = {f"attn.{leaf}": shape for leaf, shape in attention.items()}
    fp8 |= {f"ffn.shared_experts.{leaf}": shape for leaf, shape in mlp.items()}
    tensors = dict.fromkeys(("embed.weight", "head.weight"), ("BF16", [vocabulary, hidden]))
    tensors["norm.weight"] = "BF16", [hidden]
    for number, layer in enumerate([*(f"layers.{number}" for number in range(layers)), "mtp.0"]):
        tensors[f"{layer}.attn_norm.weight"] = tensors[f"{layer}.ffn_norm.weight"] = "BF16", [hidden]
        tensors[f"{layer}.ffn.gate.weight"] = "BF16", [experts, hidden]
        if number < 3:
            tensors[f"{layer}.ffn.gate.tid2eid"] = "I64", [vocabulary, 6]
        else:
            tensors[f"{layer}.ffn.gate.bias"] = "F32", [experts]
        for part, (rows, columns) in fp8.items():
            tensors[f"{layer}.{part}.weight"] = "F8_E4M3", [rows, columns]
            tensors[f"{layer}.{part}.scale"] = "F8_E8M0", [rows // 128, columns // 128]
        for expert in range(experts):
            for leaf, (rows, columns) in mlp.items():
                name = f"{layer}.ffn.experts.{expert}.{leaf}"
                if number < layers:
                    tensors |= nvfp4(name, rows, columns)
                else:
                    tensors[f"{name}.weight"] = "I8", [rows, columns // 2]
                    tensors[f"{name}.scale"] = "F8_E8M0", [rows, columns // 32]
    config = {"architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4", "tie_word_embeddings": False}
    config |= {"num_hidden_layers": layers, "num_nextn_predict_layers": 1, "num_hash_layers": 3}
    config |= {"hidden_size": hidden, "vocab_size": vocabulary, "moe_intermediate_size": width}
    config |= {"n_routed_experts": experts, "n_shared_experts": 1, "num_attention_heads": 128}
    config |= {"num_key_value_heads": 1, "head_dim": 512, "q_lora_rank": 1536, "o_groups": 16, "o_lora_rank": 1024}
    config["quantization_config"] = {"quant_method": "fp8", "quant_algo": "MIXED_PRECISION", "moe_quant_algo": "NVFP4"}
    config["quantization_config"] |= {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    quantised = {f"layers.{number}.ffn.experts": {"quant_algo": "NVFP4", "group_size": 16} for number in range(layers)}
    excluded = ["*.attn.*", "*.ffn.shared_experts.*", "head", "mtp.*"]
    table = {"quant_algo": "MIXED_PRECISION", "quantized_layers": quantised, "exclude_modules": excluded}
    return config, tensors, {"quantization": table}
