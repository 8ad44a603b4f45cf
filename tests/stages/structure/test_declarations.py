"""Configs that no longer fit their weights, what lies around integer weights, and what only some engines serve."""

import pytest
import torch

from layerproof.checkpoint.opening import open_folder
from layerproof.formats.weight import Format
from layerproof.selftest.faults import completeness, dialects
from layerproof.selftest.fixture import End, Fixture
from layerproof.settings import Settings
from layerproof.stages.structure import check_structure
from tests.support.checkpoints import CHECKPOINTS

EXPORTS = CHECKPOINTS.parent / "exports"
UNSUPPORTED = ("unsupported-format", "warning")


@pytest.fixture
def fixture(tmp_path):
    return Fixture(CHECKPOINTS / "qwen3-moe-ct", tmp_path / "model", End.LAST)


def findings_of(model, **settings):
    if isinstance(model, Fixture):
        model.write()
        model = model.folder
    return check_structure(open_folder(model), Settings(**settings)).findings


def graded(model, **settings):
    return [(finding.rule, finding.severity) for finding in findings_of(model, **settings)]


def in_int4(fixture, method):
    """The tensors' names, dtypes and shapes. Nothing reads their values."""
    for weight in (weight for weight in fixture.weights if weight.format is Format.NVFP4):
        rows, columns = weight.shape
        codes, scales = torch.ones(rows, columns // 8, dtype=torch.int32), torch.ones(rows, columns // 32).half()
        fixture.take(weight.name)
        if method == "gptq":
            zeros = torch.ones(columns // 32, rows // 8, dtype=torch.int32)
            fixture.put(
                weight.name, {"qweight": codes.T.contiguous(), "scales": scales.T.contiguous(), "qzeros": zeros}
            )
        else:
            shape = torch.tensor(weight.shape)
            fixture.put(weight.name, {"weight_packed": codes, "weight_scale": scales, "weight_shape": shape})
    if method == "gptq":
        fixture.config["quantization_config"] = {"quant_method": "gptq", "bits": 4, "group_size": 32}
        fixture.codes, fixture.scales = "qweight", "scales"
    else:
        weights = {"type": "int", "num_bits": 4, "group_size": 32, "strategy": "group"}
        group = {"targets": ["Linear"], "weights": weights}
        fixture.declarations[0].update(format="pack-quantized", config_groups={"group_0": group})


@pytest.fixture(params=["gptq", "compressed-tensors"])
def integer(request, fixture):
    in_int4(fixture, request.param)
    return fixture


@pytest.mark.parametrize("in_a_group", [False, True])
def test_mxfp6_is_named_and_not_read_as_another_format(fixture, in_a_group):
    table = fixture.declarations[0]
    (table["config_groups"]["group_0"] if in_a_group else table)["format"] = "mxfp6-pack-quantized"
    [finding] = findings_of(fixture)
    assert (finding.rule, finding.severity) == UNSUPPORTED and "mxfp6" in finding.message


def test_integer_weights_are_named_and_are_no_fault(integer):
    [finding] = findings_of(integer)
    assert (finding.rule, finding.severity) == UNSUPPORTED and "(integer)" in finding.message


@pytest.mark.parametrize(
    ("lost", "rule"),
    [
        ("mlp.experts.3.", "missing-expert"),
        ("mlp.experts.3.up_proj.", "missing-weight"),
        ("self_attn.o_proj.{codes}", "missing-weight"),
        ("self_attn.o_proj.{scales}", "missing-scale"),
        ("input_layernorm.", "missing-weight"),
        ("mlp.gate.", "missing-weight"),
    ],
)
def test_what_is_absent_around_integer_weights_is_found(integer, lost, rule):
    prefix = "model.layers.1." + lost.format(codes=integer.codes, scales=integer.scales)
    integer.tensors = {name: tensor for name, tensor in integer.tensors.items() if not name.startswith(prefix)}
    assert sorted(graded(integer)) == [(rule, "error"), UNSUPPORTED]


def test_the_config_beside_integer_weights_is_checked(integer):
    completeness.config_of_another_vocabulary.plant(integer)
    assert ("shape-mismatch", "error") in graded(integer)


def test_an_integer_layer_that_is_ignored(fixture):
    in_int4(fixture, "compressed-tensors")
    fixture.exclude(fixture.site("o_proj"))
    assert sorted(graded(fixture)) == [("packed-layer-excluded", "error"), UNSUPPORTED]


@pytest.mark.parametrize("method", ["fp8", "mxfp4", "gptq", "awq"])
def test_a_quantised_config_over_plain_weights(fixture, method):
    dialects.in_block_fp8(fixture, packed=False)
    fixture.declarations[0]["quant_method"] = method
    assert ("plain-layer-declared-quantised", "error") in graded(fixture)


def test_one_plain_layer_among_fp8_peers_must_be_listed(fixture):
    dialects.in_block_fp8(fixture)
    plain = {"weight": torch.ones(fixture.tensors[f"{fixture.site('o_proj')}.weight"].shape, dtype=torch.bfloat16)}
    fixture.take(fixture.site("o_proj"))
    fixture.put(fixture.site("o_proj"), plain)
    assert graded(fixture) == [("plain-layer-declared-quantised", "error")]
    fixture.declarations[0]["modules_to_not_convert"].append(fixture.site("o_proj"))
    assert graded(fixture) == []


@pytest.mark.parametrize(("status", "is_wrong"), [("compressed", False), ("initialized", True), (None, True)])
def test_the_quantisation_status(fixture, status, is_wrong):
    fixture.declarations[0]["quantization_status"] = status
    assert graded(fixture) == [("wrong-quantisation-status", "warning")] * is_wrong


def test_experts_with_a_plain_down_proj_load_in_no_engine():
    [finding] = findings_of(EXPORTS / "qwen3-moe-ct-plain-down")
    assert finding.severity == "warning" and "vLLM" in finding.message and "SGLang" in finding.message
    for target in ("vllm:h100", "sglang:h100"):
        assert graded(EXPORTS / "qwen3-moe-ct-plain-down", targets=target) == [("engine-refuses", "error")]


@pytest.mark.parametrize(
    ("targets", "severity"),
    [([], "warning"), ("vllm:h100", None), ("vllm:h100:tp2", "error"), ("sglang:b200", "error")],
)
def test_rotations_at_run_time_go_by_the_target(targets, severity):
    assert graded(EXPORTS / "llama-ct-quip", targets=targets) == [("rotation-not-applied", severity)] * bool(severity)


@pytest.mark.parametrize(
    ("use", "is_applied"),
    [
        ({"location": "input", "targets": ["Linear"], "ignore": ["lm_head"]}, False),
        ({"location": "input", "targets": ["Linear"], "ignore": ["lm_head", "re:.*experts"]}, True),
        ({"location": "k_cache", "targets": ["re:.*self_attn$"]}, False),
        ({"location": "weight_input", "targets": ["Linear"]}, True),
    ],
)
def test_vllm_rotates_only_the_inputs_and_outputs_of_linear_layers(fixture, use, is_applied):
    fixture.declarations[0]["transform_config"] = {"config_groups": {"v": {"type": "hadamard", "apply": [use]}}}
    assert graded(fixture, targets="vllm:h100") == [("rotation-not-applied", "error")] * (not is_applied)
