"""The real exports of Quark, torchao, auto-round and ModelOpt's block FP8: healthy, and with the usual faults."""

import shutil
from functools import partial

import pytest
import torch

from layerproof.checkpoint.opening import open_folder
from layerproof.formats.decoding import dense
from layerproof.formats.matrices import cut, whole
from layerproof.io.reader import reader_for
from layerproof.pipeline.commands import check
from layerproof.selftest.faults import completeness, dialects, source, values
from layerproof.selftest.fixture import End, Fixture
from layerproof.settings import Settings
from layerproof.stages.structure import check_structure
from tests.support.checkpoints import CHECKPOINTS
from tests.support.streaming import generation_of, quality_of, rewrite, rules_of

EXPORTS, SOURCE = CHECKPOINTS.parent / "exports", CHECKPOINTS / "llama-bf16"
NVFP4 = {"llama-quark": "quark", "llama-torchao": "torchao", "llama-autoround": "auto-round"}
BLOCK_FP8 = "llama-modelopt-fp8-block"
# torchao gives q, k and v a global scale each, and vLLM refuses auto-round's nv_fp.
TRUE_WARNINGS = {"llama-torchao": {"fused-scale-mismatch"}, "llama-autoround": {"engine-refuses"}}


def graded(findings):
    return {(finding.rule, finding.severity) for finding in findings if finding.severity != "info"}


def structure_of(folder, **settings):
    return check_structure(open_folder(folder), Settings(**settings))


def written(fixture):
    fixture.write()
    return fixture.folder


@pytest.fixture(params=NVFP4)
def fixture(request, tmp_path):
    return Fixture(EXPORTS / request.param, tmp_path / "model", End.LAST)


@pytest.mark.parametrize("name", [*NVFP4, BLOCK_FP8])
def test_a_healthy_export_passes_with_its_source_and_without(name, device):
    assert structure_of(EXPORTS / name).metrics.dialect == NVFP4.get(name)
    for path in (None, str(SOURCE)):
        report = check(str(EXPORTS / name), Settings(device=device, source=path))
        assert report.verdict == "pass"
        assert graded(report.findings) == {(rule, "warning") for rule in TRUE_WARNINGS.get(name, ())}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*NVFP4, BLOCK_FP8])
def test_its_shards_stream_exactly_and_stay_near_the_source(name, device):
    outcome = generation_of(EXPORTS / name, device)
    assert (outcome.findings, outcome.metrics.max_logit_difference) == ([], 0)
    quality = quality_of(EXPORTS / name, SOURCE, device)
    assert rules_of(quality) == []
    assert quality.metrics.input_scales_measured == (14 if name in ("llama-quark", "llama-autoround") else None)


USUAL_FAULTS = [
    values.one_nan_block_scale,
    completeness.absent_block_scales,
    completeness.absent_global_scale,
    source.global_scale_doubled,
    source.nibbles_swapped,
]


@pytest.mark.parametrize("fault", USUAL_FAULTS, ids=lambda fault: fault.plant.__name__)
def test_no_dialect_hides_a_usual_fault(fixture, fault, device):
    culprit = fault.plant_in(fixture)
    report = check(str(fixture.folder), fault.settings(Settings(device=device), SOURCE))
    assert fault.miss(culprit, report.findings) is None
    assert {finding.rule for finding in report.findings if finding.severity == "error"} == {fault.rule.name}


def test_no_dialect_hides_a_fused_mismatch_from_an_engine(fixture):
    name = fixture.multiply(fixture.site("up_proj"), fixture.global_scale, 2)
    findings = structure_of(written(fixture), targets="sglang:b200").findings
    assert any(
        (each.rule, each.severity) == ("fused-scale-mismatch", "error") and name in each.tensors for each in findings
    )


def test_a_layer_that_was_dequantised_is_still_declared(fixture):
    name = fixture.site("o_proj")
    fixture.take(name)
    fixture.put(name, {"weight": torch.ones(128, 128, dtype=torch.bfloat16)})
    [finding] = (each for each in structure_of(written(fixture)).findings if each.severity == "error")
    assert (finding.rule, finding.tensors) == ("plain-layer-declared-quantised", [name])


@pytest.mark.parametrize("value", ["text", -1, [], [[]], ["x", 1], {"x": [1]}, {"(": {}}], ids=repr)
@pytest.mark.slow
def test_no_value_in_its_config_breaks_the_stage_or_passes_a_fault(fixture, value):
    del fixture.tensors[f"{fixture.site()}.{fixture.scales}"]
    table = fixture.config["quantization_config"]
    for key in [*table, "extra_config"]:
        fixture.config["quantization_config"] = table | {key: value}
        outcome = structure_of(written(fixture))
        assert outcome.unfinished or "missing-scale" in rules_of(outcome), key


