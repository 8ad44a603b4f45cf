"""Faults that the real vLLM cannot be given, planted in the answers of transformers' own model."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from layerproof.checkpoint.opening import open_folder
from layerproof.settings import Settings
from layerproof.stages.quality.text import read_text
from layerproof.stages.serving.causes import hypotheses
from layerproof.stages.serving.check import evaluate_serving
from layerproof.stages.serving.clients.client import ModelCard, ScoredText
from layerproof.stages.serving.clients.vllm import VllmClient
from layerproof.stages.serving.comparison import compare, kl, share_of_change
from layerproof.stages.serving.passes import Passes, Setup, quantisation_of
from layerproof.stages.serving.prompts import Corpus
from layerproof.stages.serving.questions import Answers
from layerproof.streaming.emulation import Emulation, Emulator
from layerproof.streaming.model import StreamedModel
from layerproof.streaming.plan import make_plan
from layerproof.streaming.tokens import Tokens
from tests.support.checkpoints import CHECKPOINTS, copy_of
from tests.support.streaming import reconfigure, torch_device
from tests.support.vllm import with_unshared_scales

MODEL, LENGTH, PROMPT = CHECKPOINTS / "llama-bf16", 256, 192


def scores_of(folder=MODEL, **config):
    text = Tokens(open_folder(MODEL), 272, False).encode(read_text(Settings().quality))
    sequences = torch.tensor(Corpus(text, [], None, 2 * LENGTH).prompts(0, None)[0])[:, :LENGTH]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, **config)
    with torch.no_grad():
        logprobs, ids = model(sequences[:, :-1]).logits.float().log_softmax(-1).topk(20)
    return ScoredText(sequences.numpy(), PROMPT, ids.numpy(), logprobs.double().numpy())


@pytest.fixture(scope="module")
def healthy():
    return scores_of()


def judged(scores, model=MODEL, source=None, kv_cache_dtype=None, device="cpu", other_folder=None, **settings):
    answers = Answers(VllmClient, None, ModelCard(id="tiny"), kv_cache_dtype, scores, other_folder=other_folder)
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


@pytest.mark.parametrize(("times", "over_limit"), [(1.2, []), (2, ["the first quarter of the prompt"])])
@pytest.mark.parametrize("luck", [1, 0.1])
def test_a_short_band_keeps_its_error_though_our_pass_is_even_or_lucky_in_it(healthy, luck, times, over_limit):
    def at(divergences):  # about so far from even odds
        return 0.5 + np.sqrt(divergences / 2)[:, None] * [1, -1]

    usual = np.resize(np.linspace(0, 0.16, PROMPT // 8), LENGTH - 1)  # the first quarter's two runs are alike
    ours, theirs = (np.where(np.arange(LENGTH - 1) < PROMPT // 4, by * usual, usual) for by in (luck, times))
    setup = Setup(open_folder(MODEL), emulation=Emulation(fp4_activations=True))
    passes = SimpleNamespace(
        scores=replace(healthy, ids=healthy.ids[:1]),
        server=at(theirs),
        in_fp32=lambda _: at(0 * ours),
        in_bf16=lambda each: at(ours * each.emulation.fp4_activations),
        likeliest_of_rest=lambda _: 0 * ours,
    )
    assert [band.name for band in compare(passes, setup).over_limit] == over_limit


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
def test_vllm_takes_longropes_long_factors_for_a_short_text_if_it_serves_long_ones(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 10000.0, "factor": 2.0, "original_max_position_embeddings": 512}
    rope |= {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
    checkpoint = open_folder(reconfigure(copy_of(MODEL.name, tmp_path), rope_parameters=rope))
    scores = scores_of(rope_parameters=rope | {"short_factor": rope["long_factor"]})

    def findings(max_model_len):
        answers = Answers(VllmClient, None, ModelCard(id="tiny", max_model_len=max_model_len), None, scores)
        return evaluate_serving(torch.device("cpu"), checkpoint, None, answers, Settings()).findings

    assert findings(1024) == [] and [finding.severity for finding in findings(512)] == ["error"]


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


@pytest.mark.parametrize(
    ("cache", "is_fault"), [("nvfp4", True), ("int8_per_token_head", True), ("fp8_ds_mla", False), ("float16", False)]
)
def test_so_must_any_other_quantised_cache_that_the_engine_does_not_choose_itself(healthy, cache, is_fault):
    rules = [finding.rule for finding in judged(healthy, kv_cache_dtype=cache).findings]
    assert rules == ["server-quantises-kv-cache"] * is_fault


@pytest.mark.slow
def test_a_cache_that_we_cannot_emulate_leaves_a_small_mismatch_undecided_and_excuses_no_large_one(healthy):
    small = replace(healthy, logprobs=healthy.logprobs - np.random.default_rng(0).uniform(0, 0.1, healthy.ids.shape))
    assert [finding.rule for finding in judged(small).findings] == ["server-answers-differ"]
    outcome = judged(small, kv_cache_dtype="fp8_ds_mla")
    assert outcome.findings == [] and "cannot round as its fp8_ds_mla KV cache" in outcome.unfinished
    (finding,) = judged(swapped_at(healthy, slice(None)), kv_cache_dtype="fp8_ds_mla").findings
    assert finding.rule == "server-answers-differ"


@pytest.mark.slow
def test_flat_logits_are_found_though_the_tokens_that_they_list_hold_next_to_nothing(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=2**16, **sizes), dtype=torch.bfloat16)
    model.lm_head.weight.data *= 50  # as sure of itself as a trained one
    model.save_pretrained(tmp_path)
    scores = scores_of(tmp_path)
    assert judged(scores, tmp_path).findings == []
    scores.ids[:, PROMPT - 1 :], scores.logprobs[:, PROMPT - 1 :] = np.arange(20), -np.log(2**16)
    (finding,) = judged(scores, tmp_path).findings
    assert finding.rule == "server-answers-differ" and finding.measured > 0.1


def test_an_export_within_the_limit_is_found_if_the_server_names_it_and_answers_as_it_does(healthy, tmp_path):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    for weight in model.model.layers.parameters():
        weight.data.copy_(weight.float() * (1 + 0.004 * torch.randn(weight.shape)))
    model.save_pretrained(other := tmp_path / "other")
    outcome = judged(scores_of(other), other_folder=other)
    assert [finding.rule for finding in outcome.findings] == ["server-has-another-checkpoint"]
    assert outcome.metrics.mean_kl < outcome.metrics.limit_kl
    assert judged(healthy, other_folder=other).findings == []  # a container's folder may have the name of one of ours
    assert judged(healthy, other_folder=copy_of(MODEL.name, tmp_path)).findings == []


@pytest.mark.slow
@pytest.mark.parametrize("other", ["llama-ct-gptq", "llama-modelopt"])
def test_another_export_is_named_under_the_noise_of_nvfp4_activations(healthy, other):
    served = open_folder(CHECKPOINTS / "llama-ct")
    with StreamedModel(make_plan(served, False, torch.bfloat16), torch.device("cpu")) as model, torch.no_grad():
        with Emulator(model, quantisation_of(served)).applying(Emulation(fp4_activations=True, shared_scales=True)):
            logits = model(input_ids=torch.from_numpy(healthy.sequences[:, :-1]), use_cache=False).logits
        logprobs, ids = logits.float().log_softmax(-1).topk(20)
    scores = replace(healthy, ids=ids.numpy(), logprobs=logprobs.double().numpy())
    (finding,) = judged(scores, CHECKPOINTS / other, other_folder=served.folder).findings
    assert finding.rule == "server-has-another-checkpoint"
    assert judged(scores, served.folder, other_folder=CHECKPOINTS / other).findings == []


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("name", ["llama-ct-mixed", "llama-ct-a16", "qwen3-moe-modelopt", "deepseek-v3-modelopt"])
def test_every_hypothesis_changes_our_pass_on_the_device_as_it_does_on_the_cpu(name, device, tmp_path):
    """The stage only logs a fault that it cannot replay, so each is run here by itself."""
    if name == "qwen3-moe-modelopt":
        folder = with_unshared_scales(CHECKPOINTS / name, tmp_path / name)
    else:
        folder = copy_of(name, tmp_path)
    rope = {"rope_type": "linear", "factor": 3.0, "rope_theta": 50_000.0}
    checkpoint = open_folder(reconfigure(folder, "config.json", rope_parameters=rope))
    source = CHECKPOINTS / f"{name.partition('-ct')[0].removesuffix('-modelopt')}-bf16"
    scores, plain = scores_of(source), Setup(checkpoint)
    here = Passes(torch_device(device), scores, Settings())
    on_cpu = here if device == "cpu" else Passes(torch.device("cpu"), scores, Settings())
    assert np.median(kl(here.in_fp32(plain), on_cpu.in_fp32(plain))) < 1e-6
    answers = Answers(VllmClient, None, ModelCard(id="tiny"), None, scores)
    for hypothesis in hypotheses(checkpoint, open_folder(source), answers, Settings()):
        words, change = next(iter(hypothesis.variants.items()))
        before, after = on_cpu.in_fp32(plain), on_cpu.in_fp32(change(plain))
        assert share_of_change(here.in_fp32(change(plain)), before, after).value > 0.5, words
        assert share_of_change(here.in_bf16(change(plain)), before, after, here.in_bf16(plain)).value > 0.1, words
