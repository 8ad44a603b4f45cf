"""The folder in which layerproof keeps shards, cached results and reports."""

import os
import uuid
from pathlib import Path
from typing import Literal

from platformdirs import user_data_path

from layerproof.core.errors import UsageError
from layerproof.core.paths import expanded

Area = Literal["downloads", "shards", "results", "reports", "models", "prefect", "watch"]


def home() -> Path:
    chosen = os.environ.get("LAYERPROOF_HOME")
    return expanded(chosen).absolute() if chosen else user_data_path("layerproof")


def area(name: Area) -> Path:
    """One of the home's folders, made if need be."""
    folder = home() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"Cannot create {folder}: {error.strerror}. Point LAYERPROOF_HOME at a writable folder."
        ) from error
    return folder


def write_atomically(path: Path, content: str | bytes) -> None:
    """Readers see the old file or the whole new one, whenever the writer dies and however many there are."""
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
