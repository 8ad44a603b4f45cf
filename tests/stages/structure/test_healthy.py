"""Nothing healthy draws an error: the real producers' files, other families, and every tempting false alarm."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from layerproof.checkpoint.opening import open_folder
from layerproof.formats.weight import Dialect
from layerproof.selftest.faults.completeness import in_fp8
from layerproof.selftest.fixture import End, Fixture
from layerproof.settings import Settings
from layerproof.stages.structure import check_structure
from tests.support.checkpoints import CHECKPOINTS, HEALTHY
from tests.support.families import FAMILIES, save_family
from tests.support.headers import deepseek_v4, from_headers


def findings_in(folder):
    outcome = check_structure(open_folder(folder), Settings())
    assert (outcome.unfinished, outcome.not_checked) == (None, [])
    return [finding for finding in outcome.findings if finding.rule != "missing-mtp"]


@pytest.mark.parametrize("name", HEALTHY)
def test_real_producers(name):
    expected = [("engine-refuses", "warning")] if "awq" in name else []
    assert [(finding.rule, finding.severity) for finding in findings_in(CHECKPOINTS / name)] == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_passes_whole_and_fails_without_its_last_layers_largest_tensor(family, tmp_path):
    file = save_family(family, tmp_path) / "model.safetensors"
    assert findings_in(tmp_path) == []

    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    in_last_layer = [name for name in tensors if ".3." in name.partition("experts")[0]]
    largest = max(in_last_layer, key=lambda name: tensors[name].numel())
    del tensors[largest]
    save_file(tensors, file)
    [finding] = findings_in(tmp_path)
    assert (finding.rule, finding.severity) == ("missing-weight", "error")
    assert finding.tensors[0].removesuffix(".weight") == largest.removesuffix(".weight")


def test_nvidias_deepseek_v4_layout():
    config, tensors, quant_config = deepseek_v4(layers=5, experts=3)
    outcome = check_structure(from_headers(config, tensors, hf_quant_config=quant_config), Settings())
    assert (outcome.findings, outcome.not_checked) == ([], [])
    assert outcome.metrics.weights.keys() == {"nvfp4", "fp8", "mxfp4", "plain"}


def every(specimen, suffix):
    return [tensor for name, tensor in specimen.tensors.items() if name.endswith(f".{suffix}")]


def every_input_scale_is_one(specimen):
    for scale in every(specimen, specimen.input_scale):
        scale.fill_(1)


def every_global_scale_is_one(specimen):
    for scale in every(specimen, specimen.global_scale):
        scale.fill_(1)


def massive_activations_in_one_down_proj(specimen):
    specimen.multiply(specimen.site(), specimen.input_scale, 2000)


def a_super_weight(specimen):
    specimen.multiply(specimen.site(), specimen.global_scale, 20)


def fp8_kv_cache_without_scales(specimen):
    for table in specimen.declarations:
        table["kv_cache_scheme"] = {"num_bits": 8, "type": "float"}


def exclusions_that_match_no_linear_layer(specimen):
    specimen.exclude("model.layers.0.input_layernorm", "model.visual*", "conv1d")


def scalars_in_bf16_and_of_either_rank(specimen):
    for name, tensor in specimen.tensors.items():
        if name.endswith((specimen.global_scale, specimen.input_scale)):
            specimen.tensors[name] = tensor.bfloat16().reshape([1] if tensor.ndim == 0 else [])


def siblings_in_different_files_and_a_stale_total_size(specimen):
    specimen.write_shards()


def one_config_file_alone(specimen):
    if specimen.dialect is Dialect.MODELOPT:
        del specimen.config["quantization_config"]


def the_other_config_file_alone(specimen):
    specimen.quant_config = None


def mixed_with_fp8(specimen):
    in_fp8(specimen)


def multimodal_prefixes_that_differ_between_config_and_files(specimen):
    specimen.tensors = {f"language_model.{name}": tensor for name, tensor in specimen.tensors.items()}
    specimen.tensors["vision_tower.encoder.layers.0.self_attn.q_proj.weight"] = torch.ones(16, 16)
    specimen.exclude("model.vision_tower.encoder.layers.0.self_attn.q_proj")
    declared = specimen.config.pop("quantization_config")
    specimen.config = {"model_type": "llava", "text_config": specimen.config, "quantization_config": declared}
    specimen.config["architectures"] = ["LlavaForConditionalGeneration"]


def stacked_experts(specimen):
    for layer in range(2):
        experts = f"model.layers.{layer}.mlp.experts"
        for leaf in ("gate_proj", "up_proj", "down_proj"):
            each = [specimen.take(f"{experts}.{expert}.{leaf}") for expert in range(4)]
            specimen.put(f"{experts}.{leaf}", {key: torch.stack([one[key] for one in each]) for key in each[0]})


def crlf_and_macos_twins(specimen):
    specimen.write_shards()
    for path in list(specimen.folder.iterdir()):
        if path.suffix == ".json":
            path.write_bytes(path.read_bytes().replace(b", ", b",\r\n"))
        path.with_name(f"._{path.name}").write_bytes(b"\x00\x05\x16\x07")


def links_into_a_cache(specimen):
    specimen.write()
    for path in list(specimen.folder.iterdir()):
        path.symlink_to(path.rename(specimen.folder.parent / f"blob-{path.name}"))


VARIATIONS = [
    every_input_scale_is_one,
    every_global_scale_is_one,
    massive_activations_in_one_down_proj,
    a_super_weight,
    fp8_kv_cache_without_scales,
    exclusions_that_match_no_linear_layer,
    scalars_in_bf16_and_of_either_rank,
    siblings_in_different_files_and_a_stale_total_size,
    one_config_file_alone,
    the_other_config_file_alone,
    mixed_with_fp8,
    multimodal_prefixes_that_differ_between_config_and_files,
    stacked_experts,
    crlf_and_macos_twins,
    links_into_a_cache,
]


@pytest.mark.parametrize("producer", ["modelopt", "ct"])
@pytest.mark.parametrize("vary", VARIATIONS)
def test_no_false_alarm(vary, producer, tmp_path):
    specimen = Fixture(CHECKPOINTS / f"qwen3-moe-{producer}", tmp_path / "my [model] 1", End.LAST)
    vary(specimen)
    if not specimen.is_written:
        specimen.write()
    assert findings_in(specimen.folder) == []


@pytest.mark.parametrize("producer", ["modelopt", "ct"])
def test_a_fault_in_a_stack_names_its_expert(producer, tmp_path):
    specimen = Fixture(CHECKPOINTS / f"qwen3-moe-{producer}", tmp_path / "model", End.LAST)
    stacked_experts(specimen)
    experts = "model.layers.1.mlp.experts"
    specimen.tensors[f"{experts}.down_proj.{specimen.global_scale}"][3] = 0
    specimen.tensors[f"{experts}.up_proj.{specimen.global_scale}"][2] *= 2
    specimen.write()
    named = {finding.rule: finding.tensors[0] for finding in findings_in(specimen.folder)}
    assert named == {"bad-global-scale": f"{experts}.down_proj[3]", "fused-scale-mismatch": f"{experts}.up_proj[2]"}


@pytest.mark.parametrize("producer", ["modelopt", "ct"])
def test_a_dead_expert_with_the_fallback_scale_only_warns(producer, tmp_path):
    specimen = Fixture(CHECKPOINTS / f"qwen3-moe-{producer}", tmp_path / "model", End.LAST)
    for name in map(specimen.site, ("gate_proj", "up_proj", "down_proj")):
        specimen.quantise(name, 0 * specimen.values(name))
    specimen.write()
    [finding] = findings_in(specimen.folder)
    assert (finding.rule, finding.severity, finding.count) == ("scale-outlier", "warning", 3)
    assert "dead or uncalibrated" in finding.message
