"""A digest of a kernel's code, wide enough that an edited kernel is never served its former results."""

import ast
import contextlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from blake3 import blake3

NATIVE_SOURCES = {".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp"}
# Variables with these prefixes change what torch's and Triton's kernels do.
TUNING_VARIABLES = ("TORCH", "PYTORCH", "TRITON", "CUBLAS", "CUDNN", "NVIDIA_TF32", "ATEN", "HUMMING", "FLASH_MLA")
_INCLUDE = re.compile(r'#\s*include\s*"([^"]+)"')


def digest_of(root: Path) -> str:
    """Covers the file or folder, the uninstalled code that it imports, and the files and variables that it names."""
    digest = blake3()
    roots = [root]
    for current in roots:  # grows as imports are found
        for file in _files(current):
            digest.update(str(file.relative_to(current)).encode())
            digest.update_mmap(file)
            imports, strings = _mentions(file)
            digest.update(repr([(name, os.environ[name]) for name in sorted(strings & os.environ.keys())]).encode())
            imported = map(_uninstalled, sorted({name.partition(".")[0] for name in imports}))
            for found in (*imported, *_named_files(strings, file.parent)):
                if found and not any(map(found.is_relative_to, roots)):
                    roots.append(found)
    return f"blake3:{digest.hexdigest()[:16]}"


def imports_itself(package: Path) -> bool:
    """Whether its code reaches one of its own modules through the package's name."""
    if not package.is_dir():
        return False
    own = {f"{package.name}.{entry.name.partition('.')[0]}" for entry in package.iterdir()}
    return any(".".join(name.split(".")[:2]) in own for file in _files(package) for name in _mentions(file)[0])


def root_of(name: str) -> Path | None:
    """The file of a top-level module, or the folder of a package."""
    with contextlib.suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(name):
            if spec.submodule_search_locations:
                return Path(next(iter(spec.submodule_search_locations)))
            return Path(spec.origin) if spec.has_location and spec.origin else None
    return None


def surroundings() -> list[object]:
    """What a kernel's results depend on besides its own code: all that it could import from a wheel, and tuning."""
    packages = sorted({info.name for folder in sys.path for info in Path(folder).glob("*.dist-info")})
    return [packages, sorted(item for item in os.environ.items() if item[0].startswith(TUNING_VARIABLES))]


def _files(root: Path) -> Iterator[Path]:
    if root.is_file():
        yield root
        return
    for entry in sorted(root.iterdir()):
        if not entry.name.startswith(".") and entry.name != "__pycache__" and entry.exists():
            yield from _files(entry)


def _mentions(file: Path) -> tuple[set[str], set[str]]:
    """What a Python file imports, even inside a function, and its string constants; or what a C file includes."""
    if file.suffix in NATIVE_SOURCES:
        return set(), set(_INCLUDE.findall(file.read_text(errors="replace")))
    imports: set[str] = set()
    strings: set[str] = set()
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes())) if file.suffix == ".py" else ():
            match node:
                case ast.Import(names=names):
                    imports.update(alias.name for alias in names)
                case ast.ImportFrom(module=str(module), names=names, level=0):
                    imports.update(f"{module}.{alias.name}" for alias in names)
                case ast.Constant(value=str(text)) if len(text) > 1:  # the shell sets "_" anew for each command
                    strings.add(text)
    return imports, strings


def _named_files(strings: set[str], folder: Path) -> Iterator[Path]:
    """Such as a source that is compiled on first use, a library for ctypes, or a module for `import_module`."""
    for text in sorted(strings):
        for path in (folder / text, folder / f"{text}.py"):
            # Unlike Path.is_file, this takes any text. A name with no suffix is a word, or a file such as /proc's.
            if path.suffix and os.path.isfile(path):  # noqa: PTH113
                yield path.resolve()


def _uninstalled(name: str) -> Path | None:
    """Installed packages and layerproof itself are in `surroundings` and in every cache key."""
    root = None if name in sys.stdlib_module_names or name in ("layerproof", "__main__") else root_of(name)
    return root if root and not any(root.parent.glob("*.dist-info")) else None
