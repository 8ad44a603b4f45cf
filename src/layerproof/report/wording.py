"""How names, figures and times are written, in every form of the report."""

import math
import unicodedata
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime

from pydantic import JsonValue

from layerproof.core.records import spelled

# Controls, surrogates, line separators and what is unassigned (XML forbids U+FFFE); and the invisible format
# characters, which can reorder or hide text, but for the two joiners that Persian and emoji are written with.
_HIDDEN = frozenset({"Cc", "Cs", "Cn", "Zl", "Zp", "Cf"})
_JOINERS = "\u200c\u200d"

DIGEST_SHOWN = 7


def visible(text: str, *, keep: str = "") -> str:
    """Untrusted text, with whatever could steer a terminal or spoil a file written as its escape: `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(
        char.encode("unicode_escape").decode()
        if unicodedata.category(char) in _HIDDEN and char not in keep + _JOINERS
        else char
        for char in text
    )


def shortened(text: str, length: int) -> str:
    """Cuts out the middle, since names differ at both ends."""
    if len(text) <= length:
        return text
    head = (length - 1) // 2
    return f"{text[:head]}…{text[head + 1 - length :]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def figure(value: float | None, style: str = "") -> str:
    """In the given format, or else to four digits with no exponent on a large whole number. Empty for None."""
    if value is None:
        return ""
    if isinstance(value, float) and not math.isfinite(value):
        return spelled(value)
    if style:
        return format(value, style)
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def with_error(value: float, error: float | None, style: str = ".3g") -> str:
    """`0.213 ± 0.012`, or `81.2% ± 1.3%`."""
    shown = figure(value, style)
    return shown if error is None else f"{shown} ± {figure(error, style.replace('+', '').replace('3g', '2g'))}"


def duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 2:
        return f"{seconds:.0f} s"
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def moment(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def format_value(value: JsonValue) -> str:
    """Formats a metric or a setting as one line."""
    match value:
        case None:
            return "none"
        case bool():
            return "yes" if value else "no"
        case int() | float():
            return figure(value)
        case list():
            return ("; " if any(isinstance(item, dict) for item in value) else ", ").join(
                map(format_value, value)
            ) or "none"
        case {"engine": str(engine), "gpu": str(gpu), "tp": int(tp), **others}:  # a target, as `--target` spells it
            return f"{engine}:{gpu}:tp{tp}" + ":ep" * bool(others.get("ep"))
        case dict():
            return ", ".join(f"{key} {format_value(item)}" for key, item in value.items()) or "none"
    return value


def flattened(tree: Mapping[str, JsonValue], prefix: str = "") -> Iterator[tuple[str, JsonValue]]:
    """The leaves under their dotted names: `generation.max_new_tokens`."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
