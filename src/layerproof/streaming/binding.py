"""How one of the model's tensors is made from the checkpoint's weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from transformers.core_model_loading import Concatenate, MergeModulelist, Transpose

from layerproof.checkpoint.decoding import dense
from layerproof.checkpoint.names import role_of
from layerproof.checkpoint.reader import Loaded
from layerproof.checkpoint.tensors import StoredTensor
from layerproof.checkpoint.weights import Format, Weight

# Conversions that treat every expert alike, so that applying them to one gives its slice of the whole.
_PER_EXPERT = (MergeModulelist, Concatenate, Transpose)


@dataclass(frozen=True, slots=True)
class Part:
    """A weight, as transformers would meet it in an unquantised checkpoint."""

    key: str
    weight: Weight
    pattern: str | None = None  # which of a converter's inputs it is
    flipped: bool = False  # the model holds it as [K, N]

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.weight.shape
        return (*shape[:-2], shape[-1], shape[-2]) if self.flipped else shape

    def values(self, loaded: Loaded, dtype: torch.dtype, *, fast: bool) -> torch.Tensor:
        weight = self.weight
        if weight.is_stack and weight.format is not Format.PLAIN:
            experts = (replace(self, weight=expert) for expert in weight.unstacked())
            return torch.stack([expert.values(loaded, dtype, fast=fast) for expert in experts])
        if weight.pre_quant_scale is None:
            values = dense(weight, loaded, dtype, fast=fast)
        else:  # AWQ scales the input's channels, which is to scale the weight's columns
            values = dense(weight, loaded, torch.float32, fast=fast) * loaded[weight.pre_quant_scale].float()
        return (values.mT.contiguous() if self.flipped else values).to(dtype)

    @property
    def tensors(self) -> list[StoredTensor]:
        if self.weight.format is Format.PLAIN:
            return self.weight.tensors
        return [tensor for matrix in self.weight.unstacked() for tensor in matrix.tensors]


@dataclass(frozen=True)
class Conversion:
    """One of transformers' own, such as stacking experts or splitting a fused projection."""

    converter: Any
    first_target: str
    config: Any

    def apply(self, inputs: list[tuple[Part, torch.Tensor]], like: torch.Tensor) -> dict[str, torch.Tensor]:
        self.converter.collected_tensors.clear()
        for part, tensor in inputs:
            self.converter.add_tensor(self.first_target, part.key, part.pattern, tensor)
        # Some conversions ask the model for a parameter's shape, and asking the streamed one would read the weight.
        model = SimpleNamespace(config=self.config, get_parameter=lambda _: like)
        outputs = self.converter.convert(self.first_target, model=model, config=self.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in outputs.items()}


@dataclass(frozen=True, eq=False)
class Binding:
    target: str
    like: torch.Tensor  # on the meta device: the shape and dtype that the model wants
    parts: tuple[Part, ...]
    conversion: Conversion | None = None
    is_one_expert: bool = False  # then `like` is a stack of one

    @cached_property
    def tensors(self) -> tuple[StoredTensor, ...]:
        return tuple(tensor for part in self.parts for tensor in part.tensors)

    def make(self, loaded: Loaded) -> torch.Tensor:
        return self._assemble(lambda part: part.values(loaded, self.like.dtype, fast=True))

    def made_shape(self) -> tuple[int, ...]:
        """What `make` would give, found without reading anything."""
        return tuple(self._assemble(lambda part: torch.empty(part.shape, device="meta")).shape)

    @cached_property
    def experts(self) -> list["Binding"]:
        """A binding for each expert, if this is a stack of them that can be made one at a time."""
        operations = self.conversion.converter.operations if self.conversion else ()
        if self.like.ndim != 3 or not all(type(operation) in _PER_EXPERT for operation in operations):
            return []
        parts: dict[int | None, list[Part]] = {}
        for part in self.parts:
            for weight in part.weight.unstacked():
                parts.setdefault(role_of(weight.name).expert, []).append(replace(part, weight=weight))
        if parts.keys() != set(range(len(self.like))):
            return []
        one = replace(self, like=self.like[:1], is_one_expert=True)
        return [replace(one, parts=tuple(parts[expert])) for expert in range(len(self.like))]

    def _assemble(self, values: Callable[[Part], torch.Tensor]) -> torch.Tensor:
        if self.conversion is None:
            return values(self.parts[0])
        inputs = [(part, values(part)) for part in self.parts]
        if not self.is_one_expert:
            return self.conversion.apply(inputs, self.like)[self.target]
        if not isinstance(self.conversion.converter.operations[0], MergeModulelist):  # stored already stacked
            inputs = [(part, tensor[None]) for part, tensor in inputs]
        return self.conversion.apply(inputs, self.like)[self.target][0]
