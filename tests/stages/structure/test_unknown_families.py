"""Designs that no row of families.py describes pass, and what is really lost from them is still found."""

import pytest

from layerproof.settings import Settings
from layerproof.stages.structure import check_structure
from layerproof.store.digests import tensors_of
from tests.support.headers import deepseek_v4, from_headers, llama, nvfp4, verdicts, without


def next_month(**keys):
    config, tensors = llama(layers=4)
    return config | {"model_type": "next_month"} | keys, tensors


def plain(shapes):
    return {name: ("BF16", shape) for name, shape in shapes.items()}


def test_a_block_with_unknown_parts_is_not_held_to_the_formulas_but_to_its_peers():
    config, tensors = next_month()
    for block in (f"model.layers.{layer}.self_attn" for layer in range(3)):
        tensors |= plain({f"{block}.q_proj.weight": [96, 64], f"{block}.A_log": [4]})
    config["layer_types"] = ["linear"] * 3 + ["full"]
    outcome = check_structure(from_headers(config, tensors), Settings())
    assert verdicts(config, tensors) == []
    assert any("shapes of self_attn.q_proj" in each.what for each in outcome.not_checked)
    tensors["model.layers.1.self_attn.q_proj.weight"] = "BF16", [80, 64]
    assert verdicts(config, tensors) == [("shape-mismatch", "error", "model.layers.1.self_attn.q_proj")]


@pytest.mark.parametrize("change", [{"num_key_value_heads": 1}, {"intermediate_size": 96}, {"vocab_size": 256}])
def test_an_ordinary_block_is_held_to_the_config(change):
    assert [verdict[:2] for verdict in verdicts(*next_month(**change))] == [("shape-mismatch", "warning")]


def test_an_embedding_may_have_tokens_that_are_only_read():
    config, tensors = next_month()
    assert verdicts(config, tensors | plain({"model.embed_tokens.weight": [280, 64]})) == []
    assert verdicts(config, tensors | plain({"model.embed_tokens.weight": [264, 64]})) != []


def with_table(**keys):
    config, tensors = next_month(
        quantization_config={
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "ignored_layers": ["model.layers.*", "lm_head"],
        },
        **keys,
    )
    tensors |= {f"model.ngrams.part_{number}.weight": ("F8_E4M3", [100, 16]) for number in range(4)}
    return config, tensors | {"model.ngrams.weight_scale": ("F32", [1])}


def test_the_parts_of_a_split_table_share_its_scale_and_its_shard():
    checkpoint = from_headers(*with_table())
    assert verdicts(*with_table()) == []
    assert not any(weight.defect for weight in checkpoint.weights.values())
    stored = [tensor.name for module in checkpoint.modules for tensor in tensors_of(checkpoint, module)]
    assert sorted(stored) == sorted(checkpoint.tensors)


@pytest.mark.parametrize(
    ("lost", "rule"), [("part_1", "missing-weight"), ("part_3", "missing-weight"), ("weight_scale", "missing-scale")]
)
def test_a_split_table_needs_all_its_parts_and_its_scale(lost, rule):
    config, tensors = with_table(ngram_parts=4)
    assert [verdict[0] for verdict in verdicts(config, without(tensors, lost))] == [rule]


def test_a_matrix_may_be_called_scale():
    config, tensors = next_month()
    tensors |= plain({f"model.layers.{layer}.self_attn.clip.scale": [4, 16] for layer in range(4)})
    assert verdicts(config, tensors) == []
    assert verdicts(config, without(tensors, "2.self_attn.clip")) != []


def test_an_mtp_module_may_be_joined_by_projections_of_any_name():
    config, tensors = next_month()
    tensors |= plain({"mtp.pre_fc_norm_embedding.weight": [64], "mtp.pre_fc_norm_hidden.weight": [64]})
    assert verdicts(config, tensors | plain({"mtp.joining_proj.weight": [64, 128]})) == []
    assert verdicts(config, tensors) == [("missing-weight", "error", "mtp.fc")]


