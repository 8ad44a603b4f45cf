import io
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from layerproof.cli import output
from layerproof.cli.output import progress_bars, show
from layerproof.core import progress
from layerproof.core.findings import NotChecked
from layerproof.core.identity import ModelIdentity
from layerproof.core.stages import KERNEL_STAGES, Stage, Work
from layerproof.report.coverage import CHECKED_BY
from layerproof.report.record import Change, Changes
from layerproof.report.wording import visible
from layerproof.settings import Settings
from tests.support.reports import HOSTILE, finding, report_of, report_saying, row, skipped_stage, stage

PROGRAM = """
import sys
from layerproof.core import progress
from layerproof.cli.output import progress_bars, show
from layerproof.report.files import load_report

with progress_bars(), progress.track("[red]shards", 3 * 10**9, "bytes") as advance:
    advance(10**9)
code = show(load_report(sys.argv[1]))
assert not {"torch", "prefect"} & set(sys.modules)
sys.exit(code)
"""


@pytest.fixture(autouse=True)
def no_forced_colour(monkeypatch):
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE", "COLUMNS", "LINES"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def program(tmp_path):
    """A command that shows progress and then a pass."""
    (tmp_path / "report.json").write_text(report_of(stage("structure")).model_dump_json())
    return [sys.executable, "-c", PROGRAM, tmp_path]


def test_a_failure_reads_verdict_first(capsys):
    fused = finding(
        "fused-scale-mismatch",
        tensors=["model.layers.17.mlp.experts.203.up_proj", "model.layers.3.mlp.experts.9.up_proj"],
        count=8563,
        message="gate_proj and up_proj have different global scales in 8,563 of 12,384 experts (worst 10.0x).",
    )
    unchecked = NotChecked(what="nibble order and scale layout", why="give --source")
    report = report_of(
        stage("structure", findings=[fused]),
        stage("projections", projections=[row(kernel_allowance_used=0.31)], not_checked=[unchecked]),
        skipped_stage("mla"),
        skipped_stage("flex"),
    )
    assert show(report, Path("out")) == 1
    assert capsys.readouterr().out.splitlines() == [
        "FAIL  org/model@3f2a91c   1 error, 0 warnings   41 s",
        "",
        "error  fused-scale-mismatch  (checkpoint)",
        "  gate_proj and up_proj have different global scales in 8,563 of 12,384 experts",
        "  (worst 10.0x).",
        "  worst: model.layers.17.mlp.experts.203.up_proj",
        "         model.layers.3.mlp.experts.9.up_proj",
        "  Export it again.",
        "",
        "structure    failed  4.2 s",
        "projections  passed  4.2 s  1 projection, kernel at 31% of its tolerance",
        "",
        "not checked: nibble order and scale layout (give --source)",
        "not checked: mla, flex (not asked for)",
        "",
        "report: out/report.html",
    ]


def test_a_pass_says_what_it_covers_and_which_rules_were_off(capsys):
    settings = Settings(targets=["vllm:h100:tp2"], rules={"dead-expert": "ignore", "missing-mtp": "error"})
    stages = stage("fetch"), stage("structure"), stage("projections"), skipped_stage("quality")
    show(report_of(*stages, source=ModelIdentity(id="org/base"), settings=settings.model_dump(mode="json")))
    assert capsys.readouterr().out.splitlines()[-4:] == [
        "checked: files, configs, tokenizer and tensor shapes; the weights' values",
        "  (against org/base, for vllm:h100:tp2)",
        "not checked: quality (not asked for)",
        "not checked: dead-expert (ignored in the config's rules)",
    ]


def test_a_pass_owns_up_to_having_no_source_and_no_target(capsys):
    show(report_of(stage("structure")))
    assert capsys.readouterr().out.endswith("(with no --source to compare with, and for no particular --target)\n")


