"""Builds the model on the meta device, rank by rank, and feeds vLLM's loader its headers. Play the GPU first."""

import gc
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader import default_loader, utils
from vllm.model_executor.models import registry
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager

from .platform import MetaForCuda, play_rank, replace
from .writes import WriteTracker

# A subprocess would not have the played GPU, and nothing learnt with it may reach the user's cache.
replace(registry, "_run_in_subprocess", lambda function: function())
replace(registry._LazyRegisteredModel, "_get_module_hash", lambda self: None)
# It maps whole files, which may be larger than the memory, only to skip those that the loader would skip anyway.
default_loader.filter_safetensors_files_by_weight_name = lambda files, is_unused: files
get_quantization_config("fp8")  # imports them all, before the forks
gc.freeze()


def dry_load(request: dict[str, Any], reply: dict[str, Any]) -> None:
    """Notes in `reply` each step that it reaches, since any of them may raise."""
    records: dict[int, dict[str, Any]] = {}
    loaded = set[str]()

    def play(rank: int) -> set[str]:
        """Returns the tensors that no earlier rank took."""
        try:
            records[rank] = _load_rank(request, rank, loaded, reply)
        except Exception:
            if not loaded or reply["step"] != "load":
                raise
            records[rank] = _load_rank(request, rank, set(), reply)  # it may have missed the experts that it was spared
        new = {name for parameter in records[rank]["parameters"] for name in parameter["sources"]} - loaded
        loaded.update(new)
        gc.collect()
        return new

    took_new_tensors = [bool(play(rank)) for rank in request["ranks"]]
    if any(took_new_tensors[1:]):  # whole tensors are dealt out, as a table's parts are, so every rank has its own
        for rank in sorted({*range(request["tp"])} - records.keys()):
            play(rank)
    reply.update(step="done", ranks=[records[rank] for rank in sorted(records)])


def _load_rank(request: dict[str, Any], rank: int, loaded: set[str], reply: dict[str, Any]) -> dict[str, Any]:
    reply.update(step="setup", rank=rank, tensor=None)
    arguments = EngineArgs(
        model=request["folder"],
        tensor_parallel_size=request["tp"],
        enable_expert_parallel=request["ep"],
        trust_remote_code=False,
        skip_tokenizer_init=True,
        enforce_eager=True,
        enable_prefix_caching=False,
        distributed_executor_backend="mp",
    )
    reply["step"] = "config"
    config = arguments.create_engine_config()
    reply["step"] = "setup"
    model_config = config.model_config
    reply.update(generates=model_config.runner_type == "generate", quantization=model_config.quantization)
    with MetaForCuda(), set_current_vllm_config(config), set_default_torch_dtype(model_config.dtype), torch.no_grad():
        play_rank(rank, request["tp"])
        config.device_config.device = torch.device("meta")
        init_workspace_manager(torch.device("meta"))
        loader = default_loader.DefaultModelLoader(config.load_config)
        reply["step"] = "build"
        with torch.device("meta"):
            model = utils.initialize_model(config)
        reply.update(step="setup", model=type(model).__name__)
        tracker = WriteTracker(model, loaded)
        replace(default_loader, "safetensors_weights_iterator", tracker.meta_tensors)
        try:
            with tracker:
                loader.load_weights(model, model_config)
        except Exception as error:
            tensor = tracker.tensor_behind(error)
            if tracker.given and tensor not in tracker.read_by_value:  # or it may be our made-up value that is refused
                reply.update(step="load", tensor=tensor)
            raise
    if not tracker.given:
        raise RuntimeError("its loader did not take its tensors from safetensors_weights_iterator")
    return {"rank": rank, **tracker.summary()}
