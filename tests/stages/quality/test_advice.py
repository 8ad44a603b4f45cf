"""What to keep in BF16: the ranking against brute force, and the promise against an export that follows it."""

import json
from fnmatch import fnmatchcase

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from layerproof.checkpoint.opening import open_folder
from layerproof.report.brief import to_brief
from layerproof.report.comparison.side_by_side import side_by_side
from layerproof.report.html import to_html
from layerproof.report.terminal import report_lines
from layerproof.selftest.export import write_nvfp4_copy
from layerproof.settings import Settings, load_settings
from layerproof.stages.quality import advice as advising
from layerproof.stages.quality.advice import estimate_shares
from layerproof.stages.quality.advice.groups import for_llmcompressor, for_modelopt, projection_groups
from layerproof.stages.quality.advice.restoring import restored_scores
from layerproof.stages.quality.context_length import measure_longest
from layerproof.stages.quality.passes import Models
from layerproof.stages.quality.text import read_text
from layerproof.stages.structure import check_structure
from layerproof.store.home import area
from layerproof.streaming.plan import make_plan
from tests.support.checkpoints import CHECKPOINTS, copy_of, source_of
from tests.support.reports import report_of, stage
from tests.support.streaming import WIDE, quality_of, random_model, rewrite, torch_device


def advice_for(name, folder=None, device="cpu", **quality):
    return quality_of(folder or CHECKPOINTS / name, source_of(name), device, advice=True, **quality)


def groups_of(name):
    return projection_groups(
        *(make_plan(open_folder(folder), False) for folder in (CHECKPOINTS / name, source_of(name)))
    )


def exported_again(name, modules, parent):
    """What a quantiser writes when it is told to leave these modules out."""
    prefixes = tuple(f"{module}." for module in modules)

    def restore(tensors):
        for key in [key for key in tensors if key.startswith(prefixes)]:
            del tensors[key]
        source = load_file(source_of(name) / "model.safetensors")
        tensors |= {key: tensor for key, tensor in source.items() if key.startswith(prefixes)}

    folder = rewrite(copy_of(name, parent), restore)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["ignore"] += map(for_llmcompressor, modules)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_fused_projections_and_a_layers_routed_experts_are_one_group_each():
    found = [[name.removeprefix("model.layers.1.") for name in group.modules] for group in groups_of("deepseek-v3-ct")]
    assert sorted(modules for modules in found if not modules[0].startswith("model")) == [
        ["mlp.experts"],
        ["mlp.shared_experts.down_proj"],
        ["mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"],
        ["self_attn.kv_a_proj_with_mqa", "self_attn.q_a_proj"],
        ["self_attn.kv_b_proj"],
        ["self_attn.o_proj"],
        ["self_attn.q_b_proj"],
    ]


def test_a_quantiser_is_given_transformers_names_and_the_list_keeps_the_checkpoints():
    names = {tuple(group.modules): group.source_modules for group in groups_of("deepseek-v4-modelopt")}
    assert names["model.layers.1.attn.wq_b",] == ["model.layers.1.self_attn.q_b_proj"]
    assert names["model.layers.1.ffn.experts",] == ["model.layers.1.mlp.experts"]


