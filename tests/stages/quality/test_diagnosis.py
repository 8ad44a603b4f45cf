"""One fault gives one finding, and no finding hides another fault."""

import pytest
import torch

from layerproof.stages.quality.diagnosis import SCALES_NOT_JUDGED
from tests.support.checkpoints import CHECKPOINTS, copy_of
from tests.support.streaming import quality_of, reconfigure, rewrite, rules_of

SOURCE = CHECKPOINTS / "llama-bf16"


def scaled(parent, ending, factor):
    def scale(tensors):
        tensors |= {name: tensor * factor for name, tensor in tensors.items() if name.endswith(ending)}

    return rewrite(copy_of("llama-modelopt-fp8kv", parent), scale)


@pytest.mark.parametrize(
    ("source", "rule"), [(SOURCE, "quality-loss"), pytest.param(None, "predicts-nothing", marks=pytest.mark.slow)]
)
def test_the_scales_are_not_blamed_for_damaged_weights(source, rule, tmp_path):
    outcome = quality_of(scaled(tmp_path, "weight_scale_2", 100), source)
    assert rules_of(outcome) == [rule] and SCALES_NOT_JUDGED in outcome.not_checked


def test_a_scale_that_spoils_the_predictions_is_the_one_finding(tmp_path):
    [finding] = quality_of(scaled(tmp_path, "input_scale", 0.01), SOURCE, max_kl=0.1).findings
    assert finding.rule == "input-scale-too-small" and "mean KL divergence" in finding.message


@pytest.mark.slow
def test_a_ruined_layer_is_named_though_only_the_rounded_activations_break_the_limit(tmp_path):
    folder = scaled(tmp_path, "layers.1.mlp.up_proj.weight_scale_2", 30)
    weights, *_, rounded = quality_of(folder, SOURCE).metrics.ways
    [finding] = quality_of(folder, SOURCE, max_kl=max(weights.mean_kl, rounded.mean_kl) * 0.999).findings
    assert (finding.rule, finding.tensors[0]) == ("quality-loss", "model.layers.1")


@pytest.mark.slow
def test_a_ruined_models_perplexity_fits_on_a_line(tmp_path):
    [finding] = quality_of(scaled(tmp_path, "embed_tokens.weight", 100), None).findings
    assert finding.measured > 1e100 and len(finding.message) < 120


@pytest.mark.slow
def test_a_strict_limit_does_not_hide_a_bad_scale(tmp_path):
    outcome = quality_of(scaled(tmp_path, "input_scale", 0.01), SOURCE, max_kl=0.001)
    assert rules_of(outcome) == ["input-scale-too-small", "quality-loss"]


@pytest.mark.slow
def test_a_rule_that_is_ignored_stands_in_for_no_other(tmp_path):
    def reported(folder, source, ignored, **options):
        return set(rules_of(quality_of(folder, source, rules={ignored: "ignore"}, **options))) - {ignored}

    def swap(tensors):
        tensors |= {name: codes << 4 | codes >> 4 for name, codes in tensors.items() if codes.dtype == torch.uint8}

    clipping = scaled(tmp_path, "input_scale", 0.01)
    assert reported(clipping, SOURCE, "input-scale-too-small", max_kl=0.1) == {"quality-loss"}
    swapped = rewrite(copy_of("llama-ct", tmp_path), swap)
    assert reported(swapped, None, "nibbles-swapped") == {"predicts-nothing"}
    windowed = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 512}
    folder = reconfigure(copy_of("llama-ct-a16", tmp_path), **windowed)
    assert reported(folder, SOURCE, "quality-loss", tokens=None, max_kl=0.05) == {"long-context-loss"}
