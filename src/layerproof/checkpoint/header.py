"""The safetensors header, read without torch and without trusting it."""

import json
import math
from dataclasses import dataclass
from typing import Any

from layerproof.checkpoint.files import Files
from layerproof.checkpoint.tensors import DTYPES, StoredTensor

LENGTH_BYTES = 8
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


class BadHeaderError(ValueError):
    """The message reads on from the file's name."""


@dataclass(frozen=True)
class Header:
    tensors: list[StoredTensor]  # in file order
    metadata: dict[str, Any]
    data_start: int


def read_header(files: Files, name: str) -> Header:
    size = files.sizes[name]
    if size < LENGTH_BYTES:
        raise BadHeaderError(f"is only {size} bytes long")
    length = int.from_bytes(files.read(name, 0, LENGTH_BYTES), "little")
    if length > MAX_HEADER_BYTES:
        raise BadHeaderError(f"claims a header of {length:,} bytes, over the limit of {MAX_HEADER_BYTES:,}")
    if LENGTH_BYTES + length > size:
        raise BadHeaderError(f"ends inside its header, at byte {size:,} of {LENGTH_BYTES + length:,}")
    try:
        entries = json.loads(files.read(name, LENGTH_BYTES, length).decode())
    except (ValueError, RecursionError) as error:
        raise BadHeaderError(f"has a header that is not JSON ({error})") from None
    if not isinstance(entries, dict):
        raise BadHeaderError("has a header that is not a JSON object")
    metadata = entries.pop("__metadata__", None)
    address, data_start = files.address(name), LENGTH_BYTES + length
    tensors = [_tensor(key, entry, address, data_start) for key, entry in entries.items()]
    tensors.sort(key=lambda tensor: (tensor.offset, tensor.length))
    return Header(tensors, metadata if isinstance(metadata, dict) else {}, data_start)


def _tensor(name: str, entry: Any, file: str, data_start: int) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [begin, end]} if all(
            type(number) is int and number >= 0 for number in (*shape, begin, end)
        ):
            if dtype not in DTYPES:
                raise BadHeaderError(f"gives {name} the unknown dtype {dtype}")
            if math.prod(shape) * DTYPES[dtype].bits != (end - begin) * 8:
                raise BadHeaderError(f"gives {name} {end - begin:,} bytes, which is not the size of {dtype} {shape}")
            return StoredTensor(name, dtype, tuple(shape), file, data_start + begin, end - begin)
    raise BadHeaderError(f"has a malformed entry for {name}")
