"""How one of the model's tensors is made from the checkpoint's weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from types import SimpleNamespace
from typing import Any

import torch
from transformers.core_model_loading import Concatenate, MergeModulelist

from layerproof.formats.decoding import dense, dense_together
from layerproof.formats.weight import Format, Weight
from layerproof.io.reader import Loaded
from layerproof.io.tensors import StoredTensor
from layerproof.models.names import role_of

# Conversions that treat every expert alike, so that applying them to one gives its slice of the whole.
_PER_EXPERT = ("MergeModulelist", "Concatenate", "Transpose", "Interleave", "Inkling2LoopDequantizeExperts")


@dataclass(frozen=True, slots=True)
class Part:
    """A weight, as transformers would find it in an unquantised checkpoint."""

    key: str
    weight: Weight
    pattern: str | None = None  # which of a converter's inputs it is
    flipped: bool = False  # the model holds it as [K, N]

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.weight.shape
        return (*shape[:-2], shape[-1], shape[-2]) if self.flipped else shape

    def of(self, matrix: Weight) -> "Part":
        """Its share of one expert, if it is a stack."""
        return self if matrix is self.weight else replace(self, weight=matrix)

    def values(self, loaded: Loaded, dtype: torch.dtype, *, fast: bool) -> torch.Tensor:
        weight = self.weight
        if weight.is_stack and weight.format is not Format.PLAIN:
            experts = map(self.of, weight.unstacked())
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


@dataclass(frozen=True, eq=False)
class Conversion:
    """One of transformers' own, such as stacking experts or splitting a fused projection."""

    converter: Any
    first_target: str
    config: Any
    split_among: Mapping[str, torch.Tensor]  # on the meta device, if it makes several of the model's tensors

    @property
    def is_per_expert(self) -> bool:
        return all(type(operation).__name__ in _PER_EXPERT for operation in self.converter.operations)

    @property
    def takes_stacks(self) -> bool:
        return not isinstance(self.converter.operations[0], MergeModulelist)

    @property
    def row_order(self) -> list[str] | None:
        """The parts' patterns from top to bottom, if it only stacks the experts and lays each one's parts so."""
        steps = [(type(operation), getattr(operation, "dim", None)) for operation in self.converter.operations]
        is_plain = steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])
        return self.converter.source_patterns if is_plain else None

    def apply(self, inputs: list[tuple[Part, torch.Tensor]], like: torch.Tensor) -> dict[str, torch.Tensor]:
        self.converter.collected_tensors.clear()
        for part, tensor in inputs:
            self.converter.add_tensor(self.first_target, part.key, part.pattern, tensor)
        # Some conversions ask the model for a parameter's shape, and asking the streamed one would read the weight.
        model = SimpleNamespace(config=self.config, get_parameter=lambda name: self.split_among.get(name, like))
        outputs = self.converter.convert(self.first_target, model=model, config=self.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in outputs.items()}


@dataclass(frozen=True)
class Stacking:
    """For experts that a quantiser stored one by one, in a family that transformers knows only as stacks."""

    target: str
    interleaved: bool  # the rows of gate and up alternate
    transposed: bool  # the model holds each expert as [K, N]

    is_per_expert = True
    takes_stacks = False
    row_order = None

    def apply(self, inputs: list[tuple[Part, torch.Tensor]], like: torch.Tensor) -> dict[str, torch.Tensor]:
        """`inputs` are in the order of their names: by expert, and gate before up."""
        by_expert = groupby(inputs, key=lambda pair: role_of(pair[0].weight.name).expert)
        experts = ([tensor for _, tensor in members] for _, members in by_expert)
        fused = (torch.stack(members, dim=int(self.interleaved)).flatten(0, 1) for members in experts)
        return {self.target: torch.stack([expert.t() if self.transposed else expert for expert in fused])}


