"""Reads and decodes the experts that a layer's router chose: large ones one by one, and small ones in batches."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from layerproof.io.reader import Loaded
from layerproof.streaming.binding import Binding
from layerproof.streaming.prefetch import Prefetcher, TensorGroup, WeightLoader

# Shares of the window, for each stack of a layer.
BATCH_SHARE = 1 / 8  # a batch once decoded; it is held three times over while it is put together
AHEAD_SHARE = 1 / 5  # what is read ahead: enough to keep every thread of the reader busy
MIN_BATCH = 4  # experts so large that fewer fit take longer to read than to launch

ExpertNumbers = tuple[int, ...]  # of one batch, rising


class ExpertStack:
    """One of a layer's stacks of experts, such as `gate_up_proj`. A batch of it is one read and one decoding."""

    def __init__(self, binding: Binding, loader: WeightLoader, window: int) -> None:
        self.binding = binding
        fitting = int(window * BATCH_SHARE) * len(binding.like) // max(binding.like.nbytes, 1)
        self._batch_size = fitting if fitting >= MIN_BATCH else 1
        stored = max(self._batch_size * sum(tensor.length for tensor in binding.experts[0].tensors), 1)
        self._ahead = max(int(window * AHEAD_SHARE) // stored, 1) if window else 0
        self._prefetcher = Prefetcher(loader)
        self._groups: dict[ExpertNumbers, TensorGroup] = {}
        self._coming: list[ExpertNumbers] = []
        self._decoded: dict[int, tuple[torch.Tensor, Loaded]] = {}

    def expect(self, chosen: Sequence[int]) -> None:
        """Starts reading these experts, which will be taken in this order, and lets go of all others."""
        self._decoded = {}
        numbers, size = tuple(n for n in chosen if 0 <= n < len(self.binding.experts)), self._batch_size
        self._coming = [numbers[start : start + size] for start in range(0, len(numbers), size)]
        if self._batch_size > 1:
            self._groups = {}
        self._hold(self._coming[: self._ahead])

    def take(self, number: int) -> tuple[torch.Tensor, Loaded]:
        """An expert's values, and what they were decoded from. One that was not expected is read by itself."""
        if number not in self._decoded:
            self._decoded = {}
            batch = next((batch for batch in self._coming if number in batch), (number,))
            self._coming = [later for later in self._coming if later[0] > number and later != batch]
            self._hold([batch, *self._coming[: self._ahead]])
            loaded = self._prefetcher.get(self._groups[batch])
            assert loaded is not None
            values = self.binding.make_experts(batch, loaded)
            self._decoded = {expert: (tensor, loaded) for expert, tensor in zip(batch, values, strict=True)}
        return self._decoded.pop(number)

    def _hold(self, batches: list[ExpertNumbers]) -> None:
        for batch in batches:
            if batch not in self._groups:
                tensors = (tensor for number in batch for tensor in self.binding.experts[number].tensors)
                self._groups[batch] = TensorGroup(tensors, recurs=self._batch_size == 1)
        self._prefetcher.hold([self._groups[batch] for batch in batches])


class RoutedExperts:
    """Tells the stacks of one MoE layer what the router chose. transformers takes those experts in rising order."""

    def __init__(self, module: nn.Module) -> None:
        self.stacks: list[ExpertStack] = []
        module.register_forward_pre_hook(self._follow_routing, with_kwargs=True)
        module.register_forward_hook(lambda *_: self.release())

    def release(self) -> None:
        for stack in self.stacks:
            stack.expect([])

    def _follow_routing(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = (value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
        choice = next((tensor for tensor in inputs if not tensor.is_floating_point()), None)
        chosen = [] if choice is None else choice.unique().tolist()
        for stack in self.stacks:
            stack.expect(chosen)
