import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

from layerproof.settings.sections import QualitySettings
from layerproof.stages.quality import long_context
from layerproof.stages.quality.passes import Models
from layerproof.stages.quality.positions import spans_of
from layerproof.stages.quality.text import CHARACTERS_PER_TOKEN, read_text
from tests.support.checkpoints import CHECKPOINTS, QUANTISED, copy_of, source_of
from tests.support.streaming import TINY, quality_of, random_model, reconfigure, rules_of

MODEL, SOURCE = CHECKPOINTS / "llama-ct-a16", CHECKPOINTS / "llama-bf16"
WINDOWED = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 512}
ROPE = {"rope_type": "default", "rope_theta": 10000.0}
SCALED = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def changed(parent, **keys):
    return reconfigure(copy_of(MODEL.name, parent), **keys)


@pytest.mark.slow
@pytest.mark.parametrize("name", QUANTISED)
def test_healthy_checkpoints_pass_at_the_default_context_with_a_source_and_without(name, device):
    for source in (source_of(name), None):
        outcome = quality_of(CHECKPOINTS / name, source, device, tokens=None)
        assert outcome.findings == [] and outcome.metrics.context == 1024


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "named"),
    [
        (WINDOWED, "sliding_window is 512 where the source's is absent"),
        (WINDOWED | {"sliding_window": 800}, "sliding_window is 800"),
        ({"rope_parameters": ROPE | {"rope_theta": 12000.0}}, "rope_theta is 12000 where the source's is 10000"),
        ({"rope_parameters": ROPE | SCALED | {"original_max_position_embeddings": 1024}}, "rope_type is llama3"),
    ],
)
def test_a_config_that_spoils_long_contexts_is_named(keys, named, tmp_path, device):
    outcome = quality_of(changed(tmp_path, **keys), SOURCE, device, tokens=None)
    [finding] = outcome.findings
    assert (finding.rule, finding.severity, finding.tensors) == ("long-context-loss", "error", ["config.json"])
    assert named in finding.message and "513 to 1,024 tokens" in finding.message
    first, _, last = outcome.metrics.ways[0].by_position
    assert first.mean_kl < outcome.metrics.mean_kl < last.mean_kl < 0.5


def test_a_broken_limit_is_told_with_its_cause(tmp_path):
    [finding] = quality_of(changed(tmp_path, **WINDOWED), SOURCE, tokens=None, max_kl=0.05).findings
    assert finding.rule == "quality-loss" and "sliding_window is 512" in finding.message


@pytest.mark.slow
def test_a_change_that_does_nothing_so_far_is_not_checked_beyond(tmp_path):
    outcome = quality_of(changed(tmp_path, **WINDOWED), SOURCE)
    assert outcome.findings == []
    assert [entry.what for entry in outcome.not_checked] == [
        "what the change of sliding_window from the source's does past 256 tokens"
    ]


@pytest.mark.slow
def test_growth_fails_though_no_known_key_explains_it(tmp_path, monkeypatch):
    monkeypatch.setattr(long_context, "POSITIONAL_KEYS", ())
    [finding] = quality_of(changed(tmp_path, **WINDOWED), SOURCE, tokens=None).findings
    assert finding.rule == "long-context-loss" and "on the same tokens after at most 256" in finding.message


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "rule"), [(-20, "long-context-loss"), (torch.nan, "predicts-nothing")])
def test_a_collapse_fails_without_a_source(factor, rule, monkeypatch):
    forward = LlamaMLP.forward

    def wrong_from_512_on(mlp, x):
        return forward(mlp, x) * torch.where(torch.arange(x.shape[1]) < 512, 1, factor)[:, None]

    monkeypatch.setattr(LlamaMLP, "forward", wrong_from_512_on)
    assert rules_of(quality_of(MODEL, None, tokens=None)) == [rule]


