"""Paths as users type them."""

import os
from pathlib import Path


def expanded(path: str | os.PathLike[str]) -> Path:
    """As in a shell, `~name` stays as it is if there is no such user. `Path.expanduser` would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
