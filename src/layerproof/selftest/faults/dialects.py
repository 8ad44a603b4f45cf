"""Faults of one dialect or number format. Each first rewrites a healthy model in it."""

import json

import torch

from layerproof.checkpoint.description import CONFIG
from layerproof.formats.nvfp4.format import BLOCK, MAX_SCALE
from layerproof.formats.nvfp4.swizzle import swizzle
from layerproof.formats.weight import Dialect, Format
from layerproof.selftest.fault import fault
from layerproof.selftest.faults.completeness import to_fp8
from layerproof.selftest.fixture import Fixture


@fault("missing-input-scale")
def quarks_input_scale_absent(fixture: Fixture) -> str:
    in_quark(fixture)
    del fixture.tensors[f"{fixture.site()}.{fixture.input_scale}"]
    return fixture.site()


@fault("sibling-mismatch")
def modelopts_input_scale_under_quarks_config(fixture: Fixture) -> str:
    in_quark(fixture)
    name = fixture.site()
    fixture.tensors[f"{name}.input_scale"] = fixture.tensors.pop(f"{name}.{fixture.input_scale}")
    return name


@fault("sibling-mismatch")
def torchaos_swizzled_scales_flagged_as_plain(fixture: Fixture) -> str:
    in_torchao(fixture)
    key = f"{fixture.site()}.weight"
    fixture.metadata[key] = fixture.metadata[key].replace('"is_swizzled_scales": true', '"is_swizzled_scales": false')
    return fixture.site()


@fault("sibling-mismatch")
def torchaos_metadata_lost(fixture: Fixture) -> str:
    in_torchao(fixture)
    fixture.metadata = {"format": "pt"}
    return "model.layers.0"


@fault("packed-layer-excluded")
def packed_layer_that_auto_round_keeps_in_16_bits(fixture: Fixture) -> str:
    in_auto_round(fixture)
    fixture.declarations[0]["extra_config"][fixture.site()] = {"bits": 16, "data_type": "float"}
    return fixture.site()


@fault("plain-layer-declared-quantised")
def dequantised_and_still_declared_fp8(fixture: Fixture) -> str:
    in_block_fp8(fixture, packed=False)
    return "model.layers.0"


@fault("sibling-mismatch")
def block_fp8_scale_without_its_inv(fixture: Fixture) -> str:
    in_block_fp8(fixture)
    name = fixture.site()
    fixture.tensors[f"{name}.weight_scale"] = fixture.tensors.pop(f"{name}.weight_scale_inv")
    return name


@fault("engine-refuses", target="vllm:h100")
def modelopts_fp8_without_a_quant_method(fixture: Fixture) -> str:
    in_modelopt_fp8(fixture)
    del fixture.declarations[0]["quant_method"]
    return CONFIG


@fault("wrong-quantisation-status", "warning")
def compressed_weights_declared_frozen(fixture: Fixture) -> str:
    fixture.only_in(Dialect.COMPRESSED_TENSORS)
    fixture.declarations[0]["quantization_status"] = "frozen"
    return CONFIG


@fault("engine-refuses", target="vllm:h100")
def every_experts_down_proj_left_plain(fixture: Fixture) -> str:
    fixture.only_in(Dialect.COMPRESSED_TENSORS)
    culprit = fixture.site("experts.down_proj")
    for name in fixture.sites("experts.down_proj"):
        fixture.dequantise(name)
        fixture.exclude(name)
    return culprit


@fault("rotation-not-applied", target="sglang:h100")
def rotation_at_run_time_on_sglang(fixture: Fixture) -> str:
    fixture.only_in(Dialect.COMPRESSED_TENSORS)
    fixture.make_fit_for_sglang()
    uses = [{"targets": ["re:.*o_proj"], "location": location} for location in ("input", "weight_input")]
    fixture.declarations[0]["transform_config"] = {"config_groups": {"v": {"type": "hadamard", "apply": uses}}}
    return CONFIG


