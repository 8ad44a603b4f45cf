"""The full load: transformers' own loader, over the original files as the reference codec decodes them."""

import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from types import EllipsisType

import accelerate
import torch

from layerproof.core import progress
from layerproof.formats.decoding import reference_together
from layerproof.io.reader import reader_for
from layerproof.streaming.binding import Binding, Part, Stacking
from layerproof.streaming.memory import free_host_bytes
from layerproof.streaming.plan import LoadPlan
from layerproof.streaming.skeleton import GROUPED_EXPERTS, HFModel, patched

# The reference codec holds an index, an fp32 copy and the result at once; stacking experts holds two more copies.
WORKING_BYTES_PER_ELEMENT = 10
USABLE_SHARE = 0.8  # of free memory; the rest is left for activations, the KV cache and other processes
READ_BYTES = 2**26  # small experts are read and decoded together, up to this much


class Placement(StrEnum):
    FULL = "full load"
    OFFLOADED = "accelerate offload"


def bytes_needed(plan: LoadPlan, under: str | None = None) -> int:
    """To decode and hold the whole model, or one module of it."""
    bindings = set(plan.bindings.values() if under is None else plan.bindings_under(under))
    working = WORKING_BYTES_PER_ELEMENT * max((binding.like.numel() for binding in bindings), default=0)
    return working + sum(binding.like.nbytes for binding in bindings)


def placements(plan: LoadPlan, device: torch.device) -> list[Placement]:
    """Those that fit, best first. Host memory is checked beforehand: a process that runs out of it is killed."""
    fits_host = bytes_needed(plan) <= USABLE_SHARE * free_host_bytes()
    if device.type != "cuda":
        return [Placement.FULL] if fits_host else []
    room = USABLE_SHARE * torch.cuda.mem_get_info(device)[0]
    fits = {
        Placement.FULL: bytes_needed(plan) <= room,
        Placement.OFFLOADED: fits_host and all(bytes_needed(plan, layer) <= room for layer in plan.layers),
    }
    return [placement for placement in Placement if fits[placement]]


def load_reference(plan: LoadPlan, device: torch.device, placement: Placement, *, grouped: bool = False) -> HFModel:
    """With `grouped`, experts run as transformers' grouped product, and otherwise in the family's own loop."""
    home = device if placement is Placement.FULL else torch.device("cpu")
    reads = [read for binding in dict.fromkeys(plan.bindings.values()) for read in _reads(binding)]
    kind, config = type(plan.model), plan.model.config
    config._experts_implementation = GROUPED_EXPERTS if grouped else "eager"
    # transformers then asks for one tensor's parts in turn. Its threads would each hold a matrix's working memory.
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    with progress.track("loading the whole model", len(reads)) as advance:

        @functools.lru_cache(maxsize=1)
        def load(number: int) -> dict[str, torch.Tensor]:
            advance(1)
            return _decoded(reads[number], home)

        state = {
            key: _LazySlice(key, functools.partial(load, number)) for number, read in enumerate(reads) for key in read
        }
        model = kind.from_pretrained(
            None, config=config, state_dict=state, dtype=config.dtype, device_map=home, use_kernels=False
        )
        load.cache_clear()
    if placement is Placement.OFFLOADED:
        layers = {type(model.get_submodule(layer)).__name__ for layer in plan.layers}
        accelerate.cpu_offload(model, device, preload_module_classes=sorted(layers))
    return patched(model)


def _reads(binding: Binding) -> Iterator[dict[str, Binding]]:
    """The tensors that transformers would find in an unquantised checkpoint and convert for itself, read by read."""
    if isinstance(binding.conversion, Stacking):
        yield {binding.target: binding}
        return
    alike: dict[str | None, list[Part]] = {}
    for part in binding.parts:
        alike.setdefault(part.pattern, []).append(part)
    for parts in alike.values():
        count = max(READ_BYTES // max(sum(tensor.length for tensor in parts[0].tensors), 1), 1)
        for start in range(0, len(parts), count):
            yield {part.key: Binding(binding.target, binding.like, (part,)) for part in parts[start : start + count]}


def _decoded(read: dict[str, Binding], device: torch.device) -> dict[str, torch.Tensor]:
    loaded = reader_for(device).read(tensor for stored in read.values() for tensor in stored.tensors)
    first, *others = read.values()
    parts = [part for stored in read.values() for part in stored.parts]
    if others and not any(part.flipped for part in parts):
        together = reference_together([part.weight for part in parts], loaded, first.like.dtype)
        if together is not None:
            return dict(zip(read, together.unbind(), strict=True))
    return {key: stored.make_reference(loaded) for key, stored in read.items()}


@dataclass(frozen=True)
class _LazySlice:
    """What transformers takes for a slice of a safetensors file, so that the model is never in memory twice."""

    key: str
    load: Callable[[], dict[str, torch.Tensor]]

    def __getitem__(self, _: EllipsisType) -> torch.Tensor:
        return self.load()[self.key]
