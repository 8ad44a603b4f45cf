"""The clients, against replies that were recorded from vLLM and llama.cpp, and against those that SGLang documents."""

import copy
import html
import json
import logging
import threading
from urllib.parse import quote

import numpy as np
import pytest

from layerproof.checkpoint.opening import open_folder
from layerproof.core.errors import CannotRunError, TransientError, UsageError
from layerproof.core.findings import Finding
from layerproof.settings.sections import ServingSettings
from layerproof.stages.serving.clients.client import ModelCard, NotFiniteError, served_model
from layerproof.stages.serving.clients.sglang import SglangClient
from layerproof.stages.serving.clients.vllm import VllmClient
from layerproof.stages.serving.connection import KEY_VARIABLE, Connection, is_this_machine, quoted
from layerproof.stages.serving.prompts import Corpus
from layerproof.stages.serving.questions import ask
from tests.support.checkpoints import CHECKPOINTS
from tests.support.ports import free_port
from tests.support.stand_in_server import REPLIES, StandIn, recorded

KEY = 'sk-must"not-leak'
PROMPT = [504, 3575, 282, 4649, 314, 7042, 30, 17097, 241, 115, 40993]
MODELS = {"/v1/models": recorded("vllm-models")}


def asked(answers, tmp_path, positions=None, **settings):
    """With no tokenizer, so that only the scoring is asked for."""
    (tmp_path / "config.json").write_bytes((CHECKPOINTS / "llama-bf16/config.json").read_bytes())
    with StandIn(answers) as server:
        return ask(server.url, open_folder(tmp_path), Corpus(PROMPT, [], positions, 256), ServingSettings(**settings))


def vllm_reply():
    """The recorded prompt's scores and the recorded continuation, as one request for both is answered."""
    reply = recorded("vllm-greedy")[1]
    reply["choices"][0]["prompt_logprobs"] = recorded("vllm-prompt-logprobs")[1]["choices"][0]["prompt_logprobs"]
    return reply


def scored_by_vllm(reply, top=2, new_tokens=6):
    with StandIn({"/v1/completions": (200, reply)}) as server, Connection(server.url, 60) as connection:
        return VllmClient(connection, ModelCard(id="smol")).score([PROMPT], new_tokens, top, seed=0)


def test_vllms_scores_are_its_likeliest_tokens_and_not_the_prompts_own():
    scores = scored_by_vllm(vllm_reply())
    assert scores.sequences.tolist() == [[*PROMPT, 23022, 138, 18310, 227, 28, 216]]
    assert scores.ids[0, [0, 10, 15]].tolist() == [[284, 288], [23022, 26453], [216, 260]]
    assert scores.logprobs[0, 0] == pytest.approx([-3.0377, -3.2877], abs=1e-4)


def test_fewer_scores_than_were_asked_for_are_refused():
    with pytest.raises(CannotRunError, match=r"limits `logprobs` \(it gave 2 where 3"):
        scored_by_vllm(vllm_reply(), top=3)
    with pytest.raises(CannotRunError, match="did not score all 18 tokens"):
        scored_by_vllm(vllm_reply(), new_tokens=7)


@pytest.mark.parametrize(
    ("value", "error"), [(float("nan"), NotFiniteError), (None, NotFiniteError), (9.5, CannotRunError)]
)
def test_what_is_no_log_probability_is_not_compared(value, error):
    reply = vllm_reply()
    reply["choices"][0]["logprobs"]["top_logprobs"][3]["token_id:227"] = value
    with pytest.raises(error):
        scored_by_vllm(reply)


