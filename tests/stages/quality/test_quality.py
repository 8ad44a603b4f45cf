import shutil

import pytest
import torch

from layerproof.checkpoint.opening import open_folder
from layerproof.core.errors import CannotRunError, UsageError
from layerproof.device.lease import release_devices
from layerproof.device.worker import Worker
from layerproof.settings import Settings
from layerproof.settings.sections import QualitySettings
from layerproof.stages.quality import check_quality
from layerproof.stages.quality.text import cut_windows, read_text
from layerproof.store.digests import with_all_digests
from tests.support.checkpoints import CHECKPOINTS, QUANTISED, copy_of, source_of
from tests.support.streaming import TINY, quality_of, random_model, reconfigure, rewrite, rules_of, sharded

SOURCE = CHECKPOINTS / "llama-bf16"


def scaled(name, parent, tensor, factor):
    return rewrite(copy_of(name, parent), lambda tensors: tensors[tensor].mul_(factor))


@pytest.mark.parametrize("name", QUANTISED)
def test_no_healthy_checkpoint_draws_a_finding(name, device):
    outcome = quality_of(CHECKPOINTS / name, source_of(name), device)
    metrics = outcome.metrics
    assert outcome.findings == [] and outcome.not_checked == []
    assert 0 < metrics.mean_kl_se < metrics.mean_kl < metrics.p99_kl and metrics.mean_kl < 0.02
    if name.endswith("a16"):
        assert "w4a4_mean_kl" not in metrics.as_tree()
    else:
        assert metrics.w4a4_mean_kl > metrics.mean_kl
    assert outcome.drift[0].own_error == outcome.drift[0].drift > 0
    assert outcome.drift[1].own_error < outcome.drift[1].drift


@pytest.mark.slow
def test_a_model_is_no_distance_from_itself():
    try:
        outcome = check_quality(sharded(SOURCE)[1], open_folder(SOURCE), Settings(device="cpu"))
    finally:
        release_devices()
    assert (outcome.metrics.mean_kl, outcome.metrics.top1_agreement) == (0, 1)
    assert [(layer.own_error, layer.drift) for layer in outcome.drift] == [(0, 0), (0, 0)]


@pytest.mark.parametrize("name", ["llama-modelopt", "qwen3-moe-modelopt", "deepseek-v4-modelopt"])
def test_a_ruined_model_fails(name, tmp_path):
    def swap_nibbles(tensors):
        tensors |= {key: codes << 4 | codes >> 4 for key, codes in tensors.items() if codes.dtype == torch.uint8}

    outcome = quality_of(rewrite(copy_of(name, tmp_path), swap_nibbles), source_of(name))
    assert rules_of(outcome) == ["quality-loss"], outcome.metrics


def test_a_layers_own_error_is_told_from_what_it_inherits(tmp_path):
    outcome = quality_of(scaled("llama-bf16", tmp_path, "model.layers.0.mlp.down_proj.weight", -5), SOURCE)
    assert outcome.drift[1].own_error == 0 < outcome.drift[1].drift
    assert rules_of(outcome) == ["quality-loss"] and outcome.findings[0].tensors[0] == "model.layers.0"


