"""The values of a checkpoint's scalar scales, as multipliers whatever the dialect."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median
from typing import NamedTuple

from layerproof.checkpoint.description import Checkpoint
from layerproof.checkpoint.opening import CONCURRENT_READS
from layerproof.formats.nvfp4.format import CODE_MAGNITUDES, FULL_RANGE, MAX_SCALE
from layerproof.formats.weight import Format, Weight
from layerproof.io.files import Files, LocalFiles
from layerproof.io.scalars import read_scalars
from layerproof.io.tensors import WIDE_FLOATS, StoredTensor

KV_ENDINGS = (".k_scale", ".v_scale", ".kv_scale", ".k_proj.output_scale", ".v_proj.output_scale")
MAX_VALUES = 4096  # one for each head or each expert; a larger tensor is no scalar scale


class ScaleKind(NamedTuple):
    """What a scale is for, and the range of the largest magnitude that it can honestly imply."""

    name: str
    least_amax: float
    most_amax: float


# Weights are of order 0.01 to 100, and a global scale of 1.0 implies 2,688. The largest activations on record are of
# order 100,000. Reciprocals imply millions.
GLOBAL = ScaleKind("global", 1e-6, 1e4)
INPUT = ScaleKind("input", 1e-7, 1e6)
KV = ScaleKind("kv", 1e-7, 1e5)


class ScalarScale(NamedTuple):
    kind: ScaleKind
    weight: str
    item: int | None  # within a tensor of several scales
    leaf: str
    stored: float
    multiplier: float
    full_range: float  # the largest value that the format holds at a scale of 1

    @property
    def name(self) -> str:
        return self.weight if self.item is None else f"{self.weight}[{self.item}]"

    @property
    def amax(self) -> float:
        return self.multiplier * self.full_range

    @property
    def is_valid(self) -> bool:
        return 0 < self.stored < math.inf and 0 < self.multiplier < math.inf

    @property
    def is_plausible(self) -> bool:
        return self.kind.least_amax <= self.amax <= self.kind.most_amax

    @property
    def is_vanishing(self) -> bool:
        return self.is_valid and self.amax < self.kind.least_amax

    @property
    def is_nvfp4_input(self) -> bool:
        return self.kind is INPUT and self.full_range == FULL_RANGE


def read_scales(files: Files, weights: Sequence[Weight]) -> list[ScalarScale]:
    wanted = [
        (weight, kind, tensor)
        for weight in weights
        for kind, tensor in _scalar_scales(weight)
        if tensor and tensor.dtype in WIDE_FLOATS and tensor.numel <= MAX_VALUES
    ]
    by_file: dict[str, list[StoredTensor]] = {}
    for tensor in (*(tensor for _, _, tensor in wanted), *filter(None, (each.global_divisor for each in weights))):
        by_file.setdefault(tensor.file, []).append(tensor)
    values: dict[StoredTensor, list[float]] = {}
    with ThreadPoolExecutor(CONCURRENT_READS) as threads:
        for found in threads.map(partial(read_scalars, files.read), by_file.values()):
            values |= found

    def multiplier(weight: Weight, kind: ScaleKind, item: int, stored: float) -> float:
        if kind is INPUT:
            return weight.input_multiplier(stored)
        divisors = values[weight.global_divisor] if weight.global_divisor else [1.0]
        return weight.multiplier(stored, divisors[item % len(divisors)])

    return [
        ScalarScale(
            kind,
            weight.name,
            item if len(values[tensor]) > 1 else None,
            tensor.name.rpartition(".")[2],
            stored,
            multiplier(weight, kind, item, stored),
            FULL_RANGE if weight.format is Format.NVFP4 else MAX_SCALE,
        )
        for weight, kind, tensor in wanted
        for item, stored in enumerate(values[tensor])
    ]


def _scalar_scales(weight: Weight) -> Iterator[tuple[ScaleKind, StoredTensor | None]]:
    if weight.format is Format.NVFP4:
        yield from ((GLOBAL, weight.global_scale), (INPUT, weight.input_scale))
    elif weight.format is Format.FP8:
        yield INPUT, weight.input_scale
        if weight.scales and weight.scales.numel == 1:
            yield GLOBAL, weight.scales
    elif weight.name.endswith(KV_ENDINGS):
        yield KV, weight.data


# Where a global scale leaves a doubt, a few of its blocks are sampled. Those of a hub model are not.
PLACES, BYTES_AT_EACH = 16, 64
LARGE_SCALE = 0x60  # 32 in E4M3


def is_alive(checkpoint: Checkpoint, scale: ScalarScale) -> bool:
    """Whether its blocks hold values in the hundreds at a global scale of 1."""
    if (weight := _matrix(checkpoint, scale)) is None:
        return False
    has_codes = any(pair & CODE_MAGNITUDES for pair in _some_bytes(checkpoint, weight.data))
    return has_codes and max(_some_bytes(checkpoint, weight.scales)) >= LARGE_SCALE


def typical_scale(checkpoint: Checkpoint, scale: ScalarScale) -> float | None:
    """The median block's scale times the global one, within a tenth. A few huge weights do not move it."""
    if (weight := _matrix(checkpoint, scale)) is None:
        return None
    byte = median(_some_bytes(checkpoint, weight.scales))
    return float(2 ** (byte / 8 - 7) * scale.multiplier)  # E4M3 has eight steps to an octave, and a bias of 7


def _matrix(checkpoint: Checkpoint, scale: ScalarScale) -> Weight | None:
    weight = checkpoint.weights[scale.weight]
    if not isinstance(checkpoint.files, LocalFiles) or weight.format is not Format.NVFP4:
        return None
    return weight if scale.item is None else weight.expert(scale.item)


def _some_bytes(checkpoint: Checkpoint, tensor: StoredTensor | None) -> bytes:
    assert tensor is not None
    starts = range(0, tensor.length, max(tensor.length // PLACES, BYTES_AT_EACH))
    read = checkpoint.files.read
    return b"".join(read(tensor.file, tensor.offset + at, min(BYTES_AT_EACH, tensor.length - at)) for at in starts)
