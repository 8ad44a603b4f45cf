import os
import subprocess
import sys

import pytest
import torch

from layerproof.formats.nvfp4 import codec
from layerproof.formats.nvfp4.codec import Packed

pytest.importorskip("triton")

from layerproof.formats.nvfp4.triton_kernels import matmul

# (M, N, K): one block; sizes off every tile, for both tilings; several steps along K; no rows.
SHAPES = [(1, 1, 16), (3, 2, 48), (16, 33, 528), (17, 65, 144), (70, 5, 1040), (0, 4, 32)]


def random_weight(n, k, device):
    """Every code, and every scale from zero through the subnormals to 448."""
    generator = torch.Generator().manual_seed(n * k)
    codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, generator=generator)
    scales = torch.randint(0x7F, (n, k // 16), dtype=torch.uint8, generator=generator)
    return Packed(codes, scales.view(torch.float8_e4m3fn), 3e-4).to(device)


def assert_matches_the_reference(device, dtypes):
    for dtype in dtypes:
        for m, n, k in SHAPES:
            weight = random_weight(n, k, device)
            x = torch.randn(k, m, generator=torch.Generator().manual_seed(0)).to(device, dtype).T  # not contiguous
            dense = codec.decode(weight, torch.float64)
            out = matmul(x, weight)
            assert out.dtype == dtype
            summing = 1e-6 * (x.double().abs() @ dense.abs().T) + torch.finfo(dtype).tiny
            exact = x.double() @ dense.T
            assert ((out - exact).abs() <= torch.finfo(dtype).eps * exact.abs() + summing).all(), (dtype, m, n, k)


def assert_a_nan_scale_spoils_only_its_row(device):
    weight = random_weight(16, 48, device)
    weight.scales.view(torch.uint8)[5, 1] = 0x7F
    out = matmul(torch.ones(2, 48, dtype=torch.bfloat16, device=device), weight)
    assert out.isnan().any(0).nonzero().flatten().tolist() == [5]


@pytest.mark.slow
def test_in_the_interpreter():
    subprocess.run([sys.executable, __file__], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


def test_a_width_that_differs_is_refused():
    with pytest.raises(ValueError, match="32 columns, but the weight has 48"):
        matmul(torch.ones(1, 32), random_weight(2, 48, "cpu"))


@pytest.mark.gpu
def test_on_a_gpu():
    assert_matches_the_reference("cuda", [torch.bfloat16, torch.float16])
    assert_a_nan_scale_spoils_only_its_row("cuda")


@pytest.mark.gpu
def test_offsets_past_32_bits():
    n, k = 2**18 + 3, 2**14
    codes = torch.zeros(n, k // 2, dtype=torch.uint8, device="cuda")
    codes[-1] = 0x22  # two ones
    scales = torch.ones(n, k // 16, device="cuda").to(torch.float8_e4m3fn)
    out = matmul(torch.ones(1, k, dtype=torch.bfloat16, device="cuda"), Packed(codes, scales, 1.0))
    assert out[0, -1] == k
    assert not out[0, :-1].any()


if __name__ == "__main__":
    assert_matches_the_reference("cpu", [torch.float32, torch.float16, torch.bfloat16])
    assert_a_nan_scale_spoils_only_its_row("cpu")
