"""The server's tokenizer, template and stops, against a stand-in that has transformers' tokenizer."""

from datetime import datetime, timedelta

import pytest
from transformers import AutoTokenizer

from layerproof.checkpoint.opening import open_folder
from layerproof.core.findings import Finding
from layerproof.settings.sections import ServingSettings
from layerproof.stages.serving.clients.client import ModelCard
from layerproof.stages.serving.clients.sglang import SglangClient
from layerproof.stages.serving.connection import Connection
from layerproof.stages.serving.prompts import Corpus
from layerproof.stages.serving.questions import ask
from layerproof.stages.serving.stopping import stopping
from layerproof.stages.serving.tokenizing import templating, tokenizing
from layerproof.stages.structure.context.text_files import TextFiles
from tests.support.checkpoints import copy_of
from tests.support.stand_in_server import StandIn

pytestmark = pytest.mark.slow  # for the loader's process

START, END = 256, 257
DATE = "{{ strftime_now('%d %b %Y') }}"
TEMPLATE = DATE + (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "<s>assistant: {% if enable_thinking is false %}<think></think>{% endif %}"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = copy_of("llama-ct", tmp_path_factory.mktemp("chat"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


def results(check, folder, answers, *more):
    with StandIn(answers) as server, Connection(server.url, 60) as connection:
        found = check(SglangClient(connection, ModelCard(id="m")), TextFiles(open_folder(folder)), *more)
        return [f"{each.severity} {each.rule}" if isinstance(each, Finding) else "not checked" for each in found]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda encode, text: encode(text), []),
        (lambda encode, text: [START, *encode(text)], ["error server-tokenizer-differs"]),
        (lambda encode, text: encode(text.replace("\u0301", "")), ["error server-tokenizer-differs"]),
        (lambda encode, text: encode(text, split_special_tokens=True), ["error server-tokenizer-differs"]),
    ],
)
def test_the_tokenizer(change, expected, folder):
    encode = AutoTokenizer.from_pretrained(folder).encode
    answers = {"/tokenize": lambda body: (200, {"tokens": change(encode, body["prompt"])})}
    assert results(tokenizing, folder, answers) == expected


def test_what_another_tokenizer_keeps_from_being_asked_is_not_checked(folder):
    replies = {"/v1/models": (200, {"data": [{"id": "m"}]}), "/tokenize": (200, {"tokens": [1]})}
    with StandIn(replies) as server:
        finding, skipped = ask(server.url, open_folder(folder), Corpus([1], [], None, 256), ServingSettings()).results
    assert (finding.rule, skipped.what) == ("server-tokenizer-differs", "the server's template and stop tokens")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, []),
        ({"chat_template": TEMPLATE.replace(DATE, f"{datetime.now() - timedelta(hours=20):%d %b %Y}")}, []),
        ({"enable_thinking": False}, ["warning server-template-differs"]),
        ({"chat_template": TEMPLATE.replace("</s>", "")}, ["error server-template-differs"]),
    ],
)
def test_the_template(options, expected, folder, tokenizer):
    def tokenize(body):
        prompt = tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True, tokenize=False, **options)
        return 200, {"tokens": tokenizer.encode(prompt, add_special_tokens=False)}

    assert results(templating, folder, {"/tokenize": tokenize}) == expected


def test_a_server_without_the_route_is_not_checked_and_one_without_a_template_is_wrong(folder):
    assert results(tokenizing, folder, {}) == results(templating, folder, {}) == ["not checked"]
    refusal = {"/tokenize": (400, {"message": "you must provide a chat template"})}
    assert results(templating, folder, refusal) == ["error server-template-differs"]


@pytest.mark.parametrize(
    ("writes", "stops_on", "expected"),
    [
        ([5, END, 6], {END}, []),
        ([5, END, 6], set(), ["error server-stops-differ"]),
        ([5, END, 6], {5, END}, ["error server-stops-differ"]),
        ([START, END], {START, END}, ["warning server-stops-differ"]),
        ([5, 6, 7], {END}, ["not checked"]),
    ],
)
def test_the_stops(writes, stops_on, expected, folder):
    count = next((at + 1 for at, token in enumerate(writes) if token in stops_on), None)
    meta = {
        "output_token_logprobs": [[-0.1, token, None] for token in writes[:count]],
        "finish_reason": {"type": "stop", "matched": writes[count - 1]} if count else {"type": "length"},
    }
    answers = {"/generate": lambda body: (200, [{"meta_info": meta} for _ in body["input_ids"]])}
    assert results(stopping, folder, answers, 200) == expected
