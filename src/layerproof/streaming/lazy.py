"""Stand-ins for a model's tensors, which make no more of a weight than the model's code uses, and only then."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
import transformers.integrations.moe  # noqa: F401  (registers grouped_mm_fallback)
from torch import nn
from torch.utils._pytree import tree_map_only

from layerproof.streaming.experts import ExpertStack


class LazyParameters(dict[str, Any]):
    """Takes the place of a module's `_parameters` or `_buffers`.

    Reading an attribute makes the tensor, whichever module's code does so; listing the parameters gives their meta
    placeholders. So no family needs code of its own, and no forward pass can compute with a weight that is not there.
    """

    def __init__(self, placeholders: dict[str, Any]) -> None:
        super().__init__(placeholders)
        self.makers: dict[str, Callable[[], Any]] = {}

    def __getitem__(self, name: str) -> Any:
        return self.makers[name]() if name in self.makers else super().__getitem__(name)


def make_on_reading(module: nn.Module, attribute: str, make: Callable[[], Any]) -> None:
    kind = "_parameters" if attribute in module._parameters else "_buffers"
    if not isinstance(vars(module)[kind], LazyParameters):
        vars(module)[kind] = LazyParameters(vars(module)[kind])
    vars(module)[kind].makers[attribute] = make


class LazyTensor:
    """A large tensor of which the model usually takes a little. Any other use of it makes the whole."""

    def __init__(self, like: torch.Tensor, device: torch.device, whole: Callable[[], torch.Tensor]) -> None:
        self.shape, self.dtype, self.ndim, self.size, self.device = like.shape, like.dtype, like.ndim, like.size, device
        self._whole = whole

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._whole()[index]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(LazyTensor, lambda tensor: tensor._whole(), (args, kwargs or {}))
        return function(*args, **kwargs)


class LazyTable(LazyTensor):
    """An embedding, of which only the tokens' rows are made."""

    def __init__(
        self,
        like: torch.Tensor,
        device: torch.device,
        whole: Callable[[], torch.Tensor],
        rows: Callable[[list[int]], torch.Tensor],
    ) -> None:
        super().__init__(like, device, whole)
        self._rows = rows

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not F.embedding:
            return super().__torch_function__(function, types, args, kwargs)
        tokens, places = args[0].unique(return_inverse=True)
        return args[1]._rows(tokens.tolist())[places]


class LazyStack(LazyTensor):
    """A stack of experts, of which only those are made that are indexed, or are given rows in a grouped product."""

    def __init__(
        self,
        like: torch.Tensor,
        device: torch.device,
        whole: Callable[[], torch.Tensor],
        stack: ExpertStack,
        *,
        transposed: bool = False,
    ) -> None:
        super().__init__(like, device, whole)
        self._like, self._stack, self._transposed = like, stack, transposed

    def __getitem__(self, index: Any) -> torch.Tensor:
        if not (isinstance(index, int) or (isinstance(index, torch.Tensor) and index.ndim == 0)):
            return self._whole()[index]
        expert = self._stack.expert(int(index))
        return expert.mT if self._transposed else expert

    def transpose(self, first: int, second: int) -> "torch.Tensor | LazyStack":
        if (first, second) != (-2, -1):
            return self._whole().transpose(first, second)
        transposed = not self._transposed
        return LazyStack(self._like.mT, self.device, lambda: self._whole().mT, self._stack, transposed=transposed)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        fused = function is torch._grouped_mm
        if not fused and function is not torch.ops.transformers.grouped_mm_fallback:
            return super().__torch_function__(function, types, args, kwargs)
        rows, self = args
        counts = [end - start for start, end in pairwise([0, *kwargs["offs"].tolist()])]
        return self._stack.product(rows, counts, transposed=self._transposed, fused=fused)
