"""The tokenizer, the chat template and the stop tokens: damage is found, and another way of saving is not."""

import shutil
from base64 import b64encode
from importlib.metadata import version
from io import BytesIO

import pytest
from sentencepiece import SentencePieceTrainer

from layerproof.checkpoint.chat import TEMPLATE_FILE
from layerproof.checkpoint.description import GENERATION_CONFIG
from layerproof.checkpoint.opening import open_folder
from layerproof.checkpoint.tokenizer import PLAIN_TEXT, SPECIAL_TOKENS_MAP, TOKENIZER, TOKENIZER_CONFIG
from layerproof.formats.weight import Dialect
from layerproof.pipeline.commands import check, inspect
from layerproof.pipeline.duplicates import without_duplicates
from layerproof.selftest.faults import FAULTS
from layerproof.selftest.faults.tokenizer import TRUNCATION, editing
from layerproof.selftest.fixture import End, Fixture
from layerproof.selftest.models import TinyModel, write_quantised, write_source
from layerproof.selftest.tokenizer import BOS, EOS, TEMPLATE, TURN_END
from layerproof.settings import Settings
from layerproof.sources.protocol import Origin, RemoteFile, RemoteFiles
from layerproof.stages.structure import check_structure
from layerproof.store.digests import identity

BOS_ID, EOS_ID, START_ID, END_ID = 252, 253, 254, 255
NAMED = "additional_chat_templates"


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    source = write_source(TinyModel.DENSE, folder / "source")
    return write_quantised(source, folder / "model", Dialect.MODELOPT), source


@pytest.fixture
def model(healthy, tmp_path):
    return shutil.copytree(healthy[0], tmp_path / "model")


@pytest.fixture
def source(healthy, tmp_path):
    return shutil.copytree(healthy[1], tmp_path / "source")


def outcome_of(model, source=None):
    return check_structure(open_folder(model), Settings(), source and open_folder(source))


def verdicts(model, source=None):
    outcome = outcome_of(model, source)
    assert outcome.not_checked == []
    return [f"{finding.severity} {finding.rule}" for finding in without_duplicates(outcome.findings)]


def update(path, **changes):
    with editing(path) as content:
        content.update(changes)


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize("fault", [each for each in FAULTS if each.area == "tokenizer"], ids=lambda fault: fault.name)
def test_a_planted_fault_gives_one_finding(fault, healthy, tmp_path):
    fixture = Fixture(healthy[0], tmp_path / "model", End.LAST)
    culprit = fault.plant_in(fixture)
    findings = without_duplicates(outcome_of(fixture.folder, healthy[1] if fault.with_source else None).findings)
    assert (fault.miss(culprit, findings), len(findings)) == (None, 1)


def replacing(old, new):
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def exchange_competing_merges(tokenizer):
    merges = tokenizer["model"]["merges"]
    merges.insert(1, merges.pop(merges.index(["e", "r"])))  # only "her" tells, which is no piece


def drop_a_merge_that_whole_words_skip(tokenizer):
    tokenizer["model"]["ignore_merges"] = True
    tokenizer["model"]["merges"].pop()


HARMFUL = {
    "NFC": lambda t: t.update(normalizer={"type": "NFC"}),
    "strip": lambda t: t.update(normalizer={"type": "Strip", "strip_left": False, "strip_right": True}),
    "a rare word replaced": lambda t: t.update(normalizer=replacing("xyzzy", "")),
    "a rare script dropped": lambda t: t.update(normalizer=replacing("", "") | {"pattern": {"Regex": r"\p{Ogham}"}}),
    "prefix space": lambda t: t["pre_tokenizer"]["pretokenizers"][1].update(add_prefix_space=True),
    "digits in runs": lambda t: t["pre_tokenizer"]["pretokenizers"][0].update(individual_digits=False),
    "merges exchanged": exchange_competing_merges,
    "merge dropped, ignore_merges": drop_a_merge_that_whole_words_skip,
    "dropout": lambda t: t["model"].update(dropout=0.5),
    "no decoder": lambda t: t.update(decoder=None),
    "decoder replaces": lambda t: t.update(
        decoder={"type": "Sequence", "decoders": [t["decoder"], replacing("qz", "")]}
    ),
    "no BOS": lambda t: t.update(post_processor=None),
    "lstrip": lambda t: t["added_tokens"][2].update(lstrip=True),
    "rstrip": lambda t: t["added_tokens"][3].update(rstrip=True),
    "single_word": lambda t: t["added_tokens"][2].update(single_word=True),
    "not special": lambda t: t["added_tokens"][2].update(special=False),
    "a used token renamed": lambda t: t["added_tokens"][2].update(content="<|start|>"),
    "added tokens exchanged": lambda t: t["added_tokens"].append(t["added_tokens"].pop(2)),
}


