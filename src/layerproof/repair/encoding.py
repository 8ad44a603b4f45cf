"""Edits that store a source's rows as a weight: plain, in NVFP4 or in FP8. Large tensors are made lazily."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from layerproof.formats.fp8 import tile_of
from layerproof.formats.matrices import Rows
from layerproof.formats.nvfp4.codec import encode
from layerproof.formats.nvfp4.format import TILE_ROWS
from layerproof.formats.nvfp4.swizzle import swizzle
from layerproof.formats.weight import Format, Weight
from layerproof.io.tensors import DTYPES, WIDE_FLOATS, StoredTensor
from layerproof.repair.copy.content import Content
from layerproof.repair.copy.draft import Draft
from layerproof.repair.copy.edits import CannotMendError, Edits
from layerproof.repair.values import amax_of, reduced, values_of


def torch_dtype(tensor: StoredTensor) -> torch.dtype:
    return getattr(torch, DTYPES[tensor.dtype].torch_name)


def as_plain(draft: Draft, matrix: Weight, rows: tuple[Rows, ...]) -> Edits:
    """The source's own bytes wherever they will do."""
    tensor, theirs = matrix.data, rows[0].weight
    assert tensor is not None and theirs.data is not None
    if tensor.dtype in WIDE_FLOATS:
        amax_of(draft, rows)
    is_whole = len(rows) == 1 and len(rows[0].keep) == theirs.shape[0] and theirs.shuffle is None
    is_alike = (theirs.format, theirs.data.dtype, theirs.transposed) == (Format.PLAIN, tensor.dtype, matrix.transposed)
    if is_whole and is_alike:
        return Edits(tensors={tensor: draft.content_of(theirs.data)})
    if matrix.transposed or tensor.dtype not in WIDE_FLOATS:
        raise CannotMendError("The source stores it in another way, from which layerproof does not convert.")
    return Edits(tensors={tensor: _lazy(draft, tensor, matrix, rows, lambda values, _: values.to(torch_dtype(tensor)))})


def as_nvfp4(draft: Draft, matrix: Weight, rows: tuple[Rows, ...], global_scale: torch.Tensor) -> Edits:
    """`global_scale` is as the dialect stores it."""
    require_ordinary(matrix)
    assert matrix.data and matrix.scales and matrix.global_scale
    multiplier = matrix.multiplier(float(global_scale))

    def codes(values: torch.Tensor, _: int) -> torch.Tensor:
        return encode(values, multiplier).codes

    def scales(values: torch.Tensor, _: int) -> torch.Tensor:
        found = encode(values, multiplier).scales
        return swizzle(found) if matrix.swizzled else found

    tensors = {
        matrix.global_scale: Content.of(global_scale),
        matrix.data: _lazy(draft, matrix.data, matrix, rows, codes),
    }
    return Edits(tensors=tensors | {matrix.scales: _lazy(draft, matrix.scales, matrix, rows, scales)})


def as_fp8(draft: Draft, matrix: Weight, rows: tuple[Rows, ...]) -> Edits:
    data, stored, tile = matrix.data, matrix.scales, tile_of(matrix)
    assert data and stored and tile
    if stored.dtype not in WIDE_FLOATS:
        raise CannotMendError("layerproof does not quantise to MXFP8.")
    amax_of(draft, rows)
    (height, width), largest = tile, torch.finfo(torch_dtype(data)).max
    by_row = reduced(draft, rows, lambda values: _tile_maxima(values.abs(), width))
    tiles = by_row.split(list(matrix.row_tiles) or height)
    amax = torch.stack([each.amax(0) for each in tiles])
    tile_of_row = torch.repeat_interleave(torch.tensor([len(each) for each in tiles]))
    scales = (amax / largest).to(torch_dtype(stored))
    scales = scales.masked_fill(scales == 0, 1)

    def codes(values: torch.Tensor, start: int) -> torch.Tensor:
        of_rows = scales.float()[tile_of_row[start : start + len(values)]]
        scaled = values / of_rows.repeat_interleave(width, 1)[:, : values.shape[1]]
        return scaled.clamp(-largest, largest).to(torch_dtype(data))

    return Edits(tensors={stored: Content.of(scales), data: _lazy(draft, data, matrix, rows, codes)})


def require_ordinary(matrix: Weight) -> None:
    """One matrix, stored row by row, with a global scale of its own."""
    scale = matrix.global_scale
    is_shared = scale is not None and matrix.name.endswith("]") and scale.shape == (1,)
    if scale is None or is_shared or matrix.global_divisor or matrix.transposed or matrix.lora_a:
        raise CannotMendError("layerproof does not write NVFP4 in this checkpoint's layout.")


def _lazy(
    draft: Draft,
    tensor: StoredTensor,
    matrix: Weight,
    rows: tuple[Rows, ...],
    make: Callable[[torch.Tensor, int], torch.Tensor],
) -> Content:
    is_padded = matrix.swizzled and tensor == matrix.scales  # to whole tiles, each of which is one of its rows
    shape = (tensor.shape[0] * TILE_ROWS, matrix.shape[1]) if is_padded else matrix.shape
    return Content.lazy(tensor.length, shape, lambda start, stop: make(values_of(draft, rows, start, stop), start))


def _tile_maxima(magnitudes: torch.Tensor, width: int) -> torch.Tensor:
    return F.pad(magnitudes, (0, -magnitudes.shape[1] % width)).unflatten(1, (-1, width)).amax(-1)
