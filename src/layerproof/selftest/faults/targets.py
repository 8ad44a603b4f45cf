"""What breaks on one engine, GPU or tensor-parallel size and not on another."""

import torch

from layerproof.checkpoint.description import CONFIG, QUANT_CONFIG
from layerproof.formats.weight import Dialect
from layerproof.selftest.fault import fault
from layerproof.selftest.faults import scales
from layerproof.selftest.fixture import Fixture, NoSiteError


@fault("missing-input-scale", target="vllm:b200")
def absent_input_scale_on_a_b200(fixture: Fixture) -> str:
    return scales.absent_input_scale.plant(fixture)


@fault("missing-input-scale", "warning", target="vllm:h100")
def absent_input_scale_on_an_h100(fixture: Fixture) -> str:
    return scales.absent_input_scale.plant(fixture)


@fault("exclusion-misread", target="vllm:h100")
def router_entry_that_hits_gate_up_proj(fixture: Fixture) -> str:
    fixture.only_in(Dialect.MODELOPT)
    name = fixture.site("mlp.up_proj")
    fixture.exclude(name.replace("up_proj", "gate"))
    return name


@fault("exclusion-misread", target="sglang:h100")
def partial_name_that_sglang_does_not_match(fixture: Fixture) -> str:
    fixture.only_in(Dialect.MODELOPT)
    fixture.make_fit_for_sglang()
    name = fixture.site("o_proj")
    fixture.dequantise(name)
    fixture.exclude(name.removeprefix("model.layers"))
    return name


@fault("exclusion-misread", target="vllm:h100")
def members_of_a_fused_group_excluded_by_globs(fixture: Fixture) -> str:
    fixture.only_in(Dialect.MODELOPT)
    name = fixture.site("mlp.up_proj")
    for each in (*fixture.sites("mlp.gate_proj"), *fixture.sites("mlp.up_proj")):
        fixture.dequantise(each)
    fixture.exclude("*.mlp.gate_proj", "*.mlp.up_proj")
    return name


@fault("plain-layer-declared-quantised", target="vllm:h100")
def tied_head_not_excluded(fixture: Fixture) -> str:
    fixture.only_in(Dialect.MODELOPT)
    fixture.take("lm_head")
    fixture.config["tie_word_embeddings"] = True
    for excluded in fixture.exclusion_lists:
        excluded.remove("lm_head")
    return "lm_head"


@fault("stray-tensor", target="vllm:h100")
def quantisers_amax_left_in(fixture: Fixture) -> str:
    name = f"{fixture.site('o_proj')}.weight_quantizer._amax"
    fixture.tensors[name] = torch.ones(())
    return name


@fault("stray-tensor", target="vllm:h100")
def input_scales_under_a_weights_only_config(fixture: Fixture) -> str:
    fixture.only_in(Dialect.COMPRESSED_TENSORS)
    fixture.declarations[0]["config_groups"]["group_0"]["input_activations"] = None
    return "model.layers.0"


@fault("engine-refuses", target="vllm:h100")
def no_architectures(fixture: Fixture) -> str:
    del fixture.config["architectures"]
    return CONFIG


@fault("routing-not-declared", target="vllm:h100")
def router_bias_without_a_topk_method(fixture: Fixture) -> str:
    if fixture.config.pop("topk_method", None) is None:
        raise NoSiteError("topk_method")
    return CONFIG


@fault("fused-input-scale-mismatch", target="vllm:b200")
def fused_input_scale_that_clips(fixture: Fixture) -> str:
    fixture.only_in(Dialect.COMPRESSED_TENSORS)
    return fixture.multiply(fixture.site("mlp.up_proj"), fixture.input_scale, 1 / 4)


@fault("engine-refuses", target="vllm:b200")
def awq_for_vllm(fixture: Fixture) -> str:
    fixture.only_in(Dialect.MODELOPT)
    for table in fixture.declarations:
        table["quant_algo"] = "NVFP4_AWQ"
    return "model.layers.0"


@fault("engine-refuses", target="vllm:h100")
def config_without_a_key_that_vllm_needs(fixture: Fixture) -> str:
    fixture.only_in(Dialect.MODELOPT)
    del fixture.declarations[-1]["kv_cache_quant_algo"], fixture.config["quantization_config"]
    return QUANT_CONFIG


@fault("tensor-parallel-misfit", target="sglang:a100:tp3")
def blocks_split_between_ranks(fixture: Fixture) -> str:
    fixture.make_fit_for_sglang()
    return fixture.sites("o_proj")[0]
