import weakref

import pytest
import torch

from layerproof.core.gc_pause import gc_paused
from layerproof.stages.generation import check
from layerproof.streaming import memory, reference
from layerproof.streaming.binding import Binding
from layerproof.streaming.reference import Placement
from tests.support.checkpoints import CHECKPOINTS
from tests.support.streaming import WIDE, generation_of, random_model, rules_of


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    with torch.device("cuda"):
        return random_model(tmp_path_factory.mktemp("wide"), "llama", **WIDE)


def test_a_model_too_large_to_load_is_streamed_and_not_called_equal(monkeypatch):
    monkeypatch.setattr(reference, "free_host_bytes", lambda: 10**5)
    outcome = generation_of(CHECKPOINTS / "llama-ct")
    assert outcome.findings == [] and "max_logit_difference" not in outcome.metrics.as_tree()
    assert [entry.what for entry in outcome.not_checked] == ["streamed generation against a full load"]
    assert outcome.texts[0].streamed and outcome.texts[0].reference is None


def test_without_a_full_load_the_logits_must_still_be_finite(monkeypatch):
    make = Binding.make
    monkeypatch.setattr(reference, "free_host_bytes", lambda: 10**5)
    monkeypatch.setattr(Binding, "make", lambda binding, loaded: make(binding, loaded) / 0)
    assert rules_of(generation_of(CHECKPOINTS / "llama-ct")) == ["non-finite-logits"]


def test_a_containers_limit_counts(monkeypatch, tmp_path):
    (tmp_path / "memory.max").write_text("5000\n")
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 3000\n")
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    assert memory.free_host_bytes() == 4000


@pytest.mark.parametrize("name", ["llama-ct", "deepseek-v4-modelopt"])
def test_offloading_is_the_reference_when_the_full_load_runs_out(name, monkeypatch, device):
    def load(plan, device, placement, **options):
        if placement is Placement.FULL:
            raise torch.OutOfMemoryError
        loaded.add(model := reference.load_reference(plan, device, placement, **options))
        return model

    loaded = weakref.WeakSet()
    monkeypatch.setattr(check, "placements", lambda *_: list(Placement))
    monkeypatch.setattr(check, "load_reference", load)
    with gc_paused():
        outcome = generation_of(CHECKPOINTS / name, device)
        assert not loaded, "the model is still in the host's memory"
    assert (outcome.metrics.reference, outcome.metrics.max_logit_difference) == ("accelerate offload", 0)


@pytest.mark.gpu
@pytest.mark.parametrize(("cap", "prefetches"), [(0.3, True), (0.15, False)])
def test_the_cap_binds_the_streamed_run_alone(wide, cap, prefetches):
    outcome = generation_of(wide, "cuda", max_vram_gb=cap)
    assert outcome.findings == [] and outcome.metrics.max_logit_difference == 0
    assert outcome.metrics.prefetch is prefetches and outcome.metrics.peak_vram_gb < cap
    assert outcome.metrics.reference == "full load"


@pytest.mark.gpu
def test_a_cap_that_is_too_small_is_told_one_that_fits(wide):
    [finding] = generation_of(wide, "cuda", max_vram_gb=0.01).findings
    assert (finding.rule, finding.limit) == ("vram-cap-exceeded", 0.01)
    assert generation_of(wide, "cuda", max_vram_gb=finding.measured).findings == []


@pytest.mark.gpu
@pytest.mark.parametrize("budget", [0.15, 1])
def test_pinned_layers_give_the_same_logits(wide, budget):
    for folder in (wide, CHECKPOINTS / "qwen3-moe-modelopt"):
        assert generation_of(folder, "cuda", host_memory_gb=budget).metrics.max_logit_difference == 0
