"""Inputs for an NVFP4 linear kernel, and the output expected for them."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from layerproof.backends.linear import LinearScheme
from layerproof.formats.nvfp4 import codec
from layerproof.formats.nvfp4.codec import Packed
from layerproof.formats.nvfp4.format import BLOCK, FULL_RANGE
from layerproof.stages.kernels.tolerance import FLOOR, row_errors

DTYPE = torch.bfloat16

CHUNK_BYTES = 2**27  # of each decoded weight at a time; decoding needs half as much again
CHUNKS_AT_ONCE = 3  # small weights are decoded together up to this many chunks, which takes 660 MB
# A plain kernel rounds the weights, the global scale and the output to bf16, each with an RMS error of 0.85 x 2^-9.
PLAIN_ERROR = 0.85 * math.sqrt(3) * FLOOR[DTYPE]
# The error of a row of a few outputs is too much a matter of luck, so it gets the tolerance of a row this wide.
NARROWEST_ROW = 32
# Inputs keep this share of their distance from the nearest NVFP4 value. None then lies within 0.9% of a tie,
# where a right W4A4 kernel, with its approximate reciprocals, may round the other way.
OFF_GRID = 0.7


@dataclass(frozen=True)
class Inputs:
    """In units of the input scale, so that one set serves every weight of a width."""

    values: torch.Tensor  # fp32 [M, K]
    rounded: torch.Tensor  # what W4A4 makes of them
    sizes: dict[LinearScheme, torch.Tensor]  # fp64 [M]: the norm of each row, as a kernel of each scheme sees it


@dataclass(frozen=True)
class Expectation:
    """For B weights of one shape. Their global scales are applied last and in fp64, so that none can overflow."""

    products: torch.Tensor  # [B, M, N]
    feature_sizes: torch.Tensor  # [B, 1, N]: the norm of each row of the weight
    input_sizes: torch.Tensor  # [M]
    scales: torch.Tensor  # [B, 1, 1]: from a product to an output
    plain_errors: torch.Tensor  # [B, 1, 1]: of a row, in units of its input's size times the features' sizes

    @classmethod
    def joined(cls, many: Sequence["Expectation"]) -> "Expectation":
        """All must be for one shape and one set of inputs."""
        products, features, scales, errors = (
            torch.cat([getattr(one, name) for one in many])
            for name in ("products", "feature_sizes", "scales", "plain_errors")
        )
        return cls(products, features, many[0].input_sizes, scales, errors)

    @functools.cached_property
    def exact(self) -> torch.Tensor:
        return self.products.double() * self.scales

    def errors(self, output: torch.Tensor) -> torch.Tensor:
        """In units of the tolerance, [B, M]. Features count equally, so a fault in a small one is not drowned."""
        sizes = self.feature_sizes.clamp(min=torch.finfo(torch.float32).tiny)  # so a row of zeros must give zeros
        plain_errors = self.input_sizes * self.plain_errors[..., 0]
        return row_errors(output.double() / sizes, self.exact / sizes, plain_errors, DTYPE)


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


def expect(
    weights: Sequence[Packed], inputs: Inputs, scheme: LinearScheme, precision: torch.dtype
) -> tuple[torch.Tensor, Expectation]:
    """What to give the kernel with each weight, in bf16 [B, M, K], and the expected output, summed in `precision`.

    Weights of one shape are taken together, since the calls to torch cost more than the work that they start.
    """
    factors = torch.tensor([_factors(weight, scheme) for weight in weights], dtype=torch.float64, device="cpu")
    input_scales, scales, plain_errors = factors.to(inputs.values.device, non_blocking=True).view(-1, 3, 1, 1).unbind(1)
    x = (inputs.values * input_scales.float()).to(DTYPE)
    seen = (inputs.rounded if scheme == "W4A4" else x).to(precision).expand_as(x)
    products, norms = _products_and_norms(seen, weights)
    return x, Expectation(products, norms, inputs.sizes[scheme], scales, plain_errors)


def _factors(weight: Packed, scheme: LinearScheme) -> tuple[float, float, float]:
    """Its input scale, and its entries in an expectation's `scales` and `plain_errors`."""
    assert weight.input_scale is not None
    (n, k), both = weight.shape, weight.input_scale * weight.global_scale
    typical = both * math.sqrt(max(n, NARROWEST_ROW) / k)  # over a weight row's norm, an output is the input's RMS
    return weight.input_scale, both if scheme == "W4A4" else weight.global_scale, PLAIN_ERROR * typical


def _products_and_norms(x: torch.Tensor, weights: Sequence[Packed]) -> tuple[torch.Tensor, torch.Tensor]:
    """[B, M, N] and [B, 1, N]. The weight is on the left of the product, which a GPU does a third faster."""
    (batch, m, k), n = x.shape, weights[0].shape[0]
    height = max(1, CHUNK_BYTES // (k * x.itemsize))
    count = max(1, CHUNKS_AT_ONCE * height // n)
    products, norms = x.new_empty(batch, n, m), x.new_empty(batch, n)
    for first, top in itertools.product(range(0, batch, count), range(0, n, height)):
        some, rows = slice(first, first + count), slice(top, top + height)
        values = codec.decode_blocks([weight.rows(rows.start, rows.stop) for weight in weights[some]], x.dtype)
        torch.bmm(values, x[some].mT, out=products[some, rows])
        torch.linalg.vector_norm(values, dim=2, out=norms[some, rows])
        del values  # before the next are decoded
    return products.mT, norms.unsqueeze(1)
