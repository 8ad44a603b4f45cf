"""Checkpoints under `quant_method: fp8` and under Quark's config, each with the rule that it breaks in vLLM, if any."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import CHECKPOINTS

DOWN_PROJS = [f"model.layers.{layer}.mlp.down_proj" for layer in (0, 1)]
SOURCE = load_file(CHECKPOINTS / "llama-bf16/model.safetensors")
PROJECTIONS = [name.removesuffix(".weight") for name in SOURCE if name.endswith("_proj.weight")]


def _written(base, folder, change):
    shutil.copytree(base, folder, copy_function=shutil.copyfile)
    config, tensors = json.loads((base / "config.json").read_text()), load_file(base / "model.safetensors")
    change(config.setdefault("quantization_config", {}), tensors)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _with_plain_down_projs(tensors):
    for name in [name for name in tensors if "down_proj" in name]:
        del tensors[name]
    tensors |= {f"{name}.weight": SOURCE[f"{name}.weight"] for name in DOWN_PROJS}


def fp8(folder, scaled=(), suffix="input_scale", plain=False, scale="weight_scale", grid=(), **keys):
    def change(table, tensors):
        table |= {"quant_method": "fp8", "activation_scheme": "dynamic"} | keys
        for name in PROJECTIONS:
            step = (values := tensors[f"{name}.weight"].float()).abs().max() / 448
            tensors[f"{name}.weight"] = (values / step).to(torch.float8_e4m3fn)
            tensors[f"{name}.{scale}"] = step.expand(grid).contiguous()
        tensors |= {f"{name}.{suffix}": torch.tensor(0.02) for name in scaled}
        if plain:
            _with_plain_down_projs(tensors)

    return _written(CHECKPOINTS / "llama-bf16", folder, change)


def quark(folder, plain=False, inputs=None, **keys):
    def change(table, tensors):
        table |= keys
        table["global_quant_config"]["input_tensors"][0] |= inputs or {}
        if plain:
            _with_plain_down_projs(tensors)

    return _written(CHECKPOINTS.parent / "exports/llama-quark", folder, change)


CASES = {
    "dynamic": (fp8, {}, None),
    "static": (fp8, {"activation_scheme": "static", "scaled": PROJECTIONS}, None),
    "dynamic with input scales": (fp8, {"scaled": PROJECTIONS}, "stray-tensor"),
    "no activation scheme": (fp8, {"activation_scheme": None}, "engine-refuses"),
    "a tile's name for a tensor's scale": (fp8, {"scale": "weight_scale_inv"}, "stray-tensor"),
    "tiles that are not declared": (fp8, {"grid": (2, 2)}, "format-mismatch"),
    "FP8 excluded": (fp8, {"ignored_layers": DOWN_PROJS[1:]}, "packed-layer-excluded"),
    "plain by its name": (fp8, {"plain": True, "ignored_layers": DOWN_PROJS}, None),
    "plain by a part of its name": (fp8, {"plain": True, "ignored_layers": ["down_proj"]}, "exclusion-misread"),
    "Quark": (quark, {}, None),
    "Quark by name": (quark, {"plain": True, "exclude": ["lm_head", *DOWN_PROJS]}, None),
    "Quark by pattern": (quark, {"plain": True, "exclude": ["lm_head", "re:.*down_proj"]}, None),
    "Quark by glob": (quark, {"plain": True, "exclude": ["lm_head", "*down_proj"]}, "exclusion-misread"),
    "Quark without export": (quark, {"export": None}, "engine-refuses"),
    "Quark's inputs in groups of 32": (quark, {"inputs": {"group_size": 32}}, "engine-refuses"),
}