def test_a_pass_of_kernels_names_them_and_the_device(capsys):
    show(report_of(stage("mla"), stage("linear"), model=ModelIdentity()))
    assert capsys.readouterr().out.endswith("\nchecked: mla, linear kernels on NVIDIA H100 80GB HBM3\n")


@pytest.mark.parametrize(
    ("findings", "changed"),
    [
        ([], ["  changed  driver, torch"]),
        ([finding()], ["  changed  driver: from 1 to 2", "  changed  torch: from 1 to 2"]),
    ],
    ids=["pass", "fail"],
)
def test_only_a_pass_leaves_out_how_the_environment_changed(findings, changed, capsys):
    report = report_of(stage("structure", findings=findings))
    kinds = {"SQNR": "worse", "driver": "changed", "torch": "changed"}
    items = [Change(kind=kind, what=what, detail="from 1 to 2") for what, kind in kinds.items()]
    report.changes = Changes(run="earlier", finished_at=report.finished_at, items=items)
    show(report)
    assert capsys.readouterr().out.splitlines()[-len(changed) - 1 :] == ["  worse    SQNR: from 1 to 2", *changed]


def test_every_stage_that_checks_something_has_words_for_it():
    assert {*CHECKED_BY, *KERNEL_STAGES} == {each for each in Stage if each.work is not Work.FILES}


def test_an_incomplete_run_says_which_stage_did_not_finish(capsys):
    assert show(report_of(stage("flex"), stage("mla", unfinished="no kernel"), model=ModelIdentity())) == 3
    printed = " ".join(capsys.readouterr().out.split())
    assert printed.startswith("INCOMPLETE kernels on NVIDIA H100 80GB HBM3 0 errors, 0 warnings, mla unfinished")


def test_lines_fit_80_columns_except_to_keep_a_name_whole(capsys):
    name = "model.language-model." + "layers.12.self-attention." * 4 + "q_proj"
    show(report_of(stage("structure", findings=[finding(tensors=[name], message=f"{'word ' * 30}{name} is bad.")])))
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[-1] for line in lines if len(line) > 80] == [name, name]


@pytest.mark.parametrize("text", HOSTILE)
def test_hostile_text_is_printed_as_text(text, capsys):
    with progress_bars(), progress.track(text, 1) as advance:
        advance(1)
    show(report_saying(text))
    printed = capsys.readouterr()
    assert (printed.out + printed.err).replace("\n", "").isprintable()
    assert f"  worst: {visible(text)}\n" in printed.out
    assert printed.err.startswith(visible(text))


def test_an_ascii_stream_gets_escapes(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", stream)
    assert show(report_of(stage("structure", findings=[finding(tensors=["层"])]))) == 1
    assert b"\\u5c42" in stream.buffer.getvalue()


def test_a_log_gets_a_line_now_and_then_and_at_the_end(monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr(output.time, "monotonic", lambda: clock[0])
    with progress_bars(), progress.track("layers", 40) as advance:
        for _ in range(40):
            clock[0] += 1
            advance(1)
    assert capsys.readouterr().err.splitlines() == [f"layers: {n} of 40 in {n} s" for n in (15, 30, 40)]


@pytest.mark.slow
def test_a_terminal_gets_bars_while_a_piped_verdict_stays_plain(program):
    screen, terminal = pty.openpty()
    done = subprocess.run(program, stdout=subprocess.PIPE, stderr=terminal, env=os.environ | {"TERM": "xterm"})
    os.close(terminal)
    drawn = b""
    with suppress(OSError):  # how Linux says that the terminal has closed
        while chunk := os.read(screen, 4096):
            drawn += chunk
    os.close(screen)
    assert done.returncode == 0
    assert b"\x1b[" in drawn
    assert b"[red]shards" in drawn
    assert b"of 3.0 GB" in drawn
    assert done.stdout.startswith(b"PASS  org/model")


@pytest.mark.slow
def test_a_closed_pipe_does_not_change_the_exit_code(program):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(program, stdout=writer, stderr=writer)
    os.close(writer)
    assert done.returncode == 0
