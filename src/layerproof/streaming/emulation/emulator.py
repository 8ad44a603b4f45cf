"""Hooks a streamed model's weights and KV cache, to round what an engine rounds."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from unittest.mock import patch

import torch
from torch import nn

from layerproof.formats.nvfp4.format import BLOCK
from layerproof.formats.weight import Weight
from layerproof.io.reader import Loaded
from layerproof.models.names import role_of
from layerproof.streaming.binding import Binding
from layerproof.streaming.emulation.kv_cache import KeysAndValues, caching_modules, hook_cache, is_latent
from layerproof.streaming.emulation.options import Emulation, Rounding
from layerproof.streaming.emulation.quantisation import Quantisation
from layerproof.streaming.emulation.quantiser import Quantiser, can_round_together, round_together
from layerproof.streaming.experts import ExpertBatch
from layerproof.streaming.hooked_weight import HookedWeight, Multiply
from layerproof.streaming.model import StreamedModel

# A matrix's quantiser, and AWQ's factors, by which an engine multiplies the input before it rounds.
_Input = tuple[Quantiser, torch.Tensor | None]


@dataclass(frozen=True)
class Observer:
    """Is shown what each of the checkpoint's quantisers is given, whether or not the emulation rounds it."""

    on_input: Callable[[Quantiser, torch.Tensor], None]
    on_cache: Callable[[Quantiser, torch.Tensor], None]
    # In place of `on_input`, for many small experts at once: their quantisers, their rows, and how many each has.
    on_inputs: Callable[[list[Quantiser], torch.Tensor, list[int]], None]


