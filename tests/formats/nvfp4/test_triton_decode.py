import os
import subprocess
import sys
from itertools import accumulate

import pytest
import torch

from layerproof.formats.nvfp4 import codec

pytest.importorskip("triton")


def assert_equals_the_reference(device, dtypes):
    from layerproof.formats.nvfp4 import triton_kernels

    generator = torch.Generator().manual_seed(0)
    for rows, blocks in [(1, 1), (3, 5), (256, 33)]:
        codes = torch.randint(256, (rows, blocks * 8), dtype=torch.uint8, generator=generator)
        scales = torch.arange(1, rows * blocks + 1).to(torch.uint8).view(rows, blocks)  # NaN and subnormals too
        for global_scale in (1.0, 2.702990e-4):
            weight = codec.Packed(codes, scales.view(torch.float8_e4m3fn), global_scale).to(device)
            for dtype in dtypes:
                ours, reference = triton_kernels.decode(weight, dtype), codec.decode(weight, dtype)
                torch.testing.assert_close(ours, reference, rtol=0, atol=0, equal_nan=True)
        others = [codec.Packed(codes.roll(n, 1), scales.roll(n).view(torch.float8_e4m3fn), 0.3**n) for n in range(3)]
        stored = [tensor.view(torch.uint8).flatten() for other in others for tensor in (other.codes, other.scales)]
        buffer, places = torch.cat(stored).to(device), [0, *accumulate(map(len, stored[:-1]))]
        for dtype in dtypes:
            ours = triton_kernels.decode_many(buffer, places, [1, 0.3, 0.3**2], others[0].shape, dtype).cpu()
            reference = torch.stack([codec.decode(other, dtype) for other in others])
            torch.testing.assert_close(ours, reference, rtol=0, atol=0, equal_nan=True)


def test_in_the_interpreter():
    """Triton chooses the interpreter as it is imported, hence a process of its own. That truncates to BF16."""
    subprocess.run([sys.executable, __file__], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.gpu
def test_on_a_gpu():
    assert_equals_the_reference("cuda", [torch.float32, torch.float16, torch.bfloat16])


if __name__ == "__main__":
    assert_equals_the_reference("cpu", [torch.float32, torch.float16])
