"""Streaming within the memory that there is: the cap on the GPU's, and what is free on the host."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

import psutil
import torch

from layerproof.core.units import GB
from layerproof.device.memory import free_cached_memory, peak_memory, vram_cap
from layerproof.streaming.model import READ_AHEAD_BYTES

Result = TypeVar("Result")

# Collecting garbage is slow in a process that holds a checkpoint, so it is skipped while less GPU memory is in use.
WORTH_COLLECTING_BYTES = 2**25
# A container's limit and use, under cgroups v2 and v1. psutil sees only the machine's.
_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = (("memory.max", "memory.stat", "anon"), ("memory/memory.limit_in_bytes", "memory/memory.stat", "rss"))


@dataclass(frozen=True)
class CappedRun(Generic[Result]):
    result: Result
    prefetched: bool
    peak_bytes: int  # allocated; 0 on a CPU
    reserved_bytes: int  # the allocator's peak, which is what a cap binds


def run_within_cap(
    device: torch.device, cap_gb: float | None, run: Callable[[int], Result], *, prefetch: bool = True
) -> CappedRun[Result] | None:
    """Calls `run` with the bytes that it may read ahead and then, if memory runs out, with 0. None if neither fits."""
    _free(device, always_collect=cap_gb is not None)
    is_cuda = device.type == "cuda"
    held = torch.cuda.memory_reserved(device) if is_cuda else 0  # by earlier stages of this worker, so not counted

    def measured(read_ahead: int) -> CappedRun[Result]:
        with peak_memory(device) as peak:
            result = run(read_ahead)
        reserved = torch.cuda.max_memory_reserved(device) - held if is_cuda else 0
        return CappedRun(result, read_ahead > 0, peak.bytes or 0, reserved)

    cap_bytes = (cap_gb or math.inf) * GB
    for read_ahead in (math.ceil(min(READ_AHEAD_BYTES, cap_bytes / 2)), 0) if prefetch else (0,):
        with vram_cap(device, cap_gb and cap_gb + held / GB):
            done = unless_out_of_memory(device, partial(measured, read_ahead))
        if done and done.peak_bytes <= cap_bytes:
            return done
    return None


def unless_out_of_memory(device: torch.device, run: Callable[[], Result]) -> Result | None:
    """None if the GPU ran out of memory. Either way, what `run` held is free again."""
    try:
        result = run()
    except torch.OutOfMemoryError:
        result = None
    _free(device, always_collect=result is None)  # only now has the traceback let go of the tensors
    return result


def free_host_bytes() -> int:
    free = int(psutil.virtual_memory().available)
    own = Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip() if _CGROUP.exists() else ""
    for group in (Path(own), *Path(own).parents):
        for limit, stat, used in _CGROUP_FILES:
            try:
                counters = dict(line.split() for line in (_CGROUP / group / stat).read_text().splitlines())
                free = min(free, int((_CGROUP / group / limit).read_text()) - int(counters[used]))
            except (OSError, ValueError, KeyError):  # no such controller, or the limit is "max"
                continue
    return free


def _free(device: torch.device, *, always_collect: bool) -> None:
    if device.type == "cuda":
        torch._C._cuda_clearCublasWorkspaces()  # one that was cut from a large cached block would keep all of it
        torch.cuda.empty_cache()
        if always_collect or torch.cuda.memory_reserved(device) > WORTH_COLLECTING_BYTES:
            free_cached_memory(device)
