"""The parts that a section is built from, once, for both HTML and markdown. Every string in them is untrusted."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal
from xml.etree.ElementTree import Element

Tone = Literal["good", "bad", "caution", "muted"]

TONES: dict[str, Tone] = {
    **dict.fromkeys(("pass", "passed", "better", "gone"), "good"),
    **dict.fromkeys(("fail", "failed", "error"), "bad"),
    **dict.fromkeys(("incomplete", "unfinished", "warning", "new", "worse", "crashed", "misuse"), "caution"),
}


@dataclass(frozen=True)
class Name:
    """A tensor, a rule, a path: shown exactly, in code type."""

    text: str
    before: str = ""  # our own punctuation that touches it, as does `after`
    after: str = ""


@dataclass(frozen=True)
class Badge:
    """A verdict, a status, a severity or a kind of change."""

    text: str

    @property
    def tone(self) -> Tone:
        return TONES.get(self.text.lower(), "muted")


@dataclass(frozen=True)
class Figure:
    """A number in a table, which sorts by its value."""

    text: str
    value: float | None


@dataclass(frozen=True)
class Link:
    """To a page of our own. The address never comes from a checkpoint."""

    text: str
    url: str


Inline = str | Name | Badge | Figure | Link


# All that the rules' hints put in backticks, as a test holds. Reading it from the catalogue would slow each report.
_COMMANDS = ("layerproof repair", "layerproof storage", "check", "git lfs pull", "hf download")
_KEYS = ("ignore", "exclude_modules", "targets", "model.layers.N.mlp.experts", ":ep")
_IN_BACKTICKS = re.compile(rf"(?<!\S)(\(?)`({'|'.join(map(re.escape, _COMMANDS + _KEYS))})`([.,;:)]*)(?!\S)")


def hint_spans(hint: str) -> Iterator[Inline]:
    """Our own commands and keys become names. All else may come from a checkpoint, and stays text."""
    end = 0
    for match in _IN_BACKTICKS.finditer(hint):
        yield from (hint[end : match.start()].strip(), Name(match[2], before=match[1], after=match[3]))
        end = match.end()
    yield hint[end:].strip()


class Line:
    """Inline parts, joined by spaces."""

    def __init__(self, *spans: Inline) -> None:
        self.spans = [span for span in spans if span]


class Heading(Line):
    pass


@dataclass(frozen=True)
class Bullets:
    items: Sequence[Line]


@dataclass(frozen=True)
class Verbatim:
    """Generated text or a command, with its line breaks."""

    text: str


@dataclass(frozen=True)
class Table:
    """Give the rows and columns that matter most first: markdown has room for only some."""

    columns: Sequence[str]
    rows: Sequence[Sequence[Inline]]

    def is_numeric(self, column: int) -> bool:
        return any(isinstance(row[column], Figure) for row in self.rows)

    def without_empty_columns(self) -> "Table":
        def shown(span: Inline) -> bool:
            return bool(span if isinstance(span, str) else span.text)

        kept = [index for index in range(len(self.columns)) if any(shown(row[index]) for row in self.rows)]
        return Table([self.columns[index] for index in kept], [[row[index] for index in kept] for row in self.rows])


@dataclass(frozen=True)
class Picture:
    svg: Element
    caption: str


@dataclass(frozen=True)
class Folded:
    """Collapsed until it is clicked."""

    title: str
    blocks: Sequence["Block"]


Block = Line | Bullets | Verbatim | Table | Picture | Folded


@dataclass(frozen=True)
class ReportSection:
    key: str  # ends the artifact's key, and is the anchor in report.html
    title: str
    summary: str  # the artifact's card shows its first thirty characters
    blocks: Sequence[Block]
