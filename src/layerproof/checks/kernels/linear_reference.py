"""Inputs for an NVFP4 linear kernel, and the output that it owes for them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from layerproof.backends.linear import Scheme
from layerproof.checks.kernels.allowance import FLOOR, row_shares
from layerproof.nvfp4 import codec
from layerproof.nvfp4.codec import Packed
from layerproof.nvfp4.format import BLOCK, FULL_RANGE

DTYPE = torch.bfloat16

CHUNK_BYTES = 2**27  # of decoded weight at a time; decoding needs half as much again
# A plain kernel rounds the weights, the global scale and the output to bf16, each with an RMS error of 0.85 x 2^-9.
PLAIN_ERROR = 0.85 * math.sqrt(3) * FLOOR[DTYPE]
# The error of a row of a few outputs is too much a matter of luck, so it gets the allowance of a row this wide.
NARROWEST_ROW = 32
# Inputs keep this share of their distance from the nearest NVFP4 value. None then lies within 0.9% of a tie,
# where a right W4A4 kernel, with its approximate reciprocals, may round the other way.
OFF_GRID = 0.7


@dataclass(frozen=True)
class Inputs:
    """In units of the input scale, so that one set serves every weight of a width."""

    values: torch.Tensor  # fp32 [M, K]
    rounded: torch.Tensor  # what W4A4 makes of them
    sizes: dict[Scheme, torch.Tensor]  # fp64 [M]: the norm of each row, as a kernel of each scheme sees it


@dataclass(frozen=True)
class Expectation:
    """Held without the global scales, which are applied last and in fp64, so that none can overflow."""

    products: torch.Tensor  # [M, N]
    feature_sizes: torch.Tensor  # [N]: the norm of each row of the weight
    input_sizes: torch.Tensor  # [M]
    scale: float | torch.Tensor  # from a product to an output
    plain_error: float | torch.Tensor  # of a row, for each unit of its input's size and in units of the features' sizes

    @classmethod
    def stacked(cls, many: Sequence["Expectation"]) -> "Expectation":
        """Of several weights of one shape, along a new first dimension."""
        products = torch.stack([one.products for one in many])
        factors = torch.tensor([(one.scale, one.plain_error) for one in many], dtype=torch.float64, device="cpu")
        scales, errors = factors.to(products.device, non_blocking=True).split(1, dim=1)  # [B, 1]
        features = torch.stack([one.feature_sizes for one in many]).unsqueeze(1)
        return cls(products, features, torch.stack([one.input_sizes for one in many]), scales.unsqueeze(1), errors)

    @functools.cached_property
    def exact(self) -> torch.Tensor:
        return self.products.double() * self.scale

    def shares(self, output: torch.Tensor) -> torch.Tensor:
        """Of the allowance, for each row. Features count equally, so a fault in a small one is not drowned."""
        sizes = self.feature_sizes.clamp(min=torch.finfo(torch.float32).tiny)  # so a row of zeros owes zeros
        return row_shares(output.double() / sizes, self.exact / sizes, self.input_sizes * self.plain_error, DTYPE)


@functools.lru_cache(maxsize=32)
def make_inputs(rows: int, width: int, seed: int, device: torch.device, reach: float = 1.0) -> Inputs:
    """The largest is `reach` times what the input scale was calibrated for. Blocks differ in size, and one is zero."""
    generator = torch.Generator().manual_seed(seed % 2**63)
    blocks = torch.randn(rows, width // BLOCK, BLOCK, generator=generator)
    blocks *= 2 ** (-2 * torch.rand(rows, width // BLOCK, 1, generator=generator))
    if rows > 1:
        blocks[1, 0] = 0
    values = (blocks * (reach * FULL_RANGE / blocks.abs().max())).flatten(1)
    rounded = codec.round_activations(values, 1.0)
    both = torch.stack([torch.lerp(rounded, values, OFF_GRID), rounded])
    both = both.to(device, non_blocking=True)
    plain_sizes, rounded_sizes = torch.linalg.vector_norm(both, dim=2, dtype=torch.float64)
    return Inputs(both[0], both[1], {"W4A16": plain_sizes, "W4A4": rounded_sizes})


def expect(weight: Packed, inputs: Inputs, scheme: Scheme, precision: torch.dtype) -> tuple[torch.Tensor, Expectation]:
    """What to give the kernel, in bf16 [M, K], and what it owes for that, summed in `precision`."""
    assert weight.input_scale is not None
    n, k = weight.shape
    x = (inputs.values * weight.input_scale).to(DTYPE)
    seen, input_scale = (inputs.rounded, weight.input_scale) if scheme == "W4A4" else (x, 1.0)
    seen = seen.to(precision)
    unscaled = replace(weight, global_scale=1.0)
    step = max(1, CHUNK_BYTES // (k * precision.itemsize))
    if n <= step:  # most weights; each torch call saved counts in a probe
        products, norms = _product_and_norms(seen, unscaled)
    else:
        chunks = [_product_and_norms(seen, unscaled.rows(start, start + step)) for start in range(0, n, step)]
        products, norms = (torch.cat(parts, -1) for parts in zip(*chunks, strict=True))
    # Over a weight row's norm, an output is typically as large as the input's RMS.
    typical = weight.input_scale * weight.global_scale * math.sqrt(max(n, NARROWEST_ROW) / k)
    scale = input_scale * weight.global_scale
    return x, Expectation(products, norms, inputs.sizes[scheme], scale, PLAIN_ERROR * typical)


def _product_and_norms(x: torch.Tensor, weight: Packed) -> tuple[torch.Tensor, torch.Tensor]:
    values = codec.decode(weight, x.dtype)
    return torch.nn.functional.linear(x, values), torch.linalg.vector_norm(values, dim=1)
