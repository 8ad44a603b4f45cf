import pytest
import torch

from layerproof.checkpoint.opening import open_folder
from layerproof.report.sections.quality import ways_of_serving
from layerproof.report.summaries import summarise_stage
from layerproof.settings import Settings
from layerproof.stages import quality
from layerproof.streaming.prefetch import WeightLoader
from tests.support.checkpoints import CHECKPOINTS, copy_of
from tests.support.reports import report_of, stage
from tests.support.streaming import TINY, quality_of, random_model, reconfigure, rewrite, rules_of

SOURCE, FP8_KV = CHECKPOINTS / "llama-bf16", "llama-modelopt-fp8kv"


def with_kv_scales(parent, change, endings=("k_scale", "v_scale")):
    def apply(tensors):
        tensors |= {name: change(scale) for name, scale in tensors.items() if name.endswith(endings)}

    return rewrite(copy_of(FP8_KV, parent), apply)


def report_with(outcome):
    report = report_of(stage("quality", metrics=outcome.metrics.as_tree(), drift=outcome.drift))
    report.source = report.model if outcome.drift else None
    return report


def test_with_no_target_every_way_is_measured_and_judged():
    outcome = quality_of(CHECKPOINTS / FP8_KV, SOURCE)
    metrics, (weights, hopper, blackwell) = outcome.metrics, outcome.metrics.ways
    assert (hopper.name, blackwell.name) == ("an FP8 KV cache", "NVFP4 activations, an FP8 KV cache")
    assert 0 < 10 * metrics.noise_floor_kl < metrics.mean_kl == weights.mean_kl < hopper.mean_kl < blackwell.mean_kl
    assert metrics.w4a4_mean_kl == blackwell.mean_kl == pytest.approx(sum(blackwell.run_kl) / 8, rel=1e-4)
    assert metrics.kv_scales_measured == 4 and all(way.judged for way in metrics.ways)
    summary = summarise_stage(report_with(outcome), "quality")
    assert all(text in summary for text in (f"KL {weights.mean_kl:.3g}", f"KL {blackwell.mean_kl:.3g}", "context 256"))
    assert "noise floor" in ways_of_serving(report_with(outcome))[0].spans[1]


@pytest.mark.parametrize(("target", "rules"), [("vllm:h100", []), ("vllm:b200", ["quality-loss"])])
@pytest.mark.slow
def test_the_limits_and_the_headline_follow_the_target(target, rules):
    outcome = quality_of(CHECKPOINTS / "llama-ct", SOURCE, targets=[target], max_kl=0.005)
    assert rules_of(outcome) == rules
    served = outcome.metrics.w4a4_mean_kl if rules else outcome.metrics.mean_kl
    summary = summarise_stage(report_with(outcome), "quality")
    assert summary.startswith(f"mean KL {served:.3g}") and summary.count("KL") == 1 and target in summary


def test_an_input_scale_that_no_target_uses_is_a_warning(tmp_path):
    name = "model.layers.1.mlp.down_proj.input_scale"
    folder = rewrite(copy_of("llama-modelopt", tmp_path), lambda tensors: tensors[name].mul_(0.01))
    [finding] = quality_of(folder, None, targets=["vllm:h100"]).findings
    assert (finding.rule, finding.severity) == ("input-scale-too-small", "warning")


@pytest.mark.slow
def test_a_stored_fp8_input_scale_is_held_against_its_inputs(tmp_path):
    name = "model.layers.0.mlp.down_proj"

    def to_fp8(tensors):
        tensors[f"{name}.weight"] = tensors[f"{name}.weight"].to(torch.float8_e4m3fn)
        tensors |= {f"{name}.weight_scale": torch.tensor(1.0), f"{name}.input_scale": torch.tensor(1e-5)}

    folder = rewrite(copy_of("llama-bf16", tmp_path), to_fp8)
    outcome = quality_of(
        reconfigure(folder, quantization_config={"quant_method": "modelopt", "quant_algo": "FP8"}), None
    )
    assert (outcome.findings[0].rule, outcome.findings[0].tensors) == ("input-scale-too-small", [name])