@pytest.mark.parametrize("module", ["model.layers.1.mlp.experts", "model.layers.1.mlp.gate"])
def test_each_spelling_reaches_its_module_and_no_other(module):
    from compressed_tensors.utils.match import match_name  # here, since the GPU tests run without it

    linears = [f"model.layers.{n}.mlp.{leaf}" for n in (1, 11) for leaf in ("experts.0.up_proj", "gate", "gate_proj")]
    wanted = [name for name in linears if f"{name}.".startswith(f"{module}.")]
    assert len(wanted) == 1
    assert [name for name in linears if match_name(name, for_llmcompressor(module))] == wanted
    assert [name for name in linears if fnmatchcase(f"{name}.input_quantizer", for_modelopt(module))] == wanted


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama-ct-gptq", "qwen3-moe-modelopt", "deepseek-v3-ct", "deepseek-v4-ct-a16"])
def test_the_estimate_ranks_as_a_pass_for_each_group_does(name, device):
    """A group's true share is the KL divergence with all the others restored."""
    settings = Settings(quality={"context": 256})
    checkpoints = open_folder(CHECKPOINTS / name), open_folder(source_of(name))
    models = Models(torch_device(device), *checkpoints, area("results"), settings)
    windows = measure_longest(models, read_text(settings.quality), []).windows
    way = models.quantisation.as_declared()
    shares = estimate_shares(models, windows, way)
    true = [restored_scores(models, windows, way, list(shares.keys() - {group})).kl.mean() for group in shares]
    rates = np.array([list(shares.values()), true]) / [group.added_bytes for group in shares]
    assert np.corrcoef(rates.argsort().argsort())[0, 1] > 0.8
    total = restored_scores(models, windows, way, []).kl.mean()
    assert 0.5 < sum(shares.values()) / total < 1.5  # a router's changed choice has no gradient


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama-ct", "deepseek-v3-ct"])
def test_an_export_that_follows_the_advice_keeps_the_promise_and_beats_other_lists(name, device, tmp_path):
    outcome = advice_for(name, device=device, advice_growth=0.25, tokens=1024)
    advice, promised = outcome.advice, outcome.advice.measured
    again = exported_again(name, advice.modules, tmp_path / "advised")

    def kl_of(folder):
        return quality_of(folder, source_of(name), device, tokens=1024).metrics.w4a4_mean_kl

    assert kl_of(again) == pytest.approx(promised.mean_kl, rel=1e-3)
    assert promised.mean_kl + promised.won_back == pytest.approx(outcome.metrics.w4a4_mean_kl)
    before, after = (check_structure(open_folder(folder), Settings()) for folder in (CHECKPOINTS / name, again))
    assert after.findings == before.findings
    assert after.metrics.bytes - before.metrics.bytes == promised.added_bytes <= 0.25 * before.metrics.bytes

    others = []
    for seed in range(3):
        modules, room = [], promised.added_bytes
        for group in np.random.default_rng(seed).permutation(advice.ranking):
            if group.added_bytes <= room:
                modules, room = modules + group.modules, room - group.added_bytes
        others.append(kl_of(exported_again(name, modules, tmp_path / str(seed))))
    assert promised.mean_kl < np.mean(others)


def test_with_every_group_restored_nothing_is_rounded_but_the_kv_cache(device):
    def left(name):
        return advice_for(name, device=device, advice_growth=10, tokens=128).advice.measured

    experts, cache = left("qwen3-moe-modelopt"), left("llama-modelopt-fp8kv")
    assert experts.mean_kl < 1e-3 * experts.won_back
    assert 1e-3 * cache.won_back < cache.mean_kl < cache.won_back


def test_a_damaged_projection_comes_first_with_all_of_its_group(tmp_path):
    def damage(tensors):
        tensors["model.layers.0.mlp.experts.1.down_proj.weight_scale_2"] *= 8

    name = "qwen3-moe-modelopt"
    advice = advice_for(name, rewrite(copy_of(name, tmp_path), damage)).advice
    assert advice.modules == ["model.layers.0.mlp.experts"]  # though they alone add more than was allowed
    assert advice.measured.won_back > 5 * advice.measured.mean_kl


def test_the_advice_is_for_the_targets_way_of_serving_and_every_page_has_it():
    advice = advice_for("llama-modelopt-fp8kv", targets=["vllm:h100"], advice_groups=1, advice_growth=1).advice
    assert advice.measured.served == "an FP8 KV cache"
    assert advice.modules == advice.ranking[0].modules
    report = report_of(stage("quality", advice=advice, drift=[{"layer": 0, "own_error": 0, "drift": 0}]))
    terminal = " ".join(line.plain.strip() for line in report_lines(report, None, 80))
    for page in (terminal, to_brief(report), to_html(report)):
        assert all(text in page for text in (*advice.modelopt, f"{advice.measured.mean_kl:.3g} ± ", "llmcompressor"))


