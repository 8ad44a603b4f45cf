"""Runs the dry-load script in the user's interpreter, on a copy of the checkpoint that has headers and no weights."""

import json
import os
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil
from pydantic import BaseModel, ValidationError

from layerproof.checkpoint.description import INDEX, Checkpoint
from layerproof.checkpoint.loader import small_files
from layerproof.checkpoint.selection import companions
from layerproof.core import progress
from layerproof.core.errors import CannotRunError
from layerproof.core.units import GB
from layerproof.engines.gpus import GPUS
from layerproof.settings.sections import EngineSettings
from layerproof.settings.targets import Target

POLL_SECONDS = 0.2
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


class LoadError(BaseModel):
    type: str
    text: str
    files: list[str]  # vLLM's own in the traceback, the innermost last


class IncompleteParameter(BaseModel):
    name: str
    share: float  # of its bytes, that were written
    fullest_peer: float  # the greatest such share of the same parameter in any layer
    sources: list[str]  # the checkpoint's tensors that were written to it


class DryLoad(BaseModel):
    """What happened on the first rank."""

    step: Literal["setup", "config", "build", "load", "done"]
    version: str = ""
    error: LoadError | None = None
    tensor: str | None = None  # that was being loaded at the error
    model: str = ""
    generates: bool = True
    tensors: int = 0
    incomplete: list[IncompleteParameter] = []
    dropped: list[str] = []
    casts: dict[str, tuple[str, str]] = {}  # each tensor's dtype, and its parameter's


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


def dry_load(folder: Path, target: Target, settings: EngineSettings) -> DryLoad:
    """Raises CannotRunError if the script gives no answer."""
    gpu = GPUS[target.gpu]
    request = {"folder": str(folder), "gpu": gpu.name, "capability": gpu.capability, "tp": target.tp, "ep": target.ep}
    with tempfile.TemporaryDirectory(prefix="layerproof-engine-") as name:
        scratch = Path(name)
        (scratch / "request").write_text(json.dumps(request))
        with (scratch / "output").open("wb") as output:
            process = subprocess.Popen(
                [str(settings.python), "-m", "dry_load", "request", "reply"],
                cwd=scratch,
                env=os.environ | ENVIRONMENT | {"VLLM_CACHE_ROOT": str(scratch / "cache")},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        _wait_within_limits(process, f"vLLM's loader as {target}", settings)
        try:
            return DryLoad.model_validate_json((scratch / "reply").read_bytes())
        except (OSError, ValidationError):
            last = (scratch / "output").read_text(errors="replace").strip().rpartition("\n")[2][:300]
            raise CannotRunError(f"{settings.python} gave no answer (exit code {process.returncode}): {last}") from None


def _wait_within_limits(process: subprocess.Popen[bytes], label: str, settings: EngineSettings) -> None:
    deadline = time.monotonic() + settings.timeout_seconds
    try:
        with progress.track(label, 1) as advance:
            while process.poll() is None:
                if time.monotonic() > deadline:
                    raise CannotRunError(f"it took over {settings.timeout_seconds:g} s; raise engine.timeout_seconds")
                with suppress(psutil.Error):
                    if psutil.Process(process.pid).memory_info().rss > settings.memory_gb * GB:
                        raise CannotRunError(f"it took over {settings.memory_gb:g} GB; raise engine.memory_gb")
                time.sleep(POLL_SECONDS)
                advance(0)  # raises once the run is cancelled
            advance(1)
    finally:
        with process:
            if process.poll() is None:
                with suppress(psutil.Error):
                    for child in psutil.Process(process.pid).children(recursive=True):  # it may be a wrapper script
                        child.kill()
                process.kill()
