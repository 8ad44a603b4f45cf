"""`python -m dry_load REQUEST REPLY`: builds a model on the meta device and feeds vLLM's loader its headers.

Both arguments are JSON files. This only records what happened: the engine stage decides what is a fault.
"""

import json
import sys
import traceback
from pathlib import Path
from typing import Any

import torch

from .platform import MetaForCuda, play_gpu, play_rank
from .writes import WriteTracker


def dry_load(request: dict[str, Any], reply: dict[str, Any]) -> None:
    """Notes in `reply` each step that it reaches, since any of them may raise."""
    play_gpu(request["gpu"], tuple(request["capability"]))
    import vllm
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import default_loader, utils
    from vllm.model_executor.models import registry
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.worker.workspace import init_workspace_manager

    reply["version"] = vllm.__version__
    # A subprocess would not have the played GPU, and nothing learnt with it may reach the user's cache.
    _replace(registry, "_run_in_subprocess", lambda function: function())
    _replace(registry._LazyRegisteredModel, "_get_module_hash", lambda self: None)
    _replace(default_loader, "safetensors_weights_iterator", None)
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
    reply["generates"] = config.model_config.runner_type == "generate"
    dtype = config.model_config.dtype
    with MetaForCuda(), set_current_vllm_config(config), set_default_torch_dtype(dtype), torch.no_grad():
        reply["step"] = "setup"
        play_rank(0, request["tp"])
        config.device_config.device = torch.device("meta")
        init_workspace_manager(torch.device("meta"))
        reply["step"] = "build"
        with torch.device("meta"):
            model = utils.initialize_model(config)
        reply.update(step="load", model=type(model).__name__)
        with WriteTracker(model) as tracker:
            default_loader.safetensors_weights_iterator = tracker.meta_tensors
            try:
                default_loader.DefaultModelLoader(config.load_config).load_weights(model, config.model_config)
            finally:
                reply["tensor"] = tracker.loading
    reply["step"] = "setup"
    reply.update(tracker.summary(), step="done")


def _replace(owner: object, name: str, value: object) -> None:
    getattr(owner, name)  # raises in a vLLM that this script cannot drive
    setattr(owner, name, value)


def main() -> None:
    reply: dict[str, Any] = {"step": "setup"}
    try:
        dry_load(json.loads(Path(sys.argv[1]).read_bytes()), reply)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        package = str(Path(getattr(sys.modules.get("vllm"), "__file__", None) or "/no/vllm").parent)
        inside = [frame.filename.removeprefix(package) for frame in frames if frame.filename.startswith(f"{package}/")]
        reply["error"] = {
            "type": type(error).__name__,
            "text": str(error),
            "files": inside,
        }
    Path(sys.argv[2]).write_text(json.dumps(reply))


if __name__ == "__main__":
    main()