def in_quark(fixture: Fixture) -> None:
    fixture.only_in(Dialect.MODELOPT)
    codes, scales = {"dtype": "fp4", "group_size": BLOCK}, {"dtype": "fp8_e4m3", "is_dynamic": False}
    layer = {"weight": [codes, scales], "input_tensors": [codes | {"is_dynamic": True}, scales]}
    _respell(
        fixture,
        Dialect.QUARK,
        global_quant_config=layer,
        exclude=_plain_matrices(fixture),
        export={"kv_cache_group": []},
    )


def in_auto_round(fixture: Fixture) -> None:
    fixture.only_in(Dialect.COMPRESSED_TENSORS)
    weights = {"bits": 4, "data_type": "nv_fp", "group_size": BLOCK}
    inputs = {"act_bits": 4, "act_data_type": "nv_fp4_with_static_gs"}
    plain = {name: {"bits": 16} for name in _plain_matrices(fixture)}
    _respell(fixture, Dialect.AUTO_ROUND, **weights, **inputs, extra_config=plain)


def in_torchao(fixture: Fixture) -> None:
    """Weights only, with swizzled scales."""
    fixture.only_in(Dialect.MODELOPT)
    config = {"default": {"_type": "NVFP4WeightOnlyConfig", "_data": {}}}
    _respell(fixture, Dialect.TORCHAO, quant_type=config, modules_to_not_convert=_plain_matrices(fixture))
    flags = {"is_swizzled_scales": True, "block_size": BLOCK}
    description = {"_type": "NVFP4Tensor", "_data": flags, "_tensor_data_names": ["qdata", "scale", "per_tensor_scale"]}
    for name in _quantised(fixture):
        del fixture.tensors[f"{name}.{fixture.input_scale}"]
        scales = swizzle(fixture.tensors[f"{name}.{fixture.scales}"])
        fixture.put(name, {fixture.scales: scales.view(len(scales) // 4, -1)})
        fixture.metadata[f"{name}.weight"] = json.dumps(description)
    fixture.metadata["tensor_names"] = json.dumps([f"{weight.name}.weight" for weight in fixture.weights])


def in_block_fp8(fixture: Fixture, *, packed: bool = True, tile: int = 128) -> None:
    """As DeepSeek and Qwen publish it. A matrix's tiles all get one scale."""
    for name in _quantised(fixture):
        fixture.dequantise(name)
        if packed:
            values = fixture.tensors[f"{name}.weight"].float()
            scale = values.abs().amax() / MAX_SCALE
            scales = scale.expand([-(-size // tile) for size in values.shape]).contiguous()
            fixture.put(name, {"weight": (values / scale).to(torch.float8_e4m3fn), "weight_scale_inv": scales})
    tiles, plain = [tile, tile], _plain_matrices(fixture)
    _declare(fixture, "fp8", activation_scheme="dynamic", weight_block_size=tiles, modules_to_not_convert=plain)


def in_modelopt_fp8(fixture: Fixture) -> None:
    """With one scale for each matrix and one for its inputs."""
    fixture.only_in(Dialect.MODELOPT)
    for name in _quantised(fixture):
        to_fp8(fixture, name)
    _declare(fixture, Dialect.MODELOPT.value, quant_algo="FP8", ignore=_plain_matrices(fixture))


def _respell(fixture: Fixture, dialect: Dialect, **config: object) -> None:
    """The fixture's dialect and this one must both multiply by their global scales, or both divide."""
    suffixes = dict(zip(fixture.dialect.spec.suffixes, dialect.spec.suffixes, strict=True))
    for name in _quantised(fixture):
        fixture.put(name, {suffixes[suffix]: tensor for suffix, tensor in fixture.take(name).items()})
    fixture.dialect = dialect
    fixture.codes, fixture.scales, fixture.global_scale, fixture.input_scale = dialect.spec.suffixes
    _declare(fixture, dialect.value, **config)


def _declare(fixture: Fixture, method: str, **config: object) -> None:
    fixture.config["quantization_config"], fixture.quant_config = {"quant_method": method, **config}, None


def _quantised(fixture: Fixture) -> list[str]:
    return [weight.name for weight in fixture.weights if weight.format is Format.NVFP4]


def _plain_matrices(fixture: Fixture) -> list[str]:
    plain = (weight for weight in fixture.weights if weight.format is Format.PLAIN)
    return ["lm_head", *(weight.name for weight in plain if len(weight.shape) == 2)]
