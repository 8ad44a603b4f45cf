"""compressed-tensors, which llmcompressor writes."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from layerproof.formats.declaration import (
    PLAIN,
    Declaration,
    Rotation,
    Scheme,
    config_groups,
    exclusions,
    names_in,
    typed,
)
from layerproof.formats.nvfp4.format import BLOCK
from layerproof.formats.patterns import NameList
from layerproof.formats.spec import DialectSpec, Suffixes
from layerproof.formats.weight import Dialect, Format

INTEGER_FORMATS = ("pack-quantized", "int-quantized", "marlin-24")
UNREAD_FORMATS = ("mxfp6-pack-quantized", "lut-b")  # MXFP6's tensors have the names and dtypes of MXFP4's
RUN_TIME_LOCATIONS = ("input", "output", "k_cache", "q_attn")  # a rotation anywhere else is folded into the weights
NVFP4_PACKED = "nvfp4-pack-quantized"
# By a group's own `format` transformers unpacks these.
PACKED_AS = {Format.NVFP4: NVFP4_PACKED, Format.MXFP4: "mxfp4-pack-quantized"}
# Engines have a scheme for FP8 only under one of these: the group's `format`, or else the whole config's.
FP8_FORMATS = ("float-quantized", "naive-quantized", "int-quantized", NVFP4_PACKED)
# Engines have a scheme for NVFP4 only if its weights, and its inputs if they are quantised, have all of these.
NVFP4_ARGUMENTS = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": BLOCK, "symmetric": True}


def _read(file: str, table: Mapping[str, Any]) -> Declaration:
    excluded, groups = exclusions(table), _groups(table)
    # A name wins over a class. The files do not say which layers are of a family's own classes.
    classes = {entry: scheme for targets, scheme in groups for entry in targets.entries if entry[:1].isupper()}
    others = None if classes.keys() - {"Embedding"} else PLAIN
    return Declaration(
        file,
        Dialect.COMPRESSED_TENSORS,
        excluded,
        classes.get("Linear", others),
        groups=groups,
        kv_cache="FP8" if table.get("kv_cache_scheme") else None,  # the only one that engines take from it
        fp8_suffix="weight_scale",
        status=typed(table, "quantization_status", str),
        rotations=list(_rotations(table)),
    )


def _groups(table: Mapping[str, Any]) -> list[tuple[NameList, Scheme]]:
    groups, written = config_groups(table), typed(table, "config_groups", dict).values()
    return [
        (targets, scheme._replace(misfit=next(_misfits(group, scheme.format, table.get("format")), "")))
        for (targets, scheme), group in zip(groups, written, strict=True)
    ]


def _misfits(group: Any, format: Format, shared_format: Any) -> Iterator[str]:
    if format not in (Format.FP8, *PACKED_AS) or not isinstance(group, dict):
        return
    stored_as = group.get("format")
    if format in PACKED_AS and stored_as not in (None, PACKED_AS[format]):
        yield f"the format {json.dumps(stored_as):.60}"
    is_plain_fp8 = format is Format.FP8 and group["weights"].get("strategy") != "group"  # which would be MXFP8
    if is_plain_fp8 and (stored_as or shared_format) not in FP8_FORMATS:
        yield f"the format {json.dumps(stored_as or shared_format):.60}"
    for side in ("weights", "input_activations") if format is Format.NVFP4 else ("weights",):
        given = {"symmetric": True} | group[side] if group.get(side) else NVFP4_ARGUMENTS
        for key in NVFP4_ARGUMENTS if format is Format.NVFP4 else ("symmetric",):
            value = given.get(key)
            if (value.lower() if isinstance(value, str) else value) != NVFP4_ARGUMENTS[key]:
                yield f"{side}.{key} {json.dumps(value):.60}, where {json.dumps(NVFP4_ARGUMENTS[key])} belongs"


def _rotations(table: Mapping[str, Any]) -> Iterator[Rotation]:
    groups = typed(typed(table, "transform_config", dict), "config_groups", dict)
    for name in groups:
        for use in typed(typed(groups, name, dict), "apply", list):
            if isinstance(use, dict) and use.get("location") in RUN_TIME_LOCATIONS:
                lists = {key: [value] if isinstance(value, str) else value for key, value in use.items()}
                yield Rotation(use["location"], *(NameList(names_in(lists, key)) for key in ("targets", "ignore")))


def _unread(table: Mapping[str, Any]) -> str | None:
    for each in (table, *typed(table, "config_groups", dict).values()):
        if isinstance(each, dict) and each.get("format") in UNREAD_FORMATS:
            return f"compressed-tensors {each['format']}"
    return f"compressed-tensors {table['format']} (integer)" if table.get("format") in INTEGER_FORMATS else None


SPEC = DialectSpec(
    suffixes=Suffixes("weight_packed", "weight_scale", "weight_global_scale", "input_global_scale"),
    stores_divisors=True,
    methods="compressed[-_]tensors",
    read=_read,
    unread=_unread,
)
