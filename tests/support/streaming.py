"""Running the generation and quality stages in the test's own process, where a fault can be planted in them."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from layerproof.checkpoint.opening import open_folder
from layerproof.settings import Settings
from layerproof.stages.generation.check import evaluate_generation
from layerproof.stages.quality.check import evaluate_quality
from layerproof.stages.quality.text import read_text
from layerproof.stages.shard import shard
from layerproof.store.home import area
from layerproof.streaming.model import StreamedModel
from layerproof.streaming.plan import make_plan
from tests.support.checkpoints import CHECKPOINTS

TINY = {
    "vocab_size": 272,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 257,
    "bos_token_id": 256,
    "eos_token_id": 257,
}
WIDE = TINY | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 3}  # layers of 101 MB


def short_settings(**generation):
    top = {key: generation.pop(key) for key in list(generation) if key in Settings.model_fields}
    return Settings(generation={"max_new_tokens": 3} | generation, **top)


def torch_device(device):
    if device == "cpu":
        return torch.device("cpu")
    torch.cuda.set_device(0)  # as the worker does before every call
    return torch.device("cuda:0")


def sharded(folder):
    checkpoint = open_folder(folder)
    return checkpoint, shard(checkpoint, Settings())[1]


def generation_of(folder, device="cpu", **settings):
    return evaluate_generation(torch_device(device), *sharded(folder), short_settings(**settings))


def quality_of(folder, source, device="cpu", max_vram_gb=None, targets=(), rules=None, **quality):
    settings = Settings(quality={"tokens": 256} | quality, max_vram_gb=max_vram_gb, targets=targets, rules=rules or {})
    text = read_text(settings.quality)
    return evaluate_quality(
        torch_device(device), open_folder(folder), source and open_folder(source), text, area("results"), settings
    )


def streamed_model(folder, device="cpu", dtype=torch.float32):
    return StreamedModel(make_plan(open_folder(folder), False, dtype), torch_device(device), grouped=True)


def all_logits(predictions):
    return torch.cat([predictions.logits(rows).cpu() for rows in predictions.chunks()])


def rewrite(folder, change):
    """`change` edits the dict of tensors in place."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def reconfigure(folder, file="config.json", **keys):
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | keys))
    return folder


def random_model(folder, model_type, factory=AutoModelForCausalLM, **config):
    torch.manual_seed(0)
    model = factory.from_config(AutoConfig.for_model(model_type, **config), dtype=torch.bfloat16)
    with torch.no_grad():
        for parameter in model.parameters():  # biases start at zero, where leaving one out would not show
            parameter.add_(0.05 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    for file in (CHECKPOINTS / "llama-bf16").glob("tokenizer*"):
        shutil.copyfile(file, folder / file.name)
    return folder


def rules_of(outcome):
    return [finding.rule for finding in outcome.findings]
