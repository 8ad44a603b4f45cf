"""What was written against the release still works."""

import shlex
from pathlib import Path

import pytest
import yaml

from layerproof.api import check, load_settings
from layerproof.cli.app import app, run
from layerproof.settings.watch import load_watch_list
from tests.released.interface import interface
from tests.support.checkpoints import CHECKPOINTS, copy_of
from tests.support.flow_runs import plant_nan_scale

HERE = Path(__file__).parent
EXAMPLES = HERE / "examples"


def test_nothing_has_left_the_interface():
    assert set((HERE / "interface.txt").read_text().splitlines()) - set(interface()) == set()


def test_the_manuals_commands_parse():
    for line in (EXAMPLES / "commands.txt").read_text().splitlines():
        assert app.parse_args(shlex.split(line, comments=True)[1:], exit_on_error=False)


def test_a_config_that_names_every_setting_and_every_rule_keeps_its_meaning():
    stored = yaml.safe_load((HERE / "every-setting.yaml").read_text())
    loaded = load_settings(HERE / "every-setting.yaml").model_dump(mode="json")
    for key, value in stored.items():
        assert loaded[key] == (loaded[key] | value if isinstance(value, dict) else value)


def test_the_manuals_configs_and_watch_list_keep_their_meaning():
    settings = load_settings(EXAMPLES / "release.yaml")
    assert (list(map(str, settings.targets)), settings.max_vram_gb) == (["vllm:h100:tp8", "sglang:b200:tp1"], 24)
    assert load_settings(EXAMPLES / "worker.yaml").kernels.linear == "/opt/kernels/nvfp4_gemm"

    watch_list = load_watch_list(EXAMPLES / "watch.yaml")
    # The watcher's state knows an entry by this text. Under another, `skip_existing` would skip what is new.
    assert list(map(str, watch_list.watched)) == ["acme/model-NVFP4@main", "acme/*-NVFP4@main", "/data/exports/step-*"]
    assert watch_list.orgs[0].run_settings("x").source == "acme/x"
    assert [(entry.model, entry.cron) for entry in watch_list.nightly] == [("acme/model-NVFP4", "30 3 * * *")]


@pytest.mark.slow
def test_a_config_for_the_stages_of_another_command_takes_nothing_from_check(tmp_path):
    folder = copy_of("llama-modelopt", tmp_path)
    plant_nan_scale(folder, "model.layers.1.mlp.up_proj")
    report = check(folder, load_settings(None, {"stages": "mla,generation", "device": "cpu"}))
    assert (report.verdict, report.findings[0].rule) == ("fail", "nan-block-scale")


def test_inspect_does_not_need_the_source_of_a_config(tmp_path):
    (tmp_path / "release.yaml").write_text(f"source: {tmp_path / 'only-on-the-gpu-host'}")
    assert run(["inspect", str(CHECKPOINTS / "llama-ct"), "--config", str(tmp_path / "release.yaml")]) == 0