@pytest.mark.parametrize("source", [pytest.param(SOURCE, marks=pytest.mark.slow), None], ids=["source", "alone"])
@pytest.mark.parametrize(("factor", "rule"), [(0.01, "kv-scale-too-small"), (100, "kv-scale-too-large")])
def test_kv_scales_that_are_100_times_off_are_named(factor, rule, source, tmp_path, device):
    outcome = quality_of(with_kv_scales(tmp_path, lambda scale: scale * factor, "k_scale"), source, device)
    [finding] = outcome.findings
    assert (finding.rule, finding.severity, finding.count) == (rule, "error", 2)
    assert all(name.endswith("k_proj.k_scale") for name in finding.tensors)
    assert "an error of 0%" not in finding.message


@pytest.mark.parametrize("change", [torch.ones_like, lambda scale: 4 * scale], ids=["default", "headroom"])
def test_kv_scales_that_are_only_generous_pass(change, tmp_path):
    assert quality_of(with_kv_scales(tmp_path, change), None).findings == []


@pytest.mark.slow
def test_a_cache_that_cannot_be_emulated_is_not_checked(tmp_path):
    table = {"quant_method": "modelopt", "quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}
    folder = random_model(tmp_path, "mamba", vocab_size=272, hidden_size=64, num_hidden_layers=1)
    outcome = quality_of(reconfigure(folder, quantization_config=table), folder, tokens=64)
    assert [entry.what for entry in outcome.not_checked] == ["quality with the FP8 KV cache, and its scales"]
    assert [way.name for way in outcome.metrics.ways] == ["weights only"]


def test_nan_fails_without_a_source(tmp_path):
    folder = rewrite(copy_of("llama-bf16", tmp_path), lambda tensors: tensors["model.norm.weight"].mul_(torch.nan))
    assert [(f.rule, f.severity) for f in quality_of(folder, None).findings] == [("predicts-nothing", "error")]


def test_without_a_source_perplexity_is_the_headline():
    outcome = quality_of(CHECKPOINTS / "llama-ct-a16", None)
    assert outcome.findings == [] and ["give --source" in entry.why for entry in outcome.not_checked] == [True]
    assert outcome.metrics.perplexity < outcome.metrics.baseline_perplexity and outcome.metrics.mean_kl is None
    assert summarise_stage(report_with(outcome), "quality").startswith(f"perplexity {outcome.metrics.perplexity:.1f}")


@pytest.mark.slow
def test_the_result_is_kept_by_content(tmp_path, monkeypatch):
    monkeypatch.setattr(quality, "call_with_watchdog", lambda _, __, ___, run, *args: run(torch.device("cpu"), *args))

    def check(folder, source, **settings):
        settings = Settings(device="cpu", quality={"tokens": 64}, **settings)
        return quality.check_quality(open_folder(folder), open_folder(source), settings)

    first, second = (random_model(tmp_path / name, "llama", **TINY) for name in ("first", "second"))
    fresh, kept = check(first, first), check(second, second)
    assert (fresh.metrics.reused, kept.metrics.reused) == (False, True)
    assert (kept.drift, kept.metrics.ways) == (fresh.drift, fresh.metrics.ways)
    assert not check(first, first, targets=["vllm:b200"]).metrics.reused
    rewrite(second, lambda tensors: tensors["model.norm.weight"].mul_(2))
    changed = check(second, first).metrics
    assert (changed.reused, changed.source_reused) == (False, True) and changed.mean_kl > 0


def test_each_model_is_read_about_once(monkeypatch):
    read, start = [], WeightLoader.start
    monkeypatch.setattr(WeightLoader, "start", lambda loader, group: read.append(group.bytes) or start(loader, group))
    folders = CHECKPOINTS / "qwen3-moe-modelopt", CHECKPOINTS / "qwen3-moe-bf16"
    assert quality_of(*folders, tokens=64).metrics.w4a4_mean_kl > 0  # five passes in all
    assert sum(read) < 1.2 * sum((folder / "model.safetensors").stat().st_size for folder in folders)
