"""Host-to-device copies: from files to a GPU, through pinned memory.

The fast way is a ring of pinned slots small enough to stay in the CPU's cache; in a larger one every byte crosses the
host's memory three times and not once. But a small ring means tens of thousands of reads a second, and in Python each
would take the GIL from the thread that launches kernels. So its loop is in C, with plain copies as the fallback.
"""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import c_void_p

import torch

from layerproof.io.ranges import ByteRange, OpenFiles, pieces
from layerproof.io.ring import Driver, Ring, cuda_driver, why_no_ring

PIECE_BYTES = 2**20  # what one thread reads at a time
PIECES_IN_SLOT = 6  # copied together, since every call to the driver holds up the launching of kernels
SLOTS = 7  # enough for every thread to have a piece while the others are copied
PLAIN_PIECE_BYTES = 8 * 2**20  # larger, since each plain copy takes the GIL


def copier(device: torch.device) -> "RingCopier | PlainCopier":
    if why_no_ring():
        return PlainCopier(device, PLAIN_PIECE_BYTES)
    return RingCopier(device, SLOTS, PIECES_IN_SLOT, PIECE_BYTES)


class RingCopier:
    def __init__(self, device: torch.device, slots: int, pieces_in_slot: int, piece: int) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        size = slots * pieces_in_slot * piece
        with torch.cuda.device(device):
            self._pinned = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
            self._events = [self._stream.record_event() for _ in range(slots)]
            driver, context = _driver_and_context(self._stream)
        stream, events = self._stream.cuda_stream, [event.cuda_event for event in self._events]
        self._ring = Ring(driver, context, stream, self._pinned.data_ptr(), events, pieces_in_slot, piece)

    def plan(self, ranges: Sequence[ByteRange], files: OpenFiles) -> Callable[[torch.Tensor], None]:
        """Returns the function that the reading threads call with the target, which must be allocated by now."""
        # The allocator hands out memory that kernels already queued may still use.
        target_free = torch.cuda.current_stream(self._device).record_event()
        run_load = self._ring.plan(ranges, files, target_free.cuda_event)

        def fill(target: torch.Tensor, _kept_alive: object = (self, target_free)) -> None:
            run_load(target.data_ptr())

        return fill


class PlainCopier:
    """Each thread reads a piece into pinned memory of its own, and waits for its copy. Ordered as the ring is."""

    def __init__(self, device: torch.device, piece: int) -> None:
        self._device, self._stream, self._piece = device, torch.cuda.Stream(device), piece

    def plan(self, ranges: Sequence[ByteRange], files: OpenFiles) -> Callable[[torch.Tensor], None]:
        target_free = torch.cuda.current_stream(self._device).record_event()
        queue = enumerate(pieces(ranges, self._piece))  # shared by the threads

        def fill(target: torch.Tensor) -> None:
            # The device, the stream and inference mode, in which the target may have been made, are all per thread.
            torch.cuda.set_device(self._stream.device)
            with torch.cuda.stream(self._stream), torch.inference_mode():
                self._stream.wait_event(target_free)
                pinned = torch.empty(self._piece, dtype=torch.uint8, device="cpu", pin_memory=True)
                for number, piece in queue:
                    size = len(files.fill(pinned.numpy().data, piece))
                    target.narrow(0, number * self._piece, size).copy_(pinned[:size], non_blocking=True)
                    self._stream.record_event().synchronize()

        return fill


def _driver_and_context(stream: torch.cuda.Stream) -> tuple[Driver, int]:
    cuda = cuda_driver()
    context = c_void_p()
    status = cuda.cuStreamGetCtx(c_void_p(stream.cuda_stream), ctypes.byref(context))
    if status or context.value is None:
        raise RuntimeError(f"CUDA error {status} in asking for the context of {stream.device}")
    names = "cuCtxSetCurrent", "cuStreamWaitEvent", "cuMemcpyHtoDAsync_v2", "cuEventRecord", "cuEventSynchronize"
    return Driver(*(ctypes.cast(cuda[name], c_void_p) for name in names)), context.value
