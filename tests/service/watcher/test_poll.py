"""Which checkpoints are new and when they are ready, on a clock that the tests turn."""

import json
import math
import os
import shutil
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from layerproof.core.errors import CannotRunError
from layerproof.service.watcher import state
from layerproof.service.watcher.poll import PollResult, Ready, poll, record_runs
from layerproof.service.watcher.state import state_file
from layerproof.settings.watch import WatchList
from tests.support.checkpoints import CHECKPOINTS
from tests.support.fake_hub import files_in

SETTLE, PATIENCE = 60, 3600
FILES = files_in(CHECKPOINTS / "llama-ct")
WEIGHTS = FILES["model.safetensors"]
RETRAINED = FILES | {"model.safetensors": WEIGHTS[:-1] + bytes([WEIGHTS[-1] ^ 1])}
FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))


class Watcher:
    """Holds nothing between polls but the time, so every poll is one after a restart."""

    def __init__(self, **watch_list):
        self.watch_list = WatchList(settle_seconds=SETTLE, patience_seconds=PATIENCE, **watch_list)
        self.now = datetime(2026, 1, 1, tzinfo=UTC)

    def poll(self, after=0, repo=None):
        """The models that get a run."""
        self.now += timedelta(seconds=after)
        results = [(e, r) for e in self.watch_list.watched for r in poll(e, self.watch_list, self.now, repo)]
        self.statuses = {Path(r.name).name: f"{r.status}: {r.detail}" for _, r in results if isinstance(r, PollResult)}
        ready = [(entry, result) for entry, result in results if isinstance(result, Ready)]
        self.sources = [entry.run_settings(result.candidate.wildcard).source for entry, result in ready]
        record_runs([(result, "a-run") for _, result in ready])
        return [result.snapshot.model for _, result in ready]

    def settle(self, repo=None):
        assert self.poll(repo=repo) == []
        return self.poll(SETTLE, repo)


def write(folder, files):
    time.sleep(0.02)  # file times move in ticks of some milliseconds
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return str(folder)


def without(*names):
    return {name: content for name, content in FILES.items() if name not in names}


def index_of(*files):
    return {"model.safetensors.index.json": json.dumps({"weight_map": {file: file for file in files}}).encode()}


@pytest.fixture
def watcher(tmp_path):
    return Watcher(folders=[{"folder": tmp_path}])


def test_a_dropped_checkpoint_gets_one_run_once_it_has_settled(watcher, tmp_path):
    step = write(tmp_path / "run/step-1", FILES)
    assert [watcher.poll(after) for after in (0, SETTLE - 1, 1, 1, PATIENCE)] == [[], [], [step], [], []]


def test_a_file_that_is_still_being_filled_starts_the_wait_again(watcher, tmp_path):
    step = write(tmp_path / "step", FILES)
    watcher.poll()
    write(tmp_path / "step", {"model.safetensors": RETRAINED["model.safetensors"]})
    assert [watcher.poll(SETTLE), watcher.poll(SETTLE)] == [[], [step]]


UNFINISHED = {
    "short file": (FILES | {"model.safetensors": WEIGHTS[:-100]}, "ends at byte"),
    "no config": (without("config.json"), "config.json is absent"),
    "indexed shard absent": (
        without("model.safetensors") | {"a.safetensors": WEIGHTS} | index_of("a.safetensors", "b.safetensors"),
        "b.safetensors",
    ),
    "shard absent before the index": (without("model.safetensors") | {FIRST: WEIGHTS}, SECOND),
}


@pytest.mark.parametrize(("files", "why"), UNFINISHED.values(), ids=UNFINISHED)
def test_a_stalled_copy_is_waited_for_and_in_the_end_validated_as_it_is(watcher, tmp_path, files, why):
    step = write(tmp_path / "step", files)
    assert watcher.settle() == []
    assert why in watcher.statuses["step"]
    assert [watcher.poll(PATIENCE), watcher.poll(PATIENCE)] == [[step], []]


@pytest.mark.parametrize("draft", [".model.safetensors.Xy12ab", "model.safetensors.1A2b3C4d", "model.safetensors.tmp"])
def test_a_copy_over_an_older_checkpoint_is_waited_for(watcher, tmp_path, draft):
    step = write(tmp_path / "step", FILES | {draft: b"half", "._model.safetensors": b"", "model.safetensors.md5": b""})
    assert watcher.settle() == []
    (tmp_path / "step" / draft).unlink()
    assert watcher.poll() == [step]


def test_only_weights_and_configs_make_a_folder_new(watcher, tmp_path):
    step = write(tmp_path / "step", FILES)
    assert watcher.settle() == [step]
    write(tmp_path / "step", {"README.md": b"hi", "optimizer.pt": b"1", "config.json": FILES["config.json"]})
    assert watcher.settle() == []
    write(tmp_path / "step", {"config.json": FILES["config.json"] + b" "})
    assert watcher.settle() == [step]