@pytest.mark.parametrize("edit", HARMFUL)
def test_a_harmful_edit_is_one_error(edit, model, source):
    with editing(model / TOKENIZER) as tokenizer:
        HARMFUL[edit](tokenizer)
        for id, token in enumerate(tokenizer["added_tokens"], 252):
            token["id"] = id
    assert [verdict for verdict in verdicts(model, source) if "error" in verdict] == ["error tokenizer-differs"]


@pytest.mark.parametrize(
    ("file", "changes", "expected"),
    [
        pytest.param(
            TOKENIZER_CONFIG,
            {"tokenizer_class": "LlamaTokenizer", "legacy": True},
            None,
            marks=pytest.mark.skipif(
                version("transformers").startswith("5.17."), reason="only later releases see through a wrong class"
            ),
        ),
        (TOKENIZER_CONFIG, {"tokenizer_class": "GPT2Tokenizer", "unk_token": EOS}, "error tokenizer-differs"),
        (TOKENIZER_CONFIG, {"split_special_tokens": True}, "error tokenizer-differs"),
        (TOKENIZER_CONFIG, {"add_bos_token": False}, "warning tokenizer-differs"),
        (TOKENIZER_CONFIG, {"model_max_length": 512}, "warning tokenizer-differs"),
        (TOKENIZER_CONFIG, {"model_max_length": 1024, "padding_side": "left", "pad_token": EOS}, None),
        (TOKENIZER_CONFIG, {"chat_template": "hidden by the file"}, None),
        (TOKENIZER_CONFIG, {"eos_token": TURN_END}, None),
        (TOKENIZER_CONFIG, {"eos_token": None}, "warning tokenizer-differs"),
        (TOKENIZER_CONFIG, {"eos_token": BOS}, "warning stop-tokens-differ"),
        (SPECIAL_TOKENS_MAP, {"bos_token": BOS, "eos_token": EOS}, None),
        (SPECIAL_TOKENS_MAP, {"eos_token": "<|im_start|>"}, "warning stop-tokens-differ"),
        (GENERATION_CONFIG, {"eos_token_id": [EOS_ID, END_ID], "top_k": 50, "use_cache": False}, None),
        (GENERATION_CONFIG, {"num_beams": 1, "min_length": 0, "suppress_tokens": []}, None),
        (GENERATION_CONFIG, {"suppress_tokens": [END_ID]}, "warning config-differs"),
        (GENERATION_CONFIG, {"eos_token_id": END_ID}, "warning stop-tokens-differ"),
        (GENERATION_CONFIG, {"eos_token_id": [EOS_ID, END_ID, 13]}, "error stop-tokens-differ"),
    ],
)
def test_a_config_against_the_sources(file, changes, expected, model, source):
    update(model / file, **changes)
    assert verdicts(model, source) == ([expected] if expected else [])


@pytest.mark.slow
def test_saving_another_way_is_no_change(model, source):
    from transformers import AutoTokenizer

    with editing(source / TOKENIZER) as tokenizer:
        tokenizer["model"]["merges"] = [" ".join(merge) for merge in tokenizer["model"]["merges"]]
        tokenizer["model"]["merges"].insert(0, tokenizer["model"]["merges"].pop())  # it competes with none
        tokenizer["normalizer"] = {"type": "Sequence", "normalizers": []}
        listed = {
            token["id"]: {key: token[key] for key in token.keys() - {"id"}} for token in tokenizer["added_tokens"]
        }
    (source / TEMPLATE_FILE).unlink()
    update(source / TOKENIZER_CONFIG, added_tokens_decoder=listed, chat_template="{# a note #}" + TEMPLATE)
    assert verdicts(model, source) == []
    AutoTokenizer.from_pretrained(source).save_pretrained(model)
    assert verdicts(model, source) == []


