"""Experts that are alike are checked once, and that changes no finding."""

import pytest

from layerproof.stages.structure.context import StructureContext
from layerproof.stages.structure.context.experts import KEPT
from tests.support.headers import deepseek_v4, from_headers, verdicts, without

EXPERTS = 12
LAST = f"layers.1.ffn.experts.{EXPERTS - 1}"


def test_only_a_few_of_a_layers_experts_are_kept():
    config, tensors, quant_config = deepseek_v4(layers=2, experts=EXPERTS)
    context = StructureContext(from_headers(config, tensors, hf_quant_config=quant_config), [])
    assert {role.expert for role in context.condensed.roles.values()} == {None, *range(KEPT)}


@pytest.mark.parametrize(
    ("lost", "rule"),
    [("w2.", "missing-weight"), ("w2.weight_scale_2", "missing-scale"), ("w2.input_scale", "missing-input-scale")],
)
def test_the_last_expert_is_seen(lost, rule):
    config, tensors, quant_config = deepseek_v4(layers=2, experts=EXPERTS)
    found = verdicts(config, without(tensors, f"{LAST}.{lost}"), hf_quant_config=quant_config)
    assert found == [(rule, "error", f"{LAST}.w2")]


def test_a_fault_that_all_experts_share_names_them_all():
    config, tensors, quant_config = deepseek_v4(layers=1, experts=8)
    [(rule, _, *names)] = verdicts(config, without(tensors, "w2.weight_scale_2"), hf_quant_config=quant_config)
    assert (rule, names) == ("missing-scale", [f"layers.0.ffn.experts.{expert}.w2" for expert in range(8)])


def test_an_expert_that_the_config_names_is_kept():
    config, tensors, quant_config = deepseek_v4(layers=2, experts=EXPERTS)
    quant_config["quantization"]["exclude_modules"].append(f"{LAST}.w2")
    found = verdicts(config, tensors, hf_quant_config=quant_config)
    assert found == [("configs-disagree", "error", f"{LAST}.w2")]
