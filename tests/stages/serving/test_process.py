"""Starting the server, and that nothing of it is left however the run ends."""

import signal
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import psutil
import pytest

from layerproof.core.errors import CannotRunError
from layerproof.device.lease import lease
from layerproof.settings.sections import ServingSettings
from layerproof.stages.serving.connection import KEY_VARIABLE
from layerproof.stages.serving.process import started_server
from tests.support.site import is_alive
from tests.support.waiting import until

# A wrapper, a child that leaves its process group as vLLM's workers may, and a server of the folder's files.
SERVER = f"""
setsid sleep 600 &
echo $$ $! > {{model}}/pids
{sys.executable} -m http.server {{port}} --bind 127.0.0.1 --directory {{model}}
"""


def settings(script=SERVER, **more):
    return ServingSettings(command=["sh", "-c", script], **more)


def processes(folder):
    wrapper, child = (psutil.Process(int(pid)) for pid in (folder / "pids").read_text().split())
    return [wrapper, child, *wrapper.children()]


def have_ended(started):
    return not any(map(is_alive, started))


@pytest.mark.slow
@pytest.mark.parametrize("ending", [None, CannotRunError, KeyboardInterrupt])
def test_the_server_has_ended_when_the_block_has(ending, tmp_path):
    try:
        with started_server(tmp_path, settings()) as url:
            started = processes(tmp_path)
            assert httpx.get(f"{url}/pids").is_success
            if ending:
                raise ending
    except (CannotRunError, KeyboardInterrupt) as error:
        assert type(error) is ending
    assert have_ended(started)


@pytest.mark.slow
def test_the_server_ends_with_a_run_that_is_killed(tmp_path):
    script = f"""
import time
from tests.stages.serving.test_process import Path, settings, started_server
with started_server(Path({str(tmp_path)!r}), settings()):
    print(flush=True)
    time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[3], stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        started = processes(tmp_path)
        run.send_signal(signal.SIGKILL)
    until(lambda: have_ended(started))


@pytest.mark.slow
def test_a_process_that_began_since_the_guards_last_look_is_ended_too(tmp_path, monkeypatch):
    (guard := tmp_path / "guard.py").write_text(
        "import sys\nfrom layerproof.stages.serving import guard\nguard.POLL_SECONDS = 3600\nguard.guard(sys.argv[1:])"
    )
    monkeypatch.setattr("layerproof.stages.serving.process.GUARD", guard)
    with started_server(tmp_path, settings(f"sleep 0.2\n{SERVER}")):
        started = processes(tmp_path)
    assert have_ended(started)


@pytest.mark.slow
def test_a_folders_name_stays_text_in_a_shell(tmp_path):
    (folder := tmp_path / "a b; touch planted; $(touch planted)").mkdir()
    with started_server(folder, settings(f"cd {tmp_path}\n{SERVER}")):
        assert (folder / "pids").exists() and not (tmp_path / "planted").exists()


@pytest.mark.slow
def test_no_work_of_ours_gets_the_device_while_the_server_runs(tmp_path):
    order = []

    def work():
        with lease("auto"):
            order.append("work")

    with started_server(tmp_path, settings()):
        (waiting := threading.Thread(target=work)).start()
        waiting.join(0.5)
        order.append("server")
    waiting.join()
    assert order == ["server", "work"]


def test_a_command_that_fails_is_quoted_without_the_key(tmp_path, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "not-leak")
    failing = settings(f"echo {{model}} {{port}} ${KEY_VARIABLE} out of memory; exit 7")
    with pytest.raises(CannotRunError, match=r"exit code 7.*\[key\] out of memory"), started_server(tmp_path, failing):
        pass


@pytest.mark.slow
def test_a_server_that_is_never_ready_is_stopped(tmp_path):
    stuck = settings("echo $$ {port} > {model}/pid; exec sleep 600", start_seconds=10)
    with pytest.raises(CannotRunError, match=r"raise serving\.start_seconds"), started_server(tmp_path, stuck):
        pass
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text().split()[0]))