class Emulator:
    """For teacher-forced passes: it takes the place of the model's KV cache."""

    def __init__(self, streamed: StreamedModel, quantisation: Quantisation) -> None:
        self._streamed, self._quantisation = streamed, quantisation
        # The layers whose cache has been emulated so far. None after a pass means that this family's cannot be.
        self.cached_layers: set[str] = set()

    @property
    def emulated_whole_cache(self) -> bool:
        """After a pass: whether that is every layer which has a cache."""
        return bool(self.cached_layers) and self.cached_layers == {layer for layer, _ in self._attention}

    @contextmanager
    def applying(self, emulation: Emulation, observer: Observer | None = None) -> Iterator[None]:
        streamed = self._streamed
        rounding = emulation.kv_cache or (observer and self._declared.kv_cache)
        with ExitStack() as stack:
            stack.enter_context(patch.object(streamed, "weight_hook", partial(self._weight, emulation, observer)))
            stack.enter_context(patch.object(streamed, "batch_hook", partial(self._batch, emulation, observer)))
            for layer, attention in self._attention if rounding else ():
                assert rounding
                quantisers = self._quantisation.kv_quantisers(layer, rounding)
                on_write = partial(self._write, emulation, observer, layer, attention, quantisers)
                stack.enter_context(hook_cache(attention, streamed.config, on_write))
            yield

    @cached_property
    def _declared(self) -> Emulation:
        return self._quantisation.as_declared()

    @cached_property
    def _attention(self) -> list[tuple[str, nn.Module]]:
        plan = self._streamed.plan
        return [(plan.stored_name(path), attention) for path, attention in caching_modules(plan)]

    def _weight(
        self, emulation: Emulation, observer: Observer | None, tensor: torch.Tensor, binding: Binding, loaded: Loaded
    ) -> torch.Tensor:
        if tensor.ndim == 3 and binding.experts:  # a stack used whole mixes its experts
            return tensor
        weights, stored = [part.weight for part in binding.parts], self._quantisation
        if rescaled := self._with_shared_scales(emulation, weights, loaded):
            tensor = binding.make(rescaled)
        if not (observer or emulation.fp4_activations or emulation.fp8_activations):
            return tensor
        inputs = [
            (stored.inputs[weight.name], loaded[weight.pre_quant_scale].float() if weight.pre_quant_scale else None)
            for weight in weights
            if weight.name in stored.inputs
        ]

        def product(x: torch.Tensor, weight: torch.Tensor, multiply: Multiply) -> torch.Tensor:
            return multiply(self._input(emulation, observer, inputs, x), weight)

        return HookedWeight.of(tensor, product) if inputs else tensor

    def _batch(self, emulation: Emulation, observer: Observer | None, batch: ExpertBatch) -> ExpertBatch | None:
        """What `_weight` and `_input` would make of each expert, in a few launches. None unless they are alike."""
        weights, stored = [part.weight for expert in batch.experts for part in expert.parts], self._quantisation.inputs
        is_hooked = observer or emulation.fp4_activations or emulation.fp8_activations
        quantisers = [stored[weight.name] for weight in weights if weight.name in stored] if is_hooked else []
        if quantisers:
            is_plain = len(quantisers) == len(weights) and not any(weight.pre_quant_scale for weight in weights)
            if not (is_plain and can_round_together(quantisers) and _fits(quantisers[0], batch.rows)):
                return None
            batch = replace(batch, rows=self._rows(emulation, observer, quantisers, batch))
        if rescaled := self._with_shared_scales(emulation, weights, batch.loaded):
            batch = replace(batch, values=batch.stack.make_experts(batch.numbers, rescaled))
        return batch

    def _rows(
        self, emulation: Emulation, observer: Observer | None, quantisers: list[Quantiser], batch: ExpertBatch
    ) -> torch.Tensor:
        """`quantisers` are those of each expert's matrices in turn."""
        matrices = len(quantisers) // len(batch.numbers)
        by_matrix = [quantisers[first::matrices] for first in range(matrices)]
        if observer:
            for each in by_matrix:
                observer.on_inputs(each, batch.rows, batch.counts)
        if not emulation.rounds(quantisers[0].rounding):
            return batch.rows
        widest = [max(own, key=lambda each: each.scale or 0.0) for own in zip(*by_matrix, strict=True)]
        return round_together(widest, batch.rows, batch.counts)

    def _with_shared_scales(self, emulation: Emulation, weights: list[Weight], loaded: Loaded) -> Loaded | None:
        """None if the engine decodes each of these under its own global scale."""
        if not (emulation.shared_expert_scales if role_of(weights[0].name).is_routed else emulation.shared_scales):
            return None
        shared = self._quantisation.shared_global_scales
        scales = {w.global_scale: [shared[w.name]] for w in weights if w.global_scale and w.name in shared}
        return replace(loaded, scalars=loaded.scalars | scales) if scales else None

    def _input(
        self, emulation: Emulation, observer: Observer | None, inputs: list[_Input], x: torch.Tensor
    ) -> torch.Tensor:
        # Matrices that the model holds as one are given one input, and engines keep their widest range.
        quantiser, smoothing = max(inputs, key=lambda each: each[0].scale or 0.0)
        if x.numel() == 0 or not _fits(quantiser, x):
            return x
        if observer:
            for own, factors in inputs:
                observer.on_input(own, x if factors is None else x * factors)
        if not emulation.rounds(quantiser.rounding):
            return x
        if emulation.shared_scales:
            quantiser = self._quantisation.shared_inputs.get(quantiser.name, quantiser)
        if smoothing is None:
            return quantiser.round(x)
        return torch.where(smoothing == 0, 0, quantiser.round(x * smoothing) / smoothing).to(x.dtype)

    def _write(
        self,
        emulation: Emulation,
        observer: Observer | None,
        layer: str,
        attention: nn.Module,
        quantisers: tuple[Quantiser, Quantiser],
        keys: torch.Tensor,
        values: torch.Tensor,
    ) -> KeysAndValues:
        for_keys, for_values = quantisers
        if is_latent(attention):  # the latent and the rotary key are one entry, under the keys' scale
            for_values = for_keys
        is_expanded = is_latent(attention) and keys.shape[1] > 1  # which is not what an engine caches
        if is_expanded or keys.ndim != 4 or not (_fits(for_keys, keys) and _fits(for_values, values)):
            return keys, values
        self.cached_layers.add(layer)
        if observer:
            observer.on_cache(for_keys, keys)
            observer.on_cache(for_values, values)
        return (for_keys.round(keys), for_values.round(values)) if emulation.kv_cache else (keys, values)


def _fits(quantiser: Quantiser, x: torch.Tensor) -> bool:
    if isinstance(quantiser.scale, tuple):
        return quantiser.rounding is not Rounding.NVFP4 and len(quantiser.scale) == x.shape[1]
    return quantiser.rounding is not Rounding.NVFP4 or x.shape[-1] % BLOCK == 0
