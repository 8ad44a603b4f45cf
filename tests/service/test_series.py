"""What the series and the board say, from the watcher's state and the server alone."""

import math
import re
import shutil

from layerproof.cli.app import run as command
from layerproof.report.series import BOARD_KEY, Series
from layerproof.service.verdicts import figure_labels
from tests.support.checkpoints import CHECKPOINTS
from tests.support.fake_hub import files_in
from tests.support.reports import report_of, row, stage

HEALTHY = CHECKPOINTS / "llama-ct"


def rows_of(markdown):
    """Each row's cells, as words."""
    lines = [re.sub(r"\(http.*?\)|[`*\[\]✅❌⚠️\xa0]", "", line) for line in markdown.splitlines() if line[:3] == "| `"]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def series_of(watching, entry=None):
    return watching.published(Series(entry or f"{watching.drop}/*", []).key)


def measure(watching, run, ending, kl, sqnr):
    projections = stage("projections", projections=[row(0, sqnr_db=30.0), row(1, sqnr_db=sqnr)])
    report = report_of(projections, stage("quality", metrics={"mean_kl": kl}))
    watching.client.update_flow_run_labels(run.id, figure_labels(report))
    watching.end(run, ending)


def test_a_folders_series_and_its_place_on_the_board(watching):
    for name in ("a/step-10", "a/step-9", "a/step-11", "a/step-12", "b/step-1"):
        shutil.copytree(HEALTHY, watching.drop / name)
    (watching.drop / "a/step-12/config.json").unlink()
    nine, ten, _, other = watching.poll()
    measure(watching, nine, "pass", 0.0123, 20.44)
    measure(watching, ten, "fail", 2.5, math.nan)
    watching.end(other, "misuse")
    shutil.rmtree(watching.drop / "a/step-9")  # as trainers do
    watching.poll()

    series = series_of(watching)
    assert rows_of(series) == [
        ["a/step-9", "PASS", "0.0123", "20.4", "open"],
        ["a/step-10", "FAIL", "2.5", "NaN", "open"],
        ["a/step-11", "queued", "", "", "open"],
        ["a/step-12", "waiting", "", "", ""],
        ["b/step-1", "MISUSE", "", "", "open"],
    ]
    assert all(text in series for text in (f"/runs/flow-run/{ten.id})", "![chart]", "config.json is absent"))
    assert [cells[:2] for cells in rows_of(watching.published(BOARD_KEY))] == [
        ["a/step-10", "FAIL"],
        ["b/step-1", "MISUSE"],
    ]
    shutil.rmtree(watching.drop / "a/step-12")
    watching.poll()
    assert "step-12" not in series_of(watching)


def test_the_board_shows_no_pass_for_a_folder_that_has_been_overwritten(watching):
    best = shutil.copytree(HEALTHY, watching.drop / "best")
    watching.end(*watching.poll(), "pass")
    (best / "config.json").write_text((best / "config.json").read_text() + " ")
    watching.poll()
    assert [cells[:2] for cells in rows_of(series_of(watching))] == [["best", "PASS"], ["best", "queued"]]
    assert [cells[:2] for cells in rows_of(watching.published(BOARD_KEY))] == [["best", "queued"]]


def test_a_checkpoint_shows_only_its_last_attempt_whoever_started_it(watching):
    step = shutil.copytree(HEALTHY, watching.drop / "step")
    watching.end(*watching.poll(), "crashed")
    assert rows_of(series_of(watching)) == [["step", "CRASHED", "", "", "open"]]
    watching.end(watching.poll()[-1], "fail")
    command(["trigger", str(step), "--force"])
    watching.end(watching.runs()[-1], "pass")
    assert rows_of(series_of(watching)) == [["step", "PASS", "", "", "attempt 3"]]


def test_a_repos_series_is_its_commits(watching, fake_hub):
    watching.watch(repos=[{"repo": "acme/Series"}])
    expected = []
    for number, ending in enumerate(("fail", "pass", "fail")):
        commit = fake_hub.push("acme/Series", files_in(HEALTHY) | {"modeling.py": bytes([number])})
        watching.end(watching.poll()[-1], ending)
        expected.append([f"acme/Series@{commit[:7]}", ending.upper()])
    assert [cells[:2] for cells in rows_of(series_of(watching, "acme/Series@main"))] == expected
    assert [cells[:2] for cells in rows_of(watching.published(BOARD_KEY))] == expected[-1:]


def test_a_long_series_says_what_it_leaves_out(watching, monkeypatch):
    monkeypatch.setattr("layerproof.service.series.SERIES_ROWS", 2)
    for number in (8, 9, 10):
        shutil.copytree(HEALTHY, watching.drop / f"step-{number}")
    watching.poll()
    series = series_of(watching)
    assert ([cells[0] for cells in rows_of(series)], "1 older checkpoint" in series) == (["step-9", "step-10"], True)
