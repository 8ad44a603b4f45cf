"""compressed-tensors, which llmcompressor writes."""

from collections.abc import Iterator, Mapping
from typing import Any

from layerproof.formats.declaration import PLAIN, Declaration, Rotation, config_groups, exclusions, names_in, typed
from layerproof.formats.patterns import NameList
from layerproof.formats.spec import DialectSpec, Suffixes
from layerproof.formats.weight import Dialect

INTEGER_FORMATS = ("pack-quantized", "int-quantized", "marlin-24")
RUN_TIME_LOCATIONS = ("input", "output", "k_cache", "q_attn")  # a rotation anywhere else is folded into the weights


def _read(file: str, table: Mapping[str, Any]) -> Declaration:
    excluded, groups = exclusions(table), config_groups(table)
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


def _rotations(table: Mapping[str, Any]) -> Iterator[Rotation]:
    groups = typed(typed(table, "transform_config", dict), "config_groups", dict)
    for name in groups:
        for use in typed(typed(groups, name, dict), "apply", list):
            if isinstance(use, dict) and use.get("location") in RUN_TIME_LOCATIONS:
                lists = {key: [value] if isinstance(value, str) else value for key, value in use.items()}
                yield Rotation(use["location"], *(NameList(names_in(lists, key)) for key in ("targets", "ignore")))


def _unread(table: Mapping[str, Any]) -> str | None:
    return f"compressed-tensors {table['format']} (integer)" if table.get("format") in INTEGER_FORMATS else None


SPEC = DialectSpec(
    suffixes=Suffixes("weight_packed", "weight_scale", "weight_global_scale", "input_global_scale"),
    stores_divisors=True,
    methods="compressed[-_]tensors",
    read=_read,
    unread=_unread,
)
