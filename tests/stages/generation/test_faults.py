import os
from pathlib import Path

import pytest
import torch

from layerproof.checkpoint.opening import open_folder
from layerproof.stages.generation import check
from layerproof.stages.generation.check import evaluate_generation
from layerproof.stages.generation.loading import reason_to_refuse
from layerproof.streaming.binding import Binding
from tests.support.checkpoints import CHECKPOINTS, copy_of
from tests.support.streaming import (
    generation_of,
    random_model,
    reconfigure,
    rewrite,
    rules_of,
    sharded,
    short_settings,
    torch_device,
)

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("name", "tensor", "module"),
    [
        ("llama-ct", "model.layers.1.mlp.up_proj.weight_packed", "model.layers.1"),
        ("llama-bf16", "model.norm.weight", "model.norm"),
        ("deepseek-v4-modelopt", "head.weight", "head"),
        ("qwen3-moe-modelopt", "model.layers.0.mlp.experts.2.down_proj.weight", "model.layers.0"),
    ],
)
def test_a_damaged_shard_is_located(name, tensor, module, device):
    checkpoint, shards = sharded(CHECKPOINTS / name)
    stored = shards.tensors[tensor]
    Path(stored.file).chmod(0o644)
    with Path(stored.file).open("r+b") as file:
        file.seek(stored.offset)
        file.write(bytes(128))
    outcome = evaluate_generation(torch_device(device), checkpoint, shards, short_settings())
    [finding] = outcome.findings
    assert (finding.rule, finding.blame, finding.tensors) == ("streaming-mismatch", "streaming", [module, tensor])
    assert finding.measured == outcome.metrics.max_logit_difference > 0


def test_a_fault_that_strikes_late_is_given_its_token_and_layer(monkeypatch, device):
    make, calls = Binding.make, []

    def faulty(binding, loaded):
        if binding.target == "model.layers.1.self_attn.o_proj.weight":
            calls.append(binding)
            if len(calls) == 3:
                return make(binding, loaded) * 1.05
        return make(binding, loaded)

    monkeypatch.setattr(Binding, "make", faulty)
    outcome = generation_of(CHECKPOINTS / "llama-modelopt", device)
    [finding] = outcome.findings
    assert finding.tensors == ["model.layers.1"]
    assert "token 3 of prompt 1" in finding.message
    assert f"Streamed: {outcome.texts[0].streamed!r}. Full load: {outcome.texts[0].reference!r}" in finding.message


def test_a_truncated_shard_is_named():
    checkpoint, shards = sharded(CHECKPOINTS / "llama-ct")
    file = Path(shards.tensors["model.layers.1.input_layernorm.weight"].file)
    file.chmod(0o644)
    os.truncate(file, file.stat().st_size - 100)
    [finding] = evaluate_generation(CPU, checkpoint, open_folder(shards.folder), short_settings()).findings
    assert finding.rule == "streaming-mismatch" and "model.layers.1.safetensors" in finding.message


def test_nan_in_both_runs_is_the_checkpoints_fault(tmp_path):
    folder = copy_of("llama-bf16", tmp_path)
    rewrite(folder, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][3].fill_(torch.nan))
    [finding] = generation_of(folder).findings
    assert (finding.rule, finding.blame, finding.tensors) == ("non-finite-logits", "checkpoint", ["model.layers.1"])


