"""A weight is a tensor with the siblings that decode it. Its format and dialect follow from them, not the config."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from functools import cache, cached_property
from importlib import import_module
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from layerproof.io.tensors import StoredTensor

if TYPE_CHECKING:
    from layerproof.formats.spec import DialectSpec, FormatSpec


class Format(StrEnum):
    """A number format. Each has a module of its name in `formats/`. A weight gets the first that recognises it."""

    NVFP4 = "nvfp4"
    MXFP4 = "mxfp4"
    FP8 = "fp8"
    PLAIN = "plain"
    UNSUPPORTED = "unsupported"

    @cached_property
    def spec(self) -> "FormatSpec":
        return import_module(f"layerproof.formats.{self.name.lower()}").SPEC


class Dialect(StrEnum):
    """A quantiser's way of naming and declaring NVFP4 weights. Each has a module of its name in `formats/dialects/`.

    Of those whose names fit a weight equally well, it gets the one that the config declares, or else the first.
    """

    MODELOPT = "modelopt"
    COMPRESSED_TENSORS = "compressed-tensors"
    QUARK = "quark"
    TORCHAO = "torchao"
    AUTO_ROUND = "auto-round"
    INKLING = "inkling"
    INKLING_LOOP = "inkling-loop"

    @cached_property
    def spec(self) -> "DialectSpec":
        return import_module(f"layerproof.formats.dialects.{self.name.lower()}").SPEC


class RowShuffle(NamedTuple):
    """A permutation of rows: each run of `outer * inner` is viewed as [outer, inner] and transposed."""

    outer: int
    inner: int


@dataclass(frozen=True, slots=True)
class Weight:
    name: str  # the module's, or the tensor's own for a bias, a KV-cache scale and the like
    format: Format
    dialect: Dialect | None = None
    data: StoredTensor | None = None  # the codes or the values
    scales: StoredTensor | None = None  # per block; for FP8 also per row or per tensor
    global_scale: StoredTensor | None = None
    input_scale: StoredTensor | None = None
    pre_quant_scale: StoredTensor | None = None  # AWQ: [K], multiplies the input
    lora_a: StoredTensor | None = None  # SVDQuant: [r, K]; the codes hold what is left of the weight after B @ A
    lora_b: StoredTensor | None = None  # [N, r]
    global_divisor: StoredTensor | None = None  # where the global scale is stored as a quotient
    shape_record: StoredTensor | None = None  # the shape before packing, which no loader reads
    transposed: bool = False  # packed along the second last dimension, as Llama-4's and GPT-OSS's experts are
    swizzled: bool = False  # its block scales are in the tensor cores' order: [rows of tiles, bytes]
    shuffle: RowShuffle | None = None  # applied when it is decoded, for a reader that orders its rows otherwise
    row_tiles: tuple[int, ...] = ()  # FP8: the rows under each row of scales, if they are not in even tiles
    # Decoded: [N, K], or [experts, N, K] for a stack. Empty without data.
    shape: tuple[int, ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        shape = self.data.shape if self.data else ()
        if self.transposed and len(shape) > 1:
            shape = (*shape[:-2], shape[-1], shape[-2])
        if self.data and shape and self.format.spec.two_to_a_byte and self.data.dtype != "F4":
            shape = (*shape[:-1], shape[-1] * 2)
        object.__setattr__(self, "shape", shape)

    @classmethod
    def of(cls, name: str, format: Format, siblings: Mapping[str, Any], **others: Any) -> "Weight":
        return cls(name, format, **siblings, **others)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles several times faster than a frozen dataclass does by default."""
        return Weight, _values(self)

    @property
    def tensors(self) -> list[StoredTensor]:
        parts = (self.data, self.scales, self.global_scale, self.input_scale, self.pre_quant_scale)
        rare = (self.lora_a, self.lora_b, self.global_divisor, self.shape_record)
        return [tensor for tensor in parts + rare if tensor is not None]

    @property
    def is_stack(self) -> bool:
        return len(self.shape) == 3 and (self.format is not Format.PLAIN or "experts" in self.name)

    @property
    def is_awq_factors(self) -> bool:
        """Another weight's `pre_quant_scale`, taken by itself."""
        return self.name.endswith("pre_quant_scale")

    @property
    def defect(self) -> str | None:
        """Why it cannot be decoded, reading on from its name; None if it can."""
        if self.format is Format.UNSUPPORTED:
            return "is in a format that layerproof does not read"
        if self.data is None:
            return "has scales but no weight"
        if self.format is Format.PLAIN:
            return None
        if self.scales is None:
            return "has no scales"
        if len(self.shape) not in (2, 3) or 0 in self.shape:
            return f"is quantised but has the shape {list(self.data.shape)}"
        rows, columns = self.shape[-2:]
        if self.pre_quant_scale is not None and self.pre_quant_scale.shape[-1:] != (columns,):
            return f"has a pre_quant_scale of {list(self.pre_quant_scale.shape)} for {columns} inputs"
        if self.lora_a is not None or self.lora_b is not None:
            a, b = (() if factor is None else factor.shape for factor in (self.lora_a, self.lora_b))
            if len(a) != 2 or (a[1], b) != (columns, (rows, a[0])):
                return f"has low-rank factors of {list(b)} and {list(a)} for a weight of {list(self.shape)}"
        return self.format.spec.defect(self)

    @property
    def scales_misfit(self) -> str:
        """The defect of a weight whose scales have the wrong shape or dtype."""
        assert self.scales is not None
        return f"has scales of {self.scales.dtype} {list(self.scales.shape)} for a weight of {list(self.shape)}"

    def has_a_scale_for_every(self, block: int) -> bool:
        """Whether its scales have the shape that blocks of this many inputs give."""
        assert self.scales is not None
        *stack, rows, columns = self.shape
        grid = (columns // block, rows) if self.transposed else (rows, columns // block)
        return columns % block == 0 and self.scales.shape == (*stack, *grid)

    def multiplier(self, stored: float, divisor: float = 1.0) -> float:
        """A stored global scale, with the value of any `global_divisor`, as the number to multiply by."""
        if self.dialect is not None and self.dialect.spec.stores_divisors:
            stored, divisor = divisor, stored
        return stored / divisor if divisor else math.inf

    def input_multiplier(self, stored: float) -> float:
        """A stored input scale as the number to multiply by."""
        return self.multiplier(stored, self.dialect.spec.input_divisor if self.dialect else 1.0)

    def unstacked(self) -> list["Weight"]:
        """Each expert of a valid stack as a matrix named `name[expert]`; any other weight as it is."""
        if not self.is_stack or self.defect:
            return [self]
        return [self.expert(index) for index in range(self.shape[0])]

    def expert(self, index: int) -> "Weight":
        def pick(tensor: StoredTensor | None) -> StoredTensor | None:
            return tensor.item(index) if tensor is not None and tensor.shape[:1] == self.shape[:1] else tensor

        shared_by_all = self.pre_quant_scale is None or len(self.pre_quant_scale.shape) == 1
        return replace(
            self,
            name=f"{self.name}[{index}]",
            data=pick(self.data),
            scales=pick(self.scales),
            global_scale=pick(self.global_scale),
            input_scale=pick(self.input_scale),
            global_divisor=pick(self.global_divisor),
            shape_record=None,
            pre_quant_scale=self.pre_quant_scale if shared_by_all else pick(self.pre_quant_scale),
        )


@cache
def weight_endings() -> tuple[str, ...]:
    """How the name of a weight's own tensor ends. A stack of experts has no ".weight"."""
    specs = [dialect.spec for dialect in Dialect]
    named = (ending for spec in specs for ending in spec.parameters or [f".{spec.suffixes.data}"])
    return tuple(dict.fromkeys((*named, "_proj", "_proj_blocks")))


def holds_nibbles(tensor: StoredTensor) -> bool:
    """Whether it could be a weight's 4-bit codes."""
    return tensor.dtype in ("U8", "I8", "F4") and tensor.name.endswith(weight_endings())


_values = attrgetter(*(each.name for each in fields(Weight) if each.init))
