"""Makes vLLM believe that it runs on a GPU, as one rank of several. No driver is called and no socket is opened."""

import functools
import re
import sys
from collections.abc import Callable, Collection
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

# Neither sways what is loaded.
MEMORY_BYTES, MULTIPROCESSORS = 80 * 2**30, 132
# Compiled modules, which cannot be imported without a driver.
EXTENSION = re.compile(r"(_\w+)?_C(_\w+)?(?=\.)")
# The least capability for which each compiled operator says yes.
SUPPORTED_FROM = {
    "cutlass_scaled_mm_supports_fp8": 89,
    "cutlass_scaled_mm_supports_block_fp8": 90,
    "cutlass_group_gemm_supported": 90,
    "cutlass_scaled_mm_supports_fp4": 100,
    "mxfp4_experts_quant_supported": 100,
}
# What a model asks of other compiled operators while it is built. These size buffers, and no parameter.
BUFFER_SIZES = {
    "deep_select": SimpleNamespace(get_alignment_requirement=lambda: (1024, 32)),
    "_flashkda_C": SimpleNamespace(get_workspace_size=lambda *_: 1024),
}
FACTORIES: Collection[object] = (torch.empty, torch.zeros)
LARGEST_ON_HOST_BYTES = 2**28  # some models keep tables of tens of gigabytes there


class _AnyOperator:
    """Stands for the compiled operators. Each exists, except to the modules that would register a fake of it."""

    def __getattr__(self, name: str) -> Any:
        caller = sys._getframe(1).f_code
        if caller.co_name == "<module>" and caller.co_filename.endswith("_ops.py"):
            raise AttributeError(name)
        return _operator(name)


@functools.cache
def _operator(name: str) -> Any:
    if name in SUPPORTED_FROM:
        return mock.MagicMock(name=name, side_effect=lambda capability: capability >= SUPPORTED_FROM[name])
    return mock.MagicMock(name=name)


class _IdleStream(mock.MagicMock):
    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()


def replace(owner: object, name: str, value: object) -> None:
    getattr(owner, name)  # raises in a vLLM that this script cannot drive
    setattr(owner, name, value)


def play_gpu(name: str, capability: tuple[int, int]) -> None:
    """Call this before importing vLLM, which then takes its NVIDIA model code and chooses kernels for that card."""
    _stub_extensions()
    major, minor = capability
    properties = SimpleNamespace(
        major=major, minor=minor, multi_processor_count=MULTIPROCESSORS, total_memory=MEMORY_BYTES
    )
    vars(torch.accelerator).update(current_device_index=lambda: 0)
    vars(torch.cuda).update(
        Stream=_IdleStream,
        Event=_IdleStream,
        current_stream=_IdleStream,
        _lazy_init=lambda: None,
        current_device=lambda: 0,
        get_device_capability=lambda device=None: capability,
        get_device_properties=lambda device=None: properties,
    )
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    answers = {
        "get_device_capability": DeviceCapability(major, minor),
        "get_device_name": f"NVIDIA {name.upper()}",
        "get_device_total_memory": MEMORY_BYTES,
        "num_compute_units": MULTIPROCESSORS,
        "device_count": sys.maxsize,
        "is_integrated_gpu": False,
        "is_pin_memory_available": False,
        "import_kernels": None,
    }
    methods = {method: staticmethod(lambda *_, answer=answer, **__: answer) for method, answer in answers.items()}
    replace(vllm.platforms, "_current_platform", type("PlayedGpu", (NonNvmlCudaPlatform,), methods)())
    from vllm.utils import platform_utils

    platform_utils.is_uva_available = lambda: True  # a real card can read tables that stay on the host


def _stub_extensions() -> None:
    if not ((spec := find_spec("vllm")) and spec.origin):
        raise ModuleNotFoundError("No module named 'vllm'")
    package = Path(spec.origin).parent
    for file in (*package.glob("*.so"), *package.glob("vllm_flash_attn/*.so")):
        if match := EXTENSION.match(file.name):
            module = ".".join((*file.parent.relative_to(package.parent).parts, match[0]))
            sys.modules[module] = module_from_spec(ModuleSpec(module, None))
    vars(torch.ops).update(_C=_AnyOperator(), _moe_C=_AnyOperator(), **BUFFER_SIZES)


def play_rank(rank: int, size: int) -> None:
    """Process groups that know their rank and size, and send nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from vllm.distributed import parallel_state

    def init_group(group: Any, group_ranks: list[list[int]], local_rank: int, *_: object, **options: Any) -> None:
        group.ranks = next(members for members in group_ranks if rank in members)
        group.rank, group.local_rank, group.rank_in_group = rank, local_rank, group.ranks.index(rank)
        group.world_size, group.unique_name = len(group.ranks), options.get("group_name")
        group.cpu_group = group.device_group = torch.distributed.group.WORLD
        group.device, group.mq_broadcaster = torch.device("meta"), None
        group.device_communicator = SimpleNamespace(ca_comm=None, all2all_manager=None)  # no custom collectives

    replace(parallel_state.GroupCoordinator, "destroy", lambda group: None)
    if torch.distributed.is_initialized():  # as an earlier rank
        parallel_state.destroy_model_parallel()
        torch.distributed.destroy_process_group()
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    parallel_state.GroupCoordinator.__init__ = init_group
    parallel_state._WORLD = parallel_state.init_world_group(list(range(size)), rank, "fake")
    parallel_state._NODE_COUNT = 1
    parallel_state.initialize_model_parallel(size)


class MetaForCuda(torch.overrides.TorchFunctionMode):
    """Whatever is asked for on a GPU is made on the meta device, and so is a large table on the host."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.Tensor.cuda:
            return args[0].to("meta")
        if function is torch.Tensor.to:
            args = map(_on_meta, args)
        if (device := kwargs.get("device")) is not None:
            kwargs = kwargs | {"device": "meta" if isinstance(device, int) else _on_meta(device)}
            if function in FACTORIES and str(device) == "cpu":
                kwargs["pin_memory"] = False
                if (table := function(*args, **kwargs | {"device": "meta"})).nbytes > LARGEST_ON_HOST_BYTES:
                    return table
        return function(*args, **kwargs)


def _on_meta(value: object) -> object:
    return "meta" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value
