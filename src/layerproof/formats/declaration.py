"""What a quantisation config says about the layers, and the keys that several dialects share."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from layerproof.formats.patterns import NameList, parents_of
from layerproof.formats.weight import Dialect, Format

EXCLUSION_KEYS = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers")
# Values of quant_method that name a number format and no dialect. With NVFP4 experts they gain ModelOpt's keys.
FORMAT_METHODS = {"fp8": Format.FP8, "fbgemm_fp8": Format.FP8, "mxfp8": Format.FP8, "mxfp4": Format.MXFP4}


class BadDeclarationError(ValueError):
    """The message is a sentence about one key."""


class Scheme(NamedTuple):
    format: Format
    static_inputs: bool = False  # its inputs are quantised with a stored scale
    group_size: int | None = None
    algorithm: str = ""  # ModelOpt's quant_algo
    tile: tuple[int, int] | None = None  # the rows and columns under one FP8 scale
    global_scale: bool = True  # False if NVFP4 weights are declared to have none
    dynamic_inputs: bool = False  # its inputs are quantised with a scale that is measured at run time
    misfit: str = ""  # a key whose value loaders do not take with this format, as "weights.symmetric false"


PLAIN = Scheme(Format.PLAIN)
NO_NAMES = NameList(())
BY_ROW, BY_TENSOR = (1, sys.maxsize), (sys.maxsize, sys.maxsize)  # as tiles


class Rotation(NamedTuple):
    """One that the engine must apply to activations, as it could not be folded into the weights."""

    location: str
    targets: NameList
    ignored: NameList


@dataclass(frozen=True)
class Declaration:
    file: str
    dialect: Dialect | None  # None for an FP8 or MXFP4 config, which speaks only of its NVFP4 experts, if any
    excluded: NameList
    default: Scheme | None = PLAIN  # of a linear layer that nothing else names; None if that depends on its class
    layers: dict[str, Scheme] = field(default_factory=dict)  # ModelOpt: by a layer's name or its parent's
    groups: Sequence[tuple[NameList, Scheme | None]] = ()  # the first that names a layer counts; None does not say
    experts: Scheme | None = None  # moe_quant_algo
    algorithm: str = ""
    kv_cache: str | None = None
    fp8_tile: tuple[int, int] | None = None  # weight_block_size
    method: str = ""  # quant_method, if it names a number format
    activation_scheme: str = ""  # under that method: "static" if FP8 inputs have stored scales, else "dynamic"
    fp8_suffix: str | None = None  # which of weight_scale and weight_scale_inv its loaders look for, if only one
    status: str | None = None  # compressed-tensors' quantization_status
    rotations: Sequence[Rotation] = ()
    lists: Mapping[str, NameList] = field(default_factory=dict)  # the parts of `excluded`, by the keys that are there
    is_nested: bool = False  # under the key `quantization`, as in hf_quant_config.json

    @property
    def method_format(self) -> Format | None:
        return FORMAT_METHODS.get(self.method)

    @property
    def is_fp8_by_tensor(self) -> bool:
        return self.method == "fp8" and self.fp8_tile is None

    def list_under(self, keys: Sequence[str]) -> NameList:
        """An engine reads one exclusion list only: that of the first of its keys which is there."""
        return next((self.lists[key] for key in keys if key in self.lists), NO_NAMES)

    @cached_property
    def first_below(self) -> dict[str, Scheme]:
        """For each module that holds any of `layers`, the scheme of the first."""
        return {parent: scheme for name, scheme in reversed(self.layers.items()) for parent in parents_of(name)}

    @property
    def unread_scheme(self) -> Scheme | None:
        """The first of its schemes that is in a format which layerproof does not read."""
        schemes = (self.default, *(scheme for _, scheme in self.groups))
        return next((scheme for scheme in schemes if scheme and scheme.format is Format.UNSUPPORTED), None)

    def tile_of(self, scheme: Scheme) -> tuple[int, int] | None:
        """Of an FP8 layer that has this scheme. A config that only names FP8 gives its layers none of their own."""
        return self.fp8_tile if scheme.format is Format.PLAIN else scheme.tile

    def scheme_of(self, names: Sequence[str], *, is_expert: bool) -> Scheme | None:
        """Of the linear layer with these spellings, were it not excluded."""
        for name in names if self.layers else ():
            while name:
                if name in self.layers:
                    return self.layers[name]
                name = name.rpartition(".")[0]
        for targets, scheme in self.groups:
            if targets.matches_regex(names):
                return scheme
        return self.experts if is_expert and self.experts and not self.layers else self.default


def exclusions(table: Mapping[str, Any]) -> NameList:
    return NameList(entry for key in EXCLUSION_KEYS for entry in names_in(table, key))


def config_groups(table: Mapping[str, Any]) -> list[tuple[NameList, Scheme]]:
    """Each group's targets and scheme. The key is compressed-tensors', and ModelOpt writes it too."""
    return [_group(name, group) for name, group in typed(table, "config_groups", dict).items()]


def _group(name: str, group: Any) -> tuple[NameList, Scheme]:
    formats = [format for format in Format if format.spec.config_group]
    if not isinstance(group, dict):  # the name of a preset, with its targets
        format = next((format for format in formats if name.startswith(format.name)), Format.UNSUPPORTED)
        return NameList(names_in({name: group}, name)), Scheme(format, static_inputs=name in ("NVFP4", "FP8"))
    weights, inputs = typed(group, "weights", dict), typed(group, "input_activations", dict)
    size = typed(weights, "group_size", int) or None
    fitting = (format for format in formats if format.spec.config_group.items() <= weights.items())
    otherwise = Format.UNSUPPORTED if weights else Format.PLAIN
    format = max(fitting, key=lambda format: len(format.spec.config_group), default=otherwise)
    static = bool(inputs) and inputs.get("dynamic") is not True  # "local" still has a stored global scale
    scheme = Scheme(format, static, size, tile=fp8_tile(weights), dynamic_inputs=bool(inputs) and not static)
    return NameList(names_in(group, "targets")), scheme


def fp8_tile(table: Mapping[str, Any]) -> tuple[int, int] | None:
    if table.get("strategy") in ("channel", "tensor"):
        return BY_ROW if table["strategy"] == "channel" else BY_TENSOR
    match table.get("weight_block_size") or table.get("block_structure"):
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return rows, columns
    return None


def typed(table: Mapping[str, Any], key: str, kind: type) -> Any:
    """The value of a key, which must be of this kind. Absent and null are read as empty."""
    value = table.get(key)
    if not isinstance(value, kind | None):
        raise BadDeclarationError(f"Its {key} is {value!a:.60}, where a {kind.__name__} belongs.")
    return kind() if value is None else value


def names_in(table: Mapping[str, Any], key: str) -> list[str]:
    names: list[str] = typed(table, key, list)
    if not all(isinstance(name, str) for name in names):
        raise BadDeclarationError(f"Its {key} is not a list of names.")
    return names