def test_new_weights_of_the_same_size_and_time_are_new(watcher, tmp_path):
    step = write(tmp_path / "step", FILES)
    watcher.settle()
    before = (tmp_path / "step/model.safetensors").stat()
    write(tmp_path / "step", RETRAINED)
    os.utime(tmp_path / "step/model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert watcher.settle() == [step]


def test_a_trainers_folder(watcher, tmp_path):
    final = write(tmp_path, FILES | {"runs/events": b"", "draft/model.safetensors": WEIGHTS})
    assert watcher.settle() == [final]
    write(tmp_path / "tmp-checkpoint-500", FILES)
    assert watcher.settle() == []
    (tmp_path / "tmp-checkpoint-500").rename(tmp_path / "checkpoint-500")
    (tmp_path / "a-latest").symlink_to("checkpoint-500")
    (tmp_path / "loop").symlink_to(".")
    assert watcher.settle() == [str(tmp_path / "checkpoint-500")]
    shutil.rmtree(tmp_path / "checkpoint-500")
    assert watcher.poll(PATIENCE) == []


def test_weights_in_a_subfolder_count_if_the_index_names_them(watcher, tmp_path):
    files = without("model.safetensors") | {"parts/a.safetensors": WEIGHTS} | index_of("parts/a.safetensors")
    step = write(tmp_path / "step", files)
    assert watcher.settle() == [step]
    write(tmp_path / "step", {"parts/a.safetensors": RETRAINED["model.safetensors"]})
    assert watcher.settle() == [step]


def test_the_first_entry_that_covers_a_folder_decides(tmp_path):
    watcher = Watcher(
        folders=[
            {"folder": tmp_path, "pattern": "step-*", "source": "/masters/step-*"},
            {"folder": tmp_path, "depth": 1},
        ]
    )
    step, other, _ = (write(tmp_path / name, FILES) for name in ("step-7", "other", "too/deep"))
    assert (watcher.settle(), watcher.sources) == ([step, other], ["/masters/step-7", None])


def test_skip_existing(tmp_path):
    watcher = Watcher(folders=[{"folder": tmp_path, "skip_existing": True}])
    old = write(tmp_path / "old", FILES)
    assert watcher.settle() == []
    new = write(tmp_path / "new", FILES)
    assert watcher.settle() == [new]
    write(tmp_path / "old", RETRAINED)
    assert watcher.settle() == [old]


def test_a_folder_that_is_gone_is_an_error_and_not_an_empty_one(tmp_path):
    with pytest.raises(CannotRunError, match="Is it mounted"):
        Watcher(folders=[{"folder": tmp_path / "gone"}]).poll()


def test_only_weights_and_configs_make_a_commit_new(fake_hub):
    watcher = Watcher(repos=[{"repo": "acme/m"}])
    fake_hub.push("acme/m", FILES)
    watcher.poll()
    documented = fake_hub.push("acme/m", FILES | {"README.md": b"1"})  # nor does it start the wait again
    assert watcher.poll(SETTLE) == [f"acme/m@{documented}"]
    fake_hub.push("acme/m", FILES | {"README.md": b"2", "eval/results.json": b"{}"})
    fake_hub.push("acme/m", RETRAINED, ref="dev")
    assert watcher.settle() == []
    for files in (RETRAINED, RETRAINED | {"hf_quant_config.json": b"{}"}, RETRAINED | {"modeling.py": b""}):
        commit = fake_hub.push("acme/m", files)
        assert watcher.settle() == [f"acme/m@{commit}"]


def test_an_upload_in_several_commits_gets_one_run(fake_hub):
    watcher, files = Watcher(repos=[{"repo": "acme/m"}]), {}
    for more in ({"README.md": b""}, without("model.safetensors"), {FIRST: WEIGHTS}):
        fake_hub.push("acme/m", files := files | more)
        assert watcher.settle() == []
    commit = fake_hub.push("acme/m", files | {SECOND: WEIGHTS})
    assert watcher.settle() == [f"acme/m@{commit}"]


def test_an_organisation(fake_hub):
    fake_hub.page_size = 2
    watcher = Watcher(
        repos=[{"repo": "acme/b-NVFP4", "source": "lab/special"}],
        orgs=[{"org": "acme", "pattern": "*-nvfp4", "source": "acme/*"}],
    )
    pinned = {
        repo: f"{repo}@{fake_hub.push(repo, FILES)}"
        for repo in ("acme/a-NVFP4", "acme/b-NVFP4", "acme/a", "lab/c-NVFP4")
    }
    assert watcher.settle() == [pinned["acme/b-NVFP4"], pinned["acme/a-NVFP4"]]
    assert watcher.sources == ["lab/special", "acme/a"]
    fake_hub.requests.clear()
    assert watcher.poll(SETTLE) == []
    assert not [path for path in fake_hub.requests if "a-NVFP4" in path]  # the listing told that it had not moved


def test_an_unreachable_repo_stops_no_other_and_is_not_forgotten(fake_hub):
    watcher = Watcher(orgs=[{"org": "acme"}])
    up, down = (f"{repo}@{fake_hub.push(repo, FILES)}" for repo in ("acme/up", "acme/down"))
    fake_hub.fail("acme/down", status=503, times=math.inf)
    assert watcher.settle() == [up]
    assert watcher.statuses["down@main"].startswith("failed: The hub answered HTTP 503")
    fake_hub.faults.clear()
    assert watcher.settle() == [down]


@pytest.mark.parametrize(("kind", "entry"), [("orgs", {"org": "acme"}), ("repos", {"repo": "acme/old"})])
def test_a_rate_limit_at_the_first_poll_makes_nothing_new(fake_hub, kind, entry):
    watcher = Watcher(**{kind: [entry | {"skip_existing": True}]})
    fake_hub.push("acme/old", FILES)
    fake_hub.fail("acme/old/revision", status=429, times=4)
    [result] = poll(watcher.watch_list.watched[0], watcher.watch_list, datetime.now(UTC))
    assert (result.status, watcher.settle()) == ("failed", [])
    commit = fake_hub.push("acme/old", RETRAINED)
    assert watcher.settle() == [f"acme/old@{commit}"]


def test_a_repo_that_a_webhook_names_is_never_taken_for_an_existing_one(fake_hub):
    watcher = Watcher(orgs=[{"org": "acme", "skip_existing": True}])
    fake_hub.push("acme/old", FILES)
    commit = fake_hub.push("acme/new", FILES)
    assert watcher.settle(repo="acme/new") == [f"acme/new@{commit}"]
    assert watcher.settle() == []


@pytest.mark.parametrize("harm", [lambda file: file.write_text("{"), Path.unlink], ids=["damaged", "deleted"])
def test_a_lost_state_file_drops_no_new_checkpoint_and_skips_the_same_old_ones(tmp_path, harm):
    watcher = Watcher(folders=[{"folder": tmp_path, "skip_existing": True}])
    write(tmp_path / "old", FILES)
    watcher.poll()
    harm(state_file())
    new = write(tmp_path / "new", FILES)
    assert watcher.settle() == [new]


def test_a_damaged_state_with_no_backup_skips_nothing(tmp_path, caplog):
    watcher = Watcher(folders=[{"folder": tmp_path / name, "skip_existing": True} for name in "ab"])
    state_file().write_text("{")
    steps = [write(tmp_path / name / "step", FILES) for name in "ab"]
    assert watcher.settle() == steps
    assert "even under skip_existing" in caplog.text


def test_the_state_is_read_as_often_for_many_checkpoints_as_for_few(watcher, tmp_path, monkeypatch):
    """Each reading costs as much as there are checkpoints."""
    readings, counts, read = [], [], state.read_state
    monkeypatch.setattr(state, "read_state", lambda path: readings.append(path) or read(path))
    for batch in (range(2), range(2, 22)):
        for number in batch:
            (tmp_path / f"step-{number}").mkdir()
            (tmp_path / f"step-{number}/model.safetensors").touch()
        assert (watcher.poll(), len(watcher.poll(PATIENCE))) == ([], len(batch))
        counts.append(len(readings))
        readings.clear()
    assert counts[0] == counts[1]


def test_a_checkpoint_whose_run_could_not_be_made_is_shown_as_waiting(tmp_path):
    step = write(tmp_path / "drop/step-1", FILES)
    watch_list = WatchList(settle_seconds=0, folders=[{"folder": tmp_path / "drop"}])
    [ready] = poll(*watch_list.watched, watch_list, datetime.now(UTC))
    assert state.current_state().checkpoints[step].waits_for == "its run has yet to be made"
    record_runs([(ready, "a-run")])
    assert state.current_state().checkpoints[step].waits_for == ""


def test_a_named_chat_template_that_is_added_or_changed_gets_a_run(tmp_path):
    step, watcher = write(tmp_path / "step-1", FILES), Watcher(folders=[{"folder": tmp_path}])
    assert watcher.settle() == [step]
    for text in (b"{{ messages }}", b"{% broken"):
        write(tmp_path / "step-1", {"additional_chat_templates/tool_use.jinja": text})
        assert watcher.settle() == [step]
        assert watcher.settle() == []
