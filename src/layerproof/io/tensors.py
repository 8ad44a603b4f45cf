"""A tensor is (file, offset, length). Nothing here reads it."""

import math
from typing import Any, NamedTuple


class Dtype(NamedTuple):
    bits: int
    torch_name: str


# By their safetensors names. Types that torch cannot compute with are read as bytes.
DTYPES = {
    "F4": Dtype(4, "uint8"),
    "F6_E2M3": Dtype(6, "uint8"),
    "F6_E3M2": Dtype(6, "uint8"),
    "BOOL": Dtype(8, "bool"),
    "U8": Dtype(8, "uint8"),
    "I8": Dtype(8, "int8"),
    "F8_E4M3": Dtype(8, "float8_e4m3fn"),
    "F8_E4M3FNUZ": Dtype(8, "float8_e4m3fnuz"),
    "F8_E5M2": Dtype(8, "float8_e5m2"),
    "F8_E5M2FNUZ": Dtype(8, "float8_e5m2fnuz"),
    "F8_E8M0": Dtype(8, "float8_e8m0fnu"),
    "U16": Dtype(16, "uint16"),
    "I16": Dtype(16, "int16"),
    "F16": Dtype(16, "float16"),
    "BF16": Dtype(16, "bfloat16"),
    "U32": Dtype(32, "uint32"),
    "I32": Dtype(32, "int32"),
    "F32": Dtype(32, "float32"),
    "U64": Dtype(64, "uint64"),
    "I64": Dtype(64, "int64"),
    "F64": Dtype(64, "float64"),
    "C64": Dtype(64, "complex64"),
}
WIDE_FLOATS = frozenset({"F16", "BF16", "F32", "F64"})
FP8_FLOATS = frozenset({"F8_E4M3", "F8_E4M3FNUZ", "F8_E5M2", "F8_E5M2FNUZ"})


class StoredTensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    file: str  # an absolute path, or a file's name within a hub repo
    offset: int  # from the start of the file
    length: int

    def __reduce__(self) -> tuple[Any, ...]:
        """A device waits while thousands are pickled for it. Unpickling this runs no Python, unlike the default."""
        return tuple.__new__, (StoredTensor, tuple(self))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def rows(self, start: int, stop: int) -> "StoredTensor":
        """A run along the first dimension, which is again one range of bytes."""
        stop = min(stop, self.shape[0])
        stride = self.length // self.shape[0]
        shape = (stop - start, *self.shape[1:])
        return self._replace(shape=shape, offset=self.offset + start * stride, length=shape[0] * stride)

    def item(self, index: int) -> "StoredTensor":
        return self.rows(index, index + 1)._replace(shape=self.shape[1:])
