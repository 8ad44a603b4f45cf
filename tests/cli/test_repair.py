import pytest

from layerproof import api
from layerproof.cli.app import run
from layerproof.selftest.faults import config, fusion, scales
from tests.support.checkpoints import CHECKPOINTS
from tests.support.repairs import differing, files_in, fixture_of, planted, settings_for

pytestmark = pytest.mark.slow


def repair(model, to, *flags):
    return run(["repair", str(model), "--to", str(to), "--device", "cpu", *map(str, flags)])


def test_a_finding_offers_the_repair_and_the_repair_ends_with_the_copys_report(tmp_path, capsys):
    model = planted(fusion.up_proj_with_its_own_scale, "llama-ct", tmp_path)
    assert run(["inspect", str(model)]) == 1
    assert "`layerproof repair` can mend it" in " ".join(capsys.readouterr().out.split())

    assert repair(model, tmp_path / "copy", "--out", tmp_path / "report") == 0

    printed, report = " ".join(capsys.readouterr().out.split()), api.load_report(tmp_path / "report")
    assert printed.startswith("mended fused-scale-mismatch (small loss)")
    assert f"{report.repair.changes[0].loss_db:.2f} dB" in printed
    assert (report.verdict, report.model.id) == ("pass", str(tmp_path / "copy"))


def test_an_error_that_remains_is_exit_1_with_the_reason(tmp_path, capsys):
    fixture = fixture_of("llama-ct", tmp_path)
    config.packed_layer_excluded.plant(fixture)
    scales.zero_input_scale.plant_in(fixture)

    assert repair(fixture.folder, tmp_path / "copy", "--dry-run") == 1
    planned = capsys.readouterr().out
    assert not (tmp_path / "copy").exists()
    assert repair(fixture.folder, tmp_path / "copy") == 1

    assert "would mend  packed-layer-excluded" in planned
    assert "would leave  bad-input-scale" in planned
    assert "Not repaired. The right value could only be found by calibrating" in " ".join(
        capsys.readouterr().out.split()
    )
    assert repair(fixture.folder, tmp_path / "copy") == 2


def test_a_dry_run_that_cannot_read_the_weights_is_incomplete(tmp_path, capsys):
    fixture = fixture_of("llama-ct", tmp_path)
    fixture.declarations[0]["format"] = "pack-quantized"
    fixture.write()

    assert repair(fixture.folder, tmp_path / "copy", "--dry-run") == 3
    assert "incomplete  projections" in capsys.readouterr().out
    assert repair(fixture.folder, tmp_path / "copy") == 3


def test_the_api_plans_what_it_then_does(tmp_path):
    model = planted(config.packed_layer_excluded, "llama-modelopt", tmp_path)
    plan = api.repair(model, tmp_path / "copy", settings_for(), dry_run=True)
    assert list(tmp_path.iterdir()) == [model]
    assert api.repair(model, tmp_path / "copy", settings_for()).repair == plan


def test_a_hub_model_is_copied_with_its_code_and_shares_no_inode_with_its_download(fake_hub, tmp_path):
    files = files_in(CHECKPOINTS / "llama-ct") | {"modeling.py": b"raise SystemExit"}
    fake_hub.push("org/model", files)
    assert repair("org/model", tmp_path / "copy") == 0
    assert files_in(tmp_path / "copy") == files
    assert all(path.stat().st_nlink == 1 for path in (tmp_path / "copy").iterdir())


def test_a_download_with_the_wrong_hash_is_not_made_into_a_copy_that_passes(fake_hub, tmp_path, capsys):
    files = files_in(CHECKPOINTS / "llama-ct")
    fake_hub.push("org/model", files)
    fake_hub.fail("model.safetensors", body=files["model.safetensors"][:-1] + b"?", times=9)
    assert repair("org/model", tmp_path / "copy") == 3
    assert "hash" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_a_model_in_s3_is_repaired(s3, tmp_path):
    s3.upload("model", files_in(planted(config.saved_from_inside_torch_compile, "llama-ct", tmp_path)))
    assert repair(f"s3://{s3.name}/model", tmp_path / "copy") == 0
    assert differing(tmp_path / "copy", CHECKPOINTS / "llama-ct") == set()