@pytest.mark.parametrize("nothing", [-9999.0, float("-inf")])
def test_some_token_must_have_a_probability(nothing):
    reply = vllm_reply()
    position = reply["choices"][0]["logprobs"]["top_logprobs"][3]
    position.update(dict.fromkeys(position, nothing) | {"token_id:227": 0.0})
    assert scored_by_vllm(reply).ids[0, 13, 0] == 227
    position["token_id:227"] = nothing
    with pytest.raises(NotFiniteError):
        scored_by_vllm(reply)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda choices: choices.clear(), "did not score all"),
        (lambda choices: choices[0]["prompt_logprobs"].pop(0), "did not score all"),
        (lambda choices: choices[0]["prompt_logprobs"][4].clear(), "it gave 0 where 2"),
        (lambda choices: choices[0].update(logprobs=None), "does not answer as vLLM does"),
        (lambda choices: choices[0].update(token_ids=[-1] * 6), "-1, which is no token id"),
    ],
)
def test_a_reply_that_lacks_a_part_is_not_compared(damage, words):
    reply = vllm_reply()
    damage(reply["choices"])
    with pytest.raises(CannotRunError, match=words):
        scored_by_vllm(reply)


def answering(body):
    """Sure of one token, everywhere."""
    prompt, decoded = {"1": {"logprob": 0.0}}, {"top_logprobs": [{"token_id:1": 0.0}] * body["max_tokens"]}
    choice = {"token_ids": [1] * body["max_tokens"], "finish_reason": "length", "logprobs": decoded}
    return 200, {
        "choices": [
            choice | {"index": at, "prompt_logprobs": [prompt] * len(ids)} for at, ids in enumerate(body["prompt"])
        ]
    }


@pytest.mark.parametrize(
    ("positions", "served", "listed"), [(256, 256, None), (None, 4096, "past 256 "), (4096, 64, "past 56 ")]
)
def test_the_context_that_was_not_compared_is_listed(positions, served, listed, tmp_path):
    models = {"/v1/models": (200, {"data": [{"id": "m", "max_model_len": served}]})}
    answers = asked(models | {"/v1/completions": answering}, tmp_path, positions, top_logprobs=1)
    assert answers.unfinished is None
    assert [listed in each.what for each in answers.results if "context" in each.what] == [True] * bool(listed)


def test_the_servers_folder_is_noted_if_it_is_here_and_another(tmp_path):
    def noted(root):
        return asked({"/v1/models": (200, {"data": [{"id": "m", "root": str(root)}]})}, tmp_path).other_folder

    assert noted(CHECKPOINTS / "llama-ct") == CHECKPOINTS / "llama-ct"
    assert noted(tmp_path) is noted("org/model") is noted("\0") is None


def test_a_server_that_answers_nan_is_an_error(tmp_path):
    answers = asked(MODELS | {"/v1/completions": recorded("vllm-nan-prompt-logprobs")}, tmp_path)
    (finding,) = (each for each in answers.results if isinstance(each, Finding))
    assert (finding.rule, finding.severity, finding.blame) == ("server-answers-nan", "error", "engine")


@pytest.mark.parametrize(
    ("answers", "words"),
    [
        ({"/v1/completions": recorded("vllm-error-too-many-logprobs")}, "raise its --max-logprobs"),
        ({"/v1/completions": recorded("vllm-error-no-key")}, f"wants a key; set {KEY_VARIABLE}"),
        ({"/v1/completions": recorded("vllm-error-wrong-model")}, "The model `other` does not exist"),
        ({"/v1/completions": recorded("llamacpp-echo"), "/v1/models": recorded("llamacpp-models")}, "cannot score a"),
        ({"/v1/completions": (200, "<html>Welcome</html>")}, "does not answer in JSON"),
        ({"/v1/completions": (200, {"choices": [7]})}, "does not answer as vLLM does"),
    ],
)
def test_a_server_that_cannot_be_compared_leaves_the_stage_unfinished(answers, words, tmp_path):
    answers = asked(MODELS | answers, tmp_path)
    assert words in answers.unfinished
    assert answers.scores is None and not any(isinstance(each, Finding) for each in answers.results)


def test_a_slow_server_is_given_up_on():
    done = threading.Event()
    with StandIn({"/": lambda _: done.wait() and (200, {})}) as server, Connection(server.url, 0.1) as connection:
        with pytest.raises(CannotRunError, match=r"raise serving\.timeout_seconds"):
            connection.json("/")
        done.set()


