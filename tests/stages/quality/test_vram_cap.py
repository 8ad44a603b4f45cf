import contextlib

import pytest
import torch

from layerproof.core.errors import CannotRunError
from layerproof.streaming import memory
from layerproof.streaming.binding import Binding
from layerproof.streaming.prefetch import Prefetcher
from tests.support.checkpoints import CHECKPOINTS
from tests.support.streaming import WIDE, quality_of, random_model

MODELS = CHECKPOINTS / "llama-ct", CHECKPOINTS / "llama-bf16"
CAP = 0.19  # GB: room for one weight of the wide model with its activations, and not for two of its layers


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    with torch.device("cuda"):
        return random_model(tmp_path_factory.mktemp("wide"), "llama", **WIDE)


def test_every_weight_is_decoded_under_the_cap(monkeypatch):
    caps, seen, make = [None], set(), Binding.make

    @contextlib.contextmanager
    def vram_cap(device, gigabytes):
        caps.append(gigabytes)
        yield
        caps.pop()

    monkeypatch.setattr(memory, "vram_cap", vram_cap)
    monkeypatch.setattr(Binding, "make", lambda *args: seen.add(caps[-1]) or make(*args))
    outcome = quality_of(*MODELS, max_vram_gb=2)
    assert seen == {2}
    assert outcome.not_checked == [] and "peak_vram_gb" not in outcome.metrics.as_tree()


def test_without_room_to_prefetch_the_figures_are_the_same(monkeypatch):
    hold = Prefetcher.hold

    def hold_nothing(prefetcher, groups):
        if groups:
            raise torch.OutOfMemoryError
        hold(prefetcher, groups)

    with monkeypatch.context() as patch:
        patch.setattr(Prefetcher, "hold", hold_nothing)
        capped = quality_of(*MODELS, max_vram_gb=2).metrics.as_tree()
    roomy = quality_of(*MODELS).metrics.as_tree()
    assert roomy.keys() - capped.keys() == {"noise_floor_kl", "noise_floor_kl_se"} and roomy | capped == roomy


@pytest.mark.parametrize(("cap", "said"), [(2, "under --max-vram-gb 2"), (None, "too little free memory")])
def test_running_out_of_memory_says_what_to_change(cap, said, monkeypatch):
    def make(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Binding, "make", make)
    with pytest.raises(CannotRunError, match=said):
        quality_of(*MODELS, max_vram_gb=cap)


@pytest.mark.gpu
def test_the_cap_binds_and_the_peak_is_reported(wide):
    capped = quality_of(wide, wide, "cuda", max_vram_gb=CAP)
    assert capped.findings == [] and not capped.metrics.source_reused
    assert 0 < capped.metrics.peak_vram_gb <= CAP < quality_of(wide, wide, "cuda").metrics.peak_vram_gb


@pytest.mark.gpu
def test_what_earlier_stages_hold_is_not_counted(wide):
    held = torch.empty(10**9, dtype=torch.uint8, device="cuda")
    assert quality_of(wide, wide, "cuda", max_vram_gb=CAP).metrics.peak_vram_gb <= CAP
    del held


@pytest.mark.gpu
def test_a_cap_that_is_too_small_is_named_and_then_lifted(wide):
    with pytest.raises(CannotRunError, match=r"--max-vram-gb 0\.01"):
        quality_of(wide, wide, "cuda", max_vram_gb=0.01)
    assert quality_of(wide, wide, "cuda").findings == []