@dataclass(frozen=True, eq=False)
class Binding:
    """One of the model's tensors, and the stored weights that it is made from."""

    target: str
    like: torch.Tensor  # on the meta device: the shape and dtype that the model wants
    parts: tuple[Part, ...]
    conversion: Conversion | Stacking | None = None
    is_one_expert: bool = False  # then `like` is a stack of one

    @cached_property
    def tensors(self) -> tuple[StoredTensor, ...]:
        return tuple(tensor for part in self.parts for tensor in part.tensors)

    def make(self, loaded: Loaded) -> torch.Tensor:
        return self._assemble(lambda part: part.values(loaded, self.like.dtype, fast=True))

    def make_reference(self, loaded: Loaded) -> torch.Tensor:
        """With the reference codec."""
        return self._assemble(lambda part: part.values(loaded, self.like.dtype, fast=False))

    def make_experts(self, numbers: Sequence[int], loaded: Loaded) -> torch.Tensor:
        """A stack of some of `experts`. NVFP4 matrices are decoded in one launch, and in place if the layout allows."""
        parts, like = [part for number in numbers for part in self.experts[number].parts], self.like[: len(numbers)]
        decoded = dense_together([part.weight for part in parts], loaded, like.dtype)
        if decoded is None:
            return self._stacked([(part, part.values(loaded, like.dtype, fast=True)) for part in parts], like)
        order = self.conversion.row_order if self.conversion else [None]
        if order and [(part.pattern, part.flipped) for part in parts] == [(one, False) for one in order] * len(numbers):
            return decoded.view(like.shape)
        pairs = zip(parts, decoded, strict=True)
        return self._stacked([(part, values.mT if part.flipped else values) for part, values in pairs], like)

    def made_shape(self) -> tuple[int, ...]:
        """What `make` would give, found without reading anything."""
        forms = {tuple((part.pattern, part.shape) for part in expert.parts) for expert in self.experts}
        if len(forms) == 1 and self.conversion and not self.conversion.takes_stacks:  # one expert stands for all
            return len(self.experts), *self.experts[0]._assemble(_blank).shape
        return tuple(self._assemble(_blank).shape)

    @cached_property
    def experts(self) -> list["Binding"]:
        """A binding for each expert, if this is a stack of them that can be made one at a time."""
        if self.is_one_expert or self.like.ndim != 3 or (self.conversion and not self.conversion.is_per_expert):
            return []
        parts: dict[int | None, list[Part]] = {}
        for part in self.parts:
            for weight in self._matrices(part.weight):
                parts.setdefault(role_of(weight.name).expert, []).append(part.of(weight))
        if parts.keys() != set(range(len(self.like))):
            return []
        one = partial(Binding, self.target, self.like[:1], conversion=self.conversion, is_one_expert=True)
        return [one(parts=tuple(parts[expert])) for expert in range(len(parts))]

    def _matrices(self, weight: Weight) -> list[Weight]:
        """A plain stack may be known for one only by where it goes, as Granite's `input_linear` is."""
        if len(weight.shape) == 3 and not weight.defect and role_of(self.target).is_routed:
            return [weight.expert(number) for number in range(weight.shape[0])]
        return weight.unstacked()

    def _assemble(self, values: Callable[[Part], torch.Tensor]) -> torch.Tensor:
        if self.conversion is None:
            return values(self.parts[0])
        inputs = [(part, values(part)) for part in self.parts]
        if self.is_one_expert:
            return self._stacked(inputs, self.like)[0]
        return self.conversion.apply(inputs, self.like)[self.target]

    def _stacked(self, inputs: list[tuple[Part, torch.Tensor]], like: torch.Tensor) -> torch.Tensor:
        """From the parts of some experts, expert by expert."""
        if self.conversion and not self.conversion.takes_stacks:
            return self.conversion.apply(inputs, like)[self.target]
        stacks = [(whole, _stack([values for part, values in inputs if part.key == whole.key])) for whole in self.parts]
        return self.conversion.apply(stacks, like)[self.target] if self.conversion else stacks[0][1]


def _stack(matrices: list[torch.Tensor]) -> torch.Tensor:
    """A large expert comes alone, and is not copied."""
    return torch.stack(matrices) if matrices[1:] else matrices[0].contiguous()[None]


def _blank(part: Part) -> torch.Tensor:
    return torch.empty(part.shape, device="meta")
