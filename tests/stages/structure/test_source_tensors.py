"""Names, shapes and dtypes against the source's, as each command reports them."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load, save_file

from layerproof.checkpoint.description import SINGLE_FILE
from layerproof.pipeline.commands import check, inspect
from layerproof.selftest.faults import completeness, config
from layerproof.selftest.faults import source as source_faults
from layerproof.selftest.faults.tokenizer import editing
from layerproof.selftest.fixture import End, Fixture
from layerproof.settings import Settings
from tests.support.checkpoints import CHECKPOINTS, copy_of

BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"
QWEN3_SOURCE = CHECKPOINTS / "qwen3-moe-bf16"


@pytest.fixture
def edited(tmp_path_factory):
    def edited(name, change):
        fixture = Fixture(CHECKPOINTS / name, tmp_path_factory.mktemp("edited") / "model", End.LAST)
        change(fixture)
        fixture.write()
        return fixture.folder

    return edited


def found(command, model, source=None):
    settings = Settings(device="cpu", source=source and str(CHECKPOINTS / source))
    findings = command(str(CHECKPOINTS / model), settings).findings
    return sorted((finding.rule, finding.severity) for finding in findings if finding.rule != "missing-mtp")


@pytest.mark.parametrize("command", [inspect, check])
def test_each_difference_is_reported_once(edited, command):
    def change(fixture):
        fixture.put("model.extra", {"weight": torch.ones(3)})
        fixture.put("model.cut", {"weight": torch.ones(3, 4)})

    def and_in_the_source(fixture):
        fixture.put("model.cut", {"weight": torch.ones(5, 4)})
        fixture.put("model.layers.0.mlp.up_proj", {"bias": torch.ones(256)})

    assert found(command, edited("llama-ct", change), edited("llama-ct", and_in_the_source)) == [
        ("missing-from-checkpoint", "error"),
        ("source-shape-mismatch", "error"),
        ("unmatched-tensors", "warning"),
    ]


@pytest.mark.parametrize(
    ("fault", "rule"),
    [
        (completeness.absent_layer, "missing-layer"),
        (completeness.absent_expert, "missing-expert"),
        (completeness.absent_router, "missing-from-checkpoint"),
        (completeness.projection_cut_short, "source-shape-mismatch"),
        (source_faults.oblong_weight_transposed, "weight-transposed"),
        (config.epsilon_that_is_not_a_number, "impossible-config"),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
def test_what_both_the_config_and_the_source_show_is_one_finding(edited, fault, rule):
    assert found(inspect, edited("qwen3-moe-ct", fault.plant), QWEN3_SOURCE) == [(rule, "error")]


def test_a_finding_hides_no_other_fault_and_none_if_it_is_ignored(edited):
    def change(fixture):
        completeness.absent_expert.plant(fixture)
        fixture.take("model.norm")

    assert ("missing-from-checkpoint", "error") in found(inspect, edited("qwen3-moe-ct", change), QWEN3_SOURCE)
    settings = Settings(source=str(QWEN3_SOURCE), rules={"missing-layer": "ignore"})
    report = inspect(str(edited("qwen3-moe-ct", completeness.absent_layer.plant)), settings)
    assert [finding.rule for finding in report.findings] == ["missing-from-checkpoint"]


def test_a_part_under_an_unknown_name_is_only_a_warning(edited):
    def naming(part):
        return lambda fixture: [fixture.put(f"model.layers.{n}.{part}", {"weight": torch.ones(9)}) for n in range(2)]

    assert found(inspect, edited("llama-ct", naming("ours")), edited("llama-ct", naming("theirs"))) == [
        ("missing-from-checkpoint", "warning"),
        ("unmatched-tensors", "warning"),
    ]


@pytest.mark.parametrize("command", [inspect, check])
@pytest.mark.parametrize("source", ["qwen3-moe-bf16", "deepseek-v3-bf16"])
def test_a_source_of_another_family_is_one_finding(command, source):
    assert found(command, "llama-ct", source) == [("wrong-source", "error")]


def test_a_source_that_only_its_values_give_away_is_one_finding():
    assert found(check, "llama-ct", CHECKPOINTS.parent / "exports/gemma3-bf16") == [("wrong-source", "error")]


def with_rows(rows, declared=None, spoil=None):
    """Cuts the vocabulary of 272, of which the tokenizer uses 258, or pads it with zeros."""

    def change(fixture):
        fixture.config["vocab_size"] = declared or rows
        for name in fixture.sites("embed_tokens") + fixture.sites("lm_head"):
            table = fixture.tensors[f"{name}.weight"]
            fixture.put(name, {"weight": F.pad(table, (0, 0, 0, rows - len(table)))})
        if spoil:
            fixture.tensors["model.embed_tokens.weight"][spoil[0], 0] = spoil[1]

    return change


@pytest.mark.parametrize("rows", [258, 320])
def test_rows_that_no_token_has_may_come_and_go(edited, rows):
    report = check(str(edited("qwen3-moe-ct", with_rows(rows))), Settings(device="cpu", source=str(QWEN3_SOURCE)))
    assert (report.verdict, report.findings) == ("pass", [])
    assert sum("48 rows that pad" in entry.what for entry in report.not_checked) == 2 * (rows == 320)


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        (with_rows(320, spoil=(271, 1)), "plain-tensor-differs"),
        (with_rows(258, spoil=(257, 1)), "plain-tensor-differs"),
        (with_rows(320, spoil=(319, torch.inf)), "non-finite-values"),
        (with_rows(320, declared=272), "source-shape-mismatch"),
        (with_rows(257), "source-shape-mismatch"),
    ],
)
def test_another_size_of_vocabulary_hides_no_fault(edited, change, rule):
    assert (rule, "error") in found(check, edited("llama-ct", change), "llama-bf16")


@pytest.mark.parametrize(
    ("rows", "entries", "spoilt", "rules"),
    [
        (320, 320, None, []),
        (258, 258, None, []),
        (320, 320, 271, ["plain-tensor-differs"]),
        (258, 258, 257, ["plain-tensor-differs"]),
        (320, 300, None, ["source-shape-mismatch"]),
        (320, 272, None, ["shape-mismatch"]),
        (272, None, None, ["missing-from-checkpoint"]),
    ],
)
def test_the_heads_bias_is_resized_with_it_and_still_compared(edited, rows, entries, spoilt, rules):
    bias = torch.linspace(-1, 1, 272).bfloat16()

    def change(fixture):
        with_rows(rows)(fixture)
        if entries:
            fixture.put("lm_head", {"bias": F.pad(bias, (0, entries - len(bias)))})
        if spoilt:
            fixture.tensors["lm_head.bias"][spoilt] = 5

    model = edited("qwen3-moe-ct", change)
    source = copy_of("qwen3-moe-bf16", model.parent)
    tensors = load((source / SINGLE_FILE).read_bytes())
    save_file(tensors | {"lm_head.bias": bias}, source / SINGLE_FILE, {"format": "pt"})
    assert found(check, model, source) == [(rule, "error") for rule in rules]


@pytest.mark.parametrize(("kind", "is_fault"), [("pad_token", False), ("mask_token", True)])
def test_of_new_tokens_only_the_pad_token_may_have_a_row_that_the_source_lacks(edited, kind, is_fault):
    model, source = edited("llama-ct", with_rows(320)), edited("llama-ct", with_rows(258))
    with editing(model / "tokenizer_config.json") as tokens:
        tokens[kind] = "<new>"
    assert (("source-shape-mismatch", "error") in found(inspect, model, source)) == is_fault


def test_a_router_bias_may_be_as_narrow_as_the_sources_and_no_narrower(edited):
    def holding(*dtypes):
        def change(fixture):
            bias = 8 + torch.arange(len(fixture.tensors[BIAS])) / 100
            for dtype in dtypes:
                bias = bias.to(dtype)
            fixture.tensors[BIAS] = bias

        return edited("deepseek-v3-ct", change)

    exact, narrow, widened = holding(), holding(torch.bfloat16), holding(torch.bfloat16, torch.float32)
    warned = [("router-bias-cast-down", "warning")]
    assert found(inspect, narrow) == found(check, narrow, exact) == found(check, widened, exact) == warned
    assert found(inspect, exact) == found(check, exact, exact) == found(check, narrow, narrow) == []
