import pytest
import torch

from layerproof.checkpoint.opening import open_folder
from layerproof.device.worker import Worker
from layerproof.stages.generation import refusal
from layerproof.stages.generation.comparison import comparable_kl
from layerproof.stages.generation.loading import reason_to_refuse
from layerproof.streaming.greedy import Generation
from tests.support.checkpoints import CHECKPOINTS
from tests.support.streaming import generation_of, rules_of, short_settings

LLAMA = CHECKPOINTS / "llama-bf16"


@pytest.mark.slow
def test_airllm_as_shipped_runs_over_our_shards(device):
    outcome = generation_of(LLAMA, device, stock_airllm=True, max_new_tokens=2)
    assert (outcome.metrics.engine, outcome.metrics.max_logit_difference) == ("AirLLM as shipped", 0)


@pytest.mark.parametrize(("name", "said"), [("llama-ct", "unquantised models only"), ("qwen3-moe-bf16", "experts")])
def test_what_it_would_get_wrong_is_refused(name, said):
    assert said in reason_to_refuse(open_folder(CHECKPOINTS / name), short_settings(stock_airllm=True))


def test_compression_is_refused_on_a_cpu():
    assert "needs a GPU" in refusal(open_folder(LLAMA), short_settings(compression="4bit", device="cpu"))


def test_a_run_that_leaves_generation_out_is_not_refused_for_its_settings(monkeypatch):
    monkeypatch.setattr(Worker, "call", lambda _, function, *arguments, **__: function(torch.device("cpu"), *arguments))
    settings = short_settings(compression="4bit", device="cpu", stages=["quality"])
    assert refusal(open_folder(CHECKPOINTS / "llama-ct"), settings) is None


def test_closeness_is_judged_only_while_both_runs_have_seen_the_same_text():
    same, other = torch.tensor([2.0, 0.0]), torch.tensor([0.0, 2.0])
    whole = Generation(torch.tensor([[0, 0, 0]]), torch.stack([same, same, same])[None], [], 0)
    lossy = Generation(torch.tensor([[0, 1, 1]]), torch.stack([same, other, 99 * other])[None], [], 0)
    assert comparable_kl(lossy, whole) == pytest.approx(torch.tanh(torch.tensor(1.0)).item())  # (0 + 2 tanh 1) / 2


@pytest.mark.gpu
@pytest.mark.parametrize("compression", ["4bit", "8bit"])
def test_compression_is_judged_by_closeness(compression):
    pytest.importorskip("bitsandbytes")
    outcome = generation_of(LLAMA, "cuda", compression=compression, max_new_tokens=1)
    assert outcome.findings == [] and outcome.metrics.max_logit_difference > 0
    strict = generation_of(LLAMA, "cuda", compression=compression, max_new_tokens=1, max_compression_kl=1e-9)
    assert rules_of(strict) == ["compression-too-lossy"]
