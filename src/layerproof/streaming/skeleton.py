"""Builds the transformers model that a checkpoint's config describes, without weights, and patches its code."""

import re
from copy import deepcopy
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, initialization
from transformers.core_model_loading import build_glob_alternation
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, grouped_mm_experts_forward

from layerproof.checkpoint.description import PARAMS, Checkpoint
from layerproof.core.errors import CannotRunError
from layerproof.models.mistral import untranslated

# transformers' models and configs get most of their attributes at run time, which a type checker cannot follow.
HFModel = Any
HFConfig = Any
Rope = dict[str, Any]  # keys of `rope_parameters`, to take the place of the config's own

_GENERATES_TEXT = re.compile(r"CausalLM|LMHeadModel|ConditionalGeneration")
# Training often leaves these set otherwise. They change no logit, and the router's loss breaks `generate`.
_PLAIN_OUTPUT = {
    "return_dict": True,
    "output_router_logits": False,
    "output_hidden_states": False,
    "output_attentions": False,
}

# transformers' grouped product of experts. Under its own name, `generate` swaps it for one that gathers from the stack.
GROUPED_EXPERTS = "grouped_mm_throughout"
ALL_EXPERTS_FUNCTIONS.register(GROUPED_EXPERTS, grouped_mm_experts_forward)


class CannotStreamError(CannotRunError):
    """Known from the headers and the config alone."""


def load_config(checkpoint: Checkpoint, trust_remote_code: bool) -> HFConfig:
    """The config of the decoded model: weights reach it as plain tensors, whatever they are stored as."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if keys := untranslated(checkpoint.params or {}):
        raise CannotStreamError(f"{PARAMS} sets {keys[0]!a:.60}, which layerproof cannot pass on to transformers")
    model_type = checkpoint.config.get("model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        unknown = f"transformers {transformers.__version__} does not know the model type {model_type!r}"
        if not checkpoint.config.get("auto_map"):
            raise CannotStreamError(f"{unknown}; a newer transformers may")
        if not trust_remote_code:
            raise CannotStreamError(f"{unknown}, and the checkpoint's own code runs only with --trust-remote-code")
    try:
        if checkpoint.params is None:
            config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=trust_remote_code)
        else:
            config = AutoConfig.for_model(**deepcopy(checkpoint.config))
    except Exception as error:
        raise CannotStreamError(f"transformers cannot read {checkpoint.config_file}: {first_line(error)}") from error
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
        vars(part).pop("fusion_config", None)
        part.update({key: value for key, value in _PLAIN_OUTPUT.items() if hasattr(part, key)})
    # config.json could name a hub kernel for either, which transformers would download and run.
    config._attn_implementation = None
    config._experts_implementation = "eager"  # which also takes one expert's weights at a time
    return config


def build_skeleton(
    checkpoint: Checkpoint, trust_remote_code: bool, dtype: torch.dtype | None = None, rope: Rope | None = None
) -> HFModel:
    """Every tensor is on the meta device, in the dtype that `from_pretrained` would give it."""
    config = load_config(checkpoint, trust_remote_code)
    if rope and (table := getattr(config.get_text_config(), "rope_parameters", None)):
        table.get("full_attention", table).update(rope)  # where each kind of layer has its own, only these are scaled
    dtype = dtype or _native_dtype(config)
    factory = _factory(config, trust_remote_code)
    try:
        with torch.device("meta"), initialization.meta_device_safe_creation_ops():
            model = factory.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise CannotStreamError(f"transformers cannot build the model: {first_line(error)}") from error
    if kept_in_fp32 := model._get_dtype_plan(dtype):
        pattern = build_glob_alternation(list(kept_in_fp32))[0]
        for name, tensor in model.state_dict(keep_vars=True).items():
            if pattern.search(name):
                tensor.data = tensor.data.float()
    return patched(model).eval()


def init_computed_tensors(model: HFModel, stored: set[str]) -> None:
    """Give values to what no checkpoint holds, such as rotary frequencies, the way `from_pretrained` does."""
    for path, module in model.named_modules():
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                if tensor is not None and f"{path}.{name}".lstrip(".") in stored:
                    tensor._is_hf_initialized = True
                elif tensor is not None and tensor.is_meta:
                    real = torch.zeros_like(tensor, device="cpu")
                    tensors[name] = nn.Parameter(real, False) if isinstance(tensor, nn.Parameter) else real
    model.initialize_weights()


def decoder_layers(model: HFModel) -> list[str]:
    """The paths of the layers that text passes through: the heaviest list of modules in the decoder."""
    inside = set(model.get_decoder().modules())
    lists = {path: part for path, part in model.named_modules() if isinstance(part, nn.ModuleList) and part in inside}
    if not lists:
        raise CannotStreamError(f"{type(model).__name__} has no list of layers to stream")
    path = max(lists, key=lambda path: sum(parameter.numel() for parameter in lists[path].parameters()))
    return [f"{path}.{index}" for index in range(len(lists[path]))]


def path_of(model: HFModel, module: nn.Module | None) -> str | None:
    return next((str(path) for path, part in model.named_modules() if part is module), None)


def hidden_state(output: Any) -> torch.Tensor:
    """Some layers return it alone, and some first in a tuple."""
    hidden: torch.Tensor = output[0] if isinstance(output, tuple | list) else output
    return hidden


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def _native_dtype(config: HFConfig) -> torch.dtype:
    declared = (getattr(part, "dtype", None) for part in (config, config.get_text_config()))
    return next((d for d in declared if d in (torch.bfloat16, torch.float16, torch.float32)), torch.bfloat16)


def _factory(config: HFConfig, trust_remote_code: bool) -> Any:
    names = " ".join(config.architectures or ())
    factories: list[Any] = [AutoModelForCausalLM, AutoModelForImageTextToText]
    if "ConditionalGeneration" in names:  # the causal class of a multimodal type may be its text half alone
        factories.reverse()
    own_code = getattr(config, "auto_map", None) or {}
    if not config.is_encoder_decoder and (not names or _GENERATES_TEXT.search(names) or own_code):
        for factory in factories:
            if type(config) in factory._model_mapping or (trust_remote_code and factory.__name__ in own_code):
                return factory
    raise CannotStreamError(f"{names or config.model_type} is not a causal language model that transformers can run")


def patched(model: HFModel) -> HFModel:
    """Works around transformers' model code. The streamed model and the full load get the same patches."""
    for module in model.modules():
        match type(module).__name__:
            case "DeepseekV4RMSNorm":  # in transformers 5.17 it returns fp32, which the next product refuses
                module.register_forward_hook(lambda _, inputs, output: output.to(inputs[0].dtype))
            case "Llama4TextExperts":  # it multiplies by the whole stack, and has no eager loop as other families do
                module.is_transposed = True
                module.register_forward_pre_hook(_with_choice)
                module.forward = partial(_chosen_experts, module)
    return model


def _with_choice(experts: Any, args: tuple[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """Every expert is given every token, as zeros unless the router chose it. An expert makes zeros of zeros."""
    inputs = args[0].unflatten(0, (experts.num_experts, -1))  # [experts, tokens, hidden]
    return inputs, inputs.flatten(1).any(1).nonzero().flatten()


def _chosen_experts(experts: Any, inputs: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    outputs = torch.zeros_like(inputs)
    for number in chosen.tolist():
        tokens = inputs[number].any(1)
        gate, up = (inputs[number, tokens] @ experts.gate_up_proj[number]).chunk(2, dim=-1)
        outputs[number, tokens] = (up * experts.act_fn(gate)) @ experts.down_proj[number]
    return outputs.flatten(0, 1)