def test_awq_gets_no_advice_and_nor_does_smoothing_that_no_file_declares(tmp_path):
    assert "AWQ" in advice_for("llama-modelopt-awq").advice.reason

    def smooth(tensors):
        tensors["model.layers.1.post_attention_layernorm.weight"] /= 1.05
        for leaf in ("gate", "up"):
            tensors[f"model.layers.1.mlp.{leaf}_proj.weight_scale_2"] *= 1.05

    advice = advice_for("llama-modelopt", rewrite(copy_of("llama-modelopt", tmp_path), smooth)).advice
    assert "model.layers.1.post_attention_layernorm is not the source's" in advice.reason
    assert (advice.modules, advice.measured) == ([], None)


def test_norms_that_were_only_rounded_are_no_other_basis():
    exports = CHECKPOINTS.parent / "exports"
    assert quality_of(exports / "gemma3-ct", exports / "gemma3-bf16", advice=True).advice.ranking


def test_a_list_that_wins_nothing_back_is_not_advised(tmp_path):
    """A factor moved from up_proj to down_proj leaves the norms alone, and either is wrong without the other."""

    def rescale(tensors):
        tensors["model.layers.0.mlp.up_proj.weight_global_scale"] *= 4
        tensors["model.layers.0.mlp.down_proj.weight_global_scale"] /= 4

    folder = rewrite(copy_of("llama-ct-a16", tmp_path), rescale)
    advice = advice_for("llama-ct-a16", folder, advice_groups=1, advice_growth=1).advice
    assert "did not fall" in advice.reason
    assert advice.modules == []


def test_it_costs_nothing_unless_it_is_asked_for_and_its_failure_spoils_no_verdict(monkeypatch):
    def fail(*_):
        raise RuntimeError("no derivative")

    monkeypatch.setattr(advising, "kl_shares", fail)
    assert "quality.advice=true" in quality_of(CHECKPOINTS / "llama-ct", source_of("llama-ct")).advice.reason
    outcome = advice_for("llama-ct")
    assert (outcome.findings, outcome.unfinished, "no derivative" in outcome.advice.reason) == ([], None, True)
    assert quality_of(CHECKPOINTS / "llama-ct", None, advice=True).advice is None
    assert load_settings("nightly").quality.advice


@pytest.mark.slow
def test_diff_ranks_three_recipes():
    def report(name):
        metrics = quality_of(CHECKPOINTS / name, source_of(name), tokens=1024).metrics.as_tree()
        return report_of(stage("quality", metrics=metrics), model={"id": name}, source={"id": "llama-bf16"})

    lines = [line.plain for line in side_by_side([report(f"llama-{n}") for n in ("ct", "ct-a16", "ct-mixed")], 80)]
    assert [line.split()[1] for line in lines[1:4]] == ["llama-ct-mixed", "llama-ct-a16", "llama-ct"]
    assert any("KL against 2" in line and line.endswith("(real)") for line in lines)


def test_without_room_for_a_backward_pass_it_tries_fewer_tokens_and_then_says_so(monkeypatch):
    lengths = []

    def run_out(streamed, windows, originals):
        lengths.append(windows[:, 1:].numel())
        raise torch.OutOfMemoryError

    monkeypatch.setattr(advising, "kl_shares", run_out)
    outcome = advice_for("llama-ct-a16", tokens=512)
    assert lengths == [512, 512, 256, 256]  # each with prefetching and without
    assert (outcome.findings, outcome.lacked_memory, "--max-vram-gb" in outcome.advice.reason) == ([], True, True)


@pytest.mark.gpu
def test_it_stays_within_a_cap_that_the_model_exceeds(tmp_path):
    with torch.device("cuda"):
        source = random_model(tmp_path / "source", "llama", **WIDE | {"num_hidden_layers": 8})  # 800 MB
    write_nvfp4_copy(open_folder(source), tmp_path / "nvfp4")
    outcome = quality_of(tmp_path / "nvfp4", source, "cuda", max_vram_gb=0.5, advice=True)
    assert outcome.advice.ranking, outcome.advice.reason
    assert outcome.metrics.peak_vram_gb <= 0.5
