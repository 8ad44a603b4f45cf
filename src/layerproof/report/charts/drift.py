"""The chart of each layer's error against the source model."""

import math
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from layerproof.report.charts.svg import AMBER, BLUE, GRID, MARGIN, VERMILION, WIDTH, canvas, draw, tick_step, write
from layerproof.report.details import LayerDrift
from layerproof.report.wording import figure

TITLE = "Relative error of each layer's output against the source model's"
LEFT, RIGHT, TOP, BOTTOM = 62, WIDTH - 2 * MARGIN, 44, 224
WIDEST_BAR = 28


def drift_chart(layers: Sequence[LayerDrift]) -> Element:
    """Each layer's own error as a bar, and the drift that the errors add up to as a line."""
    picture = canvas(BOTTOM + 56, TITLE)
    write(picture, TITLE, MARGIN, 16, font_weight="bold")
    values = [value for layer in layers for value in (layer.own_error, layer.drift) if math.isfinite(value)]
    ticks = _ticks(max(values, default=0.0))

    def y_of(value: float) -> float:
        """What is not finite goes to the top, never out of sight."""
        return BOTTOM - (BOTTOM - TOP) * value / ticks[-1] if math.isfinite(value) else TOP

    for tick in ticks:
        draw(picture, "line", x1=LEFT, x2=RIGHT, y1=y_of(tick), y2=y_of(tick), stroke=GRID)
        write(picture, f"{tick * 100:.3g}%", LEFT - 6, y_of(tick), "end")
    pitch = (RIGHT - LEFT) / len(layers)
    centres = [LEFT + (index + 0.5) * pitch for index in range(len(layers))]
    bar = min(pitch * 0.7, WIDEST_BAR)
    for x, layer in zip(centres, layers, strict=True):
        tooltip = f"layer {layer.layer}: own error {figure(layer.own_error, '.1%')}, drift {figure(layer.drift, '.1%')}"
        y, fill = y_of(layer.own_error), AMBER if math.isfinite(layer.own_error) else VERMILION
        draw(picture, "rect", x=x - bar / 2, y=y, width=bar, height=BOTTOM - y, fill=fill, tooltip=tooltip)
    points = " ".join(f"{x:.1f},{y_of(layer.drift):.1f}" for x, layer in zip(centres, layers, strict=True))
    draw(picture, "polyline", points=points, fill="none", stroke=BLUE, stroke_width=2)
    for x, layer in zip(centres, layers, strict=True):
        draw(picture, "circle", cx=x, cy=y_of(layer.drift), r=2.5, fill=BLUE)
        if not math.isfinite(layer.own_error + layer.drift):
            write(picture, "\N{MULTIPLICATION SIGN}", x, TOP - 9, "middle", fill=VERMILION)
    write(picture, "layer", LEFT - 6, BOTTOM + 14, "end", font_style="italic")
    for index in range(0, len(layers), tick_step(len(layers), RIGHT - LEFT)):
        write(picture, str(layers[index].layer), centres[index], BOTTOM + 14, "middle")
    _legend(picture, BOTTOM + 38, with_non_finite=len(values) < 2 * len(layers))
    return picture


def _ticks(largest: float) -> list[float]:
    """From zero in at most five round steps."""
    largest = min(max(largest, 0.001), 1e300)
    power = 10.0 ** math.floor(math.log10(largest / 5))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * 5 >= largest)
    return [step * index for index in range(math.ceil(largest / step) + 1)]


def _legend(picture: Element, y: float, *, with_non_finite: bool) -> None:
    draw(picture, "rect", x=LEFT, y=y - 6, width=12, height=12, fill=AMBER)
    write(picture, "own error, given the source's input", LEFT + 18, y)
    draw(picture, "line", x1=LEFT + 240, x2=LEFT + 260, y1=y, y2=y, stroke=BLUE, stroke_width=2)
    write(picture, "drift, with all earlier errors", LEFT + 266, y)
    if with_non_finite:
        write(picture, "\N{MULTIPLICATION SIGN} NaN or infinite", LEFT + 460, y, fill=VERMILION)
