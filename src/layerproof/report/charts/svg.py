"""What every chart is drawn with. The SVG is built as a tree of elements, so that no label can become markup."""

import re
from typing import Literal
from xml.etree.ElementTree import Element, SubElement, tostring

from layerproof.report.wording import visible

WIDTH = 690  # of an artifact in the Prefect UI
MARGIN = 10
FONT_SIZE = 11
CHARACTER_WIDTH = 6.2  # a generous mean for sans-serif at that size

INK = "#1f2933"
GRID = "#d9dee3"
# From Okabe and Ito's palette, which people with any kind of colour blindness can tell apart.
BLUE = "#0072b2"
GREEN = "#009e73"
AMBER = "#e69f00"
VERMILION = "#d55e00"


def canvas(height: float, label: str) -> Element:
    """An empty chart with a white background, which stays legible in a dark theme."""
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", role="img", viewBox=f"0 0 {WIDTH} {height:g}")
    _set(svg, width=WIDTH, height=height, aria_label=label, font_family="sans-serif", font_size=FONT_SIZE, fill=INK)
    draw(svg, "rect", width=WIDTH, height=height, rx=4, fill="#fff")
    return svg


def draw(parent: Element, shape: str, *, tooltip: str = "", **attributes: float | str) -> Element:
    element = SubElement(parent, shape)
    _set(element, **attributes)
    if tooltip:
        SubElement(element, "title").text = visible(tooltip)
    return element


def write(
    parent: Element, text: str, x: float, y: float, anchor: Literal["start", "middle", "end"] = "start", **style: str
) -> None:
    """`y` is the middle of the line."""
    element = draw(parent, "text", x=x, y=y + FONT_SIZE * 0.35, text_anchor=anchor, tooltip="", **style)
    element.text = visible(text)


def tick_step(count: int, room: float) -> int:
    """The smallest round step at which the labels of `count` layers fit in `room` pixels."""
    spacing = 4.5 * CHARACTER_WIDTH
    return next((step for step in (1, 2, 5, 10, 20, 50) if step * room / count >= spacing), max(count // 10, 1))


def serialised(svg: Element, *, tooltips: bool = True) -> str:
    markup = tostring(svg, encoding="unicode")
    return markup if tooltips else re.sub("<title>[^<]*</title>", "", markup)


def _set(element: Element, **attributes: float | str) -> None:
    for name, value in attributes.items():
        element.set(name.replace("_", "-"), visible(value) if isinstance(value, str) else f"{round(value, 1):g}")
