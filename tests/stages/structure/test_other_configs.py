"""The keys of FP8's and Quark's configs that engines go by."""

import json
import shutil

import pytest

from layerproof.checkpoint.opening import open_folder
from layerproof.settings import Settings
from layerproof.stages.structure import check_structure
from layerproof.streaming.emulation import Quantisation
from tests.support.checkpoints import CHECKPOINTS
from tests.support.other_configs import CASES, PROJECTIONS, fp8, quark
from tests.support.repairs import repaired


def graded(folder, target="vllm:h100"):
    findings = check_structure(open_folder(folder), Settings(targets=[target])).findings
    return [f"{finding.severity} {finding.rule}" for finding in findings]


@pytest.mark.parametrize("case", CASES)
def test_a_config_against_its_tensors(case, tmp_path):
    make, edits, rule = CASES[case]
    assert graded(make(tmp_path / "model", **edits)) == ([f"error {rule}"] if rule else [])


@pytest.mark.parametrize("case", [case for case, (_, _, rule) in CASES.items() if "exclu" in str(rule)])
def test_repair_writes_the_list_as_vllm_reads_it(case, tmp_path):
    make, edits, _ = CASES[case]
    assert repaired(make(tmp_path / "model", **edits), target="vllm:h100")[1].verdict == "pass"


def test_only_vllm_wants_whole_names(tmp_path):
    assert graded(fp8(tmp_path / "model", plain=True, ignored_layers=["down_proj"]), "sglang:h100") == []


@pytest.mark.parametrize(
    ("scaled", "suffix", "expected"),
    [
        ([], "input_scale", ["error missing-scale"]),
        (PROJECTIONS[1:], "input_scale", ["error missing-scale"]),
        (PROJECTIONS, "activation_scale", []),  # as transformers names it
    ],
)
def test_a_static_scheme_needs_every_input_scale(scaled, suffix, expected, tmp_path):
    assert graded(fp8(tmp_path / "model", scaled, suffix, activation_scheme="static")) == expected


def test_a_method_that_no_tensor_has(tmp_path):
    assert graded(fp8(tmp_path / "model", quant_method="mxfp4")) == ["error format-mismatch"]


@pytest.mark.parametrize("algorithm", ["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8"])
def test_scales_by_tile_under_a_config_with_other_tiles(algorithm, tmp_path):
    export = CHECKPOINTS.parent / "exports/llama-modelopt-fp8-block"
    folder = shutil.copytree(export, tmp_path / "model", ignore=shutil.ignore_patterns("hf_quant_config.json"))
    assert "error format-mismatch" not in graded(folder)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}
    (folder / "config.json").write_text(json.dumps(config))
    assert "error format-mismatch" in graded(folder)


@pytest.mark.parametrize(("group", "declared"), [(["*k_proj", "*v_proj"], "FP8"), ([], None)])
def test_quarks_kv_cache_is_emulated(group, declared, tmp_path):
    folder = quark(tmp_path / "model", export={"kv_cache_group": group})
    assert Quantisation(open_folder(folder)).as_declared().kv_cache == declared
