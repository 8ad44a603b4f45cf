"""What the kernel check costs for DeepSeek-V4-Pro's expert matrices, against the reference decode of one.

python benchmarks/run_kernel.py [KERNEL]
"""

import sys
import time

import torch

from layerproof.backends.linear import load_linear_kernel
from layerproof.formats.nvfp4 import codec
from layerproof.stages.kernels.measure import with_peak
from layerproof.stages.linear import EXPERT
from layerproof.stages.projections.measure.kernel_outputs import REFERENCE_ELEMENTS, ROWS, run_kernel

CALLS = 10  # few enough that their launches all fit in the GPU's queue
HEAD_START_CYCLES = 10**8


def milliseconds(run):
    """In Python and on the GPU. The GPU is held back until every call is queued, so neither waits for the other."""
    run()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    torch.cuda._sleep(HEAD_START_CYCLES)
    start.record()
    began = time.perf_counter()
    for _ in range(CALLS):
        run()
    in_python = time.perf_counter() - began
    end.record()
    end.synchronize()
    return in_python * 1e3 / CALLS, start.elapsed_time(end) / CALLS


@torch.inference_mode()
def main(ref="auto"):
    device = torch.device("cuda", 0)
    kernel, weight = load_linear_kernel(ref, device), codec.encode(torch.randn(EXPERT, device=device))
    layer, x = kernel.prepare(weight), torch.randn(ROWS, EXPERT[1], dtype=torch.bfloat16, device=device)
    group = [weight] * (REFERENCE_ELEMENTS // (EXPERT[0] * EXPERT[1]))
    runs = {
        "reference decode": lambda: codec.decode(weight),
        f"{kernel.identity.name}, {ROWS} rows": lambda: layer(x),
        "check of 1": lambda: run_kernel(kernel, [weight], 0),
        f"check of {len(group)}": lambda: run_kernel(kernel, group, 0),
    }
    times = {name: min(milliseconds(run) for _ in range(3)) for name, run in runs.items()}
    print(torch.cuda.get_device_name(device))
    for name, (in_python, on_gpu) in times.items():
        ratio, megabytes = on_gpu / times["reference decode"][1], with_peak(runs[name], device)[1] / 1e6
        print(f"{name:20} Python {in_python:.3f} ms   GPU {on_gpu:.3f} ms ({ratio:.2f}x)   peak {megabytes:.0f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
