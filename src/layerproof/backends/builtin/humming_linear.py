"""`humming`: the W4A16 kernel that vLLM serves NVFP4 with on Hopper. It compiles anew for each shape."""

import torch
from humming.layer import HummingLayer

from layerproof.backends.linear import Layer

SCHEME = "W4A16"
REPEATABLE = False  # its stream-K blocks add their parts in the order that they finish

# Multiples that every one of its tiles divides.
PAD_N, PAD_K = 256, 128
ROW_ALIGNMENT = 8  # it writes the output 16 bytes at a time


def unavailable(device: torch.device) -> str | None:
    return None if device.type == "cuda" else "it needs a GPU"


def refusal(n: int, k: int) -> str | None:
    return f"it needs N to be a multiple of {ROW_ALIGNMENT}" if n % ROW_ALIGNMENT else None


def prepare(codes: torch.Tensor, scales: torch.Tensor, global_scale: float, input_scale: float) -> Layer:
    with codes.device:
        layer = HummingLayer(
            shape_n=codes.shape[0],
            shape_k=codes.shape[1] * 2,
            weight_config={"quant_method": "modelopt", "quant_algo": "nvfp4"},
            pad_n_to_multiple=PAD_N,
            pad_k_to_multiple=PAD_K,
            torch_dtype=torch.bfloat16,
        )
        tensor_scale = torch.full((1,), global_scale)
    layer.load_from_tensors({"weight": codes, "weight_scale": scales, "weight_scale_2": tensor_scale})
    layer.transform()
    forward: Layer = layer.forward
    return forward