@pytest.mark.parametrize(
    "rewritten",
    [dialects.in_quark, dialects.in_torchao, dialects.in_auto_round, partial(dialects.in_block_fp8, tile=32)],
)
def test_the_selftests_models_are_healthy_before_their_faults(rewritten, tmp_path):
    name = "qwen3-moe-ct" if rewritten is dialects.in_auto_round else "qwen3-moe-modelopt"
    fixture = Fixture(CHECKPOINTS / name, tmp_path / "model", End.LAST)
    rewritten(fixture)
    settings = Settings(device="cpu", targets="sglang:h100")
    report = check(str(written(fixture)), settings)
    assert (report.verdict, graded(report.findings)) == ("pass", set())


def test_an_engine_that_refuses_a_dialect_fails_it_and_one_without_rules_says_so():
    assert graded(structure_of(EXPORTS / "llama-autoround", targets="vllm:b200").findings) == {
        ("engine-refuses", "error")
    }
    outcome = structure_of(EXPORTS / "llama-quark", targets="sglang:b200")
    assert "whether SGLang loads the NVFP4 of quark" in [each.what for each in outcome.not_checked]


@pytest.mark.parametrize("swizzled", [True, False])
@pytest.mark.parametrize("has_global_scale", [True, False])
def test_torchaos_weights_decode_as_torchao_decodes_them(swizzled, has_global_scale, tmp_path, device):
    torchao = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    matrix = torch.randn(304, 80, generator=torch.Generator().manual_seed(0))  # no whole number of tiles either way
    scale = matrix.abs().amax() / 2688 if has_global_scale else None
    theirs = torchao.NVFP4Tensor.to_nvfp4(matrix, per_tensor_scale=scale, is_swizzled_scales=swizzled)
    fixture = Fixture(EXPORTS / "llama-torchao", tmp_path / "model", End.LAST)
    stored = zip(fixture.dialect.spec.suffixes, (theirs.qdata, theirs.scale, scale), strict=False)
    fixture.put("extra", {suffix: tensor for suffix, tensor in stored if tensor is not None})
    weight = open_folder(written(fixture)).weights["extra"]
    assert (weight.defect, weight.swizzled) == (None, swizzled)
    for start, stop in ((0, 304), (130, 140), (250, 304)):
        [rows] = cut((whole(weight),), start, stop)
        ours = dense(rows.weight, reader_for(torch.device(device)).read(rows.weight.tensors), fast=True)[rows.as_slice]
        torch.testing.assert_close(ours.cpu(), theirs.dequantize(torch.float32)[start:stop])


@pytest.mark.parametrize("fixture", ["llama-torchao"], indirect=True)
def test_torchao_may_declare_that_it_has_no_global_scales(fixture):
    fixture.config["quantization_config"]["quant_type"]["default"]["_data"]["use_dynamic_per_tensor_scale"] = False
    fixture.tensors = {name: each for name, each in fixture.tensors.items() if not name.endswith(fixture.global_scale)}
    assert rules_of(structure_of(written(fixture))) == ["sibling-mismatch"]  # the metadata still lists them
    fixture.metadata = {key: text.replace('"per_tensor_scale", ', "") for key, text in fixture.metadata.items()}
    assert rules_of(structure_of(written(fixture))) == []


@pytest.mark.slow
@pytest.mark.parametrize("fixture", ["llama-torchao"], indirect=True)
def test_quality_rounds_dynamic_activations(fixture):
    fixture.config["quantization_config"]["quant_type"]["default"]["_type"] = "NVFP4DynamicActivationNVFP4WeightConfig"
    outcome = quality_of(written(fixture), SOURCE)
    assert outcome.not_checked == [] and 2 * outcome.metrics.mean_kl < outcome.metrics.w4a4_mean_kl < 0.05


DOWN = "model.layers.1.mlp.down_proj"


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        (lambda tensors: tensors[f"{DOWN}.weight_scale"][0, 0, 1].fill_(torch.nan), "non-finite-values"),
        (lambda tensors: tensors.pop(f"{DOWN}.weight_scale"), "missing-scale"),
        (lambda tensors: tensors[f"{DOWN}.weight_scale"].mul_(2), "global-scale-off"),
        (
            lambda tensors: tensors.update({f"{DOWN}.weight_scale": tensors[f"{DOWN}.weight_scale"].amax()}),
            "format-mismatch",
        ),
    ],
    ids=["nan", "absent", "doubled", "one-for-all-tiles"],
)
def test_faults_in_modelopts_block_fp8(change, rule, tmp_path, device):
    folder = rewrite(shutil.copytree(EXPORTS / BLOCK_FP8, tmp_path / "model"), change)
    report = check(str(folder), Settings(device=device, source=str(SOURCE)))
    assert rule in [each.rule for each in report.findings if each.severity == "error" and DOWN in each.tensors]
