"""A finding explains another only if both are about one key of the config, one token, or the same bytes."""

import json
import shutil

import pytest

from layerproof.checkpoint.chat import TEMPLATE_FILE
from layerproof.checkpoint.description import CONFIG, SINGLE_FILE
from layerproof.checkpoint.tokenizer import TOKENIZER
from layerproof.formats.weight import Dialect
from layerproof.pipeline.commands import check, inspect
from layerproof.selftest.faults import completeness, targets, tokenizer
from layerproof.selftest.faults.tokenizer import editing
from layerproof.selftest.fixture import End, Fixture
from layerproof.selftest.models import TinyModel, write_quantised, write_source
from layerproof.selftest.tokenizer import TEMPLATE
from layerproof.settings import Settings
from tests.support.checkpoints import CHECKPOINTS, copy_of, declare_routing

LLAMA = CHECKPOINTS / "llama-bf16"
UP, GATE, DOWN = (f"model.layers.1.mlp.{part}_proj" for part in ("up", "gate", "down"))
DECLARED = "plain-layer-declared-quantised"


def errors(command, model, source, **settings):
    report = command(str(model), Settings(device="cpu", source=str(source), **settings))
    found = {finding.rule for finding in report.findings if finding.severity == "error"}
    assert report.verdict == ("fail" if found else "pass")
    return found


def assert_explains(cause, effect, command, model, source, **settings):
    assert errors(command, model, source, **settings) == {cause}
    for grade in ("ignore", "warning"):
        assert errors(command, model, source, rules={cause: grade}, **settings) == {effect}


@pytest.fixture
def llama(tmp_path):
    return Fixture(CHECKPOINTS / "llama-modelopt", tmp_path / "model", End.LAST)


def write_with_header(fixture, change, gap=b""):
    """`gap` goes before the first tensor."""
    fixture.write()
    content = (fixture.folder / SINGLE_FILE).read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    change(header)
    text = json.dumps(header).encode()
    (fixture.folder / SINGLE_FILE).write_bytes(len(text).to_bytes(8, "little") + text + gap + content[start:])


