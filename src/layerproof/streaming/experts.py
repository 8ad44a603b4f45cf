"""Reads and decodes the experts that a layer's router chose: large ones one by one, and small ones in batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import torch
from torch import nn

from layerproof.io.reader import Loaded
from layerproof.streaming.binding import Binding
from layerproof.streaming.prefetch import Prefetcher, TensorGroup, WeightLoader

# Shares of the model's `read_ahead`, for each stack of a layer.
BATCH_SHARE = 1 / 5  # a batch once decoded; some layouts hold it three times over while it is put together
AHEAD_SHARE = 1 / 5  # what is read ahead: enough to keep every thread of the reader busy
MIN_BATCH = 4  # experts so large that fewer fit take longer to read than to launch
ROW_ALIGNMENT, MAX_GROUPS = 16, 1023  # what torch's grouped product asks of a stack; the first in bytes

ExpertNumbers = tuple[int, ...]  # of one batch, rising


@dataclass(frozen=True)
class ExpertBatch:
    """Some experts of a stack, and the rows that they are about to multiply."""

    stack: Binding
    numbers: ExpertNumbers
    values: torch.Tensor  # [experts, ...]
    loaded: Loaded  # what they were decoded from
    rows: torch.Tensor  # [sum(counts), K], expert by expert
    counts: list[int]  # none is 0

    @property
    def experts(self) -> list[Binding]:
        return [self.stack.experts[number] for number in self.numbers]


# Called with each decoded weight. The model gets what it returns.
WeightHook = Callable[[torch.Tensor, Binding, Loaded], torch.Tensor]
# Does for a whole batch what a weight hook would do for each of its experts, or returns None to leave it to that.
BatchHook = Callable[[ExpertBatch], ExpertBatch | None]


class ExpertStack:
    """One of a layer's stacks of experts, such as `gate_up_proj`. A batch of it is one read and one decoding."""

    def __init__(
        self, binding: Binding, loader: WeightLoader, read_ahead: int, hand_over: WeightHook, hand_over_batch: BatchHook
    ) -> None:
        self._binding, self._hand_over, self._hand_over_batch = binding, hand_over, hand_over_batch
        fitting = int(read_ahead * BATCH_SHARE) * len(binding.like) // max(binding.like.nbytes, 1)
        self._batch_size = fitting if fitting >= MIN_BATCH else 1
        stored = max(self._batch_size * sum(tensor.length for tensor in binding.experts[0].tensors), 1)
        self._ahead = max(int(read_ahead * AHEAD_SHARE) // stored, 1) if read_ahead else 0
        self._prefetcher = Prefetcher(loader)
        self._groups: dict[ExpertNumbers, TensorGroup] = {}
        self._coming: list[ExpertNumbers] = []
        self._decoded: dict[int, tuple[torch.Tensor, Loaded]] = {}

    @property
    def suits_grouping(self) -> bool:
        like = self._binding.like
        is_aligned = all(size * like.itemsize % ROW_ALIGNMENT == 0 for size in like.shape[1:])
        return self._batch_size > 1 and is_aligned and len(like) <= MAX_GROUPS

    def expect(self, chosen: Sequence[int]) -> None:
        """Starts reading these experts, which will be asked for in this order, and lets go of all others."""
        self._decoded = {}
        numbers, size = tuple(n for n in chosen if 0 <= n < len(self._binding.experts)), self._batch_size
        self._coming = [numbers[start : start + size] for start in range(0, len(numbers), size)]
        if size > 1:  # the same batch seldom comes again
            self._groups = {}
        self._hold(self._coming[: self._ahead])

    def expert(self, number: int) -> torch.Tensor:
        """One that was not expected is read by itself."""
        if number not in self._decoded:
            self._decoded = {}
            batch = next((batch for batch in self._coming if number in batch), (number,))
            values, loaded = self._decode(batch)
            self._decoded = {expert: (tensor, loaded) for expert, tensor in zip(batch, values, strict=True)}
        tensor, loaded = self._decoded.pop(number)
        return self._hand_over(tensor, self._binding.experts[number], loaded)

    def product(self, rows: torch.Tensor, counts: list[int], *, transposed: bool, fused: bool) -> torch.Tensor:
        """`rows` are sorted by expert, and each expert multiplies as many as its count. Nothing waits for the device.

        `fused` allows torch's grouped product, which takes a batch in one launch.
        """
        chosen, like = [number for number, count in enumerate(counts) if count], self._binding.like
        if chosen != [number for batch in self._coming for number in batch]:
            self.expect(chosen)
        products, start = rows.new_zeros(len(rows), like.shape[1 if transposed else 2]), 0
        for numbers in tuple(self._coming):
            own = [counts[number] for number in numbers]
            batch = ExpertBatch(self._binding, numbers, *self._decode(numbers), rows[start : start + sum(own)], own)
            products[start : start + sum(own)] = self._batch_product(batch, transposed, fused)
            start += sum(own)
            del batch  # before the next is decoded
        return products

    def _batch_product(self, batch: ExpertBatch, transposed: bool, fused: bool) -> torch.Tensor:
        handed = self._hand_over_batch(batch)
        if handed and fused:
            ends = torch.tensor(batch.counts, device="cpu").cumsum(0, dtype=torch.int32)
            values = handed.values.mT if transposed else handed.values
            return torch._grouped_mm(handed.rows, values, offs=ends.to(values.device, non_blocking=True))
        weights = handed.values if handed else map(self._hand_over, batch.values, batch.experts, repeat(batch.loaded))
        pairs = zip((handed or batch).rows.split_with_sizes(batch.counts), weights, strict=True)
        return torch.cat([torch.mm(own, weight.mT if transposed else weight) for own, weight in pairs])

    def _decode(self, batch: ExpertNumbers) -> tuple[torch.Tensor, Loaded]:
        self._coming = [later for later in self._coming if later[0] > batch[0]]
        self._hold([batch, *self._coming[: self._ahead]])
        loaded = self._prefetcher.get(self._groups[batch])
        assert loaded is not None
        return self._binding.make_experts(batch, loaded), loaded

    def _hold(self, batches: list[ExpertNumbers]) -> None:
        for batch in batches:
            if batch not in self._groups:
                tensors = (tensor for number in batch for tensor in self._binding.experts[number].tensors)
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
        chosen = [] if choice is None else sorted(set(choice.flatten().tolist()))
        for stack in self.stacks:
            stack.expect(chosen)