@pytest.mark.slow
def test_a_class_that_drops_a_step_on_saving_draws_a_warning(model, source):
    """As in every export of SmolLM2."""
    from transformers import AutoTokenizer

    update(source / TOKENIZER_CONFIG, tokenizer_class="GPT2Tokenizer", unk_token=EOS)
    AutoTokenizer.from_pretrained(source).save_pretrained(model)
    [finding] = outcome_of(model, source).findings
    assert (finding.rule, finding.severity, finding.tensors[0]) == ("tokenizer-differs", "warning", TOKENIZER)
    assert "'12'" in finding.message


@pytest.mark.parametrize(("name", "expected"), [("<reserved_1>", []), ("<think>", ["warning tokenizer-differs"])])
def test_renaming_a_token_that_nothing_uses(name, expected, model, source):
    for folder, content in ((source, name), (model, "<tool>")):
        (folder / TEMPLATE_FILE).unlink()
        with editing(folder / TOKENIZER) as tokenizer:
            tokenizer["added_tokens"][2]["content"] = content
    assert verdicts(model, source) == expected


def test_an_absent_or_unreadable_tokenizer(model, source):
    (source / TOKENIZER).write_text("version https://git-lfs")
    assert [each.what for each in outcome_of(model, source).not_checked] == ["the tokenizer against the source's"]
    assert [finding.rule for finding in outcome_of(source).findings] == ["lfs-pointer"]
    (model / TOKENIZER).unlink()
    assert verdicts(model, source) == ["error tokenizer-differs"]
    update(model / "config.json", architectures=["Eagle3LlamaForCausalLM"])
    assert [f for given in (None, source) for f in outcome_of(model, given).findings if "tokenizer" in f.rule] == []


def test_the_checkpoints_own_tokenizer_is_not_run_and_its_template_still_is(model, tmp_path):
    (model / TOKENIZER).rename(model / "tiktoken.model")
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    listed = {EOS_ID: {"content": EOS}, END_ID: {"content": TURN_END}}
    update(model / TOKENIZER_CONFIG, auto_map={"AutoTokenizer": ["own.Own", None]}, added_tokens_decoder=listed)
    outcome = outcome_of(model)
    assert (outcome.findings, [each.what for each in outcome.not_checked]) == ([], ["the tokenizer"])
    source = shutil.copytree(model, tmp_path / "source")
    assert outcome_of(model, source).findings == []
    (model / "tiktoken.model").write_text("YQ== 0")
    assert [finding.rule for finding in outcome_of(model, source).findings] == ["tokenizer-differs"]
    update(model / GENERATION_CONFIG, eos_token_id=EOS_ID)
    assert [finding.rule for finding in outcome_of(model).findings] == ["never-stops"]
    assert not (tmp_path / "ran").exists()


def test_truncation_beyond_the_context_only_warns_even_with_a_processor(model):
    update(model / "preprocessor_config.json")
    update(model / TOKENIZER, truncation=TRUNCATION | {"max_length": 2048})
    assert verdicts(model) == ["warning tokenizer-truncates"]


def test_an_unused_special_token_may_lie_past_the_embedding(model):
    update(model / TOKENIZER_CONFIG, extra_special_tokens={"image_token": "<image_soft_token>"})
    assert verdicts(model) == []


def test_a_processor_needs_the_sources_named_tokens(model, source):
    update(source / TOKENIZER_CONFIG, extra_special_tokens={"image_token": "<|im_start|>"})
    assert verdicts(model, source) == ["error tokenizer-differs"]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ messages[0].content + 1 }}", "error"),
        ("{{ messages | no_such_filter }}", "error"),
        ("{{ messages.append(1) }}", "error"),
        ("{% for _ in range(99999) %}{{ 'a' * 99 }}{% endfor %}", "error"),
        ("{{ 'a' * messages | length * 10**10 }}", "error"),
        pytest.param(
            "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}",
            "error",
            marks=pytest.mark.slow,
        ),
        ("Hello", "warning"),
        ("{% if tools %}{{ tools.a.b }}{% endif %}" + TEMPLATE, "warning"),
        ("{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + TEMPLATE, None),
        ("{% generation %}{{ strftime_now('%f') }}{% endgeneration %}" + TEMPLATE, None),
        (TEMPLATE.replace("message.content", "message.content[0].text.strip()"), None),
        ("{% set messages = messages + [] %}" + TEMPLATE, None),
    ],
)
def test_a_template_alone(template, expected, model):
    write(model / TEMPLATE_FILE, template)
    assert verdicts(model) == ([f"{expected} chat-template-fails"] if expected else [])


