import os
import subprocess
import sys

import psutil
import pytest

from layerproof.core.errors import CannotRunError
from layerproof.service import supervisor
from layerproof.service.supervisor import Supervised
from tests.support.site import is_alive
from tests.support.waiting import until


def shell(script, folder):
    return Supervised("script", ["sh", "-c", script], os.environ, folder)


def announced(log):
    """The processes whose ids a script has printed, on one line."""
    line = until(lambda: log.exists() and log.read_text())
    return [psutil.Process(int(pid)) for pid in line.split()]


def test_a_process_that_will_not_end_is_killed_with_its_children(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "GRACE_SECONDS", 0.1)
    with shell("trap '' TERM; sleep 600 & echo $$ $!; wait", tmp_path) as script:
        processes = announced(script.log)
    assert not any(map(is_alive, processes))


def test_a_dead_process_is_started_again_and_its_orphans_are_not_forgotten(tmp_path):
    with shell("sleep 600 & echo $$ $!; wait", tmp_path) as script:
        parent, child = announced(script.log)
        assert not script.revive()
        parent.kill()
        until(script.revive)
        until(lambda: len(script.log.read_text().split()) == 4)
        assert is_alive(child)
    assert not is_alive(child)


def test_one_that_keeps_dying_is_reported_with_its_last_words(tmp_path):
    with (
        shell("echo the disk is full; exit 7", tmp_path) as script,
        pytest.raises(CannotRunError, match=r"(?s)keeps stopping \(exit code 7\).*the disk is full"),
    ):
        until(lambda: script.revive() and False)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process that its parent has died")
def test_a_killed_supervisor_takes_its_processes_with_it(tmp_path):
    program = f"""
import os, pathlib, time
from layerproof.service.supervisor import Supervised
with Supervised("script", ["sh", "-c", "echo $$; exec sleep 600"], os.environ, pathlib.Path({str(tmp_path)!r})):
    time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-c", program]) as parent:
        [process] = announced(tmp_path / "script.log")
        parent.kill()
    until(lambda: not is_alive(process))


def test_one_that_is_meant_to_end_gives_its_own_output_or_its_failure(tmp_path):
    with shell("echo no; exit 2", tmp_path) as script, pytest.raises(CannotRunError, match=r"(?s)code 2.*no$"):
        script.finish()
    with shell("echo done", tmp_path) as script:
        assert script.finish() == "done"
