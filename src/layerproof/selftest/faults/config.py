"""Configs that do not describe the tensors, and layers that are better left unquantised."""

import json

import torch

from layerproof.checkpoint.description import CONFIG, GENERATION_CONFIG
from layerproof.formats.weight import Dialect
from layerproof.models.names import module_of
from layerproof.selftest.fault import fault
from layerproof.selftest.fixture import Fixture


@fault("plain-layer-declared-quantised")
def plain_layer_not_excluded(fixture: Fixture) -> str:
    fixture.dequantise(fixture.site("o_proj"))
    return fixture.site("o_proj")


@fault("packed-layer-excluded")
def packed_layer_excluded(fixture: Fixture) -> str:
    fixture.exclude(fixture.site())
    return fixture.site()


@fault("packed-layer-excluded")
def pattern_that_excludes_too_much(fixture: Fixture) -> str:
    fixture.exclude("*.o_proj*" if fixture.dialect is Dialect.MODELOPT else r"re:.*\.o_proj")
    return fixture.site("o_proj")


@fault("w4a4-without-input-scales")
def w4a4_declared_on_weights_only(fixture: Fixture) -> str:
    fixture.tensors = {name: each for name, each in fixture.tensors.items() if not name.endswith(fixture.input_scale)}
    return "model.layers.0"


@fault("undeclared-quantisation")
def quantisation_config_lost(fixture: Fixture) -> str:
    del fixture.config["quantization_config"]
    fixture.quant_config = None
    return "model.layers.0"


@fault("configs-disagree")
def one_config_file_edited(fixture: Fixture) -> str:
    fixture.only_in(Dialect.MODELOPT)
    fixture.exclusion_lists[-1].append(fixture.site("o_proj"))
    return fixture.site("o_proj")


@fault("format-mismatch")
def tensors_of_the_other_dialect(fixture: Fixture) -> str:
    name, other = fixture.site(), fixture.other_dialect
    codes, scales, *scalars = map(fixture.take(name).__getitem__, fixture.dialect.spec.suffixes)
    tensors = codes, scales, *map(torch.reciprocal, scalars)
    fixture.put(name, dict(zip(other.spec.suffixes, tensors, strict=True)))
    return name


@fault("format-mismatch")
def wrong_group_size_declared(fixture: Fixture) -> str:
    for table in fixture.declarations:
        (table if "group_size" in table else table["config_groups"]["group_0"]["weights"])["group_size"] = 32
    return "model.layers.0"


@fault("format-mismatch")
def scales_declared_by_channel(fixture: Fixture) -> str:
    fixture.only_in(Dialect.COMPRESSED_TENSORS)
    fixture.declarations[0]["config_groups"]["group_0"]["weights"] |= {"strategy": "channel", "group_size": None}
    return "model.layers.0"


@fault("bad-quantisation-config")
def glob_given_as_a_regular_expression(fixture: Fixture) -> str:
    fixture.only_in(Dialect.COMPRESSED_TENSORS)
    fixture.exclude("re:*.mlp.gate")
    return CONFIG


@fault("router-bias-cast-down", "warning")
def router_bias_cast_to_bf16(fixture: Fixture) -> str:
    name = fixture.site("gate.bias")
    fixture.tensors[name] = fixture.tensors[name].bfloat16()
    return name


@fault("sensitive-layer-quantised", "warning")
def quantised_router(fixture: Fixture) -> str:
    return _quantise(fixture, fixture.site("mlp.gate"))


@fault("sensitive-layer-quantised", "warning")
def quantised_head(fixture: Fixture) -> str:
    return _quantise(fixture, fixture.site("lm_head"))


@fault("sensitive-layer-quantised", "warning")
def quantised_vision_tower(fixture: Fixture) -> str:
    name = "model.visual.blocks.0.attn.proj"
    fixture.quantise(name, fixture.values(fixture.site("o_proj")))
    return name


@fault("misnamed-weight")
def projection_under_mixtrals_name(fixture: Fixture) -> str:
    name = fixture.site()
    fixture.put(renamed := name.replace("down_proj", "w2"), fixture.take(name))
    return renamed


