"""Each checkpoint here brings code that leaves a mark when it is imported."""

import airllm
import pytest
import torch
from transformers import dynamic_module_utils

from layerproof.checkpoint.opening import open_folder
from layerproof.core.errors import CannotRunError
from layerproof.stages.generation.check import evaluate_generation
from layerproof.stages.generation.loading import reason_to_refuse
from layerproof.stages.shard import shard
from tests.support.checkpoints import CHECKPOINTS, copy_of
from tests.support.streaming import quality_of, reconfigure, rewrite, short_settings

CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

Path({mark!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig

class OwnTokenizer(PreTrainedTokenizerFast):
    pass
"""
# As in DeepSeek's own code, where transformers' classes hold stacks.
EXPERTS_AS_MODULES = """
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP

class OwnConfig(LlamaConfig):
    model_type = "own"

class Mixture(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.experts = nn.ModuleList(LlamaMLP(config) for _ in range(3))

    def forward(self, hidden):
        return sum(expert(hidden) for expert in self.experts)

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = Mixture(config)
"""
MODEL = {"auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}}
TOKENIZER = {"auto_map": {"AutoTokenizer": [None, "own.OwnTokenizer"]}}


@pytest.fixture
def mark(tmp_path):
    return tmp_path / "ran"


@pytest.fixture
def folder(tmp_path, mark, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("builtins.input", lambda _: "y")  # what transformers asks when it is not told
    folder = copy_of("llama-bf16", tmp_path)
    (folder / "own.py").write_text(CODE.format(mark=str(mark)))
    return folder


def generation_with_code_at_hand(folder, **settings):
    """The code is put beside the shards, so that only the loaders stand between it and running."""
    checkpoint = open_folder(folder)
    _, shards = shard(checkpoint, short_settings(trust_remote_code=True))
    assert (shards.folder / "own.py").exists()
    return evaluate_generation(torch.device("cpu"), checkpoint, shards, short_settings(**settings))


@pytest.mark.slow
def test_airllm_by_itself_runs_the_code(folder, mark, tmp_path):
    reconfigure(folder, "tokenizer_config.json", **TOKENIZER)
    airllm.AirLLMBaseModel(str(folder), device="cpu", layer_shards_saving_path=tmp_path)
    assert mark.exists()


@pytest.mark.parametrize("stock", [False, True])
def test_a_known_family_streams_without_its_code(folder, mark, stock):
    reconfigure(reconfigure(folder, **MODEL), "tokenizer_config.json", **TOKENIZER)
    assert reason_to_refuse(open_folder(folder), short_settings()) is None
    outcome = generation_with_code_at_hand(folder, stock_airllm=stock, max_new_tokens=1)
    assert outcome.metrics.max_logit_difference == 0
    assert quality_of(folder, folder).metrics.mean_kl == 0
    assert not mark.exists()


@pytest.mark.parametrize("stock", [False, True])
def test_a_model_that_needs_its_code_is_refused(folder, mark, stock):
    reconfigure(folder, model_type="own", **MODEL)
    assert "--trust-remote-code" in reason_to_refuse(open_folder(folder), short_settings())
    with pytest.raises(CannotRunError, match="--trust-remote-code"):
        generation_with_code_at_hand(folder, stock_airllm=stock)
    with pytest.raises(CannotRunError, match=r"the source cannot stream.*--trust-remote-code"):
        quality_of(CHECKPOINTS / "llama-ct", folder)
    assert not mark.exists()


def test_a_config_cannot_name_a_kernel_to_load(folder):
    named = {"attn_implementation": "flash_attention_2", "experts_implementation": "unheard_of"}
    reconfigure(folder, **named, **{f"_{key}": value for key, value in named.items()})
    assert generation_with_code_at_hand(folder).metrics.max_logit_difference == 0


def test_the_flag_lets_the_code_run(folder, mark):
    reconfigure(folder, model_type="own", architectures=["OwnForCausalLM"], **MODEL)
    assert generation_with_code_at_hand(folder, trust_remote_code=True).metrics.max_logit_difference == 0
    assert mark.exists()


def test_experts_that_are_modules_each_get_their_own_weights(folder):
    def split(tensors):
        for name in [name for name in tensors if ".mlp." in name]:
            weight = tensors.pop(name)
            tensors |= {name.replace(".mlp.", f".mlp.experts.{n}."): weight / (n + 1) for n in range(3)}

    (folder / "own.py").write_text(EXPERTS_AS_MODULES)
    reconfigure(rewrite(folder, split), model_type="own", architectures=["OwnForCausalLM"], **MODEL)
    outcome = generation_with_code_at_hand(folder, trust_remote_code=True)
    assert (outcome.findings, outcome.metrics.max_logit_difference) == ([], 0)
