"""A heat map of layers against projections."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from xml.etree.ElementTree import Element

from layerproof.core.findings import Severity
from layerproof.report.charts.svg import (
    AMBER,
    CHARACTER_WIDTH,
    INK,
    MARGIN,
    VERMILION,
    WIDTH,
    canvas,
    draw,
    tick_step,
    write,
)
from layerproof.report.details import ProjectionRow
from layerproof.report.ranking import Cell, Measure
from layerproof.report.wording import figure, shortened, visible

ROW_HEIGHT = 18
LABEL_LENGTH = 40
MOST_COLUMNS = 128  # beyond this, neighbouring layers share a column
WIDEST_CELL = 90
NUMBERED_CELL = 44  # a cell this wide has room for its figure
SWATCH = 12


@dataclass(frozen=True)
class Paint:
    fill: str
    ink: str = INK
    mark: str = ""  # so that no state rests on colour alone


# ColorBrewer's YlGnBu, from good to bad: it darkens steadily, so it reads with any colour vision and in grey.
RAMP = (
    *(Paint(fill) for fill in ("#edf8b1", "#c7e9b4", "#7fcdbb", "#41b6c4")),
    *(Paint(fill, "#fff") for fill in ("#1d91c0", "#225ea8", "#0c2c84")),
)
STATES = {
    "error": Paint(VERMILION, "#fff", "\N{MULTIPLICATION SIGN}"),
    "warning": Paint(AMBER, mark="!"),
    "NaN": Paint("#000", "#fff", "?"),
    "not measured": Paint("#e4e7eb", mark="·"),
}


@dataclass(frozen=True)
class Scale:
    """A colour scale with fixed steps, so that a colour means the same in every run."""

    title: str
    measure: Measure
    edges: tuple[float, ...]  # between the ramp's colours, ascending

    @property
    def ramp(self) -> Sequence[Paint]:
        return RAMP if self.measure.higher_is_worse else RAMP[::-1]

    def paint(self, value: float | None) -> Paint:
        if value is None:
            return STATES["not measured"]
        return STATES["NaN"] if math.isnan(value) else self.ramp[bisect_right(self.edges, value)]


def heat_map(cells: Mapping[Cell, Sequence[ProjectionRow]], scale: Scale, marked: Mapping[str, Severity]) -> Element:
    """Layers across, kinds of projection down, each cell its worst expert. Faults of the `marked` rules are marked."""
    layers = sorted({layer for layer, _ in cells})
    shared = math.ceil(len(layers) / MOST_COLUMNS)
    columns = [layers[start : start + shared] for start in range(0, len(layers), shared)]
    kinds = sorted({kind for _, kind in cells})
    labels = [shortened(visible(kind), LABEL_LENGTH) for kind in kinds]
    left = 2 * MARGIN + CHARACTER_WIDTH * max(map(len, [*labels, "layer"]))
    width = min((WIDTH - MARGIN - left) / len(columns), WIDEST_CELL)
    top = 48
    bottom = top + ROW_HEIGHT * len(kinds)

    picture = canvas(bottom + 48, scale.title)
    write(picture, scale.title, MARGIN, 16, font_weight="bold")
    write(picture, "layer", left - MARGIN, top - 9, "end", font_style="italic")
    for x in range(0, len(columns), tick_step(len(columns), width * len(columns))):
        write(picture, str(columns[x][0]), left + (x + 0.5) * width, top - 9, "middle")
    for y, (kind, label) in enumerate(zip(kinds, labels, strict=True)):
        write(picture, label, left - MARGIN, top + (y + 0.5) * ROW_HEIGHT, "end")
        for x, column in enumerate(columns):
            if rows := [row for layer in column for row in cells.get((layer, kind), ())]:
                _cell(picture, rows, scale, marked, left + x * width, top + y * ROW_HEIGHT, width)
    _legend(picture, scale, bottom + 12)
    return picture


def _cell(
    picture: Element,
    rows: Sequence[ProjectionRow],
    scale: Scale,
    marked: Mapping[str, Severity],
    x: float,
    y: float,
    width: float,
) -> None:
    state = ""
    for severity in ("error", "warning"):
        if faulty := [row for row in rows if any(marked.get(rule) == severity for rule in row.faults)]:
            state, rows = severity, faulty
            break
    worst = max(rows, key=scale.measure.badness)
    value = scale.measure.of(worst)
    paint = STATES[state] if state else scale.paint(value)
    shown = scale.measure.format(value)
    tooltip = ", ".join([f"{worst.name}: {shown or 'not measured'}", *filter(marked.__contains__, worst.faults)])
    draw(picture, "rect", x=x, y=y, width=width - 1, height=ROW_HEIGHT - 1, fill=paint.fill, tooltip=tooltip)
    text = f"{paint.mark} {shown}".strip()
    if width < max(NUMBERED_CELL, len(text) * CHARACTER_WIDTH):
        text = paint.mark
    if text:
        write(picture, text, x + (width - 1) / 2, y + (ROW_HEIGHT - 1) / 2, "middle", fill=paint.ink)


def _legend(picture: Element, scale: Scale, y: float) -> None:
    step = 40
    stops = [MARGIN + index * step for index in range(len(RAMP) + 1)]
    for paint, (start, end) in zip(scale.ramp, pairwise(stops), strict=True):
        draw(picture, "rect", x=start, y=y, width=end - start, height=SWATCH, fill=paint.fill)
    for edge, stop in zip(scale.edges, stops[1:-1], strict=True):
        write(picture, figure(edge, ".0%" if "%" in scale.measure.style else "g"), stop, y + SWATCH + 9, "middle")
    x = stops[-1] + 30.0
    for name, paint in STATES.items():
        draw(picture, "rect", x=x, y=y, width=SWATCH, height=SWATCH, fill=paint.fill)
        write(picture, paint.mark, x + SWATCH / 2, y + SWATCH / 2, "middle", fill=paint.ink)
        write(picture, name, x + SWATCH + 4, y + SWATCH / 2)
        x += SWATCH + 20 + len(name) * CHARACTER_WIDTH
