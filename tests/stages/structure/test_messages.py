"""What the findings say, and how a target or an unknown dialect changes them."""

import json

import pytest
import torch

from layerproof.checkpoint.opening import open_folder
from layerproof.core.stages import Stage
from layerproof.pipeline.results import conclude
from layerproof.selftest.faults import completeness, files, fusion, scales, targets
from layerproof.selftest.fixture import SHARDS, End, Fixture
from layerproof.settings import Settings
from layerproof.stages.structure import check_structure
from tests.support.checkpoints import CHECKPOINTS
from tests.support.headers import deepseek_v4, from_headers


@pytest.fixture
def specimen(request, tmp_path):
    return Fixture(CHECKPOINTS / getattr(request, "param", "qwen3-moe-modelopt"), tmp_path / "model", End.LAST)


def outcome_of(specimen, **settings):
    if not specimen.is_written:
        specimen.write()
    return check_structure(open_folder(specimen.folder), Settings(**settings))


def test_a_fused_mismatch_says_how_many_and_by_how_much(specimen):
    for expert, factor in enumerate((1.25, 2, 10)):
        specimen.multiply(f"model.layers.1.mlp.experts.{expert}.up_proj", specimen.global_scale, factor)
    [finding] = outcome_of(specimen).findings
    assert (
        finding.message
        == "gate_proj and up_proj have different global scales in 3 of 8 experts (median 2x, worst 10x)."
    )
    assert (finding.count, finding.measured, finding.limit) == (3, pytest.approx(10), 1.0)
    assert finding.tensors[0] == "model.layers.1.mlp.experts.2.up_proj"


@pytest.mark.parametrize("specimen", ["deepseek-v4-modelopt", "deepseek-v4-ct-a16"], indirect=True)
@pytest.mark.parametrize("name", ["attn.wkv", "ffn.shared_experts.w3"])
def test_fused_groups_under_native_names(specimen, name):
    specimen.multiply(f"model.layers.1.{name}", specimen.global_scale, 1.01)
    [finding] = outcome_of(specimen).findings
    assert (finding.rule, finding.tensors[0]) == ("fused-scale-mismatch", f"model.layers.1.{name}")


@pytest.mark.parametrize("specimen", ["deepseek-v4-modelopt"], indirect=True)
@pytest.mark.parametrize("name", ["attn.wq_b", "attn_norm", "ffn.experts.3.w1", "ffn.shared_experts", "ffn.gate"])
def test_an_absent_weight_is_named_as_the_checkpoint_would_spell_it(specimen, name):
    specimen.take(f"model.layers.1.{name}")
    [finding] = outcome_of(specimen).findings
    assert (finding.rule, finding.tensors) == ("missing-weight", [f"model.layers.1.{name}"])


def test_a_duplicate_says_which_copy_is_loaded(specimen):
    files.duplicate_with_other_bytes.plant_in(specimen)
    [finding] = outcome_of(specimen).findings
    assert f"reads the shards in order takes the copy in {SHARDS[1]}" in finding.message


def test_a_shard_lost_with_the_index_leaves_completeness_unchecked(specimen):
    files.absent_shard_and_index.plant_in(specimen)
    assert [gap.what for gap in outcome_of(specimen).not_checked] == ["whether any tensor is absent"]


def test_a_file_that_cannot_be_opened_is_a_finding(specimen, monkeypatch):
    def refuse(*_):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("layerproof.checkpoint.opening.read_header", refuse)
    specimen.write_shards()
    [finding] = outcome_of(specimen).findings
    assert (finding.rule, finding.count) == ("unreadable-file", 2)
    assert "Permission denied" in finding.message


def test_json_nested_past_the_limit_is_refused(specimen):
    specimen.config["extra"] = json.loads("[" * 70 + "]" * 70)
    [finding] = outcome_of(specimen).findings
    assert finding.message == "config.json cannot be read: it is nested more than 64 deep."


