"""Lets the makers' CUDA wheel of vLLM 0.35.0 serve on a CPU, by giving its compiled ops in PyTorch.

Config parsing, weight loading, fusion, the models, the scheduler, log-probabilities and HTTP stay vLLM's own.
TORCH_CPU_CARD=b200 runs W4A4 through vLLM's NVFP4 emulation; h100, the default, decodes only the weights.
"""

from functools import cache


def platform():
    return "vllm_torch_cpu.cpu.TorchCpuPlatform"


@cache
def register():
    from vllm_torch_cpu import attention, nvfp4, runner

    runner.register()
    attention.register()
    nvfp4.register_linear()
    nvfp4.register_experts()