def overlap(moved, onto):
    return lambda header: header[moved].update(data_offsets=header[onto]["data_offsets"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("moved", "onto", "effect"),
    [
        (f"{UP}.weight", f"{GATE}.weight", "source-deviation"),
        (f"{DOWN}.weight_scale_2", f"{DOWN}.input_scale", "global-scale-off"),
        ("model.norm.weight", "model.layers.0.input_layernorm.weight", "plain-tensor-differs"),
    ],
)
def test_an_overlap_explains_the_values_that_are_read_through_it(llama, moved, onto, effect):
    write_with_header(llama, overlap(moved, onto))
    assert_explains("bad-offsets", effect, check, llama.folder, LLAMA)


def test_an_overlap_does_not_explain_another_weight(llama):
    llama.tensors[f"{DOWN}.weight"] = llama.tensors[f"{DOWN}.weight"].roll(1, 0)
    write_with_header(llama, overlap(f"{UP}.weight", f"{GATE}.weight"))
    assert errors(check, llama.folder, LLAMA) == {"bad-offsets", "source-deviation"}


def test_a_hole_does_not_explain_the_tensor_after_it(llama):
    def move_all(header):
        for name in llama.tensors:
            header[name]["data_offsets"] = [offset + 8 for offset in header[name]["data_offsets"]]

    first = "model.norm.weight"  # of the widest dtype, which safetensors writes first
    llama.tensors[first] = llama.tensors[first].double() * 2
    write_with_header(llama, move_all, gap=bytes(8))
    assert errors(check, llama.folder, LLAMA) == {"bad-offsets", "plain-tensor-differs"}


def test_a_wrong_count_of_layers_explains_those_past_it(llama):
    completeness.config_declares_too_few_layers.plant_in(llama)
    assert_explains("config-differs", "unexpected-layer", inspect, llama.folder, LLAMA)


@pytest.mark.parametrize("change", [{"num_hidden_layers": 1}, {"rms_norm_eps": 0.1}], ids=["count", "other-key"])
def test_a_layer_that_the_source_lacks_too_is_another_fault(llama, change):
    last = llama.take("model.layers.1")
    for number in (1, 2):
        llama.put(f"model.layers.{number}", last)
    llama.config |= change
    llama.write()
    assert errors(inspect, llama.folder, LLAMA) == {"config-differs", "unexpected-layer"}


@pytest.mark.parametrize("is_in_the_source", [True, False])
def test_a_routing_key_is_one_error_if_the_source_has_it(tmp_path, is_in_the_source):
    model = declare_routing(Fixture(CHECKPOINTS / "deepseek-v3-ct", tmp_path / "model", End.LAST))
    source = copy_of("deepseek-v3-bf16", tmp_path)
    with editing(source / CONFIG) as config:
        config["scoring_func"] = "sigmoid"
        config |= {"topk_method": "noaux_tc"} if is_in_the_source else {"rms_norm_eps": 0.1}
    del model.config["topk_method"]
    model.write()
    arguments, settings = (inspect, model.folder, source), {"targets": ["vllm:h100"]}
    if is_in_the_source:
        assert_explains("config-differs", "routing-not-declared", *arguments, **settings)
    else:
        assert errors(*arguments, **settings) == {"config-differs", "routing-not-declared"}


@pytest.fixture
def with_a_new_token(tmp_path):
    """A model whose template writes a token that has no row, and its source."""
    source = write_source(TinyModel.DENSE, tmp_path / "source")
    model = Fixture(write_quantised(source, tmp_path / "healthy", Dialect.MODELOPT), tmp_path / "model", End.LAST)
    tokenizer.template_writes_a_token_without_a_row.plant_in(model)
    return model.folder, source


def test_a_changed_template_explains_the_token_that_it_brought(with_a_new_token):
    assert_explains("chat-template-differs", "token-past-embedding", inspect, *with_a_new_token)


def test_a_token_that_the_sources_template_writes_too_is_another_fault(with_a_new_token):
    model, source = with_a_new_token
    template = shutil.copy(model / TEMPLATE_FILE, source / TEMPLATE_FILE)
    template.write_text(template.read_text().replace("if tools", "if false"))
    assert errors(inspect, model, source) == {"chat-template-differs", "token-past-embedding"}


@pytest.mark.parametrize(("word", "severity"), [("<think>", "warning"), ("<today>", "warning"), ("assistant", "error")])
def test_a_word_that_the_template_only_copies_from_a_message_is_a_warning(with_a_new_token, word, severity):
    model, _ = with_a_new_token
    (model / TEMPLATE_FILE).write_text(TEMPLATE.replace("assistant\n", ""))
    with editing(model / TOKENIZER) as file:
        file["added_tokens"][-1] |= {"content": word, "special": False}
    findings = inspect(str(model), Settings()).findings
    assert [(finding.rule, finding.severity) for finding in findings] == [("token-past-embedding", severity)]


@pytest.fixture
def wrongly_tied(tmp_path):
    """A model, not yet written, whose head is tied and not excluded, and its source, which has a head of its own."""
    source = write_source(TinyModel.DENSE, tmp_path / "source")
    model = Fixture(write_quantised(source, tmp_path / "healthy", Dialect.MODELOPT), tmp_path / "model", End.LAST)
    targets.tied_head_not_excluded.plant(model)
    return model, source


def test_a_wrong_tie_explains_the_head_that_the_engine_would_quantise(wrongly_tied):
    model, source = wrongly_tied
    model.write()
    assert_explains("config-differs", DECLARED, inspect, model.folder, source, targets=["vllm:h100"])


def test_a_wrong_tie_does_not_explain_another_plain_layer(wrongly_tied):
    model, source = wrongly_tied
    model.dequantise(model.site("o_proj"))
    model.write()
    assert errors(inspect, model.folder, source, targets=["vllm:h100"]) == {"config-differs", DECLARED}


def test_a_head_that_the_source_ties_too_is_another_fault(wrongly_tied):
    model, source = wrongly_tied
    model.write()
    with editing(source / CONFIG) as config:
        config |= {"tie_word_embeddings": True, "rms_norm_eps": 0.1}
    assert errors(inspect, model.folder, source, targets=["vllm:h100"]) == {"config-differs", DECLARED}
