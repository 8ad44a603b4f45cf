"""A digest of a kernel's code, wide enough that an edited kernel is never served its former results."""

import ast
import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from blake3 import blake3


def digest_of(root: Path) -> str:
    """Covers the file or folder, the uninstalled code that it imports, and the environment variables it names."""
    digest = blake3()
    roots = [root]
    for current in roots:  # grows as imports are found
        for file in _files(current):
            digest.update(str(file.relative_to(current)).encode())
            digest.update_mmap(file)
            imports, strings = _mentions(file)
            digest.update(repr([(name, os.environ[name]) for name in sorted(strings & os.environ.keys())]).encode())
            roots += [found for name in sorted(imports) if (found := _uninstalled(name)) and found not in roots]
    return f"blake3:{digest.hexdigest()[:16]}"


def root_of(name: str) -> Path | None:
    """The file of a top-level module, or the folder of a package."""
    with contextlib.suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(name):
            if spec.submodule_search_locations:
                return Path(next(iter(spec.submodule_search_locations)))
            return Path(spec.origin) if spec.has_location and spec.origin else None
    return None


def installed_packages() -> list[str]:
    """Names and versions of all that a kernel could import from a wheel."""
    return sorted({info.name for folder in sys.path for info in Path(folder).glob("*.dist-info")})


def _files(root: Path) -> Iterator[Path]:
    if root.is_file():
        yield root
        return
    for entry in sorted(root.iterdir()):
        if not entry.name.startswith(".") and entry.name != "__pycache__" and entry.exists():
            yield from _files(entry)


def _mentions(file: Path) -> tuple[set[str], set[str]]:
    """The top-level modules that a Python file imports, even inside a function, and its string constants."""
    imports: set[str] = set()
    strings: set[str] = set()
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes())) if file.suffix == ".py" else ():
            match node:
                case ast.Import(names=names):
                    imports.update(alias.name for alias in names)
                case ast.ImportFrom(module=str(module), level=0):
                    imports.add(module)
                case ast.Constant(value=str(text)) if len(text) > 1:  # the shell sets "_" anew for each command
                    strings.add(text)
    return {name.partition(".")[0] for name in imports}, strings


def _uninstalled(name: str) -> Path | None:
    """Installed packages and layerproof itself are in every cache key already, by version."""
    root = None if name in sys.stdlib_module_names or name in ("layerproof", "__main__") else root_of(name)
    return root if root and not any(root.parent.glob("*.dist-info")) else None
