"""The chart of a series: KL and the worst SQNR, checkpoint by checkpoint, above a strip of their verdicts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from layerproof.report.charts.svg import (
    AMBER,
    BLUE,
    CHARACTER_WIDTH,
    GREEN,
    GRID,
    MARGIN,
    VERMILION,
    WIDTH,
    canvas,
    draw,
    write,
)
from layerproof.report.document import Tone
from layerproof.report.wording import shortened

TITLE = "Mean KL and worst SQNR of each checkpoint"
LEFT, RIGHT = 62, WIDTH - 2 * MARGIN
PLOT_HEIGHT, PANEL_HEIGHT, STRIP_HEIGHT = 80, 130, 14
LABEL_LENGTH = 14
FILLS: dict[Tone, str] = {"good": GREEN, "bad": VERMILION, "caution": AMBER, "muted": GRID}
MARKS: dict[Tone, str] = {"good": "", "bad": "\N{MULTIPLICATION SIGN}", "caution": "!", "muted": ""}


@dataclass(frozen=True)
class TrendPoint:
    label: str
    tone: Tone  # of its verdict
    mean_kl: float | None
    worst_sqnr_db: float | None


def trend_chart(points: Sequence[TrendPoint]) -> Element:
    """A figure that no run measured gets no panel."""
    panels = {
        "Mean KL, nats": [point.mean_kl for point in points],
        "Worst SQNR, dB": [point.worst_sqnr_db for point in points],
    }
    panels = {title: values for title, values in panels.items() if any(value is not None for value in values)}
    strip = PANEL_HEIGHT * len(panels) + MARGIN
    picture = canvas(strip + STRIP_HEIGHT + 28, TITLE)
    pitch = (RIGHT - LEFT) / len(points)
    centres = [LEFT + (index + 0.5) * pitch for index in range(len(points))]
    for position, (title, values) in enumerate(panels.items()):
        _panel(picture, title, list(zip(centres, values, strict=True)), PANEL_HEIGHT * position + 40)

    write(picture, "verdict", LEFT - 6, strip + STRIP_HEIGHT / 2, "end", font_style="italic")
    for x, point in zip(centres, points, strict=True):
        draw(
            picture,
            "rect",
            x=x - pitch * 0.48,
            y=strip,
            width=pitch * 0.96,
            height=STRIP_HEIGHT,
            fill=FILLS[point.tone],
        )
        if MARKS[point.tone]:
            write(picture, MARKS[point.tone], x, strip + STRIP_HEIGHT / 2, "middle")
    labels = [shortened(point.label, LABEL_LENGTH) for point in points]
    room = (max(map(len, labels)) + 2) * CHARACTER_WIDTH
    for index in range(0, len(points), math.ceil(room / pitch)):
        if centres[index] + room / 2 < WIDTH + MARGIN:
            write(picture, labels[index], centres[index], strip + STRIP_HEIGHT + 13, "middle")
    return picture


def _panel(picture: Element, title: str, values: Sequence[tuple[float, float | None]], top: float) -> None:
    """`values` are pairs of x and a figure. The axis includes zero, so that noise does not look like a trend."""
    write(picture, title, MARGIN, top - 24, font_weight="bold")
    finite = [(x, value) for x, value in values if value is not None and math.isfinite(value)]
    low = min([0.0, *(value for _, value in finite)])
    high = max([0.0, *(value for _, value in finite)])
    span = high - low or 1.0

    def y_of(value: float) -> float:
        return top + PLOT_HEIGHT * (1 - (value - low) / span)

    for tick in (low, low + span / 2, low + span):
        draw(picture, "line", x1=LEFT, x2=RIGHT, y1=y_of(tick), y2=y_of(tick), stroke=GRID)
        write(picture, f"{tick:.3g}", LEFT - 6, y_of(tick), "end")
    line = " ".join(f"{x:.1f},{y_of(value):.1f}" for x, value in finite)
    draw(picture, "polyline", points=line, fill="none", stroke=BLUE, stroke_width=2)
    for x, value in finite:
        draw(picture, "circle", cx=x, cy=y_of(value), r=3, fill=BLUE)
    for x, other in values:
        if other is not None and not math.isfinite(other):  # above the plot, never out of sight
            write(picture, "NaN" if math.isnan(other) else "∞" if other > 0 else "-∞", x, top - 9, "middle")
