"""Is each NVFP4 code the nearest to its source's value, and each block scale the one that its values call for?

This is the reference, in plain torch, for the kernel in triton_compare.py. What the counts mean is for the rules.
"""

import functools
import math
from itertools import pairwise

import torch

from layerproof.formats.nvfp4.codec import Packed
from layerproof.formats.nvfp4.format import BLOCK, FULL_RANGE, MAGNITUDES, MAX_CODE, MIN_NORMAL_SCALE, NAN_BYTE
from layerproof.stages.projections.measurements import Departures

# A value's slack is how far it lies outside what rounds to the stored code or scale, as a share of itself.
EXACT = 2.0**-16  # a tie, or arithmetic in fp32
CAST = 2.0**-6  # four roundings to BF16
WIDE = 1 / 12  # about a quarter of a step between codes
EVEN_BELOW = 1.5  # codes up to here are evenly spaced, so a smaller value's slack is a share of this
FP16_ABSOLUTE = 2.0**-25  # what a quantiser that loads the source in FP16 may do to its smallest values
FOUR = 4.0  # where 4-over-6 may put a block's largest value
OUT_OF_RANGE = 1.25  # a value so far beyond the largest block scale was clipped by the global scale, and not by choice

# A row's tallies: for each kind of `Departures` its blocks, for each the first one's column, and then these.
KINDS = len(Departures._fields)
INEXACT_CODES, NEAR_CODES, LOST_BLOCKS, TALLIES = range(2 * KINDS, 2 * KINDS + 4)
CHUNK_ELEMENTS = 2**19  # whose intermediate results stay in a CPU's cache


def row_tallies(weight: Packed, theirs: torch.Tensor, strays: torch.Tensor) -> torch.Tensor:
    """[rows, TALLIES]. `strays` marks the blocks that are far from the source."""
    step = max(1, CHUNK_ELEMENTS // weight.shape[1])
    chunks = zip(range(0, len(theirs), step), theirs.split(step), strays.split(step), strict=True)
    return torch.cat([_tallies(weight.rows(start, start + step), *rest) for start, *rest in chunks])


def _tallies(weight: Packed, theirs: torch.Tensor, strays: torch.Tensor) -> torch.Tensor:
    blocks = theirs.unflatten(1, (-1, BLOCK))
    units = weight.scales.float() * weight.global_scale  # [rows, blocks]
    slacks = _code_slacks(weight.codes, blocks, units)
    slack = slacks.amax(-1)
    largest = blocks.abs().amax(-1) / weight.global_scale
    to_six, to_four = (_scale_slacks(weight.scales, largest / peak) for peak in (MAX_CODE, FOUR))
    codes = [slack > limit for limit in (EXACT, CAST, WIDE)]
    kinds = torch.stack([*codes, to_six > EXACT, to_six > CAST, (to_six > CAST) & (to_four > CAST)], dim=1)
    width = theirs.shape[1]
    columns = torch.arange(0, width, BLOCK, device=theirs.device).repeat(len(theirs), 1)
    inexact, moved = torch.zeros_like(columns), torch.zeros_like(columns)
    at = codes[0].nonzero(as_tuple=True)  # mostly none, and looking into every block would double the time
    columns[at] += slacks[at].argmax(-1)
    inexact[at], moved[at] = ((slacks[at] > limit).sum(-1) for limit in (EXACT, CAST))
    lost = strays & ((slack > CAST) | (units == 0) | (largest > OUT_OF_RANGE * FULL_RANGE))
    others = torch.stack([inexact, inexact - moved, lost], dim=1).sum(-1)
    firsts = torch.where(kinds, columns[:, None].float(), width).amin(-1)
    return torch.cat([kinds.sum(-1, dtype=torch.float32), firsts, others], dim=1)


def _code_slacks(codes: torch.Tensor, blocks: torch.Tensor, units: torch.Tensor) -> torch.Tensor:
    """[rows, blocks, 16]. Under a scale of zero no code has a value, so none can be wrong."""
    per_unit = torch.where(units == 0, 0, 1 / units).unsqueeze(-1)
    wanted, index = blocks * per_unit, codes.flatten().int()
    low, high = (ends.index_select(0, index).view(torch.float32).view_as(blocks) for ends in _code_ends(codes.device))
    allowed = torch.where(per_unit == 0, math.inf, per_unit * FP16_ABSOLUTE)
    outside = torch.maximum(low.sub_(wanted), high.neg_().add_(wanted)).sub_(allowed).clamp_(min=0)
    return outside.div_(wanted.abs_().clamp_(min=EVEN_BELOW))


def _scale_slacks(scales: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """None where the scale should be subnormal, for which each quantiser has its own floor or placeholder."""
    index = (scales.view(torch.uint8) & NAN_BYTE).flatten().int()
    low, high = (ends.index_select(0, index).view_as(wanted) for ends in _scale_ends(scales.device))
    return torch.where(wanted > MIN_NORMAL_SCALE, torch.maximum(low - wanted, wanted - high) / wanted, 0)


@functools.cache
def _code_ends(device: torch.device) -> tuple[torch.Tensor, ...]:
    """The least and the greatest value that round to a code. A byte's two are one int64, as in the codec."""
    middles = [(below + above) / 2 for below, above in pairwise(MAGNITUDES)]
    low, high = torch.tensor([[-middles[0], *middles], [*middles, math.inf]], dtype=torch.float32, device=device)
    byte = torch.arange(256, device=device)
    by_code = torch.cat([low, -high]), torch.cat([high, -low])
    return tuple(torch.stack([ends[byte & 15], ends[byte >> 4]], -1).view(torch.int64).flatten() for ends in by_code)


@functools.cache
def _scale_ends(device: torch.device) -> tuple[torch.Tensor, ...]:
    """The same for a scale's byte, without its sign. NaN's are those of the largest."""
    values = torch.arange(NAN_BYTE, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).float().tolist()
    middles = [(below + above) / 2 for below, above in pairwise(values)]
    ends = [0.0, *middles, middles[-1]], [*middles, math.inf, math.inf]
    return torch.tensor(ends, dtype=torch.float32, device=device).unbind()
