"""Are the Python files that `auto_map` names there? They are read as text, and never run."""

import contextlib
import re
from collections.abc import Iterator

from layerproof.checkpoint.description import CONFIG, Checkpoint
from layerproof.core.findings import NotChecked, Rule, Severity, Violation
from layerproof.io.files import read_json
from layerproof.stages.structure.configs.processor import PREPROCESSOR, PROCESSOR, VIDEO_PREPROCESSOR
from layerproof.stages.structure.context import Findings, StructureContext, graded

OTHER_CONFIGS = ("tokenizer_config.json", PREPROCESSOR, PROCESSOR, VIDEO_PREPROCESSOR)
READ_BYTES = 2**20  # of a Python file

_CLASS = re.compile(r"([\w-]{1,200})\.\w+")  # "org/repo--module.Class" lies in another repo, and does not match
_SIBLING_IMPORT = re.compile(rb"^from \.(\w{1,200}) import", re.MULTILINE)

MISSING_CODE = Rule(
    "missing-code",
    severity="warning",
    summary="A Python file that auto_map names, or that such a file imports, is absent.",
    why="Loading with --trust-remote-code fails. It is an error if the source has the file and transformers has no "
    "class for the family to use instead.",
    hint="Copy the source model's .py files, or remove auto_map if transformers has the family.",
    repair="with --source",
)


def named_code(context: StructureContext) -> Findings:
    checkpoint = context.checkpoint
    needed = dict(_named_files(checkpoint))
    if needed and checkpoint.unfetched_code is None:
        why = "the download does not record them; run it again online"
        yield NotChecked(what="whether the files that auto_map names exist", why=why)
        return
    cases: list[tuple[Violation, Severity]] = []
    for file in (queue := list(needed)):
        if not _has(checkpoint, file):
            is_certain = context.source and _has(context.source, file) and not context.config.resolved
            cases.append((Violation(file, f"is absent, though {needed[file]}"), "error" if is_certain else "warning"))
        for imported in _imported_files(checkpoint, file):
            if imported not in needed:
                needed[imported] = f"{file} imports it"
                queue.append(imported)
    yield from graded(MISSING_CODE, cases)


def _named_files(checkpoint: Checkpoint) -> Iterator[tuple[str, str]]:
    """Each with what names it."""
    tables = {CONFIG: checkpoint.config}
    for name in filter(checkpoint.files.sizes.__contains__, OTHER_CONFIGS):
        with contextlib.suppress(ValueError, OSError):  # the file rules report it
            tables[name] = read_json(checkpoint.files, name)
    for name, table in tables.items():
        auto_map = table.get("auto_map")
        entries = auto_map.items() if isinstance(auto_map, dict) else [("AutoTokenizer", auto_map)]  # its oldest form
        for entry in (entry for auto_class, entry in entries if auto_class.startswith("Auto")):
            for reference in entry if isinstance(entry, list) else [entry]:  # a slow and a fast tokenizer
                if isinstance(reference, str) and (match := _CLASS.fullmatch(reference)):
                    yield f"{match[1]}.py", f"auto_map in {name} names it"


def _imported_files(checkpoint: Checkpoint, file: str) -> list[str]:
    if file not in checkpoint.files.sizes:
        return []
    try:
        text = checkpoint.files.read(file, 0, READ_BYTES)
    except OSError:
        return []
    return [f"{module.decode()}.py" for module in _SIBLING_IMPORT.findall(text)]


def _has(checkpoint: Checkpoint, file: str) -> bool:
    return file in checkpoint.files.sizes or file in (checkpoint.unfetched_code or ())


CHECKS = [named_code]
