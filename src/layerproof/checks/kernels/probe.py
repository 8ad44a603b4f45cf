"""One of a checkpoint's weights through the linear kernel, against the reference. It never waits for the device."""

import math
from dataclasses import replace

import torch

from layerproof.backends.linear import LinearKernel
from layerproof.checks.kernels.allowance import misshapen
from layerproof.checks.kernels.linear_reference import expect, make_inputs
from layerproof.nvfp4.codec import Packed
from layerproof.nvfp4.format import FULL_RANGE

ROWS = 16  # one tile of a decode kernel
FIGURES = 7

# Between these, a product of two scales and a sum of codes stays well inside fp32.
USABLE_SCALES = (1e-14, 1e10)
# For a scale that is missing or unusable. That is the checkpoint's fault, or none, and must not fall on the kernel.
STAND_IN_SCALE = 4 / FULL_RANGE
# Added to the size of each row, so that zeros against zeros read as perfect agreement.
TINY = 1e-150


def probe(kernel: LinearKernel, weight: Packed, seed: int) -> torch.Tensor:
    """Relative error, gain, worst row's error, cosine, MSE, the output's amax and the share of the allowance used.

    All are NaN if the output has the wrong shape. What the kernel raises is passed on. Leave out weights for which
    `kernel.refusal(weight.shape)` gives a reason, and those with NaN or negative block scales: they have no right
    output.
    """
    weight = replace(weight, global_scale=_usable(weight.global_scale), input_scale=_usable(weight.input_scale))
    inputs = make_inputs(ROWS, weight.shape[1], seed, weight.codes.device)
    expected = expect(weight, inputs, kernel.scheme, torch.float32)
    output, exact = kernel.prepare(weight)(expected.x), expected.exact
    if misshapen(output, exact.shape, exact.device):
        return exact.new_full((FIGURES,), math.nan, dtype=torch.float32)
    output = output.double()
    by_row = torch.linalg.vector_norm(torch.stack([output - exact, output, exact]), dim=2)  # [3, ROWS]
    by_row[1:].add_(TINY)
    totals = torch.linalg.vector_norm(by_row, dim=1)
    error, growth, _ = (totals / totals[2]).unbind()
    gain = (growth * growth).addcmul_(error, error, value=-1).add_(1).div_(2)  # by the law of cosines
    figures = [
        error,
        gain,
        (by_row[0] / by_row[2]).amax(),
        gain / growth,
        torch.nn.functional.mse_loss(output, exact),
        torch.linalg.vector_norm(output, math.inf),
        expected.shares(output).amax(),
    ]
    return torch.stack(figures).float()


def _usable(scale: float | None) -> float:
    return scale if scale is not None and USABLE_SCALES[0] <= scale <= USABLE_SCALES[1] else STAND_IN_SCALE
