import pytest
import torch

from layerproof.checkpoint.opening import open_folder
from layerproof.streaming import long_attention
from layerproof.streaming.model import StreamedModel
from layerproof.streaming.plan import make_plan
from tests.support.checkpoints import CHECKPOINTS


@pytest.mark.parametrize("name", ["llama-bf16", "deepseek-v4-bf16"])
def test_eager_attention_takes_a_few_queries_at_a_time_and_gives_the_same(name, monkeypatch):
    plan = make_plan(open_folder(CHECKPOINTS / name), False, torch.float32)
    plan.model.config._attn_implementation = "eager"
    ids, softmax, held = torch.arange(100)[None], torch.nn.functional.softmax, []
    with StreamedModel(plan, torch.device("cpu")) as streamed, torch.no_grad():
        whole = streamed(input_ids=ids, use_cache=False).logits
        monkeypatch.setattr(long_attention, "SCORES_AT_ONCE", 10_000)
        monkeypatch.setattr(torch.nn.functional, "softmax", lambda x, **given: held.append(x) or softmax(x, **given))
        with long_attention.bounded_attention(streamed.model):
            bounded = streamed(input_ids=ids, use_cache=False).logits
    torch.testing.assert_close(bounded, whole, atol=1e-4, rtol=1e-4)
    assert max(scores.numel() for scores in held if scores.ndim == 4) < 11_000  # with the sinks
