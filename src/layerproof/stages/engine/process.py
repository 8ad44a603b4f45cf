"""Runs the dry-load script in the user's interpreter, on a copy of the checkpoint that has headers and no weights."""

import itertools
import json
import os
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil
from pydantic import ValidationError

from layerproof.checkpoint.description import INDEX, Checkpoint
from layerproof.checkpoint.loader import small_files
from layerproof.checkpoint.selection import companions
from layerproof.core import progress
from layerproof.core.errors import CannotRunError
from layerproof.core.units import GB
from layerproof.engines.gpus import GPUS, Gpu
from layerproof.settings.sections import EngineSettings
from layerproof.settings.targets import Target
from layerproof.stages.engine.replies import DryLoad

POLL_SECONDS, POLLS_FOR_LIMITS = 0.05, 10
ENVIRONMENT = {
    "PYTHONPATH": str(Path(__file__).parent),  # in place of ours, which is for another interpreter
    "CUDA_VISIBLE_DEVICES": "",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TORCH_COMPILE_DISABLE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_PLUGINS": "",
}


def write_headers_only(checkpoint: Checkpoint, folder: Path) -> None:
    """The weight files are sparse, and take no more room than their headers. No Python file is copied."""
    files = checkpoint.files
    folder.mkdir()
    for name, content in small_files(files, [INDEX, *companions(files.sizes)]).contents.items():
        (folder / name).write_bytes(content)
    for name, header in checkpoint.headers.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as file:
            file.write(files.read(name, 0, header.data_start))
            file.truncate(files.sizes[name])


def ranks_to_play(target: Target) -> list[int]:
    """Tensor-parallel ranks differ only in their slices, and the last one meets each tensor's end."""
    return list(range(target.tp)) if target.ep else sorted({0, target.tp - 1})


class Vllm:
    """The user's vLLM. It keeps a process for each GPU that it has played, as the imports take longer than a load."""

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._scripts: dict[str, _Script] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._scripts:
            self._scripts.popitem()[1].stop()

    def dry_load(self, folder: Path, target: Target) -> DryLoad:
        """Raises CannotRunError if the script gives no answer."""
        if target.gpu not in self._scripts:
            self._scripts[target.gpu] = _Script(self._settings, GPUS[target.gpu])
        try:
            return self._scripts[target.gpu].ask(folder, target)
        except BaseException:
            self._scripts.pop(target.gpu).stop()
            raise


class _Script:
    def __init__(self, settings: EngineSettings, gpu: Gpu) -> None:
        self._settings = settings
        self._scratch = tempfile.TemporaryDirectory(prefix="layerproof-engine-")
        self._output, self._reply, cache = (Path(self._scratch.name, name) for name in ("output", "reply", "cache"))
        try:
            with self._output.open("wb") as output:
                self._process = subprocess.Popen(
                    [str(settings.python), "-m", "dry_load", gpu.name, *map(str, gpu.capability)],
                    bufsize=0,
                    cwd=self._scratch.name,
                    env=os.environ | ENVIRONMENT | {"VLLM_CACHE_ROOT": str(cache)},
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                )
        except OSError as error:
            self._scratch.cleanup()
            raise CannotRunError(f"{settings.python} cannot be started: {error.strerror}") from None

    def ask(self, folder: Path, target: Target) -> DryLoad:
        request = {"folder": str(folder.absolute()), "tp": target.tp, "ep": target.ep, "ranks": ranks_to_play(target)}
        self._reply.unlink(missing_ok=True)
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):
            self._process.stdin.write(f"{json.dumps(request)}\n".encode())
        with progress.track(f"vLLM's loader as {target}", 1) as advance:
            deadline = time.monotonic() + self._settings.timeout_seconds
            for poll in itertools.count(1):
                if self._process.poll() is not None or self._reply.exists():
                    break
                if poll % POLLS_FOR_LIMITS == 0:  # listing the processes is dear
                    self._hold_to_limits(deadline)
                time.sleep(POLL_SECONDS)
                advance(0)  # raises once the run is cancelled
            advance(1)
        try:
            return DryLoad.model_validate_json(self._reply.read_bytes())
        except (OSError, ValidationError):
            last = self._output.read_text(errors="replace").strip().rpartition("\n")[2][:300]
            python, code = self._settings.python, self._process.returncode
            raise CannotRunError(f"{python} gave no answer (exit code {code}): {last}") from None

    def stop(self) -> None:
        with self._scratch, self._process:
            for process in self._family():
                with suppress(psutil.Error):
                    process.kill()

    def _hold_to_limits(self, deadline: float) -> None:
        if time.monotonic() > deadline:
            raise CannotRunError(f"it took over {self._settings.timeout_seconds:g} s; raise engine.timeout_seconds")
        for process in self._family():
            with suppress(psutil.Error):
                if process.memory_info().rss > self._settings.memory_gb * GB:
                    raise CannotRunError(f"it took over {self._settings.memory_gb:g} GB; raise engine.memory_gb")

    def _family(self) -> list[psutil.Process]:
        """The script, its fork, and any wrapper around them."""
        if self._process.poll() is None:
            with suppress(psutil.Error):
                head = psutil.Process(self._process.pid)
                return [head, *head.children(recursive=True)]
        return []
