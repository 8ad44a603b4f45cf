"""Gets at keys and values where a family's own code writes them to its cache: after RoPE, and as a latent in MLA."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import DynamicCache

from layerproof.streaming.plan import LoadPlan

KeysAndValues = tuple[torch.Tensor, torch.Tensor]
CacheHook = Callable[[torch.Tensor, torch.Tensor], KeysAndValues]

_CACHE_PARAMETERS = ("cache", "past_key_values", "layer_past")
# Engines give sparse attention a cache of their own design, with scales that they measure for each token.
_SPARSE_PARTS = ("indexer", "compressor")


class _HookedCache(DynamicCache):
    """Keeps no keys or values: a teacher-forced pass reads only those that it has just written."""

    on_write: CacheHook

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any) -> KeysAndValues:
        return self.on_write(key_states, value_states)


def caching_modules(plan: LoadPlan) -> list[tuple[str, nn.Module]]:
    """The attention modules that write keys and values, with their layers. None if the cache is of another kind."""
    modules = [(path, module) for path in plan.layers for module in plan.model.get_submodule(path).modules()]
    if any(getattr(module, part, None) is not None for _, module in modules for part in _SPARSE_PARTS):
        return []
    return [(path, module) for path, module in modules if _cache_parameter(type(module).forward)]


def is_latent(attention: nn.Module) -> bool:
    return hasattr(attention, "kv_lora_rank")


def hook_cache(attention: nn.Module, config: Any, on_write: CacheHook) -> Any:
    """Returns the hook's handle."""
    name = _cache_parameter(type(attention).forward)

    def give_cache(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        position = list(inspect.signature(attention.forward).parameters).index(str(name))
        cache = _HookedCache(config=config)
        cache.on_write = on_write
        if position < len(args):
            return (*args[:position], cache, *args[position + 1 :]), kwargs
        return args, {key: value for key, value in kwargs.items() if key not in _CACHE_PARAMETERS} | {name: cache}

    return attention.register_forward_pre_hook(give_cache, with_kwargs=True)


@functools.cache
def _cache_parameter(forward: Callable[..., Any]) -> str | None:
    """Linear attention takes a cache too, but calls other methods of it than `update`."""
    code = getattr(inspect.unwrap(forward), "__code__", None)
    if code is None or "update" not in code.co_names:
        return None
    return next((name for name in inspect.signature(forward).parameters if name in _CACHE_PARAMETERS), None)
