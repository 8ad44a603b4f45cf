"""The config and the tokenizer against the source's: what saving them changes, and what damage does."""

import json

import pytest

from tests.support.checkpoints import copy_of

YARN = {"rope_type": "yarn", "factor": 4.0}
OLD = {"rope_parameters": None, "rope_theta": 500_000, "rope_scaling": YARN}
NEW = {"rope_parameters": YARN | {"rope_theta": 5e5}}


def found(outcome):
    return {(finding.rule, finding.severity) for finding in outcome.findings}


@pytest.mark.parametrize(
    ("ours", "theirs", "severity", "words"),
    [
        (NEW, OLD, None, ""),
        ({"hidden_act": "swish", "use_cache": False, "sliding_window": None}, {"sliding_window": 4096}, None, ""),
        ({"rope_parameters": None}, {}, None, ""),
        ({"tie_word_embeddings": True}, {"tie_word_embeddings": False}, "error", "tie_word_embeddings"),
        ({"rope_parameters": YARN}, OLD, "error", "rope_theta is absent where the source's is 500,000"),
        ({"rope_parameters": {"rope_theta": 5e5}}, OLD, "error", "scaling factor is absent"),
        ({"rope_parameters": YARN | {"rope_theta": 5e5, "factor": 8}}, OLD, "warning", "is 8 where the source's is 4"),
        ({"hidden_act": "gelu"}, {}, "error", "hidden_act is gelu where the source's is silu"),
        ({"num_hidden_layers": 1}, {}, "error", "number of layers is 1"),
    ],
)
def test_the_config(run, edited, ours, theirs, severity, words):
    outcome = run(edited("llama-ct", len, **ours), edited("llama-bf16", len, **theirs))
    assert found(outcome) == ({("config-differs", severity)} if severity else set())
    assert all(words in finding.message for finding in outcome.findings)


def test_the_tokenizer(run, tmp_path):
    model = copy_of("llama-ct", tmp_path)
    file = model / "tokenizer.json"
    tokenizer = json.loads(file.read_text())

    def verdict():
        file.write_text(json.dumps(tokenizer))
        return found(run(model, "llama-bf16"))

    tokenizer["added_tokens"][0]["content"] = "<renamed>"
    tokenizer["added_tokens"].append({"content": "<new>", "id": 271})
    assert verdict() == set()
    tokenizer["model"]["vocab"]["a"] += 1
    assert verdict() == {("tokenizer-differs", "error")}
    file.unlink()
    assert found(run(model, "llama-bf16")) == {("tokenizer-differs", "warning")}


def test_a_model_and_its_source_the_wrong_way_round(run):
    [finding] = run("llama-bf16", "llama-ct").findings
    assert (finding.rule, "swapped" in finding.message) == ("wrong-source", True)