@fault("training-wrapper")
def saved_from_inside_torch_compile(fixture: Fixture) -> str:
    fixture.tensors = {f"_orig_mod.{name}": tensor for name, tensor in fixture.tensors.items()}
    return "_orig_mod"


@fault("training-wrapper")
def one_layer_saved_inside_its_wrapper(fixture: Fixture) -> str:
    layer = module_of(fixture.site())
    fixture.put(f"{layer}.module", fixture.take(layer))
    return f"{layer}.module"


@fault("training-wrapper")
def decoder_saved_inside_its_wrapper(fixture: Fixture) -> str:
    fixture.put("model.module", fixture.take("model"))
    return "model.module"


@fault("training-wrapper")
def architecture_named_by_fsdp(fixture: Fixture) -> str:
    fixture.config["architectures"] = [f"FSDP{name}" for name in fixture.config["architectures"]]
    return CONFIG


@fault("wrong-architecture")
def architecture_of_another_family(fixture: Fixture) -> str:
    fixture.config["architectures"] = ["GraniteForCausalLM"]
    return CONFIG


@fault("impossible-config")
def more_experts_chosen_than_there_are(fixture: Fixture) -> str:
    fixture.site("experts.down_proj")
    fixture.config["num_experts_per_tok"] = 1000
    return CONFIG


@fault("impossible-config", "warning")
def end_of_text_outside_the_vocabulary(fixture: Fixture) -> str:
    fixture.config["eos_token_id"] = fixture.config["vocab_size"]
    return CONFIG


@fault("impossible-config")
def vocabulary_of_no_tokens(fixture: Fixture) -> str:
    fixture.config["vocab_size"] = 0
    return CONFIG


@fault("impossible-config")
def epsilon_that_is_not_a_number(fixture: Fixture) -> str:
    fixture.config["rms_norm_eps"] = float("nan")
    return CONFIG


@fault("impossible-config")
def negative_temperature_by_default(fixture: Fixture) -> str:
    (fixture.folder / GENERATION_CONFIG).write_text(json.dumps({"do_sample": True, "temperature": -0.6}))
    return GENERATION_CONFIG


@fault("config-refused")
def number_saved_as_text(fixture: Fixture) -> str:
    fixture.config["rms_norm_eps"] = "1e-06"
    return CONFIG


@fault("config-refused")
def layer_types_of_the_wrong_length(fixture: Fixture) -> str:
    fixture.config["layer_types"] = ["full_attention"] * (fixture.config["num_hidden_layers"] + 1)
    return CONFIG


@fault("unreadable-file")
def config_with_a_byte_order_mark(fixture: Fixture) -> str:
    fixture.write()
    (fixture.folder / CONFIG).write_text(json.dumps(fixture.config), encoding="utf-8-sig")
    return CONFIG


@fault("wrong-dtype", "warning")
def bfloat16_model_declared_float16(fixture: Fixture) -> str:
    fixture.config["dtype"] = "float16"
    return CONFIG


@fault("missing-weight")
def no_head_and_no_word_on_tying(fixture: Fixture) -> str:
    fixture.take("lm_head")
    del fixture.config["tie_word_embeddings"]
    return "lm_head"


@fault("tying-mismatch")
def tied_head_that_differs(fixture: Fixture) -> str:
    fixture.site("lm_head")
    fixture.config["tie_word_embeddings"] = True
    return "lm_head"


@fault("missing-processor", "warning")
def vision_tower_without_a_processor(fixture: Fixture) -> str:
    fixture.config["vision_config"] = {"hidden_size": 32}
    fixture.put("model.visual.norm", {"weight": torch.ones(32, dtype=torch.bfloat16)})
    return "preprocessor_config.json"


@fault("missing-code", "warning")
def auto_map_without_its_file(fixture: Fixture) -> str:
    fixture.config["auto_map"] = {"AutoModelForCausalLM": "modeling_tiny.TinyForCausalLM"}
    return "modeling_tiny.py"


def _quantise(fixture: Fixture, name: str) -> str:
    tensors = fixture.take(name)
    fixture.quantise(name, tensors.pop("weight"))
    fixture.put(name, tensors)  # its bias, if any
    for excluded in fixture.exclusion_lists:
        excluded.remove(name)
    return name
