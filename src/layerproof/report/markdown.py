"""The report as markdown pages, which the flows publish as Prefect artifacts."""

import base64
import html
import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote

from layerproof.report.charts.svg import serialised
from layerproof.report.document import (
    Badge,
    Block,
    Bullets,
    Figure,
    Folded,
    Heading,
    Inline,
    Line,
    Link,
    Name,
    Picture,
    Table,
    Tone,
    Verbatim,
)
from layerproof.report.headline import model_key
from layerproof.report.record import Report
from layerproof.report.sections import sections
from layerproof.report.wording import visible

TABLE_ROWS = 25
FOLDED_TABLE_ROWS = 150
TABLE_COLUMNS = 5  # more would run under the panel beside the artifact

# Prefect strips styles, so these are the only colour that text can have. Each also has a shape of its own.
_MARKS: dict[Tone, str] = {"good": "✅\xa0", "bad": "❌\xa0", "caution": "⚠️\xa0", "muted": ""}

# An underscore inside a word starts no emphasis, and is left alone so that names can be searched for.
_SYNTAX = re.compile(r"[\\`*\[\]<>|&~#$]|(?<![^\W_])_|_(?![^\W_])")
_LIST_MARK = re.compile(r"^(\d*)([-+.)])(?=\s|-|$)")
# Some renderers link these however they are escaped. None does so inside code. A mention also notifies someone.
_ADDRESS = re.compile(r"://|www\.|@[\w-]*\.|mailto:|xmpp:|(?<!\w)@\w", re.IGNORECASE)


@dataclass(frozen=True)
class Page:
    key: str  # the same in every run on a model, so that Prefect shows its history
    description: str
    markdown: str


def pages(report: Report) -> list[Page]:
    """The summary, then a page for each other section that this run has something to show in."""
    key = model_key(report.model.id)
    return [
        Page(f"{key}-{section.key}", escape(section.summary), to_markdown(section.blocks))
        for section in sections(report)
    ]


def to_markdown(blocks: Sequence[Block], table_rows: int = TABLE_ROWS) -> str:
    return _blocks(blocks, table_rows) + "\n"


def _blocks(blocks: Sequence[Block], table_rows: int = TABLE_ROWS) -> str:
    return "\n\n".join(_block(block, table_rows) for block in blocks)


def _block(block: Block, table_rows: int) -> str:
    match block:
        case Heading():
            return f"### {_line(block)}"
        case Line():
            return _line(block)
        case Bullets(items):
            return "\n".join(f"- {_line(item)}" for item in items)
        case Verbatim(text):
            fence = _fence(text, shortest=3)
            return "\n".join([f"{fence}text", visible(text, keep="\n\t"), fence])
        case Table():
            return _table(block, table_rows)
        case Picture(svg, caption):
            # Prefect strips inline SVG but shows it as an image, where tooltips would be dead weight.
            data = base64.b64encode(serialised(svg, tooltips=False).encode()).decode()
            return f"![chart](data:image/svg+xml;base64,{data})\n\n{escape(caption)}"
        case Folded(title, blocks):
            inside = _blocks(blocks, FOLDED_TABLE_ROWS)
            return f"<details><summary>{html.escape(visible(title))}</summary>\n\n{inside}\n\n</details>"


def _table(table: Table, most_rows: int) -> str:
    def row(cells: Sequence[Inline]) -> str:
        return f"| {' | '.join(_span(cell, in_table=True) for cell in cells[:TABLE_COLUMNS])} |"

    rule = "|".join(
        "--:" if table.is_numeric(column) else ":--" for column in range(len(table.columns))[:TABLE_COLUMNS]
    )
    lines = [row(table.columns), f"|{rule}|", *map(row, table.rows[:most_rows])]
    if len(table.rows) > most_rows or len(table.columns) > TABLE_COLUMNS:
        lines += ["", "report.html has more of this table."]
    return "\n".join(lines)


def _line(line: Line) -> str:
    return " ".join(map(_span, line.spans))


def _span(span: Inline, *, in_table: bool = False) -> str:
    match span:
        case Name(text, before, after):
            return before + _code(visible(text), in_table) + after
        case Badge(text):
            return f"{_MARKS[span.tone]}**{escape(text)}**"
        case Figure(text):
            return escape(text).replace(" ", "\xa0")
        case Link(text, url):
            return f"[{escape(text)}]({quote(url, safe=':/%[]')})"
    return escape(span, in_table)


def escape(text: str, in_table: bool = False) -> str:
    """Untrusted prose as one line of markdown that shows just that prose."""
    words = map(visible, text.split())
    escaped = (_code(word, in_table) if _ADDRESS.search(word) else _SYNTAX.sub(r"\\\g<0>", word) for word in words)
    return _LIST_MARK.sub(r"\1\\\2", " ".join(escaped))


def _code(text: str, in_table: bool) -> str:
    if not text:
        return ""
    if in_table:  # A bar ends a cell even inside code, unless an odd number of backslashes comes before it.
        text = re.sub(r"(\\+)(\|?)|\|", lambda m: m[0] if m[2] == "" else (m[1] or "") * 2 + "\\|", text)
    fence = _fence(text, shortest=1)
    padding = " " if "`" in text or text.endswith("\\") else ""
    return f"{fence}{padding}{text}{padding}{fence}"


def _fence(text: str, *, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])
