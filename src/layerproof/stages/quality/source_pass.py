"""The source's pass over the text, kept on disk by content, since one source has many exports."""

import contextlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from layerproof.checkpoint.description import Checkpoint
from layerproof.checkpoint.opening import open_folder
from layerproof.stages.quality.fingerprints import is_as_hashed
from layerproof.store.digests import digest

KEPT = 4  # source passes, the most recently used; that of a 61-layer DeepSeek-V4 takes 4 GB
_DIGEST = "digest"


@dataclass(frozen=True)
class SourcePass:
    """Tensors by name: `hidden.N` went into layer N, `final` goes into the head, and `floor` is the noise floor."""

    folder: Path
    reused: bool = False

    def save(self, name: str, tensor: torch.Tensor) -> None:
        save_file({name: tensor.cpu().contiguous()}, self.folder / f"{name}.safetensors")

    def load(self, name: str) -> torch.Tensor:
        return load_file(self.folder / f"{name}.safetensors")[name]

    def has(self, name: str) -> bool:
        return (self.folder / f"{name}.safetensors").exists()


def kept_pass(cache: Path, source: Checkpoint, key: str, record: Callable[[SourcePass], None]) -> SourcePass:
    passes = cache / "source-passes"
    folder = passes / key
    if _is_intact(folder):
        os.utime(folder)
        return SourcePass(folder, reused=True)
    shutil.rmtree(folder, ignore_errors=True)
    passes.mkdir(exist_ok=True)
    _drop_oldest(passes)
    with tempfile.TemporaryDirectory(dir=passes, ignore_cleanup_errors=True) as name:
        draft = Path(name)
        record(SourcePass(draft))
        (draft / _DIGEST).write_text(_digest(draft))
        if not is_as_hashed(source):
            folder = passes / uuid.uuid4().hex  # where no later run looks
        with contextlib.suppress(OSError):  # another run has put the same there meanwhile
            draft.rename(folder)
    return SourcePass(folder)


def _is_intact(folder: Path) -> bool:
    return (folder / _DIGEST).is_file() and (folder / _DIGEST).read_bytes() == _digest(folder).encode()


def _digest(folder: Path) -> str:
    return digest(open_folder(folder).tensors.values())


def _drop_oldest(passes: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # another run is doing the same
        for old in sorted(passes.iterdir(), key=lambda path: path.stat().st_mtime, reverse=True)[KEPT - 1 :]:
            shutil.rmtree(old, ignore_errors=True)
