"""Faults that the real vLLM cannot be given, planted in the answers of transformers' own model."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from layerproof.checkpoint.opening import open_folder
from layerproof.settings import Settings
from layerproof.stages.quality.text import read_text
from layerproof.stages.serving.check import evaluate_serving
from layerproof.stages.serving.client import ModelCard, ScoredText
from layerproof.stages.serving.prompts import Corpus
from layerproof.stages.serving.questions import Answers
from layerproof.streaming.tokens import Tokens
from tests.support.checkpoints import CHECKPOINTS
from tests.support.streaming import torch_device

MODEL, LENGTH, PROMPT = CHECKPOINTS / "llama-bf16", 256, 192


def scores_of(**config):
    text = Tokens(open_folder(MODEL), 272, False).encode(read_text(Settings().quality))
    sequences = torch.tensor(Corpus(text, [], None, 2 * LENGTH).prompts(0, None)[0])[:, :LENGTH]
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, **config)
    with torch.no_grad():
        logprobs, ids = model(sequences[:, :-1]).logits.float().log_softmax(-1).topk(20)
    return ScoredText(sequences.numpy(), PROMPT, ids.numpy(), logprobs.double().numpy())


@pytest.fixture(scope="module")
def healthy():
    return scores_of()


def judged(scores, model=MODEL, source=None, kv_cache_dtype=None, device="cpu", **settings):
    answers = Answers("vLLM", ModelCard(id="tiny"), kv_cache_dtype, scores)
    given = torch_device(device), open_folder(model), source and open_folder(source)
    return evaluate_serving(*given, answers, Settings(**settings))


def swapped_at(scores, positions):
    """The likeliest token and the least likely of the top change places."""
    ids = scores.ids.copy()
    ids[:, positions] = ids[:, positions][..., [-1, *range(1, 19), 0]]
    return replace(scores, ids=ids)


def test_a_healthy_server_costs_two_passes_and_the_report_says_what_could_hide(healthy, device):
    outcome = judged(healthy, device=device)
    assert (outcome.findings, outcome.metrics.passes, outcome.metrics.replayed) == ([], 2, [])
    assert 0 < outcome.metrics.smallest_visible_kl < 0.01
    assert f"less than {outcome.metrics.smallest_visible_kl:.2g} nats" in outcome.not_checked[0].what


def test_a_routers_few_flips_are_no_fault(healthy):
    assert judged(swapped_at(healthy, [50, 200])).findings == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("positions", "words"),
    [
        (slice(PROMPT, None), "kernels that decode"),
        (slice(160, None), "a sliding window"),
        (slice(0, None, 8), "another checkpoint or export"),
    ],
)
def test_a_mismatch_with_no_known_cause_is_an_error_that_says_where_it_lies(healthy, positions, words):
    (finding,) = judged(swapped_at(healthy, positions)).findings
    assert (finding.rule, finding.severity, finding.blame) == ("server-answers-differ", "error", "engine")
    assert words in finding.message and finding.measured > finding.limit


@pytest.mark.parametrize(
    ("rope", "words"),
    [
        ({"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 1024}, "YaRN rope scaling by 2 "),
        pytest.param({"rope_type": "linear", "factor": 4.0}, "linear rope scaling by 4", marks=pytest.mark.slow),
    ],
)
def test_rope_scaling_is_named_with_its_factor(rope, words):
    (finding,) = judged(scores_of(rope_parameters=rope | {"rope_theta": 10000.0})).findings
    assert finding.rule == "server-rope-differs" and words in finding.message


@pytest.mark.slow
def test_the_source_is_not_taken_for_a_server_that_quantises_activations(healthy):
    (finding,) = judged(healthy, CHECKPOINTS / "llama-ct").findings
    assert finding.rule == "server-answers-differ"
    (finding,) = judged(healthy, CHECKPOINTS / "llama-ct", source=MODEL).findings
    assert finding.rule == "server-has-another-checkpoint" and "the source" in finding.message


def test_a_token_that_the_checkpoint_lacks_shows_another_model(healthy):
    (finding,) = judged(replace(healthy, ids=np.where(healthy.ids == healthy.ids[0, 9, 0], 500, healthy.ids))).findings
    assert finding.rule == "server-has-another-checkpoint"


def test_an_fp8_cache_that_the_server_tells_of_must_have_been_asked_for(healthy):
    (finding,) = judged(healthy, kv_cache_dtype="fp8").findings
    assert finding.rule == "server-quantises-kv-cache"
    assert judged(healthy, kv_cache_dtype="fp8", serving={"kv_cache_dtype": "fp8_e4m3"}).findings == []
