"""Keeps attention from holding a score for every pair of positions: 34 GB for 128 heads at 8,192 tokens."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from transformers.integrations import sdpa_attention

from layerproof.streaming.skeleton import HFModel

SCORES_AT_ONCE = 2**27  # 512 MB in fp32, of which eager attention holds about four copies
_EAGER = "eager_attention_forward"


@contextmanager
def bounded_attention(model: HFModel) -> Iterator[None]:
    with ExitStack() as stack:
        # In fp32 on a GPU, the only kernel that takes grouped queries is the one that holds every score.
        stack.enter_context(patch.object(sdpa_attention, "use_gqa_in_sdpa", lambda *_, **__: False))
        for code in {sys.modules[type(module).__module__] for module in model.modules()}:
            if eager := getattr(code, _EAGER, None):
                stack.enter_context(patch.object(code, _EAGER, partial(_by_queries, eager)))
        yield


def _by_queries(
    eager: Callable[..., Any],
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`query` is [rows, heads, tokens, width]. A mask or a bias is [..., tokens, keys], and is cut with it."""
    tokens = query.shape[-2]
    step = max(1, SCORES_AT_ONCE // (query.shape[:-2].numel() * key.shape[-2]))
    if step >= tokens:
        return eager(module, query, key, value, *args, **kwargs)

    def attend(some: slice) -> torch.Tensor:
        def cut(given: Any) -> Any:
            is_by_query = isinstance(given, torch.Tensor) and given.ndim > 2 and given.shape[-2] == tokens
            return given[..., some, :] if is_by_query else given

        output: torch.Tensor
        output, _ = eager(module, cut(query), key, value, *map(cut, args), **{k: cut(v) for k, v in kwargs.items()})
        return output  # [rows, tokens, heads, width]

    return torch.cat([attend(slice(start, start + step)) for start in range(0, tokens, step)], dim=1), None