THINKS = TEMPLATE + "{% if enable_thinking is false %}<think></think>{% endif %}"
DATED = "{{ strftime_now('%S %f') }}" + TEMPLATE


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        (TEMPLATE.replace("message.", "turn.").replace("message in", "turn in"), TEMPLATE, None),
        (DATED + "{# a note #}", DATED, None),
        (TEMPLATE.replace("assistant\n", "assistant"), TEMPLATE, "error"),
        (TEMPLATE.replace("message.content", "message.content | trim"), TEMPLATE, "error"),
        (TEMPLATE.replace("in messages", "in messages[-9:]"), TEMPLATE, "error"),
        (TEMPLATE, THINKS, "error"),
        (TEMPLATE, TEMPLATE + "{% if messages[0].role == 'critic' %}Be harsh{% endif %}", "warning"),
    ],
)
def test_a_template_against_the_sources(ours, theirs, expected, model, source):
    write(model / TEMPLATE_FILE, ours)
    write(source / TEMPLATE_FILE, theirs)
    assert verdicts(model, source) == ([f"{expected} chat-template-differs"] if expected else [])


@pytest.mark.parametrize(("name", "severity"), [("tool_use", "error"), ("rag", "warning")])
def test_named_templates_may_move_but_not_go(name, severity, model, source):
    (source / TEMPLATE_FILE).unlink()
    listed = [{"name": "default", "template": TEMPLATE}, {"name": name, "template": f"Also:{TEMPLATE}"}]
    update(source / TOKENIZER_CONFIG, chat_template=listed)
    assert verdicts(model, source) == [f"{severity} chat-template-differs"]
    write(model / NAMED / f"{name}.jinja", f"Also:{TEMPLATE}")
    assert verdicts(model, source) == []


def test_a_processors_template_may_replace_the_tokenizers(model, source):
    (source / TEMPLATE_FILE).unlink()
    update(source / TOKENIZER_CONFIG, chat_template=f"Text only:{TEMPLATE}")
    update(source / "chat_template.json", chat_template=TEMPLATE)
    assert verdicts(model, source) == []
    write(model / TEMPLATE_FILE, f"Text only:{TEMPLATE}")
    assert verdicts(model, source) == ["error chat-template-differs"]


def test_named_templates_are_in_no_fingerprint(model):
    def fingerprint():
        checkpoint = open_folder(model)
        return identity(checkpoint.with_digests(dict.fromkeys(checkpoint.modules, "0"))).fingerprint

    before = fingerprint()
    write(model / NAMED / "rag.jinja", TEMPLATE)
    assert fingerprint() == before != ""


def turns(each, end=""):
    return "{% for message in messages %}" + each.replace("TEXT", "{{ message.content }}") + "{% endfor %}" + end


@pytest.mark.parametrize(
    ("template", "stops", "expected"),
    [
        (turns("<|im_start|>TEXT"), [START_ID], None),  # as GLM
        (turns("<|im_start|>TEXT"), [END_ID], "never-stops"),
        (turns("TEXT<|im_start|><|im_end|>"), [END_ID], None),  # as Command R7B
        (turns("TEXT<|im_end|>", "{% if not add_generation_prompt %}</s>{% endif %}"), [EOS_ID], "never-stops"),
        (turns("TEXT<|eot_id|>"), [EOS_ID], "never-stops"),
        (turns("TEXT</s>"), [END_ID], "stop-tokens-disagree"),
        (turns("TEXT\n\n"), [EOS_ID], None),
    ],
)
def test_where_a_turn_ends(template, stops, expected, model):
    write(model / TEMPLATE_FILE, template)
    update(model / GENERATION_CONFIG, eos_token_id=stops)
    assert verdicts(model) == ([f"warning {expected}"] if expected else [])


@pytest.mark.parametrize(
    ("template", "stops", "expected"),
    [
        (TEMPLATE, [END_ID], "stop-tokens-disagree"),
        (TEMPLATE, [BOS_ID], "never-stops"),
        (TEMPLATE, [END_ID, BOS_ID], None),  # a GPT-2 that was taught to chat
        (turns("TEXT{{ eos_token }}"), [BOS_ID], None),  # as DialoGPT
        (None, [BOS_ID], None),  # as GPT-2
    ],
)
def test_one_token_as_both_bos_and_eos(template, stops, expected, model):
    write(model / TEMPLATE_FILE, template) if template else (model / TEMPLATE_FILE).unlink()
    update(model / TOKENIZER_CONFIG, eos_token=BOS)
    update(model / GENERATION_CONFIG, eos_token_id=stops)
    assert verdicts(model) == ([f"warning {expected}"] if expected else [])


