"""What the module of a number format, or of a dialect, provides as its `SPEC`. Importing one must not import torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from layerproof.formats.declaration import Declaration
from layerproof.formats.patterns import NameList
from layerproof.formats.weight import Dialect, Weight
from layerproof.io.tensors import StoredTensor

if TYPE_CHECKING:
    import torch

    from layerproof.io.reader import Loaded

Siblings = Mapping[str, StoredTensor]  # a weight's tensors, by the field of `Weight` that each fills


@dataclass(frozen=True, kw_only=True)
class FormatSpec:
    # The weight that these tensors make, if they are in this format. A damaged weight still has its format.
    recognise: Callable[[str, Siblings], Weight | None]
    # The values of a weight with no defect, in a dtype. The last argument allows a GPU kernel in place of plain torch.
    decode: Callable[[Weight, "Loaded", "torch.dtype", bool], "torch.Tensor"]
    # What else keeps a quantised matrix that has scales from being decoded.
    defect: Callable[[Weight], str | None] = lambda weight: None
    two_to_a_byte: bool = False
    rows_per_scale: Callable[[Weight], int] = lambda weight: 1

    algorithms: str = "(?!)"  # a regular expression for the values of ModelOpt's quant_algo that declare it
    config_group: Mapping[str, Any] = field(default_factory=dict)  # the keys that declare it in a group's `weights`

    # Limits on the distance from the source, where they differ from NVFP4's.
    nearest_sqnr_db: float | None = None  # the least for a weight that was rounded to nearest
    loosest_sqnr_db: float = float("inf")  # no more than this is asked, of a weight or of one made from it
    least_gain_tolerance: float = 0.0  # and its gain may be this far from 1


class Suffixes(NamedTuple):
    """How the names of an NVFP4 weight's tensors end."""

    data: str  # empty where the codes have the weight's own name
    scales: str
    global_scale: str
    input_scale: str  # empty where there is none


@dataclass(frozen=True, kw_only=True)
class DialectSpec:
    # Its tensors.
    suffixes: Suffixes
    extra_suffixes: Mapping[str, str] = field(default_factory=dict)  # other siblings, with their fields of `Weight`
    parameters: tuple[str, ...] = ()  # if any: it spells only parameters of these names, and no module's weight
    joint: str = "."  # between a weight's name and a suffix
    stores_divisors: bool = False  # its global scales divide
    input_divisor: float = 1.0  # what a loader divides the stored input scale by
    needs_global_scale: bool = True  # or else the config says whether there is one
    shares_fused_scales: bool = True  # its quantiser gives a fused group one global scale
    # The shape of a matrix's block scales when they are swizzled, from its own. It must differ from the plain one.
    swizzled_shape: Callable[[int, int], tuple[int, int]] | None = None
    # How the headers' metadata contradicts a quantised weight, reading on from the weight's name.
    metadata_fault: Callable[[Weight, Mapping[str, str]], str | None] | None = None

    # Its config. One that has none of its own leaves these out.
    methods: str = "(?!)"  # a regular expression for the values of quant_method that declare it
    read: Callable[[str, Mapping[str, Any]], Declaration] | None = None  # from a file's name and its quantisation table
    unread: Callable[[Mapping[str, Any]], str | None] = lambda table: None  # names a format that layerproof cannot read
    # Whether a list names a layer, as the quantiser means it.
    excludes: Callable[[NameList, Sequence[str]], bool] = NameList.matches_regex
    engines_follow_it: bool = True  # or else each engine has its own reading of that list
    declared_as: Dialect | None = None  # whose config it borrows. With neither, its loader needs none.

    @cached_property
    def divisor_suffix(self) -> str | None:
        return next((suffix for suffix, field in self.extra_suffixes.items() if field == "global_divisor"), None)

    @property
    def needs_config(self) -> bool:
        return self.read is not None or self.declared_as is not None
