"""The scan, without a source. tests/selftest plants every kind of fault; these are its edges."""

import numpy as np
import pytest
import torch

from tests.support.checkpoints import HEALTHY

DOWN = "model.layers.1.mlp.down_proj"
EXPERT = "model.layers.1.mlp.experts.3.down_proj"


def verdicts(outcome):
    return {(finding.rule, finding.severity, *finding.tensors) for finding in outcome.findings}


def scale_bytes(tensors, name=DOWN):
    return tensors[f"{name}.weight_scale"].view(torch.uint8)


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_checkpoints_draw_no_finding(run, name, device):
    outcome = run(name, device=device)
    assert (outcome.findings, outcome.unfinished) == ([], None)
    assert outcome.metrics.through_kernel == outcome.metrics.nvfp4_projections


@pytest.mark.parametrize(
    ("byte", "rule"), [(0x7F, "nan-block-scale"), (0xFF, "nan-block-scale"), (0xC0, "negative-block-scale")]
)
def test_one_bad_scale_byte_is_located_and_not_blamed_on_the_kernel(run, edited, device, byte, rule):
    outcome = run(edited("llama-ct", lambda t: scale_bytes(t)[127, 15].fill_(byte)), "llama-bf16", device=device)

    [finding] = outcome.findings
    assert (finding.rule, finding.tensors) == (rule, [DOWN])
    assert "[127, 15]" in finding.message


@pytest.mark.parametrize(
    ("codes", "scale", "severity"),
    [(0, None, "error"), (None, 0, "error"), (0, 0x38, "warning"), (0, 0, "warning"), (0xF7, 0, "warning")],
    ids=["codes wiped", "scales wiped", "dead as ModelOpt writes it", "dead with zero scales", "scales underflowed"],
)
def test_a_zero_row_is_an_error_only_if_no_quantiser_writes_it_so(run, edited, device, codes, scale, severity):
    def change(tensors):
        for row, value in ((tensors[f"{DOWN}.weight"][5], codes), (scale_bytes(tensors)[5], scale)):
            if value is not None:
                row.fill_(value)

    assert verdicts(run(edited("llama-modelopt", change), device=device)) == {("zeroed-rows", severity, DOWN)}


@pytest.mark.parametrize(
    ("where", "code", "scale", "severity"),
    [
        (np.s_[5, 3:4], 0, None, "error"),
        (np.s_[:, 2:], 0x88, None, "error"),
        (np.s_[:, 0:1], 0x14, None, "error"),
        (np.s_[5, 0:8], 0x14, 0x51, "warning"),
        *((np.s_[5, 3:4], 0, placeholder, None) for placeholder in (0x00, 0x08, 0x20, 0x38, 0x7E)),
        (np.s_[:, 3:4], 0, 0x3C, None),  # the placeholder of a quantiser that is not known
        (np.s_[:, 3:4], 0x11, 0x08, None),  # a scale at its floor
        (np.s_[:, 3:4], 0x11, 0x50, None),  # the quiet half of an MXFP4 block
    ],
)
def test_a_blocks_codes_must_fit_its_scale(run, edited, device, where, code, scale, severity):
    def change(tensors):
        tensors[f"{DOWN}.weight"].unflatten(1, (-1, 8))[where] = code
        if scale is not None:
            scale_bytes(tensors)[where] = scale

    expected = {("zeroed-codes", severity, DOWN)} if severity else set()
    assert verdicts(run(edited("llama-modelopt", change), device=device)) == expected


def test_a_zeroed_block_is_one_finding_with_a_source_too_and_gptq_does_not_hide_it(run, edited):
    for model, rule in (("llama-ct", "damaged-rows"), ("llama-ct-gptq", "zeroed-codes")):
        damaged = edited(model, lambda t: t[f"{DOWN}.weight_packed"][5, 24:32].zero_())
        assert verdicts(run(damaged, "llama-bf16")) == {(rule, "error", DOWN)}


@pytest.mark.parametrize(
    ("change", "source", "rule"),
    [
        (lambda t: t["model.norm.weight"][3].fill_(1e30), "llama-bf16", "plain-tensor-differs"),
        (lambda t: scale_bytes(t)[:100].fill_(3), "llama-bf16", "source-deviation"),
        (lambda t: scale_bytes(t).bitwise_or_(0x80), "llama-bf16", "negative-block-scale"),
        (lambda t: scale_bytes(t).view(-1).copy_(torch.arange(2048) % 256), None, "nan-block-scale"),
    ],
    ids=["absurd too", "flushed by Marlin too", "a gain of -1 too", "negative too"],
)
def test_a_damaged_tensor_gives_one_finding(run, edited, change, source, rule):
    assert [finding.rule for finding in run(edited("llama-modelopt", change), source).findings] == [rule]


@pytest.mark.parametrize("grade", ["ignore", "warning"])
def test_a_rule_that_the_config_excuses_hides_no_other(run, edited, grade):
    damaged = edited("llama-ct", lambda t: t[f"{DOWN}.weight_packed"][5, 24:32].zero_())
    assert ("zeroed-codes", "error", DOWN) in verdicts(run(damaged, "llama-bf16", rules={"damaged-rows": grade}))


