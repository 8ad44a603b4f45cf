"""A verdict is about the bytes that were measured, and each of them is read once."""

import json
import os
import shutil

import pytest
import torch

from layerproof.checkpoint.opening import open_folder
from layerproof.device.worker import Worker
from layerproof.pipeline.commands import check
from layerproof.settings import Settings
from layerproof.stages.projections import runner
from layerproof.store import digests
from tests.support.checkpoints import CHECKPOINTS, copy_of
from tests.support.flow_runs import plant_nan_scale

PROJECTION = "model.layers.1.mlp.up_proj"
WEIGHTS = "model.safetensors"
CPU = Settings(device="cpu")


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    monkeypatch.setattr(Worker, "call", lambda _, function, *arguments, **__: function(torch.device("cpu"), *arguments))


@pytest.fixture
def twins(tmp_path):
    """A healthy checkpoint, and one that differs from it in a byte."""
    good = copy_of("llama-modelopt", tmp_path)
    bad = shutil.copytree(good, tmp_path / "bad")
    plant_nan_scale(bad, PROJECTION)
    return good, bad


def reused(report):
    return report.stages[-1].metrics["modules_reused"]


def replace_keeping_times(file, content):
    before = file.stat()
    file.write_bytes(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_layer_and_its_source_are_read_once_and_once_on_a_rerun(monkeypatch):
    model, source = CHECKPOINTS / "qwen3-moe-modelopt", CHECKPOINTS / "qwen3-moe-bf16"
    size = sum(tensor.length for folder in (model, source) for tensor in open_folder(folder).tensors.values())
    counts, preadv, measure_layer, by_layers = [], os.preadv, runner.measure_layer, []

    def counted(job, settings):
        before = sum(counts)
        result = measure_layer(job, settings)
        by_layers.append(sum(counts) - before)
        return result

    monkeypatch.setattr(os, "preadv", lambda *arguments: counts.append(count := preadv(*arguments)) or count)
    monkeypatch.setattr(runner, "measure_layer", counted)
    monkeypatch.setattr("layerproof.stages.projections.layers_at_once", lambda _: 1)
    for modules_reused in (0, 5):
        by_layers.clear()
        report = check(str(model), Settings(device="cpu", source=str(source)))

        assert (report.verdict, reused(report)) == ("pass", modules_reused)
        assert size <= sum(by_layers) <= 1.02 * size


def test_the_fingerprints_are_those_of_a_plain_hash():
    model, source = CHECKPOINTS / "deepseek-v4-modelopt", CHECKPOINTS / "deepseek-v4-bf16"

    report = check(str(model), Settings(device="cpu", source=str(source)))

    for found, checkpoint in ((report.model, open_folder(model)), (report.source, open_folder(source))):
        hashed = {module: digests.digest(digests.tensors_of(checkpoint, module)) for module in checkpoint.modules}
        assert found.fingerprint == digests.identity(checkpoint.with_digests(hashed)).fingerprint


@pytest.mark.parametrize("seen_before", [False, True])
def test_a_file_swapped_just_before_it_is_read_leaves_no_pass_for_the_bad_bytes(twins, monkeypatch, seen_before):
    good, bad = twins
    if seen_before:  # so that the bad bytes are hashed first, to look for them in the cache
        check(str(good), CPU)
    bad_bytes, measure = (bad / WEIGHTS).read_bytes(), runner._measure

    def swap_then_measure(job, *others):
        if job.label == "layer 1":
            replace_keeping_times(bad / WEIGHTS, (good / WEIGHTS).read_bytes())
        return measure(job, *others)

    with monkeypatch.context() as patched:
        patched.setattr(runner, "_measure", swap_then_measure)
        patched.setattr("layerproof.stages.projections.layers_at_once", lambda _: 1)
        during = check(str(bad), CPU)
    replace_keeping_times(bad / WEIGHTS, bad_bytes)

    assert (during.verdict, during.findings) == ("incomplete", [])
    assert f"{WEIGHTS} in {bad} changed during the run" in during.stages[0].reason
    assert [finding.rule for finding in check(str(bad), CPU).findings] == ["nan-block-scale"]


@pytest.mark.parametrize(("name", "verdict"), [("config.json", "incomplete"), ("check.log", "pass")])
@pytest.mark.parametrize("whose", ["llama-ct", "llama-bf16"])
def test_only_the_models_own_files_must_stay_as_they_are(tmp_path, monkeypatch, whose, name, verdict):
    model, source, measure = copy_of("llama-ct", tmp_path), copy_of("llama-bf16", tmp_path), runner._measure

    def write_then_measure(*arguments):
        with (tmp_path / whose / name).open("a") as file:
            file.write("\n")
        return measure(*arguments)

    monkeypatch.setattr(runner, "_measure", write_then_measure)

    assert check(str(model), Settings(device="cpu", source=str(source))).verdict == verdict


def test_a_cached_result_that_was_damaged_is_measured_again(twins, home):
    _, bad = twins
    check(str(bad), CPU)
    assert reused(check(str(bad), CPU)) == 4
    [entry] = [path for path in home.glob("results/*.json") if "[1,[[0,0]]]" in path.read_text()]

    entry.write_text(entry.read_text().replace("[1,[[0,0]]]", "[0,[]]"))  # the one NaN and its place
    report = check(str(bad), CPU)

    assert json.loads(entry.read_text())
    assert (reused(report), [finding.rule for finding in report.findings]) == (3, ["nan-block-scale"])
