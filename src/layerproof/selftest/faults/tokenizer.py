"""Faults in what the model is fed and in when it stops. They need the tiny models' own tokenizer."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from layerproof.checkpoint.chat import TEMPLATE_FILE
from layerproof.checkpoint.description import GENERATION_CONFIG
from layerproof.checkpoint.tokenizer import TOKENIZER, TOKENIZER_CONFIG
from layerproof.selftest.fault import fault
from layerproof.selftest.fixture import Fixture
from layerproof.selftest.tokenizer import EOS, TEMPLATE, VOCABULARY

TRUNCATION = {"direction": "Right", "max_length": 512, "strategy": "LongestFirst", "stride": 0}


@contextmanager
def editing(path: Path) -> Iterator[Any]:
    """A JSON file's content, which is written back."""
    content = json.loads(path.read_bytes()) if path.exists() else {}
    yield content
    path.write_text(json.dumps(content))


@fault("missing-tokenizer", "warning")
def no_tokenizer_saved(fixture: Fixture) -> str:
    for name in (TOKENIZER, TOKENIZER_CONFIG, TEMPLATE_FILE):
        (fixture.folder / name).unlink()
    return TOKENIZER


@fault("tokenizer-does-not-load")
def merge_of_an_absent_piece(fixture: Fixture) -> str:
    with editing(fixture.folder / TOKENIZER) as tokenizer:
        del tokenizer["model"]["vocab"]["he"]
    return TOKENIZER


@fault("tokenizer-garbles", "warning")
def bytes_split_as_sentencepiece_does(fixture: Fixture) -> str:
    with editing(fixture.folder / TOKENIZER) as tokenizer:
        tokenizer["pre_tokenizer"] = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": "always"}
    return TOKENIZER


@fault("bos-lost", "warning")
def bos_no_longer_added(fixture: Fixture) -> str:
    with editing(fixture.folder / TOKENIZER) as tokenizer:
        tokenizer["post_processor"] = None
    return TOKENIZER


@fault("eos-appended", "warning")
def eos_appended_as_in_training(fixture: Fixture) -> str:
    with editing(fixture.folder / TOKENIZER) as tokenizer:
        ids = [token["id"] for token in tokenizer["added_tokens"] if token["content"] == EOS]
        tokenizer["post_processor"]["single"].append({"SpecialToken": {"id": EOS, "type_id": 0}})
        tokenizer["post_processor"]["special_tokens"][EOS] = {"id": EOS, "ids": ids, "tokens": [EOS]}
    return TOKENIZER


@fault("tokenizer-truncates", "warning")
def truncation_left_in_the_tokenizer(fixture: Fixture) -> str:
    with editing(fixture.folder / TOKENIZER) as tokenizer:
        tokenizer["truncation"] = TRUNCATION
    return TOKENIZER


@fault("tokenizer-truncates")
def truncation_left_for_a_processor(fixture: Fixture) -> str:
    (fixture.folder / "preprocessor_config.json").write_text('{"image_processor_type": "CLIPImageProcessor"}')
    return truncation_left_in_the_tokenizer.plant(fixture)


@fault("tokenizer-pads", "warning")
def padding_left_in_the_tokenizer(fixture: Fixture) -> str:
    with editing(fixture.folder / TOKENIZER) as tokenizer:
        pad = {"pad_id": tokenizer["added_tokens"][1]["id"], "pad_type_id": 0, "pad_token": EOS}
        tokenizer["padding"] = {"strategy": {"Fixed": 512}, "direction": "Left", "pad_to_multiple_of": None, **pad}
    return TOKENIZER


@fault("token-past-embedding", "warning")
def pad_token_added_without_a_row(fixture: Fixture) -> str:
    with editing(fixture.folder / TOKENIZER_CONFIG) as config:
        config["pad_token"] = "[PAD]"
    return TOKENIZER_CONFIG


@fault("token-past-embedding")
def template_writes_a_token_without_a_row(fixture: Fixture) -> str:
    with editing(fixture.folder / TOKENIZER) as tokenizer:
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": VOCABULARY, "content": "<think>"})
    (fixture.folder / TEMPLATE_FILE).write_text(TEMPLATE.replace("assistant\n", "assistant\n<think>"))
    return TOKENIZER


@fault("tokenizer-differs", with_source=True)
def two_token_ids_exchanged(fixture: Fixture) -> str:
    with editing(fixture.folder / TOKENIZER) as tokenizer:
        ids = tokenizer["model"]["vocab"]
        ids["a"], ids["b"] = ids["b"], ids["a"]
    return TOKENIZER


@fault("tokenizer-differs", with_source=True)
def digits_no_longer_split(fixture: Fixture) -> str:
    with editing(fixture.folder / TOKENIZER) as tokenizer:
        tokenizer["pre_tokenizer"] = tokenizer["pre_tokenizer"]["pretokenizers"][-1]
    return TOKENIZER


@fault("tokenizer-differs", with_source=True)
def a_rare_merge_dropped(fixture: Fixture) -> str:
    with editing(fixture.folder / TOKENIZER) as tokenizer:
        tokenizer["model"]["merges"].pop()
    return TOKENIZER


@fault("chat-template-fails")
def template_cut_short(fixture: Fixture) -> str:
    (fixture.folder / TEMPLATE_FILE).write_text(TEMPLATE.removesuffix("{% endif %}"))
    return TEMPLATE_FILE


@fault("chat-template-differs", with_source=True)
def template_not_copied(fixture: Fixture) -> str:
    (fixture.folder / TEMPLATE_FILE).unlink()
    return TEMPLATE_FILE


@fault("chat-template-differs", with_source=True)
def template_drops_the_tools(fixture: Fixture) -> str:
    (fixture.folder / TEMPLATE_FILE).write_text(TEMPLATE.replace("if tools", "if false"))
    return TEMPLATE_FILE


@fault("never-stops", "warning")
def nothing_stops_at_a_turns_end(fixture: Fixture) -> str:
    with editing(fixture.folder / GENERATION_CONFIG) as config:
        config["eos_token_id"] = config["eos_token_id"][-1]
    return GENERATION_CONFIG


@fault("stop-tokens-disagree", "warning")
def stop_token_of_another_vocabulary(fixture: Fixture) -> str:
    with editing(fixture.folder / GENERATION_CONFIG) as config:
        config["eos_token_id"].append(2)
    return GENERATION_CONFIG


@fault("stop-tokens-disagree", "warning")
def eos_token_set_to_bos(fixture: Fixture) -> str:
    with editing(fixture.folder / TOKENIZER_CONFIG) as config:
        config["eos_token"] = config["bos_token"]
    return TOKENIZER_CONFIG


@fault("stop-tokens-differ", with_source=True)
def stop_tokens_cut_to_one(fixture: Fixture) -> str:
    return nothing_stops_at_a_turns_end.plant(fixture)
