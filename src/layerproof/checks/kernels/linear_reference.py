"""Inputs for an NVFP4 linear kernel, and the output that it owes for them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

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
    x: torch.Tensor  # bf16 [M, K]
    exact: torch.Tensor  # fp64 [M, N]
    feature_sizes: torch.Tensor  # [N]: the norm of each row of the weight, without its global scale
    plain_error: torch.Tensor  # [M], in units of those norms

    @classmethod
    def stacked(cls, many: Sequence["Expectation"]) -> "Expectation":
        """Of several weights of one shape, along a new first dimension."""
        x, exact, sizes, error = (torch.stack([getattr(one, part.name) for one in many]) for part in fields(cls))
        return cls(x, exact, sizes.unsqueeze(1), error)

    def shares(self, output: torch.Tensor) -> torch.Tensor:
        """Of the allowance, for each row. Features count equally, so a fault in a small one is not drowned."""
        return row_shares(
            output.double() / self.feature_sizes, self.exact / self.feature_sizes, self.plain_error, DTYPE
        )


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


def expect(weight: Packed, inputs: Inputs, scheme: Scheme, precision: torch.dtype) -> Expectation:
    """Sums in `precision`. The global scales are applied last and in fp64, so that none can overflow."""
    assert weight.input_scale is not None
    n, k = weight.shape
    x = (inputs.values * weight.input_scale).to(DTYPE)
    seen, input_scale = (inputs.rounded, weight.input_scale) if scheme == "W4A4" else (x, 1.0)
    seen = seen.to(precision)
    unscaled = replace(weight, global_scale=1.0)
    step = max(1, CHUNK_BYTES // (k * precision.itemsize))
    if n <= step:  # most weights; each torch call saved is 2% of a probe
        products, norms = _product_and_norms(seen, unscaled)
    else:
        chunks = [_product_and_norms(seen, unscaled.rows(start, start + step)) for start in range(0, n, step)]
        products, norms = (torch.cat(parts, -1) for parts in zip(*chunks, strict=True))
    # Over a weight row's norm, an output is typically as large as the input's RMS.
    typical = weight.input_scale * weight.global_scale * math.sqrt(max(n, NARROWEST_ROW) / k)
    return Expectation(
        x,
        exact=products.double().mul_(input_scale * weight.global_scale),
        feature_sizes=norms.clamp_(min=torch.finfo(torch.float32).tiny),  # so a row of zeros owes zeros
        plain_error=inputs.sizes[scheme] * (PLAIN_ERROR * typical),
    )


def _product_and_norms(x: torch.Tensor, weight: Packed) -> tuple[torch.Tensor, torch.Tensor]:
    values = codec.decode(weight, x.dtype)
    return torch.nn.functional.linear(x, values), torch.linalg.vector_norm(values, dim=1)
