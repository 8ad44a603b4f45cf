"""A LAYERPROOF_HOME that the release filled, in the hands of a user who has upgraded."""

import csv
import hashlib
import json
import shutil
import tarfile
from datetime import UTC, datetime
from pathlib import Path

import pytest

from layerproof.api import Settings, load_report
from layerproof.cli.app import run
from layerproof.service.watcher.poll import poll
from layerproof.settings.watch import WatchList
from tests.released.scenario import CHECKPOINTS, MODEL, RUNS, push_models
from tests.support.storage import addressed_by, counts, decode, fetched, sharded

HERE = Path(__file__).parent
EXIT_CODES = {"pass": 0, "fail": 1, "incomplete": 3}


@pytest.fixture
def stored(home, fake_hub):
    """Unpacks the home, and gives the folder of each run's report by its name in RUNS."""
    with tarfile.open(HERE / "home.tar.xz") as archive:
        archive.extractall(home, filter="data")
    push_models(fake_hub)
    return dict(zip(RUNS, sorted(home.glob("reports/*/*"), key=lambda folder: folder.name), strict=True))


def report_in(folder):
    return json.loads((folder / "report.json").read_text())


def leaves(value, path=()):
    """Every value that is no table or list, with the keys and indices that lead to it."""
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(inner, (*path, key))
    else:
        yield path, value


def relied_on(folder):
    """What a program that reads a run's files may count on."""
    report = report_in(folder)
    del report["changes"], report["settings"]
    report["stages"] = {stage["name"]: stage for stage in report["stages"]}
    keys = {
        ".".join(key for key in path if isinstance(key, str)) for path, value in leaves(report) if value is not None
    }
    with (folder / "projections.csv").open() as table:
        columns = next(csv.reader(table))
    return {
        *keys,
        *(f"file {file.name}" for file in folder.iterdir()),
        *(f"column {place} is {name}" for place, name in enumerate(columns)),
        *(f"model {key} is {value}" for key, value in report["model"].items()),
        *(f"{name} {stage['status']}" for name, stage in report["stages"].items()),
        *(f"{finding['severity']} {finding['rule']} in {finding['tensors']}" for finding in report["findings"]),
        *(f"case {case['stage']}/{case['case']}" for case in report["kernel_cases"] if case["stage"] != "attention"),
    }


def test_every_report_opens_whole(stored):
    for folder in stored.values():
        written, report = report_in(folder), load_report(folder)
        assert dict(leaves(written)).items() <= dict(leaves(json.loads(report.model_dump_json()))).items()
        assert Settings(**report.settings).device == "cpu"


def test_diff_finds_the_stored_runs(stored, capsys):
    assert run(["diff", stored["check"].name, f"{MODEL}~1"]) == 0
    assert "damaged-rows" in capsys.readouterr().out
    assert run(["diff", "kernels", *map(str, stored.values())]) == 0


@pytest.mark.parametrize(
    "name", [name if name == "inspect" else pytest.param(name, marks=pytest.mark.slow) for name in RUNS]
)
def test_the_same_command_gives_all_that_it_gave(stored, name, tmp_path, monkeypatch, request):
    if name == "validate":
        request.getfixturevalue("prefect_server")
    monkeypatch.chdir(shutil.copytree(HERE / "examples", tmp_path / "examples"))

    assert run([*RUNS[name].split(), "--out", "out"]) == EXIT_CODES[report_in(stored[name])["verdict"]]

    assert relied_on(stored[name]) - relied_on(Path("out")) == set()
    last_pass = stored[name if name in ("validate", "kernels") else "check"]
    assert report_in(Path("out"))["changes"]["run"] == last_pass.name


@pytest.mark.parametrize("offline", [False, True])
def test_deleted_originals_survive_pruning_and_are_read_from_the_shards(stored, home, fake_hub, offline, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)
    assert run(["storage", "--prune-to", "0"]) == 3
    assert list(home.glob("downloads/*/model.safetensors")) == []

    outcome, checkpoint = fetched(MODEL)

    assert (outcome.findings, fake_hub.served["model.safetensors"]) == ([], 0)
    assert addressed_by(checkpoint) == decode(CHECKPOINTS / "llama-ct/model.safetensors")


def test_the_shards_are_reused(stored):
    outcome, _ = sharded(MODEL)
    assert counts(outcome) == {"reused": 4}


def test_pruning_knows_everything_but_the_reports(stored, home):
    assert run(["storage", "--prune-to", "0", "--sole-copies"]) == 0
    left = {file.relative_to(home).parts[0] for file in home.rglob("*") if file.is_file() and file.stat().st_size}
    assert left == {"reports", "watch"}


def statuses(**entries):
    watch_list = WatchList(**entries)
    return [result.status for result in poll(watch_list.watched[0], watch_list, datetime.now(UTC))]


def test_the_watcher_runs_a_repo_again_only_when_it_changes(stored, fake_hub):
    assert statuses(repos=[{"repo": MODEL}]) == ["unchanged"]
    fake_hub.push(MODEL, CHECKPOINTS / "llama-modelopt")
    assert statuses(repos=[{"repo": MODEL}]) == ["waiting"]


def test_the_watcher_runs_a_folder_again_only_when_it_changes(stored, home, tmp_path):
    """No copy has the change times of its original, so this one fingerprint is computed here, as the release did."""
    step = shutil.copytree(CHECKPOINTS / "llama-ct", tmp_path / "step-1").resolve()
    versions = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in step.iterdir()}
    weights = (step / "model.safetensors").stat()
    versions["model.safetensors"] = weights.st_size, weights.st_mtime_ns, weights.st_ctime_ns
    fingerprint = hashlib.sha256(json.dumps(versions, sort_keys=True).encode()).hexdigest()[:32]
    state = json.loads((home / "watch/state.json").read_text())
    [seen] = state["checkpoints"].values()
    state["checkpoints"][str(step)] = seen | {"fingerprint": fingerprint}
    (home / "watch/state.json").write_text(json.dumps(state))

    assert statuses(folders=[{"folder": tmp_path}]) == ["unchanged"]
    (step / "generation_config.json").write_text("{}")
    assert statuses(folders=[{"folder": tmp_path}]) == ["waiting"]