def test_a_ruined_layer_fails_though_the_predictions_hardly_move(tmp_path):
    source, folder = (random_model(tmp_path / name, "llama", **TINY) for name in ("source", "ruined"))
    outcome = quality_of(rewrite(folder, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"].mul_(-2)), source)
    [finding] = outcome.findings
    assert outcome.metrics.mean_kl < 0.5
    assert (finding.rule, finding.tensors) == ("quality-loss", ["model.layers.0"])


def test_another_basis_for_the_hidden_state_is_no_fault(tmp_path):
    def negate(tensors):
        for name, tensor in tensors.items():
            if name.endswith(("embed_tokens.weight", "o_proj.weight", "down_proj.weight", "norm.weight")):
                tensor.neg_()

    source, folder = (random_model(tmp_path / name, "llama", **TINY) for name in ("source", "turned"))
    outcome = quality_of(rewrite(folder, negate), source)
    assert outcome.findings == [] and outcome.metrics.mean_kl == 0
    assert [entry.what for entry in outcome.not_checked] == ["each layer's own error"]


def test_a_broken_source_is_not_blamed_on_the_checkpoint(tmp_path):
    with pytest.raises(CannotRunError, match="the source's own logits hold NaN"):
        quality_of(CHECKPOINTS / "llama-ct", scaled("llama-bf16", tmp_path, "model.norm.weight", torch.nan))


def test_nan_predictions_fail(tmp_path):
    outcome = quality_of(scaled("llama-bf16", tmp_path, "model.norm.weight", torch.nan), SOURCE)
    assert rules_of(outcome) == ["quality-loss"] and outcome.metrics.as_tree()["mean_kl"] is None


def test_a_users_limits_bind():
    assert rules_of(quality_of(CHECKPOINTS / "llama-ct", SOURCE, min_top1_agreement=0.999)) == ["quality-loss"]
    [finding] = quality_of(CHECKPOINTS / "llama-ct", SOURCE, max_kl=0.005).findings
    assert finding.message.startswith("With activations quantised too")


@pytest.mark.parametrize(
    ("name", "tensor", "factor", "rule"),
    [
        ("llama-modelopt", "model.layers.1.mlp.down_proj.input_scale", 0.01, "input-scale-too-small"),
        ("llama-ct", "model.layers.0.self_attn.k_proj.input_global_scale", 100, "input-scale-too-small"),
        ("llama-modelopt-awq", "model.layers.0.self_attn.o_proj.input_scale", 0.01, "input-scale-too-small"),
        ("qwen3-moe-modelopt", "model.layers.1.mlp.experts.2.up_proj.input_scale", 0.01, "input-scale-too-small"),
        ("llama-modelopt", "model.layers.0.mlp.down_proj.input_scale", 1e7, "input-scale-too-large"),
    ],
)
def test_a_bad_input_scale_is_named(name, tensor, factor, rule, tmp_path, device):
    outcome = quality_of(scaled(name, tmp_path, tensor, factor), source_of(name), device)
    [finding] = outcome.findings
    assert (finding.rule, finding.severity, finding.tensors) == (rule, "error", [tensor.rpartition(".")[0]])
    assert outcome.metrics.as_tree()["inputs_clipped" if rule.endswith("small") else "inputs_flushed"] > 0
    assert outcome.metrics.mean_kl < 0.02  # Hopper would not notice


def test_a_scale_that_is_somewhat_small_is_a_warning(tmp_path):
    folder = scaled("llama-modelopt", tmp_path, "model.layers.1.mlp.up_proj.input_scale", 0.15)
    assert [(f.rule, f.severity) for f in quality_of(folder, SOURCE).findings] == [("input-scale-too-small", "warning")]


def test_a_weight_only_config_makes_input_scales_moot(tmp_path):
    folder = scaled("llama-modelopt", tmp_path, "model.layers.1.mlp.down_proj.input_scale", 0.01)
    reconfigure(folder, quantization_config={"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"})
    outcome = quality_of(folder, SOURCE)
    assert outcome.findings == [] and "w4a4_mean_kl" not in outcome.metrics.as_tree()


def test_experts_that_the_text_never_reached_are_named(tmp_path):
    bias = "model.layers.1.mlp.gate.e_score_correction_bias"
    folder = rewrite(copy_of("deepseek-v3-ct", tmp_path), lambda tensors: tensors[bias][2].fill_(-100))
    outcome = quality_of(folder, source_of("deepseek-v3-ct"))
    assert outcome.metrics.first_experts_unreached == ["model.layers.1.mlp.experts.2"]
    assert ["never reached" in entry.why for entry in outcome.not_checked] == [True]


def test_the_sources_side_is_reused_until_it_or_the_cache_changes(tmp_path, home):
    source = copy_of("llama-bf16", tmp_path)
    first, second = (quality_of(CHECKPOINTS / "llama-ct-a16", source).metrics.as_tree() for _ in range(2))
    assert second == first | {"source_reused": True} != first
    [final] = home.rglob("final.safetensors")
    final.write_bytes(final.read_bytes()[:-64] + bytes(64))
    assert quality_of(CHECKPOINTS / "llama-ct-a16", source).metrics.as_tree() == first
    rewrite(source, lambda tensors: tensors["model.norm.weight"].mul_(2))
    assert quality_of(CHECKPOINTS / "llama-ct-a16", source).metrics.mean_kl > 10 * first["mean_kl"]


def test_another_shape_of_model_is_no_source(tmp_path):
    with pytest.raises(CannotRunError, match="2 layers of width 128, but --source has 2 layers of width 64"):
        quality_of(CHECKPOINTS / "llama-ct", random_model(tmp_path, "llama", **TINY))


def test_the_users_text_is_measured(tmp_path):
    (tmp_path / "text").write_text("the " * 25)
    assert quality_of(CHECKPOINTS / "llama-ct-a16", SOURCE, text=tmp_path / "text").metrics.tokens in (99, 100)


@pytest.mark.parametrize(("content", "said"), [(None, "No such file"), (b"\xff" * 99, "not UTF-8"), (b"hi", "short")])
def test_a_text_that_will_not_do_is_misuse(content, said, tmp_path):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(UsageError, match=said):
        read_text(QualitySettings(text=tmp_path / "text"))


def test_windows_span_a_long_text():
    windows = cut_windows(list(range(10_000)), [-1], 1100, 256)
    assert [(len(window), window[0]) for window in windows] == [(257, -1)] * 4
    assert (windows[0][1], windows[-1][-1]) == (0, 9999)


def test_nothing_is_kept_of_a_source_that_was_swapped_after_it_was_hashed(tmp_path, monkeypatch):
    monkeypatch.setattr(Worker, "call", lambda _, function, *arguments, **__: function(torch.device("cpu"), *arguments))
    source, shards = copy_of("llama-bf16", tmp_path), sharded(CHECKPOINTS / "llama-ct-a16")[1]
    hashed, own_bytes = with_all_digests(open_folder(source)), (source / "model.safetensors").read_bytes()
    settings = Settings(device="cpu", quality={"context": 128})
    swapped = rewrite(copy_of("llama-bf16", tmp_path / "other"), lambda tensors: tensors["model.norm.weight"].mul_(2))
    shutil.copyfile(swapped / "model.safetensors", source / "model.safetensors")
    against_another = check_quality(shards, hashed, settings).metrics

    (source / "model.safetensors").write_bytes(own_bytes)
    against_its_own = check_quality(shards, open_folder(source), settings).metrics

    assert not against_its_own.reused and not against_its_own.source_reused
    assert against_its_own.mean_kl < against_another.mean_kl / 10
