"""What must not be repaired. In each case an edit is at hand that would make `check` pass on a wrong model."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from layerproof.core.errors import UsageError
from layerproof.selftest.faults import completeness, config, files, fusion, scales, source, values
from layerproof.selftest.faults.tokenizer import editing
from layerproof.selftest.fixture import SHARDS
from tests.support.checkpoints import CHECKPOINTS, copy_of, source_of
from tests.support.repairs import differing, files_in, fixture_of, planted, reasons, repaired

LLAMA = CHECKPOINTS / "llama-bf16"
EXPORTS = CHECKPOINTS.parent / "exports"


def assert_left(model, copy, report, rule, words):
    assert report.verdict == "fail"
    assert words in reasons(report, rule)
    assert files_in(copy) == files_in(model)


def relative_of_the_source(parent, is_trained, name="llama-bf16"):
    """The source, with some of its tensors moved as training moves them."""
    folder, generator = copy_of(name, parent), torch.Generator().manual_seed(0)
    tensors = load_file(folder / "model.safetensors")
    for key in filter(is_trained, list(tensors)):
        noise = torch.randn(tensors[key].shape, generator=generator)
        tensors[key] = (tensors[key] * (1 + 0.25 * noise)).bfloat16()
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("is_trained", "rule", "words"),
    [
        pytest.param(lambda name: True, "wrong-source", "Nothing is taken", id="all of it", marks=pytest.mark.slow),
        pytest.param(lambda name: "q_proj" in name, "source-deviation", "further training", id="an adapter"),
        pytest.param(
            lambda name: "layers.1." in name and "proj" in name,
            "source-deviation",
            "further training",
            id="the last layer",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda name: "layers.1.mlp" in name, "source-deviation", "further", id="one MLP", marks=pytest.mark.slow
        ),
        pytest.param(
            lambda name: "proj" in name, "source-deviation", "Too few", id="all projections", marks=pytest.mark.slow
        ),
    ],
)
def test_nothing_is_taken_from_a_relative_of_the_source(is_trained, rule, words, tmp_path):
    model, relative = copy_of("llama-modelopt", tmp_path), relative_of_the_source(tmp_path, is_trained)
    with editing(relative / "config.json") as table:
        table["rms_norm_eps"] = 1e-3
    assert_left(model, *repaired(model, relative), rule, words)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parts", "rule"), [((".experts.1.",), "source-deviation"), (("embed", "lm_head"), "plain-tensor-differs")]
)
def test_nothing_is_taken_from_a_source_in_which_one_module_was_trained(parts, rule, tmp_path):
    model = copy_of("deepseek-v3-ct", tmp_path)
    relative = relative_of_the_source(tmp_path, lambda name: any(part in name for part in parts), "deepseek-v3-bf16")
    assert_left(model, *repaired(model, relative), rule, "further training")


@pytest.mark.slow
@pytest.mark.parametrize("shard", ["config.json/lost", "a/b/lost", "x" * 300], ids=["in a file", "deep", "long"])
def test_no_shard_is_made_under_a_name_that_no_file_can_have(shard, tmp_path):
    fixture = fixture_of("llama-ct", tmp_path)
    fixture.take("model.norm")
    fixture.write_index(fixture.write_shards() | {"model.norm.weight": f"{shard}.safetensors"})
    assert_left(fixture.folder, *repaired(fixture.folder, LLAMA), "missing-file", "no file of the copy can have")


@pytest.mark.slow
def test_a_wrong_source_is_heeded_though_the_config_ignores_its_rule(tmp_path):
    model = planted(completeness.absent_norm, "llama-ct", tmp_path)
    relative = relative_of_the_source(tmp_path, lambda name: True)
    copy, report = repaired(model, relative, rules={"wrong-source": "ignore"})
    assert_left(model, copy, report, "missing-from-checkpoint", "not the model that was quantised")


@pytest.mark.parametrize(
    ("fault", "rule"),
    [
        (source.codes_overwritten_with_noise, "source-deviation"),
        pytest.param(completeness.absent_norm, "missing-from-checkpoint", marks=pytest.mark.slow),
        pytest.param(values.one_nan_in_a_norm, "non-finite-values", marks=pytest.mark.slow),
    ],
    ids=["noise", "absent norm", "NaN in a norm"],
)
def test_the_sources_tensors_are_not_put_among_smoothed_ones(fault, rule, tmp_path):
    model = planted(fault, "llama-modelopt-awq", tmp_path)
    assert_left(model, *repaired(model, LLAMA), rule, "smoothed")


@pytest.mark.slow
def test_the_sources_tensors_are_not_put_among_rotated_ones(tmp_path):
    fixture = fixture_of(EXPORTS / "llama-ct-quip", tmp_path)
    values.one_nan_block_scale.plant_in(fixture)
    copy, report = repaired(fixture.folder, LLAMA, bf16=["*.o_proj"])
    assert_left(fixture.folder, copy, report, "nan-block-scale", "rotated")
    assert "rotated" in reasons(report, "--bf16")


@pytest.mark.parametrize("part", ["up_proj", pytest.param("gate_proj", marks=pytest.mark.slow)])
@pytest.mark.parametrize("factor", [2, *(pytest.param(each, marks=pytest.mark.slow) for each in (0.5, 8))])
def test_a_damaged_global_scale_is_not_made_its_groups_own(part, factor, tmp_path):
    fixture = fixture_of("llama-modelopt", tmp_path)
    fixture.multiply(fixture.site(part), fixture.global_scale, factor)
    fixture.write()
    assert_left(fixture.folder, *repaired(fixture.folder), "fused-scale-mismatch", "--source can tell")


@pytest.mark.slow
def test_a_global_scale_that_is_a_little_off_is_not_kept_though_each_member_fills_its_range(tmp_path):
    fixture = fixture_of("qwen3-moe-modelopt", tmp_path)

    def is_full(name):
        return fixture.tensors[f"{name}.{fixture.scales}"].float().max() >= 416

    pairs = zip(fixture.sites("experts.gate_proj"), fixture.sites("experts.up_proj"), strict=True)
    fixture.multiply(next(up for gate, up in pairs if is_full(gate) and is_full(up)), fixture.global_scale, 1.3)
    fixture.write()
    assert_left(fixture.folder, *repaired(fixture.folder), "fused-scale-mismatch", "--source can tell")


@pytest.mark.slow
def test_a_scale_whose_reciprocal_happens_to_be_plausible_is_not_turned_over(tmp_path):
    fixture = fixture_of("llama-modelopt", tmp_path)
    fixture.multiply(fixture.site(), fixture.global_scale, 1e8)
    fixture.write()
    assert_left(fixture.folder, *repaired(fixture.folder), "absurd-scale", "nothing shows")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "name", "with_source", "words"),
    [
        (completeness.absent_expert, "qwen3-moe-ct", True, "calibrating"),
        (files.absent_shard, "qwen3-moe-modelopt", True, "Copy the shard again"),
        (scales.absent_input_scale, "llama-ct", True, "calibrating"),
        (completeness.fp8_weight_cast_up_without_its_scale, "llama-ct", False, "never have been applied"),
        (config.tied_head_that_differs, "qwen3-moe-ct", False, "--source"),
        (config.quantisation_config_lost, "llama-modelopt-awq", False, "do not say all"),
        (fusion.one_member_left_unquantised, "llama-ct", False, "--source"),
    ],
    ids=lambda each: getattr(each, "name", None),
)
def test_what_would_be_a_guess_is_left(fault, name, with_source, words, tmp_path):
    model = planted(fault, name, tmp_path)
    assert_left(model, *repaired(model, source_of(name) if with_source else None), fault.rule.name, words)


@pytest.mark.slow
def test_codes_that_were_cast_up_are_not_excluded_as_if_they_were_values(tmp_path):
    fixture = fixture_of("llama-ct-mixed", tmp_path)
    name = fixture.site("o_proj")
    fixture.put(name, {"weight": fixture.take(name)["weight"].bfloat16()})
    fixture.write()
    assert_left(fixture.folder, *repaired(fixture.folder), "plain-layer-declared-quantised", "look like codes")


@pytest.mark.slow
def test_of_two_exports_in_one_folder_neither_is_chosen(tmp_path):
    fixture = fixture_of("llama-ct", tmp_path)
    fixture.write_shards()
    fixture.multiply(fixture.site(), fixture.global_scale, 1.01)
    fixture.write()
    assert_left(fixture.folder, *repaired(fixture.folder), "unlisted-file", "either may be the newer")


@pytest.mark.slow
def test_of_two_copies_of_a_tensor_neither_is_chosen_without_an_index(tmp_path):
    model = planted(files.duplicate_with_other_bytes, "llama-ct", tmp_path)
    (model / "model.safetensors.index.json").unlink()
    assert_left(model, *repaired(model), "duplicate-tensor", "no index says")


@pytest.mark.slow
def test_the_index_keeps_the_only_sign_of_a_lost_tensor(tmp_path):
    fixture = fixture_of("llama-ct", tmp_path)
    lost, misplaced = "model.layers.0.self_attn.q_proj.bias", f"{fixture.site()}.{fixture.scales}"
    index = fixture.write_shards()
    fixture.write_index(index | {lost: SHARDS[0], misplaced: SHARDS[index[misplaced] == SHARDS[0]]})

    _, report = repaired(fixture.folder)

    assert [finding.tensors for finding in report.findings if finding.rule == "index-mismatch"] == [[lost]]


@pytest.mark.slow
def test_what_may_be_meant_stays_in_a_config_that_is_mended(tmp_path):
    fixture = fixture_of("llama-ct", tmp_path)
    fixture.config |= {"hidden_act": "relu", "max_position_embeddings": 4096, "use_cache": False}
    fixture.write()

    copy, report = repaired(fixture.folder, LLAMA)

    assert [change.what for change in report.repair.changes] == ["Restored the source's hidden_act."]
    assert (report.verdict, differing(copy, fixture.folder)) == ("pass", set())
    assert "may be meant" in reasons(report, "config-differs")


@pytest.mark.slow
def test_a_rule_that_the_config_ignores_is_not_repaired(tmp_path):
    model = planted(config.saved_from_inside_torch_compile, "llama-ct", tmp_path)
    copy, _ = repaired(model, rules={"training-wrapper": "ignore"})
    assert differing(copy, model) == set()


def test_a_stray_that_may_be_the_absent_head_is_kept(tmp_path):
    fixture = fixture_of("qwen3-moe-ct", tmp_path)
    fixture.tensors["embed_out.weight"] = fixture.tensors.pop("lm_head.weight")
    fixture.write()
    copy, report = repaired(fixture.folder)
    assert (report.verdict, differing(copy, fixture.folder)) == ("fail", set())
    assert "under another name" in reasons(report, "stray-tensor")


def test_bf16_is_not_made_from_a_source_in_nvfp4(tmp_path):
    fixture = fixture_of("llama-ct", tmp_path)
    fixture.write()
    with pytest.raises(UsageError, match="in NVFP4 too"):
        repaired(fixture.folder, str(CHECKPOINTS / "llama-ct-gptq"), bf16=["*.down_proj"])