@pytest.mark.slow
def test_a_rope_that_spoils_all_of_a_long_context_is_named_without_a_source(tmp_path, monkeypatch):
    def findings_with(long_factor):
        factors = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [long_factor] * 16}
        rope = ROPE | factors | {"factor": 1.0, "original_max_position_embeddings": 256}
        return quality_of(reconfigure(folder, rope_parameters=rope), None, tokens=None).findings

    folder, forward = changed(tmp_path), LlamaMLP.forward
    assert findings_with(1.0) == []
    [finding] = findings_with(1e4)
    assert finding.severity == "error" and "RoPE" in finding.hint
    # So small a model has little to lose. A real one collapses.
    monkeypatch.setattr(LlamaMLP, "forward", lambda mlp, x: forward(mlp, x) * (1 if x.shape[1] <= 256 else -20))
    [finding] = findings_with(1e4)
    assert "on the same tokens after at most 256" in finding.message and "rope_type is longrope" in finding.message


@pytest.mark.slow
def test_a_text_that_gets_harder_is_no_fault(tmp_path):
    (tmp_path / "text").write_text("the function is a class of the object " * 7 + "Q7#Z;X^J9K~" * 70)
    outcome = quality_of(MODEL, None, tokens=None, text=tmp_path / "text")
    first, *_, last = outcome.metrics.ways[0].by_position
    assert last.perplexity > 20 * first.perplexity and outcome.findings == []


@pytest.mark.slow
def test_the_context_ends_at_the_models_own():
    outcome = quality_of(MODEL, SOURCE, tokens=None, context=10**6)
    assert (outcome.metrics.context, outcome.metrics.tokens, outcome.not_checked) == (1024, 1024, [])


@pytest.mark.slow
def test_a_context_that_was_asked_for_and_not_reached_is_not_checked():
    [entry] = quality_of(MODEL, SOURCE, context=512).not_checked
    assert (entry.what, entry.why) == ("quality past 256 tokens of context", "quality.tokens allows no more")


@pytest.mark.slow
def test_a_context_that_does_not_fit_is_halved(monkeypatch):
    measure = Models._measure

    def short_only(models, windows, *others):
        if windows.shape[1] > 513:
            raise torch.OutOfMemoryError
        return measure(models, windows, *others)

    monkeypatch.setattr(Models, "_measure", short_only)
    outcome = quality_of(MODEL, SOURCE, max_vram_gb=2, tokens=None)
    assert (outcome.metrics.context, outcome.metrics.tokens, outcome.lacked_memory) == (512, 1024, True)
    assert [entry.what for entry in outcome.not_checked] == ["quality past 512 tokens of context"]


@pytest.mark.slow
def test_a_layers_own_error_is_measured_under_the_long_contexts_rope(tmp_path):
    factors = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [9.0] * 8, "factor": 2.0}
    rope = ROPE | factors | {"original_max_position_embeddings": 1024}
    folder = random_model(tmp_path, "llama", **TINY, max_position_embeddings=2048, rope_parameters=rope)
    outcome = quality_of(folder, folder, tokens=4096, context=2048)
    assert [(layer.own_error, layer.drift) for layer in outcome.drift] == [pytest.approx((0, 0), abs=1e-5)] * 2
    assert outcome.metrics.noise_floor_kl < 1e-5


def test_spans_double_and_take_in_a_short_remainder():
    assert spans_of(100) == [(0, 100)]
    assert spans_of(1050) == [(0, 256), (256, 512), (512, 1050)]


def test_the_built_in_text_is_long_enough():
    assert len(read_text(QualitySettings(context=65536))) == 65536 * CHARACTERS_PER_TOKEN


@pytest.mark.gpu
def test_a_gpu_measures_a_long_context_within_the_cap(tmp_path):
    folder = random_model(tmp_path, "llama", **TINY | {"vocab_size": 2**17, "max_position_embeddings": 2**15})
    metrics = quality_of(folder, folder, "cuda", max_vram_gb=1, tokens=None).metrics  # its logits take 1.07 GB
    assert (metrics.context, metrics.mean_kl) == (4096, 0) and metrics.peak_vram_gb <= 1
    assert 0 < metrics.noise_floor_kl < 1e-3


@pytest.mark.gpu
def test_eager_attention_gets_the_context_that_fits(tmp_path):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "num_attention_heads": 32}
    folder = random_model(tmp_path, "gpt_oss", **TINY | experts)
    outcome = quality_of(folder, folder, "cuda", max_vram_gb=1, tokens=None)
    assert 256 <= outcome.metrics.context < 4096 and outcome.metrics.peak_vram_gb <= 1 and outcome.lacked_memory
