"""AMD Quark. Its tensors are named as ModelOpt's are, but for the input scale."""

import fnmatch
from collections.abc import Mapping
from typing import Any

from layerproof.formats.declaration import BY_ROW, PLAIN, Declaration, Scheme, names_in, typed
from layerproof.formats.patterns import NameList
from layerproof.formats.spec import DialectSpec, Suffixes
from layerproof.formats.weight import Dialect, Format


def _read(file: str, table: Mapping[str, Any]) -> Declaration:
    by_name, by_class = (typed(table, key, dict) for key in ("layer_quant_config", "layer_type_quant_config"))
    groups = [(NameList([f"re:{fnmatch.translate(glob)}"]), _scheme(typed(by_name, glob, dict))) for glob in by_name]
    default = _scheme(typed(by_class, "Linear", dict) or typed(table, "global_quant_config", dict))
    kv_cache = "FP8" if typed(table, "export", dict).get("kv_cache_group") else None  # the only one that engines take
    excluded = NameList(names_in(table, "exclude"))
    return Declaration(file, Dialect.QUARK, excluded, default, groups=groups, kv_cache=kv_cache)


def _scheme(layer: Mapping[str, Any]) -> Scheme:
    weights, inputs = _steps(layer, "weight"), _steps(layer, "input_tensors")
    static = any(step.get("is_dynamic") is False for step in inputs)
    match weights:
        case []:
            return PLAIN
        case [{"dtype": "fp4"} as codes, {"dtype": "fp8_e4m3"}]:
            size = typed(codes, "group_size", int) or None
            return Scheme(Format.NVFP4, static, size, dynamic_inputs=len(inputs) == 2 and not static)
        case [{"dtype": "fp4", "scale_format": "e8m0"}]:
            return Scheme(Format.MXFP4)
        case [{"dtype": "fp8_e4m3" | "fp8_e5m2"} as values]:
            return Scheme(Format.FP8, static, tile=BY_ROW if values.get("qscheme") == "per_channel" else None)
    return Scheme(Format.UNSUPPORTED, algorithm=" then ".join(str(step.get("dtype")) for step in weights))


def _steps(layer: Mapping[str, Any], key: str) -> list[dict[str, Any]]:
    """A tensor is quantised in one step, or in two, of which the second quantises the scales of the first."""
    steps = [layer[key]] if isinstance(layer.get(key), dict) else typed(layer, key, list)
    return [typed({key: step}, key, dict) for step in steps]


def _unread(table: Mapping[str, Any]) -> str | None:
    unread = _read("", table).unread_scheme
    return unread and f"AMD Quark with weights in {unread.algorithm!a}" + " (integer)" * ("int" in unread.algorithm)


SPEC = DialectSpec(
    suffixes=Suffixes("weight", "weight_scale", "weight_scale_2", "input_scale_2"),
    methods="quark",
    read=_read,
    unread=_unread,
    excludes=lambda listed, names: listed.matches_regex(names) or listed.matches_glob(names),
)
