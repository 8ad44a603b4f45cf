"""Finds a checkpoint's quantisation config, and has the right dialect read it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from layerproof.formats.declaration import EXCLUSION_KEYS, FORMAT_METHODS, Declaration, typed
from layerproof.formats.patterns import NameList
from layerproof.formats.weight import Dialect, Weight


def nested_text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's table in a multimodal config; empty if there is none."""
    tables = (config.get(key) for key in ("text_config", "llm_config", "language_config", "transformer_layer_config"))
    return next((table for table in tables if isinstance(table, dict)), {})


def quantization_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """That table of config.json, wherever vLLM would find it; empty if there is none."""
    nested = nested_text_config(config).get("quantization_config")
    tables = (config.get("quantization_config"), nested, config.get("compression_config"))
    return next((table for table in tables if table and isinstance(table, dict)), {})


def dialect_of(method: str) -> Dialect | None:
    """The dialect that a quant_method declares."""
    return next((dialect for dialect in Dialect if re.fullmatch(dialect.spec.methods, method, re.DOTALL)), None)


def has_reader(table: Mapping[str, Any]) -> bool:
    """False for a config such as GPTQ's, whose keys no dialect reads."""
    method = table.get("quant_method")
    return not isinstance(method, str) or method.lower() in FORMAT_METHODS or dialect_of(method.lower()) is not None


def read_declaration(file: str, table: Mapping[str, Any]) -> Declaration:
    """`table` is config.json's quantization_config, or all of hf_quant_config.json."""
    nested = typed(table, "quantization", dict)
    table = nested or table
    # An FP8 or MXFP4 model whose experts are NVFP4 keeps its own quant_method, and gains ModelOpt's keys.
    dialect = dialect_of(typed(table, "quant_method", str).lower()) or Dialect.MODELOPT
    assert dialect.spec.read is not None
    declaration = dialect.spec.read(file, table)
    if dialect not in (Dialect.MODELOPT, Dialect.COMPRESSED_TENSORS):
        return declaration
    keys = [key for key in EXCLUSION_KEYS if key in table]
    lists = {key: NameList(table[key] or ()) if keys[1:] else declaration.excluded for key in keys}
    return replace(declaration, lists=lists, is_nested=bool(nested))


def adopt_declared_dialect(weights: dict[str, Weight], config: Mapping[str, Any]) -> None:
    """Dialects that name their global scales alike are told apart by the config."""
    method = quantization_config(config).get("quant_method")
    if not method or (declared := dialect_of(str(method).lower())) is None:
        return
    suffix = declared.spec.suffixes.global_scale
    alike = {each for each in Dialect if each is not declared and each.spec.suffixes.global_scale == suffix}
    for name, weight in weights.items():
        if weight.dialect in alike:
            weights[name] = replace(weight, dialect=declared)
