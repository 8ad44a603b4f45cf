"""Gets at the input of a matrix product through its weight, so that no family needs code of its own."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

InputHook = Callable[[torch.Tensor], torch.Tensor]

_MATMULS = (F.linear, torch.matmul, torch.bmm, torch.mm, torch.Tensor.matmul, torch.Tensor.__matmul__)
INPUT_INDEX: dict[Any, int] = dict.fromkeys(_MATMULS, 0) | {torch.addmm: 1}  # the weight is the next argument


class HookedWeight(torch.Tensor):
    """A weight that gets to see, and replace, what it is multiplied by, in whichever way the model's code does it."""

    on_input: InputHook

    @classmethod
    def of(cls, tensor: torch.Tensor, on_input: InputHook) -> "HookedWeight":
        operand = tensor.as_subclass(cls)
        operand.on_input = on_input
        return operand

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            at = INPUT_INDEX.get(function)
            if at is not None and isinstance(args[at + 1], cls):
                args = (*args[:at], args[at + 1].on_input(args[at]), *args[at + 1 :])
            result = function(*args, **(kwargs or {}))
            is_view = isinstance(args[0], cls) and type(result) is torch.Tensor and result._is_view()
            return cls.of(result, args[0].on_input) if is_view else result
