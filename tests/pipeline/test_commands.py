"""`check`, and what it must have in common with `validate`."""

import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from layerproof.cli.app import run
from layerproof.device.lease import release_devices
from layerproof.pipeline.commands import check
from layerproof.settings import Settings
from layerproof.stages.projections.runner import measure_layer
from tests.support import flow_runs
from tests.support.checkpoints import CHECKPOINTS, copy_of
from tests.support.flow_runs import plant_nan_scale, report_in

MODEL, SOURCE = str(CHECKPOINTS / "llama-ct"), str(CHECKPOINTS / "llama-bf16")
PROJECTION = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module", autouse=True)
def shared_worker():
    yield
    release_devices()


def test_a_layer_that_raises_leaves_the_findings_of_the_others(tmp_path, monkeypatch):
    folder = copy_of("llama-modelopt", tmp_path)
    plant_nan_scale(folder, PROJECTION)

    def raising(job, settings):
        if job.label == "layer 0":
            raise KeyError("planted")
        return measure_layer(job, settings)

    monkeypatch.setattr("layerproof.stages.projections.runner.measure_layer", raising)
    report = check(str(folder), Settings(device="cpu"))

    assert report.verdict == "fail"
    assert (report.findings[0].rule, report.findings[0].tensors) == ("nan-block-scale", [PROJECTION])
    assert "layer 0" in report.stages[-1].reason
    assert "planted" in str(report.not_checked)


@pytest.mark.parametrize("option", ["--stages=structure", "--config=config.yaml"])
def test_check_runs_only_the_stages_asked_for(tmp_path, monkeypatch, option):
    folder = copy_of("llama-modelopt", tmp_path)
    plant_nan_scale(folder, PROJECTION)
    (tmp_path / "config.yaml").write_text("stages: [structure, mla]")  # a config may be shared with `validate`
    monkeypatch.chdir(tmp_path)

    assert run(["check", str(folder), option, "--out=out"]) == 0

    report = report_in(tmp_path / "out")
    statuses = {stage["name"]: stage["status"] for stage in report["stages"]}
    assert statuses == {"fetch": "passed", "structure": "passed", "engine": "skipped", "projections": "skipped"}
    assert "projections" in [each["what"] for each in report["not_checked"]]


@pytest.mark.parametrize("flags", [[], [f"--engine-python={sys.executable}"]])
def test_a_config_that_names_none_of_its_stages_leaves_check_them_all(tmp_path, monkeypatch, flags):
    folder = copy_of("llama-modelopt", tmp_path)
    plant_nan_scale(folder, PROJECTION)
    (tmp_path / "config.yaml").write_text("stages: [generation, quality]")
    monkeypatch.chdir(tmp_path)

    assert run(["check", str(folder), "--config=config.yaml", "--target=sglang:h100", "--out=out", *flags]) == 1
    assert "nan-block-scale" in [finding["rule"] for finding in report_in(tmp_path / "out")["findings"]]


def test_check_refuses_a_flag_for_a_stage_that_it_lacks(capsys):
    assert run(["check", MODEL, "--stages", "mla"]) == 2
    assert "validate" in capsys.readouterr().err


@pytest.mark.slow
def test_check_and_validate_record_the_fingerprint_that_the_source_has_as_a_model(prefect_server):
    own = check(SOURCE, Settings(device="cpu")).model.fingerprint
    checked = check(MODEL, Settings(device="cpu", source=SOURCE))
    validated = flow_runs.validate(prefect_server, MODEL, source=SOURCE, stages="projections").report

    assert own
    assert checked.source.fingerprint == validated.source.fingerprint == own
    assert checked.model.fingerprint == validated.model.fingerprint


@pytest.mark.parametrize(
    "name", [f"{PROJECTION}.weight", "model.norm.weight", "model.layers.1.unpaired.weight", "unpaired.weight"]
)
def test_the_sources_fingerprint_changes_with_any_of_its_tensors(tmp_path, name):
    source = copy_of("llama-bf16", tmp_path)
    (file,) = source.glob("*.safetensors")
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    changed = tensors.setdefault(name, torch.ones(16, dtype=torch.bfloat16))

    fingerprints = []
    for _ in range(2):
        changed.view(torch.int16).view(-1)[-1] ^= 1
        save_file(tensors, file)
        fingerprints.append(check(MODEL, Settings(device="cpu", source=source)).source.fingerprint)

    assert all(fingerprints)
    assert fingerprints[0] != fingerprints[1] == check(str(source), Settings(device="cpu")).model.fingerprint