@pytest.mark.parametrize(
    ("name", "lost", "said"),
    [
        ("llama-bf16", "model.layers.1.mlp.up_proj.weight", "model.layers.1.mlp.up_proj is not in the checkpoint"),
        ("llama-ct", "model.layers.0.mlp.up_proj.weight_scale", "model.layers.0.mlp.up_proj has no scales"),
        ("qwen3-moe-ct", "model.layers.1.mlp.experts.1.", "lacks expert 1"),
        ("qwen3-moe-bf16", "model.layers.1.mlp.experts.3.", "where the config calls for"),
        ("qwen3-moe-bf16", "model.layers.1.mlp.experts.3.up_proj", "cannot be put together"),
        ("deepseek-v3-bf16", "model.layers.1.mlp.gate.e_score", "e_score_correction_bias is not in the checkpoint"),
    ],
)
def test_a_tensor_that_the_model_needs_is_never_made_up(name, lost, said, tmp_path):
    folder = copy_of(name, tmp_path)
    rewrite(folder, lambda tensors: [tensors.pop(key) for key in list(tensors) if key.startswith(lost)])
    outcome = generation_of(folder)
    assert rules_of(outcome) == ["model-cannot-load"] and said in outcome.findings[0].message
    assert not hasattr(outcome.metrics, "max_logit_difference")


def test_a_tensor_that_the_model_leaves_out_is_reported(tmp_path):
    extra = {"model.layers.0.mlp.up_proj.bias": torch.ones(256), "mtp.0.norm.weight": torch.ones(128)}
    outcome = generation_of(rewrite(copy_of("llama-bf16", tmp_path), lambda tensors: tensors.update(extra)))
    [finding] = outcome.findings
    assert (finding.rule, finding.tensors) == ("weight-never-loaded", ["model.layers.0.mlp.up_proj.bias"])
    assert [entry.what for entry in outcome.not_checked] == ["generation with mtp.0.norm"]


def test_what_generation_cannot_see_is_said(tmp_path):
    folder = copy_of("llama-modelopt-fp8kv", tmp_path)
    (folder / "tokenizer.json").unlink()
    _, shards = sharded(folder)
    outcome = evaluate_generation(CPU, shards, shards, short_settings(max_vram_gb=1))
    assert outcome.metrics.max_logit_difference == 0
    assert {entry.what for entry in outcome.not_checked} == {
        "generation with a quantised KV cache",
        "generation against the original files",
        "the generated text",
        "--max-vram-gb",
    }


ROTATES = {"transform_config": {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}}


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"model_type": "unheard_of"}, "does not know the model type 'unheard_of'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "is not a causal language model"),
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "names are not those that transformers knows"),
        ({"hidden_act": "unheard_of"}, "cannot build the model"),
        ({"quantization_config": ROTATES}, "rotates activations at run time"),
    ],
)
def test_what_cannot_stream_is_refused_with_the_reason(config, said, tmp_path):
    folder = reconfigure(copy_of("llama-bf16", tmp_path), **config)
    assert said in reason_to_refuse(open_folder(folder), short_settings())


def test_a_prompt_past_the_last_learned_position_is_refused(tmp_path):
    folder = random_model(tmp_path, "gpt2", vocab_size=272, n_embd=64, n_layer=1, n_head=4, n_positions=32)
    assert "has 32 positions" in reason_to_refuse(open_folder(folder), short_settings(prompts=["x" * 30]))
    assert generation_of(folder, prompts=["x" * 28]).findings == []


def test_a_format_that_cannot_be_decoded_is_refused(tmp_path):
    name = "model.layers.0.mlp.up_proj.weight"
    folder = rewrite(copy_of("llama-bf16", tmp_path), lambda tensors: tensors.update({name: tensors[name].int()}))
    assert "a format that layerproof does not read" in reason_to_refuse(open_folder(folder), short_settings())


def test_a_tied_head_is_named_as_itself(monkeypatch):
    generate = check.generate

    def with_another_head(model, device, prompts, steps, traced, label):
        if label == "streamed generation":
            model.lm_head.register_forward_hook(lambda module, args, logits: logits * 2)
        return generate(model, device, prompts, steps, traced, label)

    monkeypatch.setattr(check, "generate", with_another_head)
    [finding] = generation_of(CHECKPOINTS / "llama-bf16").findings
    assert (finding.rule, finding.tensors) == ("streaming-mismatch", ["lm_head"])
