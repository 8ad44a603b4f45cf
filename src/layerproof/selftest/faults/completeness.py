"""Tensors that are absent, or that have the wrong shape."""

import torch

from layerproof.formats.nvfp4.format import BLOCK, MAX_SCALE
from layerproof.formats.weight import Dialect, Format
from layerproof.models.names import module_of, role_of, with_expert
from layerproof.selftest.fault import fault
from layerproof.selftest.fixture import Fixture


@fault("missing-layer")
def absent_layer(fixture: Fixture) -> str:
    return _remove(fixture, module_of(fixture.site()))


@fault("unexpected-layer")
def config_declares_too_few_layers(fixture: Fixture) -> str:
    fixture.config |= {"num_hidden_layers": fixture.config["num_hidden_layers"] - 1, "num_nextn_predict_layers": 0}
    return module_of(fixture.sites("down_proj")[-1])


@fault("unexpected-layer")
def one_expert_too_many(fixture: Fixture) -> str:
    fixture.site("experts.down_proj")  # a dense model has none
    name = fixture.sites("experts.down_proj")[-1].rpartition(".")[0]
    tensors, extra = fixture.take(name), with_expert(name, (role_of(name).expert or 0) + 1)
    for each in (name, extra):
        fixture.put(each, tensors)
    return extra


@fault("missing-expert")
def absent_expert(fixture: Fixture) -> str:
    return _remove(fixture, fixture.site("experts.down_proj").rpartition(".")[0])


@fault("missing-weight")
def absent_mlp_projection(fixture: Fixture) -> str:
    return _remove(fixture, fixture.site("gate_proj"))


@fault("missing-weight")
def absent_attention_projection(fixture: Fixture) -> str:
    return _remove(fixture, fixture.site("o_proj"))


@fault("missing-weight")
def projection_absent_from_every_layer(fixture: Fixture) -> str:
    for name in fixture.sites("o_proj"):
        fixture.take(name)
    return fixture.site("o_proj")


@fault("missing-weight")
def absent_norm(fixture: Fixture) -> str:
    return _remove(fixture, fixture.site("post_attention_layernorm"))


@fault("missing-weight")
def norm_absent_from_every_layer(fixture: Fixture) -> str:
    for name in fixture.sites("input_layernorm"):
        fixture.take(name)
    return fixture.site("input_layernorm")


@fault("missing-weight")
def absent_router(fixture: Fixture) -> str:
    return _remove(fixture, fixture.site("mlp.gate"))


@fault("missing-weight")
def absent_head(fixture: Fixture) -> str:
    fixture.config["tie_word_embeddings"] = False
    return _remove(fixture, "lm_head")


@fault("missing-weight")
def absent_codes(fixture: Fixture) -> str:
    return _remove_sibling(fixture, fixture.codes)


@fault("missing-mtp", "warning")
def absent_mtp_layer(fixture: Fixture) -> str:
    fixture.config["num_nextn_predict_layers"] = 1
    return f"model.layers.{fixture.config['num_hidden_layers']}"


@fault("missing-weight")
def mtp_layer_without_its_projection(fixture: Fixture) -> str:
    last, mtp = module_of(fixture.sites("down_proj")[-1]), absent_mtp_layer.plant(fixture)
    tensors = fixture.take(last)
    fixture.put(last, tensors)
    fixture.put(mtp, tensors | dict.fromkeys(("enorm.weight", "hnorm.weight"), tensors["input_layernorm.weight"]))
    return f"{mtp}.eh_proj"


@fault("missing-scale")
def absent_block_scales(fixture: Fixture) -> str:
    return _remove_sibling(fixture, fixture.scales)


@fault("missing-scale")
def absent_global_scale(fixture: Fixture) -> str:
    return _remove_sibling(fixture, fixture.global_scale)


@fault("missing-scale")
def absent_fp8_scale(fixture: Fixture) -> str:
    name = in_fp8(fixture)
    del fixture.tensors[f"{name}.weight_scale"]
    return name


@fault("stray-scale")
def fp8_weight_cast_up_without_its_scale(fixture: Fixture) -> str:
    name = in_fp8(fixture)
    fixture.tensors[f"{name}.weight"] = fixture.tensors[f"{name}.weight"].bfloat16()
    return name


@fault("sibling-mismatch")
def scales_for_blocks_of_32(fixture: Fixture) -> str:
    name = fixture.site()
    fixture.put(name, {fixture.scales: fixture.tensors[f"{name}.{fixture.scales}"][:, ::2].contiguous()})
    return name


@fault("sibling-mismatch")
def codes_under_the_other_dialects_name(fixture: Fixture) -> str:
    name, other = fixture.site(), fixture.other_dialect
    fixture.tensors[f"{name}.{other.spec.suffixes[0]}"] = fixture.tensors.pop(f"{name}.{fixture.codes}")
    return name


@fault("sibling-mismatch")
def scales_cast_to_bf16(fixture: Fixture) -> str:
    name = fixture.site()
    fixture.put(name, {fixture.scales: fixture.tensors[f"{name}.{fixture.scales}"].bfloat16()})
    return name


@fault("shape-mismatch")
def projection_cut_short(fixture: Fixture) -> str:
    name = fixture.site()
    fixture.quantise(name, fixture.values(name)[:, :-BLOCK])
    return name


@fault("shape-mismatch")
def config_of_another_vocabulary(fixture: Fixture) -> str:
    fixture.config["vocab_size"] += 1
    return fixture.site("embed_tokens")


@fault("bad-draft-vocabulary")
def draft_that_maps_past_the_vocabulary(fixture: Fixture) -> str:
    fixture.config["architectures"] = ["DFlashDraftModel"]  # unnamed, it would be an EAGLE-3 that lacks its own parts
    vocabulary = fixture.config["draft_vocab_size"] = fixture.config["vocab_size"]
    fixture.tensors["d2t"] = torch.ones(vocabulary, dtype=torch.int64)
    fixture.tensors.setdefault("lm_head.weight", fixture.tensors[f"{fixture.site('embed_tokens')}.weight"].clone())
    return "d2t"


def in_fp8(fixture: Fixture) -> str:
    """Turns one projection into valid FP8, and declares the mixture."""
    name = fixture.site("o_proj")
    to_fp8(fixture, name)
    layers = {weight.name: {"quant_algo": "NVFP4"} for weight in fixture.weights if weight.format is Format.NVFP4}
    fp8 = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
    for table in fixture.declarations:
        if fixture.dialect is Dialect.MODELOPT:
            table |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers | {name: {"quant_algo": "FP8"}}}
        else:
            table["config_groups"]["fp8"] = {"targets": [name], "weights": fp8, "input_activations": fp8}
    return name


def to_fp8(fixture: Fixture, name: str) -> None:
    values = fixture.values(name)
    scale, inputs = values.abs().amax() / MAX_SCALE, torch.tensor(0.01)
    fixture.take(name)
    fixture.put(
        name, {"weight": (values / scale).to(torch.float8_e4m3fn), "weight_scale": scale, "input_scale": inputs}
    )


def _remove(fixture: Fixture, module: str) -> str:
    fixture.take(module)
    return module


def _remove_sibling(fixture: Fixture, suffix: str) -> str:
    del fixture.tensors[f"{fixture.site()}.{suffix}"]
    return fixture.site()
