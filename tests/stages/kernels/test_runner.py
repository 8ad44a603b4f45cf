"""The harness, through the worker process and with kernels on disk. Most tests use the `mla` stage."""

import re
import shlex
from pathlib import Path

import pytest

from layerproof.cli.app import run
from layerproof.core.stages import Stage
from layerproof.device.inventory import devices
from layerproof.device.lease import release_devices
from layerproof.report.files import load_report
from layerproof.settings import Settings
from tests.support.kernels import RIGHT_MLA, check_mla, mla_source, rules, run_stage, write_file, write_kernels_folder

OWN_KERNEL = Path(__file__).parents[3] / "docs" / "own-kernel.md"


@pytest.mark.slow
def test_a_failure_names_the_kernel_and_its_command_repeats_it(tmp_path):
    folder = write_kernels_folder(tmp_path / "my kernel", mla_source("out[:, :, 64:] = 0"))
    outcome = check_mla(folder)
    [finding], [failed] = outcome.findings, [case for case in outcome.kernel_cases if not case.passed]
    assert (finding.rule, finding.blame, finding.count, failed.case) == ("kernel-mismatch", "kernel", 1, "65-heads")
    for fact in (folder, outcome.kernels["mla"].version, devices("cpu")[0].model, "head 64"):
        assert fact in finding.message
    assert finding.hint.endswith(failed.repeat)
    assert run([*shlex.split(failed.repeat)[1:], "--out", str(tmp_path / "out")]) == 1
    assert load_report(tmp_path / "out" / "report.json").kernel_cases == [failed]


@pytest.mark.slow
def test_passes_are_reused_until_the_kernel_changes(tmp_path):
    ref = write_file(tmp_path, RIGHT_MLA)
    first, second, afresh = check_mla(ref), check_mla(ref), check_mla(ref, reuse=False)
    assert [outcome.metrics.reused for outcome in (first, second, afresh)] == [0, 3, 0]
    assert second.kernel_cases == first.kernel_cases
    write_file(tmp_path, mla_source("out *= 2"))
    release_devices()  # as between two runs
    assert check_mla(ref).metrics.failed == 3


def test_a_pass_does_not_outlive_a_fresh_failure(tmp_path):
    switch = tmp_path / "broken"
    ref = write_file(tmp_path, mla_source(f"out *= 1 + os.path.exists('{switch}')"))
    assert not check_mla(ref).findings
    switch.touch()
    assert check_mla(ref, reuse=False).findings
    assert check_mla(ref).findings


@pytest.mark.slow
def test_a_crash_is_a_finding_and_the_next_stage_goes_on(tmp_path):
    ref = write_file(tmp_path, mla_source("if q.shape[2] == 65: os.abort()"))
    arguments = ["kernels", "--device", "cpu", "--stages", "mla,linear", "--mla-kernel", ref, "--out", str(tmp_path)]
    assert run(arguments) == 1
    report = load_report(tmp_path / "report.json")
    assert [stage.status for stage in report.stages] == ["skipped", "failed", "skipped", "passed"]
    [finding] = report.findings
    assert finding.rule == "kernel-crashed"
    assert "65-heads" in finding.message
    assert "SIGABRT" in finding.message
    assert any("crashed or hung before it" in note.why for note in report.not_checked)


@pytest.mark.slow
def test_a_crash_while_loading_is_a_finding(tmp_path):
    outcome = check_mla(write_file(tmp_path, "import os\nos.abort()"))
    assert rules(outcome) == [("kernel-crashed", "error")]
    assert "--stages mla" in outcome.findings[0].hint


def test_a_kernel_that_cannot_load_makes_the_run_incomplete(tmp_path):
    arguments = ["kernels", "--device", "cpu", "--stages", "mla", "--mla-kernel", "flash-mla", "--out", str(tmp_path)]
    assert run(arguments) == 3
    report = load_report(tmp_path / "report.json")
    assert "only on Hopper" in report.stages[1].reason
    assert not report.kernel_cases


def test_refused_cases_are_no_passes(tmp_path):
    some = check_mla(write_file(tmp_path, mla_source("if q.shape[2] % 2: raise NotImplementedError('odd')"), "some"))
    assert [case.case for case in some.kernel_cases] == ["ragged", "causal"]
    assert ("mla kernel some: 65-heads", "odd") in [(note.what, note.why) for note in some.not_checked]
    assert some.unfinished is None
    none = check_mla(write_file(tmp_path, mla_source("raise NotImplementedError('no CPU')"), "none"))
    assert none.unfinished == "none could run none of its cases of dense decode: no CPU."


def test_a_kernel_that_refuses_most_of_its_cases_is_incomplete(tmp_path):
    ref = write_file(tmp_path, mla_source("if q.shape[2] != 65: raise NotImplementedError('only 65 heads')"))
    assert check_mla(ref).unfinished == "kernel could run only 1 of its 3 cases of dense decode: only 65 heads."
    source = "from layerproof.backends.builtin.torch_linear import *\nrefusal = lambda n, k: n != 3 and 'only N = 3'"
    settings = Settings(device="cpu", kernels={"linear": write_file(tmp_path, source, "narrow")})
    outcome = run_stage(Stage.LINEAR, settings, ["linear/one-block", "linear/*prefill"])
    assert outcome.unfinished == "narrow could run only 1 of its 3 cases: only N = 3."


def test_a_missing_compiler_is_not_the_kernels_fault(tmp_path):
    outcome = check_mla(write_file(tmp_path, mla_source("os.execv('/nowhere/nvcc', ['nvcc'])")))
    assert not outcome.findings
    assert "FileNotFoundError" in outcome.unfinished


@pytest.mark.parametrize(
    ("claim", "expected"),
    [("", "warning"), ("REPEATABLE = True", "error"), ("REPEATABLE = False", None)],
)
def test_differing_bits_are_rated_by_the_kernels_claim(tmp_path, claim, expected):
    ref = write_file(tmp_path, mla_source("lse += torch.rand_like(lse) * 1e-5") + claim)
    outcome = check_mla(ref, ["mla/repeats"], repeats=5)
    assert rules(outcome) == ([("kernel-unrepeatable", expected)] if expected else [])


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["--case", "mla/raged"], "Did you mean 'mla/ragged'?"),
        (["--stages", "mla,shard"], "shard checks no kernel"),
        (["--stages", "mla", "--linear-kernel", "torch"], "--linear-kernel would not be run"),
    ],
)
def test_misuse(arguments, advice, capsys):
    assert run(["kernels", *arguments]) == 2
    assert advice in capsys.readouterr().err


@pytest.mark.slow
def test_the_documented_examples_pass(tmp_path, device):
    linear, mla = re.findall(r"```python\n(.*?)```", OWN_KERNEL.read_text(), re.DOTALL)
    refs = {"linear": write_file(tmp_path, linear, "my_linear"), "mla": write_file(tmp_path, mla, "my_mla")}
    settings = Settings(device=device, kernels={**refs, "repeats": 3})
    for stage, cases in ((Stage.LINEAR, ()), (Stage.MLA, ["mla/ragged", "mla/causal*", "mla/softmax-scale"])):
        outcome = run_stage(stage, settings, cases=cases)
        assert (outcome.findings, outcome.unfinished) == ([], None)
        assert outcome.kernels[stage].name == f"my_{stage}"