def test_a_zero_expert_warns_until_the_source_shows_that_it_lived(run, edited):
    dead = edited("qwen3-moe-modelopt", lambda t: (t[f"{EXPERT}.weight"].zero_(), scale_bytes(t, EXPERT).fill_(0x38)))
    dead_source = edited("qwen3-moe-bf16", lambda t: t[f"{EXPERT}.weight"].fill_(1e-30))

    assert verdicts(run(dead)) == verdicts(run(dead, dead_source)) == {("dead-expert", "warning", EXPERT)}
    assert verdicts(run(dead, "qwen3-moe-bf16")) == {("zeroed-tensor", "error", EXPERT)}


def test_a_zero_norm_is_an_error_unless_the_family_starts_them_all_there(run, edited):
    def zero_norms(tensors):
        for name, tensor in tensors.items():
            if "norm" in name:
                tensor.zero_()

    one = edited("llama-bf16", lambda t: t["model.norm.weight"].zero_())
    assert verdicts(run(one)) == {("zeroed-tensor", "error", "model.norm")}
    assert verdicts(run(edited("llama-bf16", zero_norms, model_type="gemma"))) == set()


@pytest.mark.parametrize(
    ("value", "rule"),
    [(torch.nan, "non-finite-values"), (-torch.inf, "non-finite-values"), (-1e30, "absurd-magnitude")],
)
def test_one_bad_plain_value(run, edited, device, value, rule):
    model = edited("llama-bf16", lambda t: t[f"{DOWN}.weight"][100, 200].fill_(value))
    assert verdicts(run(model, device=device)) == {(rule, "error", DOWN)}


@pytest.mark.parametrize(("value", "rule"), [(torch.nan, "non-finite-values"), (-1e-3, "negative-block-scale")])
def test_one_bad_fp8_scale(run, edited, device, value, rule):
    name = "model.layers.0.self_attn.o_proj"
    model = edited("llama-ct-mixed", lambda t: t[f"{name}.weight_scale"][3].fill_(value))
    assert verdicts(run(model, device=device)) == {(rule, "error", name)}


@pytest.mark.parametrize("factor", [1e3, 1e-3])
def test_fp8_row_scales_that_are_all_far_off(run, edited, device, factor):
    name = "model.layers.0.self_attn.o_proj"
    model = edited("llama-ct-mixed", lambda t: t[f"{name}.weight_scale"].mul_(factor))
    assert verdicts(run(model, device=device)) == {("magnitude-outlier", "error", name)}


def test_super_weights_dead_experts_and_what_the_source_holds_too_are_no_outliers(run, edited):
    def kill_most_experts(tensors):
        for name, tensor in tensors.items():
            if ".experts." in name and ".experts.3." not in name:
                tensor.mul_(1e-6)

    loud = edited("llama-bf16", lambda t: t[f"{DOWN}.weight"][1:].mul_(1e3))  # one quiet row does not hide it
    assert verdicts(run(loud)) == {("magnitude-outlier", "error", DOWN)}
    assert verdicts(run(loud, loud)) == set()
    assert verdicts(run(edited("llama-bf16", lambda t: t[f"{DOWN}.weight"][3, 7].fill_(200)))) == set()
    assert verdicts(run(edited("qwen3-moe-bf16", kill_most_experts))) == set()


@pytest.mark.parametrize(("value", "source"), [(0, None), (-1, None), (0, "llama-bf16")])
def test_one_awq_factor_that_is_not_positive(run, edited, device, value, source):
    name = "model.layers.1.self_attn.o_proj.pre_quant_scale"
    [finding] = run(edited("llama-modelopt-awq", lambda t: t[name][5].fill_(value)), source, device=device).findings
    assert (finding.rule, finding.tensors) == ("bad-awq-factor", [name])
    assert "[0, 5]" in finding.message


@pytest.mark.parametrize(
    ("rows", "settings", "config", "severity"),
    [
        (1, {}, {}, "warning"),
        (100, {}, {}, "error"),
        (100, {"targets": ["vllm:b200"]}, {}, None),
        (128, {}, {}, None),  # all are lifted together
        (128, {}, {"dtype": "float16"}, "error"),
    ],
)
def test_marlin_flushes_subnormal_scales(run, edited, rows, settings, config, severity):
    model = edited("llama-modelopt", lambda t: scale_bytes(t)[:rows].fill_(3), **config)
    assert verdicts(run(model, **settings)) == ({("marlin-flushed-scales", severity, DOWN)} if severity else set())


def test_a_weight_that_cannot_be_decoded_leaves_the_stage_unfinished(run, edited):
    assert DOWN in run(edited("llama-ct", lambda t: t.pop(f"{DOWN}.weight_scale"))).unfinished


def test_integer_tables_and_attention_masks_may_hold_huge_numbers(run, edited):
    extra = {"model.hashes": torch.full((4, 4), 2**40), "model.layers.0.self_attn.masked_bias": torch.tensor(-1e9)}
    assert verdicts(run(edited("llama-ct", lambda t: t.update(extra)))) == set()
