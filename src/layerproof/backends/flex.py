"""Compiled FlexAttention, with its block mask made by a compiled `create_block_mask`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from layerproof.backends.refs import built_in, load_code, loading
from layerproof.errors import CannotRunError
from layerproof.report.details import KernelIdentity

NAME = "flex-attention"


@dataclass(frozen=True)
class Spans:
    """Each query sees the keys below `shared` and those from `start` up to `stop`. All are int32 [batch, length].

    The mask is data rather than code, so that one compilation serves every layout.
    """

    shared: torch.Tensor
    start: torch.Tensor
    stop: torch.Tensor


@dataclass(frozen=True)
class FlexKernel:
    identity: KernelIdentity
    attend: Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Spans], torch.Tensor]  # [batch, heads, length, dim]


@functools.cache
def load_flex_kernel(ref: str, device: torch.device) -> FlexKernel:
    with loading("flex", ref):
        if device.type == "cpu":
            _require_cpu_toolchain()
        if ref == NAME:
            return FlexKernel(built_in(NAME), attend)
        code = load_code(ref, [NAME])
        return FlexKernel(code.identity, code.namespace)


def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, spans: Spans) -> torch.Tensor:
    return attend_with(*compiled(), q, k, v, spans)


def attend_with(
    make_mask: Callable[..., Any],
    flex: Callable[..., torch.Tensor],
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    spans: Spans,
) -> torch.Tensor:
    from torch._dynamo.exc import BackendCompilerFailed

    shared, start, stop = spans.shared, spans.start, spans.stop

    def visible(batch: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return (key < shared[batch, query]) | ((key >= start[batch, query]) & (key < stop[batch, query]))

    batch, length = stop.shape
    try:
        mask = make_mask(visible, batch, None, length, length, device=q.device)
        return flex(q, k, v, block_mask=mask, enable_gqa=True)
    except BackendCompilerFailed as error:
        cause = " ".join(str(error.inner_exception).split())[:300]
        raise CannotRunError(f"torch.compile cannot build FlexAttention here: {cause}") from error


@functools.cache
def compiled() -> tuple[Callable[..., Any], Callable[..., torch.Tensor]]:
    """`create_block_mask` and `flex_attention`, for any length: Dynamo gives up after 8 compilations."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    return torch.compile(create_block_mask, dynamic=True), torch.compile(flex_attention, dynamic=True)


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