def test_no_stop_token_at_all_is_a_fault_only_in_a_model_that_generates(model):
    (model / TEMPLATE_FILE).unlink()
    (model / GENERATION_CONFIG).unlink()
    update(model / TOKENIZER_CONFIG, eos_token=None)
    assert verdicts(model) == ["warning never-stops"]
    update(model / "config.json", architectures=["LlamaForSequenceClassification"])
    assert "warning never-stops" not in verdicts(model)


@pytest.mark.parametrize("command", [inspect, pytest.param(check, marks=pytest.mark.slow)])
def test_the_commands_compare_with_the_source(command, model, source):
    update(model / GENERATION_CONFIG, eos_token_id=EOS_ID)
    report = command(str(model), Settings(source=str(source), device="cpu"))
    assert [(finding.rule, finding.stage) for finding in report.findings] == [("stop-tokens-differ", "structure")]
    assert TURN_END in report.findings[0].message


def test_named_templates_are_downloaded():
    names = ["config.json", "model.safetensors", f"{NAMED}/rag.jinja", f"{NAMED}/notes.md"]
    origin = Origin(id="org/model", files={name: RemoteFile(size=1, hash="0") for name in names})
    assert list(RemoteFiles(origin, None).checkpoint_only().files) == names[:3]


def repeat_bos(tokenizer):
    steps = tokenizer["post_processor"]["single"]
    steps.insert(0, steps[0])


@pytest.mark.parametrize("edit", [HARMFUL["dropout"], HARMFUL["a used token renamed"], repeat_bos])
def test_prompts_that_are_split_wrongly_show_without_a_source(edit, model):
    with editing(model / TOKENIZER) as tokenizer:
        edit(tokenizer)
    assert verdicts(model) == ["warning tokenizer-garbles"]


def test_splitting_special_tokens_only_harms_a_chat_template(model):
    update(model / TOKENIZER_CONFIG, split_special_tokens=True)
    assert verdicts(model) == ["warning tokenizer-garbles"]
    (model / TEMPLATE_FILE).unlink()
    assert verdicts(model) == []


@pytest.mark.parametrize(("turns", "expected"), [("[:2]", ["warning chat-template-fails"]), ("[-2:]", [])])
def test_a_template_may_forget_early_turns_but_not_the_last(turns, expected, model):
    write(model / TEMPLATE_FILE, TEMPLATE.replace("in messages", f"in messages{turns}"))
    assert verdicts(model) == expected


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"version https://git-lfs", ["lfs-pointer"]),
        (b"", ["unreadable-file"]),
        (bytes(range(255, 0, -1)), ["tokenizer-does-not-load"]),
    ],
    ids=["pointer", "empty", "garbage"],
)
def test_a_destroyed_vocabulary_is_not_put_down_to_a_missing_package(content, expected, model):
    (model / TOKENIZER).unlink()
    (model / "tokenizer.model").write_bytes(content)
    assert [finding.rule for finding in outcome_of(model).findings if finding.severity == "error"] == expected


def test_a_vocabulary_of_sentencepiece_or_tiktoken_is_no_fault(model):
    (model / TOKENIZER).unlink()
    update(model / TOKENIZER_CONFIG, tokenizer_class="LlamaTokenizer")
    ranks = b"".join(b"%s %d\n" % (b64encode(bytes([rank])), rank) for rank in range(200))
    trained = BytesIO()
    SentencePieceTrainer.train(sentence_iterator=iter([PLAIN_TEXT]), model_writer=trained, model_type="char")
    for content in (ranks, trained.getvalue()):
        (model / "tokenizer.model").write_bytes(content)
        assert "tokenizer-does-not-load" not in [finding.rule for finding in outcome_of(model).findings]


def test_a_source_does_not_hide_a_rule_that_was_made_an_error(model, source):
    update(model / TOKENIZER_CONFIG, add_eos_token=True)
    for rules, verdict in (({}, "pass"), ({"eos-appended": "error"}, "fail")):
        assert inspect(str(model), Settings(source=str(source), rules=rules)).verdict == verdict


def test_an_empty_file_beside_a_vocabulary_is_no_fault(model):
    (model / TOKENIZER).rename(model / "tiktoken.model")
    (model / "added_vocab.txt").touch()
    assert "unreadable-file" not in [finding.rule for finding in outcome_of(model).findings]
