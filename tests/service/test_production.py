"""The service files: their own commands and settings, against a real PostgreSQL and behind a password."""

import configparser
import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from layerproof.service.definitions import DEPLOYMENTS, PREFECT_FILE
from layerproof.service.server import server_environment
from tests.support.checkpoints import copy_of
from tests.support.site import Site, ended
from tests.support.waiting import patiently_until

SYSTEMD = DEPLOYMENTS / "systemd"
INSTALLED = "/opt/layerproof/bin/"
PASSWORD = "admin:not-a-secret"


def variables(name):
    return dict(re.findall(r"^(\w+)=(.*)$", (SYSTEMD / name).read_text(), re.MULTILINE))


def command_of(unit):
    parser = configparser.ConfigParser(strict=False)
    parser.read(SYSTEMD / f"layerproof-{unit}.service")
    return parser["Service"]["ExecStart"].removeprefix(INSTALLED).split()


def test_the_production_server_has_every_setting_of_a_local_one():
    places = {"PREFECT_HOME", "PREFECT_SERVER_DATABASE_CONNECTION_URL"}
    local = {name: value for name, value in server_environment().items() if name not in places}
    assert local.items() <= (variables("layerproof.env") | variables("server.env")).items()


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_accepts_the_units(tmp_path):
    for unit in SYSTEMD.glob("*.service"):
        (tmp_path / unit.name).write_text(unit.read_text().replace(INSTALLED, f"{sys.executable} -m "))
    units = list(tmp_path.iterdir())
    verified = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert (len(units), verified.returncode, re.findall(".*layerproof.*", verified.stderr)) == (4, 0, [])


@pytest.fixture
def postgres():
    """The folder of a new server's socket. It listens on no port."""
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if initdb is None:
        pytest.skip("needs PostgreSQL")
    user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            subprocess.run([Path(initdb).resolve().with_name(program), *arguments], user=user, cwd=folder, check=True)

        run("initdb", "--pgdata=data", "--username=layerproof", "--auth=trust", "--encoding=UTF8", "--no-sync")
        run("pg_ctl", "start", "--pgdata=data", "--log=log", "--timeout=600", f"--options=-k {folder} -h ''")
        try:
            run("createdb", f"--host={folder}", "--username=layerproof", "prefect")
            yield folder
        finally:
            run("pg_ctl", "stop", "--pgdata=data", "--mode=immediate")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_whole_chain_on_postgresql(postgres, tmp_path):
    with contextlib.closing(Site(tmp_path)) as site:

        def here(name):
            moved = {"/var/lib/layerproof": tmp_path, "/etc/layerproof": tmp_path, "/var/run/postgresql": postgres}
            pattern = "|".join([*moved, "4200"])
            return {
                k: re.sub(pattern, lambda m: str(moved.get(m[0], site.port)), v) for k, v in variables(name).items()
            }

        site.environment |= here("layerproof.env") | {"PREFECT_API_AUTH_STRING": PASSWORD}
        site.api.auth = tuple(PASSWORD.split(":"))
        site.serve(*command_of("server"), **here("server.env"), PREFECT_SERVER_API_AUTH_STRING=PASSWORD)
        (tmp_path / "drop").mkdir()
        checkpoint = copy_of("llama-ct", tmp_path / "drop")
        watched = "settle_seconds: 1\nfolders: [{folder: drop, profile: quick}]\n"
        (tmp_path / "watch.yaml").write_text(watched + "nightly: [{model: acme/kept, cron: 0 0 29 2 *}]")
        patiently_until(lambda: site.get("/health"))
        assert not list(tmp_path.rglob("*.db"))  # no SQLite has stepped in

        trigger = ("layerproof", "trigger", checkpoint, "--config", "quick")
        too_early, locked_out = site.start(*trigger), site.start(*trigger, PREFECT_API_AUTH_STRING="admin:wrong")
        assert "Run `layerproof deploy`" in ended(too_early, code=2)
        assert "PREFECT_API_AUTH_STRING" in ended(locked_out, code=2)

        site.run("layerproof", "deploy")
        site.run("prefect", "--no-prompt", "deploy", "--prefect-file", PREFECT_FILE, "--name", "validate-checkpoint")
        assert [each["parameters"]["model"] for each in site.deployment("validate-checkpoint")["schedules"]] == [
            "acme/kept"
        ]
        site.serve(*command_of("watcher"))
        site.serve(*command_of("gpu-worker"))
        site.require_one_pass(checkpoint)

        site.api.patch("/work_pools/layerproof-gpu", json={"is_paused": True}).raise_for_status()
        assert "PASS  drop/llama-ct" in ended(site.start(*trigger, "--wait"))
        assert "has not ended within 1 s" in ended(site.start(*trigger, "--force", "--timeout", 1), code=3)
        assert [run["state_type"] for run in site.validations(checkpoint)] == ["COMPLETED", "SCHEDULED"]
