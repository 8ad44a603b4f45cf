"""report.html: every section in one file that needs nothing else."""

import base64
import functools
import hashlib
import math
from importlib import resources

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from layerproof.report.charts.svg import serialised
from layerproof.report.headline import headline
from layerproof.report.record import Report
from layerproof.report.sections import sections
from layerproof.report.wording import visible

TABLE_ROWS = 500


def to_html(report: Report) -> str:
    script = (resources.files(__package__) / "templates" / "sort.js.jinja").read_text(encoding="utf-8")
    return (
        _templates()
        .get_template("report.html.jinja")
        .render(
            headline=headline(report),
            sections=sections(report),
            table_rows=TABLE_ROWS,
            script=Markup(script),
            # The page's content security policy lets this script run and no other.
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
    )


@functools.cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        kind=lambda part: type(part).__name__,
        visible=visible,
        svg=lambda element: Markup(serialised(element)),
        sortable=lambda value: "" if value is None else repr(value).replace(repr(math.inf), "Infinity"),
    )
    return templates
