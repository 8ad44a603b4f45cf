"""Lets the passes that take turns at a layer use one load of its weights."""

from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise

from layerproof.io.tensors import StoredTensor
from layerproof.streaming.plan import LoadPlan
from layerproof.streaming.prefetch import PendingLoad, TensorGroup

SMALL_STACK_SHARE = 1 / 8  # of the budget. A layer has up to three stacks, so two layers' leave a quarter of it free.

Load = Callable[[TensorGroup], PendingLoad]


class SharedLoads:
    """What has been loaded since the passes were last level, while it fits in `budget` bytes.

    Each pass routes a little differently, and asks for other batches of experts. So a stack is loaded whole, and for
    that the router need not have run: a small stack's counterpart in the next MoE layer is read ahead.
    """

    def __init__(self, plan: LoadPlan, budget: int) -> None:
        self._budget, self._held = budget, 0
        self._loads: dict[object, PendingLoad] = {}
        self._ahead: set[TensorGroup] = set()  # stacks that no pass has asked for yet
        self._stack_of: dict[StoredTensor, TensorGroup] = {}  # by each expert's first tensor
        counterparts: dict[str, list[TensorGroup]] = {}
        for layer in plan.layers if budget else ():
            for binding in plan.bindings_under(layer):
                if binding.experts and binding.experts[0].tensors[0] not in self._stack_of:
                    stack = TensorGroup((each for expert in binding.experts for each in expert.tensors), recurs=False)
                    self._stack_of |= {expert.tensors[0]: stack for expert in binding.experts}
                    counterparts.setdefault(binding.target.removeprefix(layer), []).append(stack)
        pairs = (pair for stacks in counterparts.values() for pair in pairwise(stacks))
        self._next = {stack: later for stack, later in pairs if later.bytes <= SMALL_STACK_SHARE * budget}

    def start(self, load: Load, group: TensorGroup) -> PendingLoad:
        stack = self._stack_of.get(group.tensors[0]) if group.tensors else None
        if stack is None:
            return self._shared(load, group.tensors, group) or load(group)
        self._ahead.discard(stack)
        pending = self._shared(load, stack, stack) or load(group)
        if (later := self._next.get(stack)) and self._shared(load, later, later):
            self._ahead.add(later)
        return pending

    def next_layer(self) -> None:
        """Drops all but what was read ahead."""
        self._loads = {stack: self._loads[stack] for stack in self._ahead}
        self._held = sum(stack.bytes for stack in self._ahead)

    def close(self) -> None:
        """A read cannot be cancelled, and holds its memory until it ends."""
        while self._loads:
            with suppress(Exception):  # it has been raised already, if any pass needed those weights
                self._loads.popitem()[1].result()

    def _shared(self, load: Load, key: object, group: TensorGroup) -> PendingLoad | None:
        if key not in self._loads and self._held + group.bytes <= self._budget:
            self._loads[key] = load(group)
            self._held += group.bytes
        return self._loads.get(key)