def test_a_server_that_is_down_or_busy_is_worth_another_try(tmp_path):
    with (
        Connection(f"http://127.0.0.1:{free_port()}", 60) as down,
        pytest.raises(TransientError, match="no server"),
    ):
        down.json("/v1/models")
    with pytest.raises(TransientError, match="503"):
        asked(MODELS | {"/v1/completions": (503, "loading")}, tmp_path)


def test_the_key_is_sent_and_never_repeated(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv(KEY_VARIABLE, f"{KEY}\n")
    caplog.set_level(logging.DEBUG)
    echoes = [(400, {"error": {"message": f"bad {KEY}"}}), (500, {"trace": [KEY]}), (200, f"<{KEY}>"), (401, KEY)]
    for echo in echoes:
        assert "not-leak" not in asked(MODELS | {"/v1/completions": echo}, tmp_path).unfinished + caplog.text
    with StandIn(MODELS) as server, Connection(server.url, 60) as connection:
        served_model(connection, None)
    assert server.requests == [("/v1/models", f"Bearer {KEY}", None)]


@pytest.mark.parametrize(
    "escape",
    [str, repr, quote, html.escape, lambda key: json.dumps(json.dumps(key)), lambda key: key.replace("<", r"\u003c")],
)
def test_the_key_is_cut_out_however_it_is_escaped(escape, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, key := r"""not-leak+/<'"\ .*=end""")
    assert quoted(f"bad {escape(key)}!").replace("\\", "").replace('"', "").replace("'", "") == "bad [key]!"


def test_a_proxy_gets_no_request_for_this_machine(monkeypatch):
    with StandIn(MODELS) as proxy, StandIn(MODELS) as server:
        for name in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(name, proxy.url)
        monkeypatch.setenv("no_proxy", "")
        for host in ("127.0.0.1", "localhost", "0.0.0.0"):
            with Connection(f"http://{host}:{server.server_port}", 60) as connection:
                served_model(connection, None)
    assert (len(server.requests), proxy.requests) == (3, [])
    assert all(map(is_this_machine, ["127.0.1.1", "::1", "::", "localhost."]))
    assert not any(map(is_this_machine, ["10.0.0.1", "localhost.example", "gpu-box"]))


def test_a_key_that_no_header_can_carry_is_refused_unseen(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "must\nnot-leak")
    with pytest.raises(UsageError) as refused:
        Connection("http://127.0.0.1:1", 60)
    assert "not-leak" not in str(refused.value)


def test_a_redirect_is_not_followed(monkeypatch, tmp_path):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    with StandIn(MODELS) as elsewhere, pytest.raises(CannotRunError, match="redirects"):
        asked({"/v1/models": (307, "", {"Location": f"{elsewhere.url}/v1/models"})}, tmp_path)
    assert elsewhere.requests == []


def test_of_several_models_one_must_be_named_but_aliases_and_adapters_are_no_others():
    def chosen(name, *cards):
        with StandIn({"/v1/models": (200, {"data": cards})}) as server, Connection(server.url, 60) as connection:
            return served_model(connection, name).id

    base, alias, adapter = (
        {"id": "a", "root": "/m"},
        {"id": "b", "root": "/m"},
        {"id": "c", "root": "/l", "parent": "a"},
    )
    assert chosen(None, adapter, base, alias) == "a"
    assert chosen("d", base, {"id": "d"}) == "d"
    with pytest.raises(CannotRunError, match=r"offers a, d; set serving\.model"):
        chosen(None, base, {"id": "d"})


def test_vllm_tells_its_version_and_its_kv_cache(tmp_path):
    metrics = (REPLIES / "vllm-metrics-info.txt").read_text().replace('"auto",cache_hit', '"fp8",cache_hit')
    answers = asked(MODELS | {"/version": recorded("vllm-version"), "/metrics": (200, metrics)}, tmp_path)
    assert (answers.server, answers.kv_cache_dtype) == ("vLLM 0.35.0", "fp8")


# SGLang's entries are [logprob, id, text]. The first of the prompt has no logprob, and no list of the likeliest.
SGLANG_META = {
    "finish_reason": {"type": "length", "length": 2},
    "input_token_logprobs": [[None, 5, None], [-2.5, 6, None], [-0.5, 7, None]],
    "input_top_logprobs": [None, [[-0.2, 9, None], [-2.5, 6, None]], [[-0.5, 7, None], [-1.5, 3, None]]],
    "output_token_logprobs": [[-1.0, 8, None], [-0.1, 4, None]],
    "output_top_logprobs": [[[-0.9, 2, None], [-1.0, 8, None]], [[-0.1, 4, None], [-3.0, 1, None]]],
}


def scored_by_sglang(meta):
    answers = {"/generate": (200, [{"text": "", "meta_info": meta}])}
    with StandIn(answers) as server, Connection(server.url, 60) as connection:
        return SglangClient(connection, ModelCard(id="m")).score([[5, 6, 7]], 2, top=2, seed=0), server.requests[0][2]


def test_sglang_is_asked_to_score_the_prompt_from_its_start():
    scores, request = scored_by_sglang(SGLANG_META)
    assert request.items() >= {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}.items()
    assert request["input_ids"] == [[5, 6, 7]] and request["sampling_params"]["ignore_eos"]
    assert (scores.sequences.tolist(), scores.ids.tolist()) == ([[5, 6, 7, 8, 4]], [[[9, 6], [7, 3], [2, 8], [4, 1]]])
    assert np.array_equal(scores.logprobs[0, :, 0], [-0.2, -0.5, -0.9, -0.1])


def test_sglangs_null_is_nan_and_it_must_score_the_prompt():
    meta = copy.deepcopy(SGLANG_META)
    meta["input_top_logprobs"][2][0][0] = None
    with pytest.raises(NotFiniteError):
        scored_by_sglang(meta)
    with pytest.raises(CannotRunError, match="cannot score a prompt"):
        scored_by_sglang(SGLANG_META | {"input_top_logprobs": []})


def test_sglang_is_known_by_its_model_card_and_of_its_flags_only_two_are_kept(tmp_path):
    card = {"id": "m", "object": "model", "owned_by": "sglang", "root": "m", "max_model_len": 4096}
    info = {"version": "1.0.1", "kv_cache_dtype": "fp8_e5m2", "api_key": "not-leak"}
    answers = asked({"/v1/models": (200, {"data": [card]}), "/get_server_info": (200, info)}, tmp_path)
    assert (answers.server, answers.kv_cache_dtype) == ("SGLang 1.0.1", "fp8_e5m2")
    assert "/generate answers HTTP 404" in answers.unfinished and "not-leak" not in repr(answers)


def test_a_server_may_close_an_idle_connection_just_as_the_next_request_is_sent():
    with StandIn(MODELS) as server, Connection(server.url, 60) as connection:

        class ClosesLate(server.RequestHandlerClass):
            protocol_version = "HTTP/1.1"

            def do_GET(self):
                super().do_GET()
                self.rfile.read1()  # the next request, or the client's own closing
                self.close_connection = True

        server.RequestHandlerClass = ClosesLate
        assert [connection.json("/v1/models") for _ in range(2)] == [MODELS["/v1/models"][1]] * 2


def test_prompts_fill_the_budget_within_the_shorter_context_and_follow_the_seed():
    corpus = Corpus(list(range(2, 900)), [1], positions=1024, tokens=2048)
    prompts, new_tokens = corpus.prompts(seed=0, max_model_len=512)
    assert [(prompt[0], len(prompt) + new_tokens) for prompt in prompts] == [(1, 504)] * 4
    assert len(corpus.prompts(0, None)[0]) == 2
    assert corpus.prompts(0, 512)[0] == prompts != corpus.prompts(1, 512)[0]
