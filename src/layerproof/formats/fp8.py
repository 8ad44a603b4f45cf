"""FP8 values, with a scale for the tensor, for each row or for each tile."""

import math
from typing import TYPE_CHECKING

from layerproof.formats.spec import FormatSpec, Siblings
from layerproof.formats.weight import Format, Weight
from layerproof.io.tensors import FP8_FLOATS

if TYPE_CHECKING:
    import torch

    from layerproof.io.reader import Loaded


def tile_of(weight: Weight) -> tuple[int, int] | None:
    """The rows and columns that one scale covers; None if the scales fit no tiling."""
    assert weight.scales is not None
    *stack, rows, columns = weight.shape
    if weight.scales.numel in (1, math.prod(stack)):
        return rows, columns
    grid = weight.scales.shape[len(stack) :]
    if weight.scales.shape[: len(stack)] != tuple(stack) or len(grid) not in (1, 2):
        return None
    height = weight.row_tiles[0] if weight.row_tiles else _tile_side(rows, grid[0])
    width = _tile_side(columns, grid[1] if len(grid) == 2 else 1)
    return (height, width) if height and width else None


def _tile_side(length: int, tiles: int) -> int | None:
    """Tiles are a power of two long and the last may be cut short (576 rows in 128s), or else divide evenly."""
    if tiles == 0:
        return None
    side = 1 << (math.ceil(length / tiles) - 1).bit_length()
    if tiles > 1 and math.ceil(length / side) == tiles:
        return side
    return None if length % tiles else length // tiles


def _recognise(name: str, siblings: Siblings) -> Weight | None:
    data, scales = siblings.get("data"), siblings.get("scales")
    if data is None or data.dtype not in FP8_FLOATS:
        return None
    if scales and len(scales.shape) == len(data.shape) + 2 and scales.shape[-3::2] == (1, 1):
        # ModelOpt's FP8_PB_WO: [N/128, 1, K/128, 1]
        siblings = {**siblings, "scales": scales._replace(shape=(*scales.shape[:-3], scales.shape[-2]))}
    return Weight.of(name, Format.FP8, siblings)


def _rows_per_scale(weight: Weight) -> int:
    tile = tile_of(weight) if weight.scales and weight.scales.numel > 1 else None
    return tile[0] if tile else 1


def _decode(weight: Weight, loaded: "Loaded", dtype: "torch.dtype", fast: bool) -> "torch.Tensor":
    import torch

    from layerproof.formats.decoding import scale_values

    tile = tile_of(weight)
    assert weight.data is not None and weight.scales is not None and tile is not None
    (rows, columns), (height, width) = weight.shape, tile
    scales = scale_values(loaded[weight.scales]).reshape(len(weight.row_tiles) or -(-rows // height), -1)
    heights = torch.tensor(weight.row_tiles, device=scales.device) if weight.row_tiles else height
    scales = scales.repeat_interleave(heights, 0)[:rows]
    if width < columns:
        scales = scales.repeat_interleave(width, 1)[:, :columns]
    return (loaded[weight.data].float() * scales).to(dtype)


SPEC = FormatSpec(
    recognise=_recognise,
    decode=_decode,
    defect=lambda weight: None if tile_of(weight) else weight.scales_misfit,
    rows_per_scale=_rows_per_scale,
    algorithms="(MX)?FP8.*",
    config_group={"type": "float", "num_bits": 8},
    nearest_sqnr_db=23,  # three mantissa bits give 31.5 dB, and two give 25.5 dB
)
