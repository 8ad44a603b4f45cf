"""How each dialect's config is written. `formats/dialects/` reads them all; one with no row here is never rewritten."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from layerproof.formats.dialects.compressed_tensors import NVFP4_ARGUMENTS, NVFP4_PACKED
from layerproof.formats.nvfp4.format import BLOCK
from layerproof.formats.weight import Dialect

NVFP4 = {"num_bits": 4, "type": "float", "group_size": BLOCK, "dynamic": False}  # a group's weights or inputs
W4A4, W4A16 = "NVFP4", "W4A16_NVFP4"  # ModelOpt's quant_algo


class ConfigWriter(NamedTuple):
    exclusion_key: str  # where the list goes, in a config that has none
    # The entries that exclude a module and all that it holds.
    entries_below: Callable[[str], list[str]] = lambda module: [module, f"{module}.*"]
    targets_by_group: bool = False  # a layer is quantised only if a group of config_groups names it
    # The config of a model that is NVFP4 throughout, less its exclusions. It is told whether there are input scales.
    new_config: Callable[[bool], dict[str, Any]] | None = None


def _modelopt_config(has_inputs: bool) -> dict[str, Any]:
    keys = {"quant_algo": W4A4 if has_inputs else W4A16, "group_size": BLOCK}
    return _one_group(NVFP4, NVFP4 if has_inputs else None) | keys


def _compressed_tensors_config(has_inputs: bool) -> dict[str, Any]:
    scheme = NVFP4 | NVFP4_ARGUMENTS
    keys = {"format": NVFP4_PACKED, "quantization_status": "compressed"}
    return _one_group(scheme, scheme | {"dynamic": "local"} if has_inputs else None) | keys


def _one_group(weights: dict[str, Any], inputs: dict[str, Any] | None) -> dict[str, Any]:
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}}}


WRITERS: dict[Dialect | None, ConfigWriter] = {
    Dialect.MODELOPT: ConfigWriter("ignore", new_config=_modelopt_config),
    Dialect.COMPRESSED_TENSORS: ConfigWriter(
        "ignore",
        entries_below=lambda module: [rf"re:{re.escape(module)}(\..*|$)"],
        targets_by_group=True,
        new_config=_compressed_tensors_config,
    ),
    Dialect.QUARK: ConfigWriter("exclude"),
    Dialect.TORCHAO: ConfigWriter("modules_to_not_convert"),
    None: ConfigWriter("modules_to_not_convert"),  # a config of FP8 or MXFP4
}
