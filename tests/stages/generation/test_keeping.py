import subprocess
import sys

import pytest
import torch

from layerproof.checkpoint.opening import open_folder
from layerproof.stages import generation, shard
from layerproof.stages.context import Context
from layerproof.stages.generation import keys
from layerproof.streaming import reference
from layerproof.streaming.binding import Binding
from tests.support.checkpoints import copy_of
from tests.support.streaming import reconfigure, rewrite, rules_of, short_settings


@pytest.fixture
def calls(monkeypatch):
    """What the worker was asked, which here is done in this process."""
    made = []

    def call(device, setting, seconds, function, *args):
        made.append(function)
        return function(torch.device("cpu"), *args)

    monkeypatch.setattr(generation, "call_with_watchdog", call)
    return made


@pytest.fixture
def folder(tmp_path):
    return copy_of("llama-ct", tmp_path)


def settings_with(**settings):
    return short_settings(**{"device": "cpu", "max_new_tokens": 1} | settings)


def run(folder, **settings):
    return generation.run(shard.run(Context(settings_with(**settings), checkpoint=open_folder(folder)))[1])[0]


def refusal(folder, **settings):
    return generation.refusal(open_folder(folder), settings_with(**settings))


def test_an_unchanged_rerun_asks_no_worker_and_says_the_same(folder, calls):
    assert refusal(folder) is None
    first = run(folder)
    assert refusal(folder, timeout_seconds=99) is None
    again = run(folder, timeout_seconds=99)
    assert len(calls) == 2
    assert again.metrics.as_tree() == first.metrics.as_tree() | {"reused": True}
    assert again.model_dump(exclude={"metrics"}) == first.model_dump(exclude={"metrics"})


def test_whatever_can_change_the_result_runs_it_again(folder, calls):
    run(folder)
    others = [{"prompts": ["other"]}, {"max_new_tokens": 2}, {"max_vram_gb": 1}, *[{"trust_remote_code": True}] * 2]
    for settings in others:
        assert not run(folder, **settings).metrics.reused
    assert not run(reconfigure(folder, rms_norm_eps=0.1)).metrics.reused
    assert not run(reconfigure(folder, "tokenizer_config.json", add_bos_token=False)).metrics.reused
    assert run(folder).metrics.reused
    rewrite(folder, lambda tensors: tensors["model.norm.weight"][3:4].fill_(torch.nan))
    assert rules_of(run(folder)) == ["non-finite-logits"]


def test_weights_that_were_not_hashed_are_run_every_time(folder, calls):
    context = Context(settings_with(), checkpoint=open_folder(folder), shards=open_folder(folder))
    assert not any(generation.run(context)[0].metrics.reused for _ in range(2))


def test_a_failure_is_not_kept(folder, calls, monkeypatch):
    with monkeypatch.context() as broken:
        broken.setattr(Binding, "make", lambda binding, loaded: 2 * binding.make_reference(loaded))
        assert rules_of(run(folder)) == ["streaming-mismatch"]
    assert rules_of(run(folder)) == []


def test_a_pass_without_its_full_load_is_kept_only_if_that_could_never_fit(folder, calls, monkeypatch):
    monkeypatch.setattr(reference, "free_host_bytes", lambda: 10**5)
    assert [run(folder).metrics.reused for _ in range(2)] == [False, False]
    with monkeypatch.context() as small:
        small.setattr(keys, "_host_bytes", lambda: 10**5)
        assert [run(folder).metrics.reused for _ in range(2)] == [False, True]
    assert not run(folder).metrics.reused


def test_a_change_that_stops_it_streaming_is_refused_though_it_streamed_before(folder, calls):
    assert refusal(folder) is None
    rewrite(folder, lambda tensors: tensors.update({"model.last.weight": tensors.pop("model.norm.weight")}))
    assert "names are not those" in refusal(folder)
    assert "names are not those" in refusal(folder) and len(calls) == 3
    rewrite(folder, lambda tensors: tensors.update({"model.norm.weight": tensors.pop("model.last.weight")}))
    assert refusal(folder) is None
    assert "does not know the model type" in refusal(reconfigure(folder, model_type="other"))


@pytest.mark.slow
def test_only_a_worker_imports_transformers_and_a_rerun_starts_none(folder):
    script = f"""
import multiprocessing, sys
from pathlib import Path
from layerproof.checkpoint.opening import open_folder
from layerproof.settings import Settings
from layerproof.stages import generation, shard
from layerproof.stages.context import Context
context = Context(Settings(device="cpu"), checkpoint=open_folder(Path({str(folder)!r})))
assert generation.refusal(context.checkpoint, context.settings) is None
outcome, _ = generation.run(shard.run(context)[1])
print(outcome.metrics.reused, len(multiprocessing.active_children()), {{"transformers", "airllm"}} & set(sys.modules))
"""
    said = [subprocess.check_output([sys.executable, "-c", script], text=True).strip() for _ in range(2)]
    assert said == ["False 1 set()", "True 0 set()"]