@pytest.mark.parametrize(
    ("fault", "target", "severity"),
    [
        (scales.nan_input_scale, "vllm:a100", "warning"),
        (scales.nan_input_scale, "vllm:a100,sglang:b200", "error"),
        (scales.absent_input_scale, "SGLang:H100", "warning"),
        (fusion.expert_with_unshared_scales, "sglang:b200", "warning"),
        (fusion.expert_with_unshared_scales, "sglang:h100", "error"),
        (fusion.v_proj_with_its_own_scale, "sglang:b200", "error"),
        (targets.partial_name_that_sglang_does_not_match, "", "error"),
        (targets.partial_name_that_sglang_does_not_match, "vllm:h100", "warning"),
        (targets.awq_for_vllm, "", "warning"),
        (targets.awq_for_vllm, "sglang:h100", None),
        (targets.blocks_split_between_ranks, "vllm:b200:tp2", None),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_severity_follows_the_target(specimen, fault, target, severity):
    fault.plant_in(specimen)
    found = [(finding.rule, finding.severity) for finding in outcome_of(specimen, targets=target).findings]
    assert found == ([(fault.rule.name, severity)] if severity else [])


def test_a_misfit_lists_the_sizes_that_work(specimen):
    [finding] = outcome_of(specimen, targets="vllm:h100:tp8").findings
    assert finding.message.endswith("Sizes that work: 1, 2, 4.")


@pytest.mark.parametrize(("grade", "status"), [("ignore", "passed"), ("warning", "passed"), ("error", "failed")])
def test_a_rule_can_be_graded_anew(specimen, grade, status):
    completeness.absent_expert.plant_in(specimen)
    settings = Settings(rules={"Missing-Expert": grade})
    assert conclude(Stage.STRUCTURE, settings, outcome_of(specimen), 0).summary.status == status


@pytest.mark.parametrize(
    ("declared", "marker", "name"),
    [
        ({"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp6_e3m2"}}}, None, "AMD Quark"),
        ({"quant_method": "bitsandbytes"}, None, "bitsandbytes"),
        ({"quant_algo": "W4A8_NVFP4_FP8"}, None, "W4A8_NVFP4_FP8"),
        ({"weight_scale_encoding": "csf"}, None, "compressed block scales"),
        ({}, "comfy_quant", "ComfyUI"),
        ({"quant_method": "torchao", "quant_type": {"default": {"_type": "MXFPInferenceConfig"}}}, None, "torchao"),
    ],
)
def test_another_dialect_is_named_and_is_neither_a_pass_nor_a_fault(specimen, declared, marker, name):
    specimen.config["quantization_config"] |= declared
    specimen.put(specimen.site(), {marker: torch.ones(4, dtype=torch.uint8)} if marker else {})
    del specimen.tensors[f"{specimen.site()}.{specimen.scales}"]  # which only its own dialect could judge
    outcome = outcome_of(specimen)
    assert [(finding.rule, finding.severity) for finding in outcome.findings] == [("unsupported-format", "warning")]
    assert name in outcome.unfinished


@pytest.mark.parametrize("value", [None, "text", -1, 10**30, 1.5, True, [], [[]], ["x", 1], {}, {"x": [1]}], ids=repr)
@pytest.mark.slow
def test_no_value_in_a_config_breaks_the_stage(value):
    config, tensors, quant_config = deepseek_v4(layers=1, experts=1)
    config |= {"text_config": {}, "vision_config": {}, "layer_types": ["a"], "kv_source_layers": [0]}
    del tensors["layers.0.ffn.experts.0.w1.weight_scale"]
    keys = ("config_groups", "ignore", "format", "group_size", "kv_cache_scheme")
    for table in (config, config["quantization_config"], quant_config, quant_config["quantization"]):
        for key in [*table, *keys]:
            before = dict(table)
            table[key] = value
            outcome = check_structure(from_headers(config, tensors, hf_quant_config=quant_config), Settings())
            assert outcome.unfinished or "missing-scale" in [finding.rule for finding in outcome.findings], key
            table.clear()
            table.update(before)


@pytest.mark.parametrize("specimen", ["llama-modelopt-awq"], indirect=True)
def test_awq_factors_that_one_layer_lacks(specimen):
    name = [weight.name for weight in specimen.weights if weight.pre_quant_scale][-1]
    del specimen.tensors[f"{name}.pre_quant_scale"]
    [finding] = outcome_of(specimen, targets="sglang:b200").findings
    assert (finding.rule, finding.tensors) == ("missing-scale", [name])


@pytest.mark.parametrize(
    ("blocks", "expected"),
    [((0, 1), []), ((0,), [("missing-layer", "error")]), ((), [("missing-weight", "warning")])],
)
def test_a_vision_tower_is_held_against_its_config(specimen, blocks, expected):
    specimen.config |= {"architectures": ["OwnForConditionalGeneration"], "vision_config": {"depth": 2}}
    specimen.config["auto_map"] = {"AutoModel": "org/code--own.OwnForConditionalGeneration"}
    (specimen.folder / "preprocessor_config.json").write_text('{"patch_size": 16}')
    specimen.tensors |= {f"model.visual.blocks.{block}.attn.proj.weight": torch.ones(16, 16) for block in blocks}
    assert [(finding.rule, finding.severity) for finding in outcome_of(specimen).findings] == expected
