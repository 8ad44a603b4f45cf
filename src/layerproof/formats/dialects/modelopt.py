"""NVIDIA's Model Optimizer. It declares its layers in config.json, in hf_quant_config.json, or in both."""

import re
from collections.abc import Mapping
from typing import Any

from layerproof.formats.declaration import (
    BY_ROW,
    BY_TENSOR,
    FORMAT_METHODS,
    PLAIN,
    BadDeclarationError,
    Declaration,
    Scheme,
    config_groups,
    exclusions,
    fp8_tile,
    typed,
)
from layerproof.formats.patterns import NameList
from layerproof.formats.spec import DialectSpec, Suffixes
from layerproof.formats.weight import Dialect, Format

SCALING_ALGORITHMS = ("NVFP4_AWQ", "NVFP4_SVD")  # those whose weights may have a pre_quant_scale
METHODS = "|modelopt.*"  # hf_quant_config.json has no quant_method
FP8_TILES = {"FP8": BY_TENSOR, "FP8_PER_CHANNEL_PER_TOKEN": BY_ROW, "FP8_PB_WO": (128, 128), "MXFP8": (1, 32)}


def algorithm_format(algorithm: str) -> Format:
    """The format of the weights under a quant_algo."""
    declared = (format for format in Format if re.fullmatch(format.spec.algorithms, algorithm, re.DOTALL))
    return next(declared, Format.UNSUPPORTED)


def _read(file: str, table: Mapping[str, Any]) -> Declaration:
    method = typed(table, "quant_method", str).lower()
    is_own = re.fullmatch(METHODS, method, re.DOTALL) is not None
    excluded, groups = exclusions(table), config_groups(table)
    algorithm, experts = (typed(table, key, str).upper() for key in ("quant_algo", "moe_quant_algo"))
    if is_own and "quant_algo" not in table:
        raise BadDeclarationError("It names neither a quant_algo nor another quant_method than ModelOpt's.")
    default = _scheme(algorithm, table) if is_own else PLAIN
    if groups and not any(scheme.static_inputs for _, scheme in groups):  # vLLM then takes it as weight-only
        default = default._replace(static_inputs=False)
    listed = typed(table, "quantized_layers", dict)
    layers = {name: typed(listed, name, dict) for name in listed}
    return Declaration(
        file,
        Dialect.MODELOPT if is_own else None,
        excluded,
        default,
        layers={name: _scheme(typed(layer, "quant_algo", str).upper(), layer) for name, layer in layers.items()},
        experts=_scheme(experts, {}) if experts else None,
        algorithm=algorithm,
        kv_cache=kv_cache(table),
        fp8_tile=None if is_own else fp8_tile(table),
        method=method if method in FORMAT_METHODS else "",
        activation_scheme=typed(table, "activation_scheme", str) if method == "fp8" else "",
        fp8_suffix="weight_scale_inv" if method == "fp8" and fp8_tile(table) else None,
    )


def _unread(table: Mapping[str, Any]) -> str | None:
    if encoding := table.get("weight_scale_encoding"):
        return f"NVFP4 with compressed block scales (weight_scale_encoding {encoding!a})"
    layers = table.get("quantized_layers")
    for each in (table, *(layers.values() if isinstance(layers, dict) else ())):
        match each:
            case {"quant_algo": str(algorithm)} if algorithm_format(algorithm.upper()) is Format.UNSUPPORTED:
                return f"ModelOpt's quant_algo {algorithm!a}"
    return None


def _scheme(algorithm: str, table: Mapping[str, Any]) -> Scheme:
    format = algorithm_format(algorithm)
    size = typed(table, "group_size", int) if format is Format.NVFP4 else 0
    static = algorithm == "FP8" or algorithm.startswith("NVFP4")
    return (
        PLAIN if format is Format.PLAIN else Scheme(format, static, size or None, algorithm, FP8_TILES.get(algorithm))
    )


def kv_cache(table: Mapping[str, Any]) -> str | None:
    match table.get("kv_cache_quant_algo") or table.get("kv_cache_scheme"):
        case str(algorithm):
            return None if algorithm.lower() == "none" else algorithm.upper()
        case {"num_bits": bits}:
            return "FP8" if bits == 8 else "NVFP4"
    return None


SPEC = DialectSpec(
    suffixes=Suffixes("weight", "weight_scale", "weight_scale_2", "input_scale"),
    extra_suffixes={
        "pre_quant_scale": "pre_quant_scale",
        "svdquant_lora_a": "lora_a",
        "svdquant_lora_b": "lora_b",
        "weight_quantizer._svdquant_lora_a": "lora_a",
        "weight_quantizer._svdquant_lora_b": "lora_b",
    },
    methods=METHODS,
    read=_read,
    unread=_unread,
    excludes=NameList.matches_glob,
    engines_follow_it=False,
)
