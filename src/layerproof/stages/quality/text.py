"""Reads the text that quality is measured on, and cuts it into windows."""

from pathlib import Path

from layerproof.core.errors import UsageError
from layerproof.settings.sections import QualitySettings

# Our own prose, code, chat and numbers, and then, for long contexts, Isaac Newton's Opticks (fourth edition, 1730),
# which is in the public domain. It was transcribed by Suzanne Lybarger, Steve Harris, Josephine Paolucci and the Online
# Distributed Proofreading Team; its front matter, captions and italics are left out here.
BUILT_IN = (Path(__file__).with_name("sample.txt"), Path(__file__).with_name("opticks.txt"))
GPU_CONTEXT, CPU_CONTEXT = 4096, 1024  # by default
SHORT_CONTEXT = 256  # past the point where predictions settle, and cheap under eager attention
FEWEST_BY_DEFAULT = 1024  # tokens, so that a short context does not widen the errors
MIN_TOKENS = 64  # two runs of tokens, the fewest that give a standard error
MAX_CHARACTERS = 2**24  # tokenising more would take longer than the passes
CHARACTERS_PER_TOKEN = 6  # more than any tokenizer gives on the built-in text


def read_text(settings: QualitySettings) -> str:
    """Of the built-in text, only as much as the settings can use."""
    if (path := settings.text) is None:
        tokens = settings.tokens or max(settings.context or GPU_CONTEXT, FEWEST_BY_DEFAULT)
        return "\n".join(part.read_text(encoding="utf-8") for part in BUILT_IN)[: CHARACTERS_PER_TOKEN * tokens]
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS)
    except (OSError, UnicodeError) as error:
        why = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise UsageError(f"Cannot read quality.text, {path}: {why}.") from None
    if len(text.strip()) < MIN_TOKENS:
        raise UsageError(f"quality.text, {path}, is too short: give at least {MIN_TOKENS} tokens.")
    return text


def cut_windows(ids: list[int], start: list[int], most_tokens: int | None, context: int) -> list[list[int]]:
    """Windows that do not overlap, spread evenly over the text, each begun as the tokenizer would.

    Each predicts `context` tokens, or as many as the text and `most_tokens` allow.
    """
    most_tokens = most_tokens or max(context, FEWEST_BY_DEFAULT)
    length = min(len(ids), min(context, most_tokens) + 1 - len(start))
    count = min(len(ids) // length, most_tokens // (length + len(start) - 1))
    offsets = (index * (len(ids) - length) // max(count - 1, 1) for index in range(count))
    return [start + ids[offset : offset + length] for offset in offsets]
