"""`layerproof validate` on checkpoints from the real quantisers."""

import socket

import pytest

from layerproof.cli.app import run
from tests.support.checkpoints import CHECKPOINTS, copy_of
from tests.support.flow_runs import double_global_scale, plant_nan_scale, report_in

SOURCE = CHECKPOINTS / "llama-bf16"
PROJECTION = "model.layers.1.mlp.down_proj"


def validate(*arguments):
    return run(["validate", *map(str, arguments)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "stages"), [("llama-modelopt", "shard,projections,generation,quality"), ("llama-ct", "projections")]
)
def test_healthy_checkpoints_pass_against_their_source(warm_device, tmp_path, capsys, name, stages):
    options = ["--source", SOURCE, "--stages", stages, "--device", "cpu", "--max-new-tokens", 2, "--out", tmp_path]

    assert validate(CHECKPOINTS / name, *options) == 0

    assert capsys.readouterr().out.split()[0] == "PASS"
    passed = {stage["name"] for stage in report_in(tmp_path)["stages"] if stage["status"] == "passed"}
    assert passed == {"fetch", "structure", *stages.split(",")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "rule"), [(plant_nan_scale, "nan-block-scale"), (double_global_scale, "global-scale-off")]
)
def test_one_bad_scale_exits_1_and_names_the_tensor(warm_device, tmp_path, capsys, plant, rule):
    folder = copy_of("llama-modelopt", tmp_path)
    plant(folder, PROJECTION)

    options = ["--source", SOURCE, "--stages", "projections,generation", "--device", "cpu", "--out", tmp_path / "out"]
    assert validate(folder, *options) == 1

    assert PROJECTION in capsys.readouterr().out
    errors = [finding for finding in report_in(tmp_path / "out")["findings"] if finding["severity"] == "error"]
    assert [(finding["rule"], finding["tensors"]) for finding in errors] == [(rule, [PROJECTION])]


def test_a_stage_that_cannot_finish_exits_3(prefect_server, monkeypatch, capsys):
    monkeypatch.setattr("layerproof.stages.structure.check_structure", lambda *_: 1 / 0)

    assert validate(SOURCE, "--stages", "structure") == 3
    assert "ZeroDivisionError" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        (["/no/such/folder"], "/no/such/folder"),
        ([SOURCE, "--source", "/no/such/source"], "--source"),
        ([SOURCE, "--stages", "sharding"], "stages"),
        ([SOURCE, "--config", "quik"], "quick"),
        ([SOURCE, "--device", "cuda:99"], "cuda:99"),
        ([SOURCE, "--out", SOURCE / "config.json" / "out"], "--out"),
    ],
)
def test_bad_input_gets_one_line_and_starts_no_server(home, monkeypatch, capsys, arguments, told):
    monkeypatch.delenv("PREFECT_API_URL", raising=False)

    assert validate(*arguments) == 2

    (line,) = capsys.readouterr().err.splitlines()
    assert told in line
    assert not (home / "prefect").exists()


def test_a_server_that_does_not_answer_gets_one_line(prefect_server, capsys):
    from prefect.settings import PREFECT_API_URL, temporary_settings

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/api"
        with temporary_settings({PREFECT_API_URL: url}):
            assert validate(SOURCE) == 3

    (line,) = capsys.readouterr().err.splitlines()
    assert url in line


@pytest.mark.gpu
def test_the_whole_flow_passes_on_a_gpu_with_the_real_kernels(prefect_server, tmp_path):
    import torch

    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("FlashMLA needs Hopper")

    flags = ["--source", SOURCE, "--device", "cuda", "--max-vram-gb", "16", "--out", tmp_path]  # room for other tests
    assert validate(CHECKPOINTS / "llama-modelopt", *flags) == 0

    report = report_in(tmp_path)
    assert {stage["status"] for stage in report["stages"] if stage["name"] not in ("engine", "serving")} == {"passed"}
    kernels = report["environment"]["kernels"]
    assert kernels["projections"]["name"] == kernels["linear"]["name"] == "triton"
    assert "flash-mla" in kernels["mla"]["name"].replace("_", "-")  # the module, or the hub's repo
    assert kernels["mla"]["origin"] != "built in"
