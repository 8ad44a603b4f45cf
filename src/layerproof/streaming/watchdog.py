"""Runs model code in a device's worker, and kills the worker if it stops making progress."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

from layerproof.device.lease import lease
from layerproof.device.worker import Result, WorkerTimeoutError

IMPORT_SECONDS = 900  # transformers and AirLLM import in seconds, or in minutes from a cold network file system


def call_with_watchdog(
    device: str, setting: str, seconds: float, function: Callable[..., Result], *args: Any
) -> Result:
    """`function` may take any time in all, but only `seconds` between two progress updates. `setting` sets that."""
    with lease(device) as worker:
        worker.call(_import_libraries, timeout=IMPORT_SECONDS)  # so that a short limit is not spent on starting up
        try:
            return worker.call(function, *args, timeout=seconds, progress_resets=True)
        except WorkerTimeoutError as error:
            advice = f"raise {setting} if it was only slow"
            raise WorkerTimeoutError(f"{error}, so its worker was killed; {advice}") from None


def _import_libraries(device: torch.device) -> None:
    import_module("layerproof.streaming.model")
