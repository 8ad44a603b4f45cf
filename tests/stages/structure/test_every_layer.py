"""Faults that all layers share, so that no peer shows them."""

import pytest
import torch

from layerproof.checkpoint.opening import open_folder
from layerproof.settings import Settings
from layerproof.stages.structure import check_structure
from tests.support.repairs import fixture_of


def findings_of(fixture, **settings):
    fixture.write()
    findings = check_structure(open_folder(fixture.folder), Settings(**settings)).findings
    return [finding for finding in findings if finding.rule != "missing-mtp"]


def ending_in(fixture, ending):
    names = sorted(name for name in fixture.tensors if name.endswith(ending))
    assert names
    return names


@pytest.mark.parametrize("name", ["deepseek-v3-modelopt", "deepseek-v4-modelopt"])
def test_a_routers_bias_does_not_stand_in_for_it(name, tmp_path):
    fixture = fixture_of(name, tmp_path)
    routers = ending_in(fixture, ".gate.weight")
    for router in routers:
        del fixture.tensors[router]
    [finding] = findings_of(fixture)
    assert (finding.rule, finding.severity, finding.tensors) == ("missing-weight", "error", routers)


@pytest.mark.parametrize("module", ["q_proj", "input_layernorm"])
def test_nor_does_the_bias_of_a_projection_or_a_norm(module, tmp_path):
    fixture = fixture_of("llama-modelopt", tmp_path)
    weights = ending_in(fixture, f"{module}.weight")
    for name in weights:
        fixture.tensors[name.replace(".weight", ".bias")] = torch.zeros(len(fixture.tensors[name]))
    assert "missing-weight" not in [finding.rule for finding in findings_of(fixture)]
    for name in weights:
        fixture.tensors = {key: each for key, each in fixture.tensors.items() if not key.startswith(name)}
        fixture.tensors.pop(name.replace(".weight", ".input_scale"), None)
    [finding] = findings_of(fixture)
    assert (finding.rule, finding.severity, finding.tensors) == ("missing-weight", "error", weights)


def test_deepseek_v4_needs_the_hyper_connection_before_its_head(tmp_path):
    fixture = fixture_of("deepseek-v4-modelopt", tmp_path)
    fixture.tensors = {name: tensor for name, tensor in fixture.tensors.items() if "hc_head" not in name}
    [finding] = findings_of(fixture)
    assert (finding.rule, finding.severity, finding.count) == ("missing-weight", "error", 3)


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("deepseek-v3-ct", "kv_a_layernorm.weight"),
        ("deepseek-v3-ct", "q_a_layernorm.weight"),
        ("deepseek-v3-ct", "e_score_correction_bias"),
        ("deepseek-v4-modelopt", "attn_sink"),
        ("deepseek-v4-modelopt", "q_norm.weight"),
        ("qwen3-moe-ct", "q_norm.weight"),
        ("qwen3-moe-ct", "k_norm.weight"),
    ],
)
def test_a_vector_of_the_wrong_length(name, ending, tmp_path):
    fixture = fixture_of(name, tmp_path)
    assert findings_of(fixture) == []
    vectors = ending_in(fixture, ending)
    for vector in vectors:
        fixture.tensors[vector] = fixture.tensors[vector][1:].clone()
    [finding] = findings_of(fixture)
    assert (finding.rule, finding.severity, finding.count) == ("shape-mismatch", "error", len(vectors))


@pytest.mark.parametrize(("dtype", "rules"), [(torch.int32, ["bad-kv-scale"]), (torch.bfloat16, [])])
def test_kv_scales_cast_to_another_type(dtype, rules, tmp_path):
    fixture = fixture_of("llama-modelopt-fp8kv", tmp_path)
    for name in ending_in(fixture, ("k_scale", "v_scale")):
        fixture.tensors[name] = fixture.tensors[name].to(dtype)
    assert [finding.rule for finding in findings_of(fixture)] == rules


@pytest.mark.parametrize("is_excluded", [False, True])
def test_a_head_that_only_its_class_unties_must_be_excluded(is_excluded, tmp_path):
    fixture = fixture_of("llama-modelopt", tmp_path)
    del fixture.config["tie_word_embeddings"]
    fixture.tensors["lm_head.weight"] = fixture.tensors["model.embed_tokens.weight"] * 2
    for entries in fixture.exclusion_lists:
        entries[:] = ["lm_head"] * is_excluded
    rules = [finding.rule for finding in findings_of(fixture, targets=["vllm:h100"])]
    assert rules == ([] if is_excluded else ["plain-layer-declared-quantised"])
