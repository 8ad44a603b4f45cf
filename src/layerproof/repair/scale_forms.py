"""The very number that a quantiser stores as a global scale, to the last bit, for a matrix's largest magnitude."""

from collections.abc import Iterator

import torch

from layerproof.formats.nvfp4.format import FULL_RANGE, MAX_CODE

RANGES = (FULL_RANGE, MAX_CODE * 256)  # the second is that of ModelOpt's 4-over-6
NARROW = (torch.bfloat16, torch.float16)


def scales_for(amax: float, *, divisor: bool) -> Iterator[torch.Tensor]:
    """In fp32, the usual one first. Quantisers differ in the order of their roundings."""
    wide = torch.tensor(amax or FULL_RANGE)
    for full in RANGES:
        if not divisor:
            yield wide / full
            continue
        yield from ((full / wide.to(dtype)).float() for dtype in NARROW)  # llmcompressor works in the model's dtype
        yield from (1 / (wide / full), full / wide, torch.tensor(full) / wide)


def is_formed(scale: float, *, divisor: bool) -> bool:
    """Whether it is what some 16-bit magnitude gives. Of other fp32 numbers, about one in a thousand is."""
    stored = torch.tensor(scale)
    if divisor and any(stored.to(dtype).float() == stored for dtype in NARROW):
        return True
    implied = (full / stored if divisor else full * stored for full in RANGES)
    magnitudes = {float(amax.to(dtype)) for amax in implied for dtype in NARROW}
    return any(form == stored for amax in magnitudes for form in scales_for(amax, divisor=divisor))


def reciprocals(scale: float) -> list[float]:
    """The fp32 numbers whose reciprocal it is, the nearest first. Two may share one."""
    stored = torch.tensor(scale)
    nearest = 1 / stored
    beside = [nearest.nextafter(torch.tensor(towards)) for towards in (0.0, torch.inf)]
    return [float(nearest), *(float(each) for each in beside if 1 / each == stored)]
