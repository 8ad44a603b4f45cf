"""vLLM itself serves repaired copies. A server takes long to start, so each checkpoint has several faults."""

import pytest

from layerproof.checkpoint.opening import open_folder
from layerproof.pipeline.commands import inspect
from layerproof.selftest.faults import fusion, targets
from layerproof.stages import serving
from layerproof.stages.context import Context
from tests.support.checkpoints import source_of
from tests.support.repairs import fixture_of, repaired, settings_for
from tests.support.vllm import NEEDS_VLLM, served

pytestmark = NEEDS_VLLM

TARGET = "vllm:h100"


def dense_modelopt(fixture):
    fusion.up_proj_with_its_own_scale.plant(fixture)
    for leaf in ("q_proj", "k_proj", "v_proj"):
        fixture.exclude(f"*.self_attn.{leaf}")
        for name in fixture.sites(leaf):
            fixture.dequantise(name)
    for fault in (targets.tied_head_not_excluded, targets.quantisers_amax_left_in, targets.no_architectures):
        fault.plant(fixture)
    return {
        "fused-scale-mismatch",
        "exclusion-misread",
        "plain-layer-declared-quantised",
        "stray-tensor",
        "engine-refuses",
    }


def moe_modelopt(fixture):
    fusion.expert_with_unshared_scales.plant(fixture)
    for excluded in fixture.exclusion_lists:
        excluded[:] = [entry for entry in excluded if not entry.endswith("mlp.gate")]
    del fixture.config["quantization_config"], fixture.quant_config["producer"]
    return {"fused-scale-mismatch", "plain-layer-declared-quantised", "engine-refuses"}


def compressed_tensors(fixture):
    fusion.v_proj_with_its_own_scale.plant(fixture)
    targets.input_scales_under_a_weights_only_config.plant(fixture)
    return {"fused-scale-mismatch", "stray-tensor"}


@pytest.mark.parametrize(
    ("name", "plant", "bf16"),
    [
        ("llama-modelopt", dense_modelopt, []),
        ("qwen3-moe-modelopt", moe_modelopt, ["model.layers.0.self_attn"]),
        ("llama-ct", compressed_tensors, ["model.layers.0.mlp.up_proj"]),
    ],
    ids=["dense", "moe", "compressed-tensors"],
)
def test_vllm_serves_the_copy_of_what_it_refuses(name, plant, bf16, tmp_path):
    """Routed experts stay quantised: vLLM has no kernel for unquantised ones in its build for the tests."""
    fixture = fixture_of(name, tmp_path)
    rules = plant(fixture)
    fixture.write()
    findings = inspect(str(fixture.folder), settings_for(target=TARGET)).findings
    assert {finding.rule for finding in findings if finding.severity == "error"} == rules

    copy, report = repaired(fixture.folder, target=TARGET)
    if bf16:
        copy, report = repaired(copy, source_of(name), TARGET, bf16)

    assert (report.verdict, report.repair.left) == ("pass", [])
    checkpoint = open_folder(copy)
    with served(copy) as url:
        settings = settings_for(target=TARGET, serving={"endpoint": url, "tokens": 1000})
        outcome, _ = serving.run(Context(settings, checkpoint=checkpoint, shards=checkpoint))
    assert (outcome.findings, outcome.unfinished) == ([], None)
