"""Prefetches packed weights to the device: the next layers, and the experts that the router chose."""

import mmap
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from layerproof.io.reader import Loaded, reader_for
from layerproof.io.tensors import StoredTensor


class TensorGroup:
    """Tensors that are read together: a layer without its experts, or some experts."""

    def __init__(self, tensors: Iterable[StoredTensor], *, recurs: bool = True) -> None:
        self.recurs = recurs  # it may be read again, and so is worth pinning
        self.tensors = tuple(dict.fromkeys(tensors))
        self.bytes = sum(tensor.length for tensor in self.tensors)


class PendingLoad(Protocol):
    def result(self) -> Loaded: ...


@dataclass(frozen=True)
class _PendingCopy:
    loaded: Loaded
    done: torch.cuda.Event

    def result(self) -> Loaded:
        torch.cuda.current_stream(self.loaded.buffer.device).wait_event(self.done)  # the GPU waits; we do not
        return self.loaded


class WeightLoader:
    """Loads groups from the files, or from pinned host memory, where they stay while `pinned_budget` bytes last."""

    def __init__(self, device: torch.device, pinned_budget: int = 0) -> None:
        self.device = device
        self.bytes_moved = 0
        self._budget = pinned_budget if device.type == "cuda" else 0
        self._pinned: dict[TensorGroup, Loaded] = {}
        self._stream = torch.cuda.Stream(device) if self._budget else None

    def start(self, group: TensorGroup) -> PendingLoad:
        self.bytes_moved += group.bytes
        if group in self._pinned:
            return self._copy(self._pinned[group])
        pending = reader_for(self.device).start(group.tensors)
        if group.recurs and 0 < len(pending.loaded.buffer) <= self._budget:
            self._pin(group, pending)
        return pending

    def close(self) -> None:
        if self._pinned:
            torch.cuda.synchronize(self.device)
        while self._pinned:
            torch.cuda.cudart().cudaHostUnregister(self._pinned.popitem()[1].buffer.data_ptr())

    def _copy(self, pinned: Loaded) -> PendingLoad:
        assert self._stream is not None
        buffer = torch.empty_like(pinned.buffer, device=self.device)
        self._stream.wait_stream(torch.cuda.current_stream(self.device))  # queued kernels may still use this memory
        with torch.cuda.stream(self._stream):
            buffer.copy_(pinned.buffer, non_blocking=True)
        return _PendingCopy(replace(pinned, buffer=buffer), self._stream.record_event())

    def _pin(self, group: TensorGroup, pending: PendingLoad) -> None:
        # torch's own pinned allocator rounds up to a power of two and keeps what is freed, so it holds no budget.
        loaded = pending.result()
        memory = mmap.mmap(-1, len(loaded.buffer), flags=mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)
        host = torch.frombuffer(memory, dtype=torch.uint8).zero_()  # many threads fault the pages in, not the driver
        torch.cuda.check_error(int(torch.cuda.cudart().cudaHostRegister(host.data_ptr(), len(host), 0)))
        self._pinned[group] = replace(loaded, buffer=host.copy_(loaded.buffer))
        self._budget -= len(host)


class Prefetcher:
    """The groups that are on the device, or being loaded."""

    def __init__(self, loader: WeightLoader) -> None:
        self._loader = loader
        self._pending: dict[TensorGroup, PendingLoad] = {}
        self._loaded: dict[TensorGroup, Loaded] = {}

    def hold(self, groups: list[TensorGroup]) -> None:
        """Starts loading these. All others are dropped first, so that these can take their memory."""
        self._loaded = {group: loaded for group, loaded in self._loaded.items() if group in groups}
        for group in [group for group in self._pending if group not in groups]:
            self._pending.pop(group).result()  # a read cannot be cancelled
        for group in groups:
            if group not in self._loaded and group not in self._pending:
                self._pending[group] = self._loader.start(group)

    def get(self, group: TensorGroup | None) -> Loaded | None:
        """Waits for a group that is held. None for any other."""
        if group in self._pending:
            self._loaded[group] = self._pending.pop(group).result()
        return self._loaded.get(group) if group else None
