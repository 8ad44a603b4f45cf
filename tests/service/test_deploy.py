"""What deploying again keeps. `up` deploys at every start."""

import pytest
from prefect.client.schemas.actions import DeploymentUpdate

from layerproof.cli.app import run
from layerproof.service.definitions import VALIDATE, WATCH, deployment_names
from layerproof.service.launch import find_deployment


@pytest.fixture
def client(prefect_server):
    yield prefect_server
    for name in deployment_names():
        prefect_server.delete_deployment(find_deployment(prefect_server, name).id)


@pytest.mark.slow
def test_defaults_that_were_saved_in_the_ui_are_kept(client, tmp_path, capsys):
    saved = {
        VALIDATE: {"model": "acme/m", "settings": {"targets": ["vllm:h100"]}},
        "check-kernels": {"settings": {"stages": ["mla"]}},
        WATCH: {"watch_list": "/etc/saved.yaml"},
    }

    def parameters():
        return {name: find_deployment(client, name).parameters for name in saved}

    assert run(["deploy"]) == 0
    for name, own in saved.items():
        client.update_deployment(find_deployment(client, name).id, DeploymentUpdate(parameters=own))
    assert (run(["deploy"]), parameters()) == (0, saved)
    assert "what /etc/saved.yaml lists" in capsys.readouterr().out

    (tmp_path / "watch.yaml").touch()
    assert run(["deploy", "--watch", str(tmp_path / "watch.yaml")]) == 0
    assert parameters() == saved | {WATCH: {"watch_list": str(tmp_path / "watch.yaml")}}
    assert run(["deploy"]) == 0
    assert not parameters()[WATCH].get("watch_list")  # that one came from the flag, and goes with it


@pytest.mark.slow
def test_a_paused_nightly_run_stays_paused_when_its_settings_change(client, tmp_path):
    def deploy(profile):
        entries = (f"- {{model: acme/{name}, cron: 0 0 29 2 *, profile: {profile}}}\n" for name in ("paused", "active"))
        (tmp_path / "watch.yaml").write_text("nightly:\n" + "".join(entries))
        assert run(["deploy", "--watch", str(tmp_path / "watch.yaml")]) == 0
        return {each.parameters["model"]: each for each in find_deployment(client, VALIDATE).schedules}

    before = deploy("quick")["acme/paused"]
    client.update_deployment_schedule(before.deployment_id, before.id, active=False)
    after = deploy("nightly")
    assert after["acme/paused"].id != before.id
    assert {model: each.active for model, each in after.items()} == {"acme/paused": False, "acme/active": True}
