"""Stand-ins that make a weight at the moment when the model reads it, and keep nothing."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only


class LazyTensors(dict[str, Any]):
    """Takes the place of a module's `_parameters` or `_buffers`.

    Reading an attribute makes the tensor, whichever module's code does so; listing the parameters gives their meta
    placeholders. So no family needs code of its own, and no forward pass can compute with a weight that is not there.
    """

    def __init__(self, placeholders: dict[str, Any]) -> None:
        super().__init__(placeholders)
        self.makers: dict[str, Callable[[], Any]] = {}

    def __getitem__(self, name: str) -> Any:
        return self.makers[name]() if name in self.makers else super().__getitem__(name)


class Sliceable:
    """A large tensor of which the model usually takes a little. Any other use of it makes the whole."""

    def __init__(
        self,
        like: torch.Tensor,
        device: torch.device,
        whole: Callable[[], torch.Tensor],
        *,
        expert: Callable[[int], torch.Tensor] | None = None,
        rows: Callable[[list[int]], torch.Tensor] | None = None,
    ) -> None:
        self.shape, self.dtype, self.ndim, self.size, self.device = like.shape, like.dtype, like.ndim, like.size, device
        self._whole, self._expert, self._rows = whole, expert, rows

    def __getitem__(self, index: Any) -> torch.Tensor:
        is_one = isinstance(index, int) or (isinstance(index, torch.Tensor) and index.ndim == 0)
        return self._expert(int(index)) if self._expert and is_one else self._whole()[index]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.embedding and args[1]._rows:
            tokens, places = args[0].unique(return_inverse=True)
            return args[1]._rows(tokens.tolist())[places]
        args, kwargs = tree_map_only(cls, lambda tensor: tensor._whole(), (args, kwargs or {}))
        return function(*args, **kwargs)
