"""How a watch run ends. tests/service/test_unattended.py follows it through to the validations."""

import subprocess
import sys
import threading

import pytest

from layerproof.flows.watch import watch_checkpoints
from layerproof.service.watcher.state import read_state, state_file
from layerproof.tasks import watch
from tests.support.checkpoints import copy_of


def watched(folder, text, **parameters):
    (folder / "watch.yaml").write_text(text)
    state = watch_checkpoints(str(folder / "watch.yaml"), **parameters, return_state=True)
    return state.name, state.message


def test_an_empty_list(prefect_server, tmp_path):
    assert watched(tmp_path, "") == ("Completed", "no checkpoints")


def test_a_bad_list_or_an_unwatched_repo_is_misuse(prefect_server, tmp_path):
    assert watched(tmp_path, "repo: []")[0] == "Misuse"
    assert watched(tmp_path, "", repo="acme/m") == ("Misuse", "The watch list does not cover acme/m.")


@pytest.mark.slow
def test_an_entry_that_hangs_holds_up_no_other(prefect_server, tmp_path, monkeypatch):
    release, poll = threading.Event(), watch.poll
    monkeypatch.setattr(watch, "POLL_TIMEOUT_SECONDS", 15)
    monkeypatch.setattr(watch, "poll", lambda e, *rest: release.wait() if "lost" in e.folder.name else poll(e, *rest))
    copy_of("llama-ct", tmp_path / "drop")
    ending = watched(tmp_path, "settle_seconds: 1000\nfolders: [{folder: lost}, {folder: drop}]")
    release.set()
    assert ending == ("Incomplete", f"1 failed, 1 waiting. {tmp_path}/lost/*: no answer within 15 s")


def test_a_checkpoint_whose_run_could_not_be_started_is_tried_again(prefect_server, tmp_path):
    copy_of("llama-ct", tmp_path / "drop")
    for _ in range(2):
        name, message = watched(tmp_path, "settle_seconds: 0\nfolders: [{folder: drop}]")
        assert (name, "has no validate-checkpoint deployment" in message) == ("Incomplete", True)
    assert [seen.is_done for seen in read_state(state_file()).checkpoints.values()] == [False]


def test_the_watcher_imports_no_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, layerproof.flows.watch; assert 'torch' not in sys.modules"], check=True
    )


def test_a_run_says_which_file_is_waited_for(prefect_server, tmp_path):
    step = copy_of("llama-ct", tmp_path / "drop")
    (step / "config.json").unlink()
    ending = watched(tmp_path, "settle_seconds: 0\nfolders: [{folder: drop}]")
    assert ending == ("Completed", f"1 waiting. {step}: config.json is absent")
