"""Gets at a matrix product through its weight, so that no family needs code of its own."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

View = Callable[[torch.Tensor], torch.Tensor]
Multiply = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # an input by a weight, as the model's code asked
# Given the input, the weight and how to multiply them. The model gets what it returns.
ProductHook = Callable[[torch.Tensor, "HookedWeight", Multiply], torch.Tensor]

_MATMULS = (F.linear, torch.matmul, torch.bmm, torch.mm, torch.Tensor.matmul, torch.Tensor.__matmul__)
_INPUT_INDEX: dict[Any, int] = dict.fromkeys(_MATMULS, 0) | {torch.addmm: 1}  # the weight is the next argument


class HookedWeight(torch.Tensor):
    """A weight whose products go through a hook, in whichever way the model's code multiplies by it or by its views."""

    hook: ProductHook
    same_view: View  # takes of another weight the view that this one is, such as its transpose

    @classmethod
    def of(cls, tensor: torch.Tensor, hook: ProductHook, same_view: View = lambda whole: whole) -> "HookedWeight":
        weight = tensor.as_subclass(cls)
        weight.hook, weight.same_view = hook, same_view
        return weight

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Autograd may keep the lambdas, so none of them refers to a weight.
        kwargs, at = kwargs or {}, _INPUT_INDEX.get(function)
        with torch._C.DisableTorchFunctionSubclass():
            if at is not None and isinstance(weight := args[at + 1], cls):
                before, after = args[:at], args[at + 2 :]
                return weight.hook(args[at], weight, lambda x, w: function(*before, x, w, *after, **kwargs))
            result = function(*args, **kwargs)
            if not (args and isinstance(weight := args[0], cls) and _is_view_of(weight, result)):
                return result
            so_far, rest = weight.same_view, args[1:]
            return cls.of(result, weight.hook, lambda whole: function(so_far(whole), *rest, **kwargs))


def _is_view_of(weight: torch.Tensor, result: object) -> bool:
    return type(result) is torch.Tensor and result.untyped_storage().data_ptr() == weight.untyped_storage().data_ptr()
