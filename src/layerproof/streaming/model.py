"""AirLLM's model, made to run any checkpoint that transformers has a class for, exactly and at PCIe speed."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, Self

import torch
from airllm import AirLLMBaseModel
from torch import nn
from transformers import GenerationConfig

from layerproof.formats.weight import Format
from layerproof.io.reader import Loaded
from layerproof.models.names import role_of
from layerproof.streaming.binding import Binding
from layerproof.streaming.experts import BatchHook, ExpertBatch, ExpertStack, RoutedExperts, WeightHook
from layerproof.streaming.lazy import LazyStack, LazyTable, LazyTensor, make_on_reading
from layerproof.streaming.plan import LoadPlan
from layerproof.streaming.prefetch import Prefetcher, TensorGroup, WeightLoader
from layerproof.streaming.skeleton import GROUPED_EXPERTS, HFModel, init_computed_tensors

# Small layers are read further ahead than one, up to this much in all, or the reader's threads would stand idle.
READ_AHEAD_BYTES = 640 * 10**6
MAX_LAYERS_HELD = 5


class StreamedModel(AirLLMBaseModel):
    """Layers cross to the device packed, and each matrix is decoded for the one product that needs it.

    The next layer loads while this one runs, and so do any more that fit in `read_ahead` bytes. With 0, the device
    holds one weight at a time.
    With `grouped`, a layer of small experts runs as transformers' grouped product. That is much faster than the
    family's own loop over the experts, but it rounds otherwise and holds a token once for each of its experts.
    This takes over the plan's model, so a plan can be used only once.
    """

    def __init__(
        self,
        plan: LoadPlan,
        device: torch.device,
        *,
        read_ahead: int = READ_AHEAD_BYTES,
        pinned_budget: int = 0,
        grouped: bool = False,
    ) -> None:
        # AirLLM's constructor is left out: it would split the checkpoint again and may run the code in it.
        self.plan, self.config, self.generation_config = plan, plan.model.config, GenerationConfig()
        self.running_device, self.running_dtype = str(device), self.config.dtype
        self.prefetching = False  # AirLLM's own, which stops at the host
        self.layer_names = [*plan.layers, *filter(None, [plan.head])]
        self.loader = WeightLoader(device, pinned_budget)
        self.weight_hook: WeightHook | None = None
        self.batch_hook: BatchHook | None = None  # a faster way to the same end, in a grouped product
        self.loops = True  # whether the first layer follows the head, as in generation. If not, the head is kept.
        self.ran_grouped = False  # whether any layer has run as a grouped product
        self._ran: set[Binding] = set()
        self._read_ahead, self._prefetcher = read_ahead, Prefetcher(self.loader)
        self._layer_groups: list[TensorGroup] = []
        self._own_groups: dict[Binding, TensorGroup] = {}
        self._routed: dict[nn.Module, RoutedExperts] = {}
        name = type(plan.model).__name__
        self.init_model()
        type(self.model).__name__ = name  # AirLLM swaps in a subclass, and transformers picks some caches by class name
        self._install_streaming_hooks()
        stacks = [stack for experts in self._routed.values() for stack in experts.stacks]
        suits = all(stack.suits_grouping for stack in stacks) and not any(map(_is_made_whole, plan.bindings.values()))
        if grouped and stacks and suits:
            self.config._experts_implementation = GROUPED_EXPERTS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for experts in self._routed.values():
                experts.release()
            self._prefetcher.hold([])
        finally:
            self.loader.close()

    def weights_not_run(self) -> tuple[str, ...]:
        """The checkpoint's weights that the model has not yet asked for: unrouted experts, a vision tower."""
        waiting = (binding for binding in dict.fromkeys(self.plan.bindings.values()) if binding not in self._ran)
        not_run = (piece for binding in waiting for piece in binding.experts or [binding] if piece not in self._ran)
        return tuple(part.weight.name for piece in not_run for part in piece.parts)

    # What AirLLM calls.

    def _instantiate_on_meta(self, attn_implementation: str) -> HFModel:
        init_computed_tensors(self.plan.model, set(self.plan.bindings))
        return self.plan.model

    def _install_streaming_hooks(self) -> None:
        group_of: dict[str, TensorGroup] = {}
        for index, path in enumerate(self.layer_names):
            inside = {name: binding for name, binding in self.plan.bindings.items() if name.startswith(f"{path}.")}
            always_run = {name: binding for name, binding in inside.items() if not _is_routed(binding)}
            self._layer_groups.append(TensorGroup(t for binding in always_run.values() for t in binding.tensors))
            group_of |= dict.fromkeys(always_run, self._layer_groups[-1])
            module = self.model.get_submodule(path)
            module._airllm_idx = index
            module.register_forward_pre_hook(self._pre_hook)
            module.register_forward_hook(self._post_hook)
        embedding = f"{self.plan.embedding}.weight"
        for name, binding in self.plan.bindings.items():
            path, _, attribute = name.rpartition(".")
            module, device = self.model.get_submodule(path), self.loader.device
            make: Callable[[], Any] = partial(self._make, binding, group_of.get(name))
            if binding.experts:
                make = _always(LazyStack(binding.like, device, make, self._stack(module, binding)))
            elif name == embedding and _is_plain(binding):
                make = _always(LazyTable(binding.like, device, make, partial(self._rows, binding)))
            make_on_reading(module, attribute, make)

    def _load_streamed_layer(self, idx: int) -> list[TensorGroup]:
        """This layer and those to read ahead. After the head comes the first layer again, for the next token."""
        count = len(self._layer_groups)
        coming = [self._layer_groups[(idx + ahead) % count] for ahead in range(min(MAX_LAYERS_HELD, max(count - 1, 2)))]
        if not self.loops:
            coming = self._layer_groups[min(idx, count - 1) :][:MAX_LAYERS_HELD]
        fitting = sum(total <= self._read_ahead for total in accumulate(group.bytes for group in coming))
        return coming[: max(fitting, 2)] if self._read_ahead else []

    def move_layer_to_device(self, state_dict: list[TensorGroup]) -> None:
        self._prefetcher.hold(state_dict)

    def _post_hook(self, module: Any, args: Any, output: Any) -> None:
        """Reference counts free the layer. AirLLM's own collects garbage here, which takes most of its time."""
        self._prefetcher.hold(self._load_streamed_layer(module._airllm_idx + 1))

    # What the lazy tensors call.

    def _make(self, binding: Binding, group: TensorGroup | None) -> torch.Tensor:
        loaded = self._prefetcher.get(group)
        if loaded is None:
            if binding not in self._own_groups:
                self._own_groups[binding] = TensorGroup(binding.tensors)
            loaded = self.loader.start(self._own_groups[binding]).result()
        return self._hand_over(binding.make(loaded), binding, loaded)

    def _rows(self, table: Binding, tokens: list[int]) -> torch.Tensor:
        self._ran.add(table)
        rows = [table.tensors[0].item(token) for token in tokens]
        loaded = self.loader.start(TensorGroup(rows, recurs=False)).result()
        return torch.stack([loaded[row] for row in rows]).to(table.like.dtype)

    def _hand_over(self, tensor: torch.Tensor, binding: Binding, loaded: Loaded) -> torch.Tensor:
        self._ran.add(binding)
        return self.weight_hook(tensor, binding, loaded) if self.weight_hook else tensor

    def _hand_over_batch(self, batch: ExpertBatch) -> ExpertBatch | None:
        self._ran.update(batch.experts)
        self.ran_grouped = True
        if self.weight_hook is None:
            return batch
        return self.batch_hook(batch) if self.batch_hook else None

    def _stack(self, module: nn.Module, binding: Binding) -> ExpertStack:
        if module not in self._routed:
            self._routed[module] = RoutedExperts(module)
        stack = ExpertStack(binding, self.loader, self._read_ahead, self._hand_over, self._hand_over_batch)
        self._routed[module].stacks.append(stack)
        return stack


def _is_routed(binding: Binding) -> bool:
    return bool(binding.experts) or role_of(binding.target).expert is not None


def _is_plain(binding: Binding) -> bool:
    return binding.conversion is None and binding.parts[0].weight.format is Format.PLAIN


def _is_made_whole(binding: Binding) -> bool:
    """A stack that cannot be made by the expert. torch's own grouped product does not take every shape and dtype."""
    return binding.like.ndim == 3 and role_of(binding.target).is_routed and not binding.experts


def _always(tensor: LazyTensor) -> Callable[[], LazyTensor]:
    return lambda: tensor
