"""Compiled FlexAttention, and the making of its block mask."""

import functools
import importlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F

from layerproof.backends.refs import built_in, loading
from layerproof.errors import CannotRunError
from layerproof.report.details import KernelIdentity

if TYPE_CHECKING:  # importing it loads Dynamo, which takes seconds
    from torch.nn.attention.flex_attention import BlockMask

NAME = "flex-attention"
TILE = 128  # the side of a block in torch's block masks


@dataclass(frozen=True)
class Spans:
    """Each query sees the keys below `shared` and those from `start` up to `stop`. All are int32 [batch, length].

    The mask is data rather than code, so that one compilation serves every layout.
    """

    shared: torch.Tensor
    start: torch.Tensor
    stop: torch.Tensor

    def mask_mod(self) -> Callable[..., torch.Tensor]:
        shared, start, stop = self.shared, self.start, self.stop

        def visible(batch: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
            return (key < shared[batch, query]) | ((key >= start[batch, query]) & (key < stop[batch, query]))

        return visible


@dataclass(frozen=True)
class FlexKernel:
    identity: KernelIdentity
    attend: Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Spans], torch.Tensor]  # [batch, heads, length, dim]


@functools.cache
def load_flex_kernel(ref: str, device: torch.device) -> FlexKernel:
    with loading("flex", ref):
        if device.type == "cpu":
            _require_cpu_toolchain()
    return FlexKernel(built_in(ref), attend)


def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, spans: Spans) -> torch.Tensor:
    output: torch.Tensor = _compiled("flex_attention")(q, k, v, block_mask=block_mask(spans), enable_gqa=True)
    return output


def block_mask(spans: Spans) -> "BlockMask":
    """Uncompiled, `create_block_mask` takes 10 bytes for each pair of tokens.

    On a CPU compiling it takes 20 s, so there the tiles are counted directly, one strip of queries at a time.
    """
    from torch.nn.attention.flex_attention import BlockMask

    (batch, length), device, visible = spans.stop.shape, spans.stop.device, spans.mask_mod()
    if device.type == "cuda":
        mask: BlockMask = _compiled("create_block_mask")(visible, batch, None, length, length, device)
        return mask
    sequences, position = torch.arange(batch).view(-1, 1, 1), torch.arange(length, dtype=torch.int32)
    strips = (visible(sequences, 0, queries.unsqueeze(1), position).sum(1) for queries in position.split(TILE))
    pairs = torch.stack([F.pad(strip, (0, -length % TILE)).view(batch, 1, -1, TILE).sum(-1) for strip in strips], 2)
    partial, full = _listed((pairs > 0) & (pairs < TILE**2)), _listed(pairs == TILE**2)
    return BlockMask.from_kv_blocks(*partial, *full, mask_mod=visible, seq_lengths=(length, length))


def _listed(tiles: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """How many tiles of each row are set, and their indices, those first."""
    return tiles.sum(-1).int(), tiles.int().argsort(dim=-1, descending=True, stable=True).int()


@functools.cache
def _compiled(name: str) -> Callable[..., Any]:
    """For any length, since Dynamo gives up after 8 compilations."""
    from torch._dynamo.exc import BackendCompilerFailed
    from torch.nn.attention import flex_attention

    # Inductor's progress bar would make a lock between processes, which a killed worker leaks with a warning.
    importlib.import_module("tqdm").tqdm.set_lock(threading.RLock())
    # Precompiling C++ headers costs more than it saves on a single kernel.
    function = torch.compile(
        getattr(flex_attention, name), dynamic=True, options={"cpp_cache_precompile_headers": False}
    )

    def run(*args: Any, **options: Any) -> Any:
        try:
            return function(*args, **options)
        except BackendCompilerFailed as error:
            cause = " ".join(str(error.inner_exception).split())[:300]
            raise CannotRunError(f"torch.compile cannot build {name} here: {cause}") from error

    return run


def _require_cpu_toolchain() -> None:
    from torch._inductor.cpp_builder import get_cpp_compiler
    from torch._inductor.exc import InvalidCxxCompiler
    from torch._inductor.kernel.flex.flex_cpu import check_cpu_supported

    if not check_cpu_supported():
        raise CannotRunError("torch compiles it only for x86 CPUs with AVX2. Use a GPU, or leave flex out of --stages")
    try:
        get_cpp_compiler()
    except InvalidCxxCompiler:
        raise CannotRunError(
            "on a CPU it needs a C++ compiler. Install g++ or set CXX, or leave flex out of --stages"
        ) from None
