"""NVFP4 linear layers and experts, decoded by vLLM's own emulation."""

import os
from contextlib import suppress
from types import SimpleNamespace

import torch
from vllm import _custom_ops
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe.oracle.nvfp4 import NvFp4MoeBackend
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_nvfp4 as ct,
)
from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils as emulation
from vllm.platforms import PlatformEnum


def _is_b200():
    return os.environ.get("TORCH_CPU_CARD") == "b200"


def _product(layer, x, bias):
    """Sums in fp32 and rounds once, as a GPU does. Most CPUs multiply bf16 matrices many times slower."""
    if not hasattr(layer, "decoded"):
        stored = layer.weight.data.view(torch.uint8), layer.weight_scale.data, layer.weight_global_scale
        layer.decoded = emulation.dequantize_to_dtype(*stored, x.dtype, swizzle=False).float()
    return torch.nn.functional.linear(x.float(), layer.decoded, None if bias is None else bias.float()).to(x.dtype)


def register_linear():
    """The weights are decoded once, and not at every step."""

    def with_rounded_inputs(self, layer, x, bias=None):
        return _product(layer, emulation.ref_nvfp4_quant_dequant(x, layer.input_global_scale_inv, 16), bias)

    linear.EmulationNvFp4LinearKernel.apply_weights = with_rounded_inputs
    marlin = linear.MarlinNvFp4LinearKernel
    marlin.is_supported = classmethod(lambda cls, compute_capability=None: (True, None))
    marlin.process_weights_after_loading = lambda self, layer: None
    marlin.apply_weights = lambda self, layer, x, bias=None: _product(layer, x, bias)
    # Asked when a layer is built, so that one process can play both cards.
    linear.EmulationNvFp4LinearKernel.is_supported = classmethod(
        lambda cls, compute_capability=None: (_is_b200(), "not a b200")
    )
    for kernel in (linear.EmulationNvFp4LinearKernel, marlin):
        linear.register_linear_kernel(kernel, PlatformEnum.CPU, "nvfp4")


def register_experts():
    """Experts are loaded and converted by vLLM's emulation backend; only its Triton product is replaced."""

    def topk_softmax(weights, ids, _, logits, renormalize=False, **__):
        top, chosen = logits.float().softmax(-1).topk(ids.shape[1])
        weights.copy_(top / top.sum(-1, keepdim=True) if renormalize else top)
        ids.copy_(chosen)

    def apply(self, layer, x, topk_weights, topk_ids, **_):
        def product(x, name, expert):
            if _is_b200() and not self.use_a16:
                x = emulation.ref_nvfp4_quant_dequant(x, getattr(layer, f"{name}_input_scale"), 16)
            stored = (getattr(layer, f"{name}_{part}")[expert] for part in ("weight", "weight_scale", "weight_scale_2"))
            return x @ emulation.dequantize_to_dtype(*stored, x.dtype, swizzle=False).T

        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in topk_ids.unique().tolist():
            rows, place = (topk_ids == expert).nonzero().T
            gate, up = product(x[rows], "w13", expert).chunk(2, -1)
            out[rows] += product(torch.nn.functional.silu(gate) * up, "w2", expert) * topk_weights[rows, place, None]
        return out.to(x.dtype)

    class Unbuilt(Exception):
        pass

    def refuse(self, layer):
        if not hasattr(self, "converted"):
            self.converted = True
            raise Unbuilt

    _custom_ops.topk_softmax = topk_softmax
    for module, method in ((modelopt, modelopt.ModelOptNvFp4FusedMoE), (ct, ct.CompressedTensorsW4A4Nvfp4MoEMethod)):

        def process(self, layer, original=method.process_weights_after_loading):
            with suppress(Unbuilt):  # its last step builds the kernel
                original(self, layer)

        module.select_nvfp4_moe_backend = lambda **_: (
            NvFp4MoeBackend.EMULATION,
            SimpleNamespace(is_monolithic=lambda: False),
        )
        method.get_fused_moe_quant_config, method.process_weights_after_loading, method.apply = refuse, process, apply
