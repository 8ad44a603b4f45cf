"""Results kept between runs, each under a key that names everything it depends on."""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

import layerproof
from layerproof.store.home import area, write_atomically

Result = TypeVar("Result", bound=BaseModel)

LIBRARIES = ("torch", "triton", "transformers", "safetensors", "huggingface-hub", "airllm", "kernels", "prefect")


@functools.cache
def library_versions() -> dict[str, str]:
    versions = {}
    for name in LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


@functools.cache
def code_version() -> str:
    """A digest of the source, so that an edited checkout is never served the results of its former self."""
    digest = hashlib.sha256()
    for file in sorted(Path(layerproof.__file__).parent.rglob("*")):
        if file.suffix in (".py", ".c"):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def cache_key(*parts: object) -> str:
    """Parts are anything that pydantic can write as JSON. The code and the libraries are always counted."""
    return hashlib.sha256(to_json([code_version(), library_versions(), *parts])).hexdigest()


def forget(key: str) -> None:
    _path(key).unlink(missing_ok=True)


class _Entry(BaseModel):
    checksum: str
    content: str


def recall(key: str, kind: type[Result]) -> Result | None:
    """None if it is absent or damaged."""
    with contextlib.suppress(OSError, ValidationError):
        entry = _Entry.model_validate_json(_path(key).read_bytes())
        if entry.checksum == _checksum(key, entry.content):
            _path(key).touch()  # pruning drops the least recently used first
            return kind.model_validate_json(entry.content)
    return None


def remember(key: str, result: BaseModel) -> None:
    content = result.model_dump_json()
    with contextlib.suppress(OSError):  # a full disk costs the next run time, not this one its result
        write_atomically(_path(key), _Entry(checksum=_checksum(key, content), content=content).model_dump_json())


def cached(
    key: str, kind: type[Result], compute: Callable[[], Result], *, keep: Callable[[Result], bool] = lambda _: True
) -> tuple[Result, bool]:
    """The result under `key`, computed if it is absent or damaged, and whether it was reused."""
    if (result := recall(key, kind)) is not None:
        return result, True
    result = compute()
    if keep(result):
        remember(key, result)
    return result, False


def _path(key: str) -> Path:
    return area("results") / f"{key}.json"


def _checksum(key: str, content: str) -> str:
    """Of the key too, so that a result is valid under no other."""
    return hashlib.sha256((key + content).encode()).hexdigest()
