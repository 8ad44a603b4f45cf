"""Which of the files in a repo or a folder make up a checkpoint."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from layerproof.checkpoint.description import CONSOLIDATED_INDEX, INDEX, PARAMS, Checkpoint
from layerproof.core.errors import UsageError
from layerproof.io.files import TEMPLATE_FOLDER, LocalFiles, Stamp

WEIGHTS = ".safetensors"
VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model*",
    "*.model",
    "*.spm",
    "*.tiktoken",
    "tekken.json",
    "*vocab*.json",
    "*vocab*.txt",
)
TOKENIZER_FILES = (*VOCABULARIES, "tokenizer*", "merges.txt", "special_tokens_map.json", "added_tokens.json")
TEMPLATES = "chat_template*"
CONFIGS_AND_TOKENIZER = ("*config*.json", "recipe.y*ml", *TOKENIZER_FILES, TEMPLATES)
# These are downloaded and checked. No stage runs a model with them, so they are in no result's key and no shard folder.
NAMED_TEMPLATES = re.compile(rf"{TEMPLATE_FOLDER}/([^/.][^/]*)\.jinja")
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


def companions(names: Collection[str], *, code: bool = False) -> list[str]:
    """What a loader needs besides the weights and their index. Python files count only with `code`."""
    patterns = (*CONFIGS_AND_TOKENIZER, *((PARAMS, CONSOLIDATED_INDEX) if is_consolidated(names) else ()))
    return sorted(
        name
        for name in names
        if "/" not in name and not name.endswith((WEIGHTS, *PICKLES))
        if (code if name.endswith(".py") else any(fnmatchcase(name, pattern) for pattern in patterns))
    )


def vocabulary_files(names: Collection[str]) -> list[str]:
    """A checkpoint with none of these has no tokenizer."""
    return _among(companions(names), VOCABULARIES)


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    return bool(vocabulary_files(checkpoint.files.sizes))


def tokenizer_files(names: Collection[str]) -> list[str]:
    """Without the megabytes that tokenizer.json repeats, which no loader then reads."""
    repeated = ("vocab.json", "merges.txt") if "tokenizer.json" in names else ()
    return [name for name in _among(companions(names), TOKENIZER_FILES) if name not in repeated]


def template_files(names: Collection[str]) -> list[str]:
    return [*_among(companions(names), [TEMPLATES]), *filter(NAMED_TEMPLATES.fullmatch, names)]


def own_stamps(files: LocalFiles) -> dict[str, Stamp]:
    """Of the checkpoint's own files, so that a log or a report may be written beside them."""
    names = files.stamps.keys()
    weights = (name for name in names if name.endswith(WEIGHTS) or name == INDEX)
    return {name: files.stamps[name] for name in (*weights, *companions(names), *template_files(names))}


def _among(names: Iterable[str], patterns: Collection[str]) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def is_consolidated(names: Collection[str]) -> bool:
    """Whether the only weights are in Mistral's own layout."""
    weights = weight_files(names, ())
    has_any = bool(weights) or CONSOLIDATED_INDEX in names
    return has_any and INDEX not in names and all(name.startswith("consolidated") for name in weights)


def weight_files(names: Iterable[str], indexed: Collection[str]) -> list[str]:
    """Those at the top level and those that the index names, but not Mistral's second copy in its own layout."""
    found = [name for name in names if name.endswith(WEIGHTS) and ("/" not in name or name in indexed)]
    return [name for name in found if name in indexed or not name.startswith("consolidated")] or found


def refuse_other_formats(model: str, names: Collection[str]) -> None:
    if any(name.lower().endswith(".gguf") for name in names):
        raise UsageError(
            f"{model} is in GGUF format, and layerproof reads only safetensors. "
            "Give the checkpoint that it was converted from."
        )
    if any(name.lower().endswith(PICKLES) and name != "training_args.bin" for name in names):
        raise UsageError(
            f"{model} holds pickled weights, which can run code when opened, and layerproof reads only safetensors. "
            "Convert it where you trust it: load it with transformers and call save_pretrained()."
        )


def require_weights(model: str, names: Collection[str]) -> None:
    """An index whose files are all gone passes here: that is a damaged checkpoint, not a wrong argument."""
    if INDEX in names or weight_files(names, ()):
        return
    if folders := sorted({name.rpartition("/")[0] for name in names if name.endswith(WEIGHTS)}):
        listed = ", ".join(folders[:5]) + (", ..." if len(folders) > 5 else "")
        raise UsageError(f"{model} has safetensors files only in subfolders ({listed}). Give one of those as a folder.")
    refuse_other_formats(model, names)
    raise UsageError(
        f"{model} holds no safetensors file. Give the folder or repo that has the weights and config.json."
    )