@pytest.mark.parametrize(("key", "warns"), [("num_mtp_modules", False), ("num_nextn_predict_layers", True)])
def test_only_some_keys_promise_mtp_layers(key, warns):
    assert verdicts(*next_month(**{key: 1})) == [("missing-mtp", "warning", "model.layers.4")] * warns


def test_mtp_layers_may_have_their_own_count_of_experts():
    config, tensors, _ = deepseek_v4(layers=1, experts=4)
    del config["quantization_config"]["moe_quant_algo"]
    tensors = without(tensors, "mtp.0.ffn.experts.3.") | plain({"mtp.0.ffn.gate.weight": [3, 7168]})
    tensors["mtp.0.ffn.gate.bias"] = "F32", [3]

    def missing(config):
        return [verdict[2:] for verdict in verdicts(config, tensors) if verdict[0] == "missing-expert"]

    assert missing(config) == [("mtp.0.ffn.experts.3",)]
    assert missing(config | {"draft_n_routed_experts": 3}) == []


@pytest.mark.parametrize("ratio", [1, 2])
def test_only_a_compressor_that_pools_needs_a_gate(ratio):
    config, tensors = next_month(compress_ratios=[0, 0, 0, ratio])
    tensors |= plain({"model.layers.3.self_attn.compressor.kv_proj.weight": [16, 64]})
    expected = [("missing-weight", "error", "model.layers.3.self_attn.compressor.gate_proj")]
    assert verdicts(config, tensors) == expected * (ratio > 1)


@pytest.mark.parametrize("biases", [4, 5])
def test_a_router_may_score_shared_experts_that_its_bias_leaves_out(biases):
    config, tensors = next_month(n_routed_experts=4)
    tensors = {name: entry for name, entry in tensors.items() if ".mlp." not in name}
    for mlp in (f"model.layers.{layer}.mlp" for layer in range(4)):
        tensors |= plain({f"{mlp}.gate.weight": [6, 64], f"{mlp}.gate.bias": [biases], f"{mlp}.experts.w": [4, 8, 64]})
    assert [verdict[:2] for verdict in verdicts(config, tensors)] == [("shape-mismatch", "error")] * (biases == 5)


def test_stacks_are_experts_whatever_their_name_so_excluding_the_router_spares_them():
    excluded = ["lm_head", "*self_attn*", *(f"model.layers.{layer}.moe.gate" for layer in range(4))]
    config, tensors = next_month(quantization_config={"quant_algo": "NVFP4", "quant_method": "modelopt"})
    config["quantization_config"]["ignore"] = excluded
    tensors = without(tensors, ".mlp.")
    for moe in (f"model.layers.{layer}.moe" for layer in range(4)):
        tensors[f"{moe}.gate.weight"] = "BF16", [4, 64]
        for leaf in ("gate_proj", "up_proj", "down_proj"):
            tensors |= {name: (dtype, [4, *shape]) for name, (dtype, shape) in nvfp4(f"{moe}.{leaf}", 64, 64).items()}
    assert verdicts(config, tensors) == []


def test_a_codec_numbers_its_activations_too_and_a_tower_does_not():
    config, tensors = next_month()
    codec = plain({"codec.layers.0.conv.weight": [8, 8], "codec.layers.2.block.conv.weight": [8, 8]})
    assert verdicts(config, tensors | codec) == []
    tower = plain({f"tower.layers.{layer}.mlp.linear.weight": [8, 8] for layer in (0, 2)})
    assert verdicts(config, tensors | tower) == [("missing-layer", "error", "tower.layers.1")]


def test_mtp_layers_are_each_others_peers_but_one_may_have_more():
    config, tensors = next_month()
    tensors |= plain({f"mtp.{layer}.{part}.weight": [64, 64] for layer in range(3) for part in ("mixer", "joiner")})
    assert verdicts(config, tensors | plain({"mtp.2.confidence.weight": [1, 64]})) == []
    assert verdicts(config, without(tensors, "mtp.1.mixer")) == [("missing-weight", "error", "mtp.1.mixer")]
