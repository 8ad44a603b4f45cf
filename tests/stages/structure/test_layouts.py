"""Faults in layouts that the self-test's models do not have."""

import pytest
import torch
from safetensors.torch import save_file

from layerproof.checkpoint.opening import open_folder
from layerproof.selftest.fixture import End, Fixture
from layerproof.settings import Settings
from layerproof.stages.structure import check_structure
from tests.support.checkpoints import CHECKPOINTS
from tests.support.headers import deepseek_v4, from_headers


def verdicts(checkpoint):
    outcome = check_structure(checkpoint, Settings())
    assert outcome.unfinished is None
    return [(finding.rule, finding.severity, *finding.tensors) for finding in outcome.findings]


@pytest.fixture
def specimen_of(tmp_path):
    return lambda name: Fixture(CHECKPOINTS / name, tmp_path / "model", End.LAST)


def written(specimen):
    specimen.write()
    return open_folder(specimen.folder)


def test_an_mxfp4_expert_without_its_scales_is_a_fault_and_no_unknown_format():
    config, tensors, _ = deepseek_v4(layers=1, experts=2)
    del tensors["mtp.0.ffn.experts.1.w2.scale"]
    assert verdicts(from_headers(config, tensors)) == [("missing-scale", "error", "mtp.0.ffn.experts.1.w2")]


def test_fp8_scales_must_have_the_declared_tiles():
    config, tensors, _ = deepseek_v4(layers=1, experts=2)
    assert verdicts(from_headers(config, tensors)) == []
    tensors["layers.0.attn.wo_a.scale"] = "F8_E8M0", [32, 128]  # transposed
    assert verdicts(from_headers(config, tensors)) == [("format-mismatch", "error", "layers.0.attn.wo_a")]


@pytest.mark.parametrize("shape", [(64, 1), (1, 128), (64,), ()])
def test_fp8_scales_declared_for_each_row_must_be_so(specimen_of, shape):
    specimen, name = specimen_of("llama-ct-mixed"), "model.layers.1.self_attn.q_proj"
    specimen.tensors[f"{name}.weight_scale"] = torch.full(shape, 2e-4)
    assert verdicts(written(specimen)) == [("format-mismatch", "error", name)]


def test_a_native_scale_does_not_stand_in_for_its_weight():
    config, tensors, _ = deepseek_v4(layers=1, experts=2)
    del tensors["layers.0.attn.wkv.weight"]
    assert verdicts(from_headers(config, tensors)) == [("missing-weight", "error", "layers.0.attn.wkv")]


@pytest.mark.parametrize(
    "names",
    [
        ["mtp.0.e_proj", "mtp.0.h_proj", "mtp.0.enorm", "mtp.0.hnorm"],
        ["mtp.0.eh_proj", "mtp.0.enorm", "mtp.0.hnorm"],
        ["mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"],
    ],
)
def test_an_mtp_module_needs_all_that_joins_it_to_the_model(names):
    config, tensors, _ = deepseek_v4(layers=1, experts=2)
    for absent in (None, *names):
        added = {f"{name}.weight": ("BF16", [16]) for name in names if name != absent}
        assert verdicts(from_headers(config, tensors | added)) == [("missing-weight", "error", absent)] * bool(absent)


def test_a_true_super_weight_only_warns(specimen_of):
    specimen = specimen_of("qwen3-moe-modelopt")
    values = specimen.values(name := specimen.site())
    values[3, 5] = values.abs().max() * 100
    specimen.quantise(name, values)
    assert verdicts(written(specimen)) == [("scale-outlier", "warning", name)]


def test_a_dead_expert_may_have_a_vanishing_input_scale(specimen_of):
    specimen = specimen_of("qwen3-moe-modelopt")
    for part in ("gate_proj", "up_proj"):
        specimen.multiply(specimen.site(part), specimen.global_scale, 1e-8)
    specimen.multiply(specimen.site("down_proj"), specimen.input_scale, 1e-16)
    assert [verdict[:2] for verdict in verdicts(written(specimen))] == [("scale-outlier", "warning")]


@pytest.mark.parametrize("part", ["attn.attn_sink", "attn.norm.weight", "hc_ffn_fn", "attn.compressor.wkv"])
def test_the_only_deepseek_v4_layer_of_its_kind_is_held_to_its_family(specimen_of, part):
    specimen = specimen_of("deepseek-v4-modelopt")
    name = f"model.layers.1.{part}"
    specimen.tensors = {key: tensor for key, tensor in specimen.tensors.items() if not key.startswith(name)}
    assert verdicts(written(specimen)) == [("missing-weight", "error", name.removesuffix(".weight"))]


@pytest.mark.parametrize("half", ["k", "v"])
def test_half_of_the_kv_scales_absent_from_every_layer(specimen_of, half):
    specimen = specimen_of("llama-modelopt-fp8kv")
    names = [f"model.layers.{layer}.self_attn.{half}_proj.{half}_scale" for layer in range(2)]
    for name in names:
        del specimen.tensors[name]
    assert verdicts(written(specimen)) == [("missing-kv-scale", "error", *names)]


def test_a_language_model_under_llm_config_has_its_layers_counted(specimen_of):
    specimen = specimen_of("llama-modelopt")
    specimen.take("model.layers.1")
    specimen.tensors = {f"llm.{name}": tensor for name, tensor in specimen.tensors.items()}
    specimen.config = {"model_type": "wrapper", "architectures": ["Wrapper"], "llm_config": specimen.config}
    assert verdicts(written(specimen)) == [("missing-layer", "error", "llm.model.layers.1")]


def test_mistrals_second_copy_is_left_out_and_said_to_be(specimen_of):
    specimen = specimen_of("llama-ct")
    save_file({"layers.0.attention.wq.weight": torch.ones(4, 4)}, specimen.folder / "consolidated.safetensors")
    outcome = check_structure(written(specimen), Settings())
    assert outcome.findings == []
    assert [gap.what for gap in outcome.not_checked] == ["consolidated.safetensors"]
