"""An NVFP4 copy of a small model, rounded to nearest: something for the demo and the self-test to check."""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from layerproof import __version__
from layerproof.checkpoint.description import CONFIG, Checkpoint
from layerproof.checkpoint.selection import companions
from layerproof.engines.engine import FUSED_GROUPS
from layerproof.formats.dialects.compressed_tensors import NVFP4_ARGUMENTS, NVFP4_PACKED
from layerproof.formats.nvfp4.codec import Packed, encode, global_scale_for
from layerproof.formats.nvfp4.format import BLOCK, FULL_RANGE
from layerproof.formats.weight import Dialect, Weight
from layerproof.io.reader import reader_for
from layerproof.models.names import Role, role_of

# A fused group shares one global scale. Each member, and the one that stands for its group.
FUSED_WITH = {leaf: group[0] for group in FUSED_GROUPS for leaf in group}


def write_nvfp4_copy(
    source: Checkpoint, folder: Path, dialect: Dialect = Dialect.MODELOPT, *, input_amax: float | None = None
) -> None:
    """Weights only, unless given the largest activation to expect. The whole model is held in memory."""
    loaded = reader_for(torch.device("cpu")).read(source.tensors.values())
    tensors: dict[str, torch.Tensor] = {}
    groups: dict[Role, dict[str, torch.Tensor]] = defaultdict(dict)
    excluded = {"lm_head"}
    for weight in source.weights.values():
        assert weight.data is not None
        role = role_of(weight.name)
        if _is_projection(weight, role):
            groups[role.sibling(FUSED_WITH.get(role.leaf, role.leaf))][weight.name] = loaded[weight.data]
            continue
        tensors |= {tensor.name: loaded[tensor].clone() for tensor in weight.tensors}
        if len(weight.shape) == 2:
            excluded.add(weight.name)
    for members in groups.values():
        global_scale = global_scale_for(*members.values())
        for name, matrix in members.items():
            stored = _spelled(encode(matrix, global_scale), input_amax, dialect)
            tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in stored.items()}

    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    for name in companions(source.files.sizes):
        (folder / name).write_bytes(source.files.read(name, 0, source.files.sizes[name]))
    for name, content in _configs(source.config, dialect, sorted(excluded), input_amax is not None).items():
        (folder / name).write_text(json.dumps(content, indent=2))


def _is_projection(weight: Weight, role: Role) -> bool:
    return role.stack == "layers" and "_proj" in role.leaf and len(weight.shape) == 2 and weight.shape[1] % BLOCK == 0


def _spelled(weight: Packed, input_amax: float | None, dialect: Dialect) -> dict[str, torch.Tensor]:
    if dialect is Dialect.MODELOPT:
        stored = {"weight": weight.codes, "weight_scale_2": torch.tensor(weight.global_scale)}
        if input_amax is not None:
            stored["input_scale"] = torch.tensor(input_amax / FULL_RANGE)
    else:
        stored = {"weight_packed": weight.codes, "weight_global_scale": torch.tensor([1 / weight.global_scale])}
        if input_amax is not None:
            stored["input_global_scale"] = torch.tensor([FULL_RANGE / input_amax])
    return stored | {"weight_scale": weight.scales}


def _configs(config: Mapping[str, Any], dialect: Dialect, excluded: list[str], w4a4: bool) -> dict[str, Any]:
    """The config files that declare the copy, by name."""
    scheme = {"num_bits": 4, "type": "float", "group_size": BLOCK, "dynamic": False}
    inputs = scheme
    if dialect is Dialect.COMPRESSED_TENSORS:
        scheme = scheme | NVFP4_ARGUMENTS
        inputs = scheme | {"dynamic": "local"}
    group = {"targets": ["Linear"], "weights": scheme, "input_activations": inputs if w4a4 else None}
    declared = {"quant_method": dialect.value, "config_groups": {"group_0": group}, "ignore": excluded}
    if dialect is Dialect.COMPRESSED_TENSORS:
        declared |= {"format": NVFP4_PACKED, "quantization_status": "compressed"}
        return {CONFIG: {**config, "quantization_config": declared}}
    algorithm = {"quant_algo": "NVFP4" if w4a4 else "W4A16_NVFP4", "group_size": BLOCK}
    return {
        CONFIG: {**config, "quantization_config": declared | algorithm},
        "hf_quant_config.json": {
            "producer": {"name": "layerproof", "version": __version__},
            "quantization": algorithm | {"kv_cache_quant_algo": None, "exclude_modules": excluded},
        },
    }
