"""`layerproof explain`: what a rule means and how to mend what it finds."""

import textwrap
from typing import Annotated

from cyclopts import Parameter
from rich.text import Text

from layerproof.cli.output import print_lines, text_width
from layerproof.core.catalogue import catalogue
from layerproof.core.errors import UsageError, suggest
from layerproof.core.findings import Rule

# Of docs/rules.md.
INTRODUCTION = """\
# Rules

Every finding names one of these rules. `layerproof explain RULE` prints the same text. The severity is the usual one;
where a target or the circumstances change it, the rule says so. To ignore a rule or grade it differently, name it in
your config:

```yaml
rules:
  missing-mtp: ignore
  sensitive-layer-quantised: error
```

This page is generated from the source by `layerproof explain --markdown > docs/rules.md`.
"""


def explain(
    rule: Annotated[str | None, Parameter(help="A rule's name, as a finding gives it.")] = None,
    *,
    markdown: Annotated[bool, Parameter(help="Print every rule in full, as Markdown.")] = False,
) -> int:
    """Say what a rule means and how to mend what it finds, or list the rules."""
    if markdown and rule is not None:
        raise UsageError("--markdown prints every rule. Leave out either it or the rule's name.")
    if markdown:
        lines = [Text(line) for line in _markdown().splitlines()]
    elif rule is None:
        lines = [line for _, each in sorted(catalogue().items()) for line in _brief(each, text_width())]
    else:
        lines = _in_full(_find(rule), text_width())
    print_lines(lines)
    return 0


def _find(typed: str) -> Rule:
    name = typed.strip().lower().replace("_", "-")
    if name not in catalogue():
        alike = [rule for rule in catalogue() if name in rule]
        raise UsageError(f"There is no rule '{typed}'. {suggest(name, alike or catalogue())}")
    return catalogue()[name]


def _brief(rule: Rule, width: int) -> list[Text]:
    return [Text.assemble((rule.name, "bold"), f"  {rule.severity}  ({rule.blame})"), _paragraph(rule.summary, width)]


def _in_full(rule: Rule, width: int) -> list[Text]:
    lines = _brief(rule, width)
    regrade = f"Put `rules: {{{rule.name}: ignore}}` in your config; or error, warning or info in place of ignore."
    for heading, text in (
        ("Why it matters", rule.why),
        ("How to mend it", _mending(rule)),
        ("To overrule it", regrade),
    ):
        lines += [Text(), Text(heading, "bold"), _paragraph(text, width)]
    return lines


def _mending(rule: Rule) -> str:
    return f"{rule.hint} {rule.repair_hint}".rstrip()


def _paragraph(text: str, width: int) -> Text:
    return Text(textwrap.fill(text, width, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False))


def _markdown() -> str:
    rules = sorted(catalogue().values(), key=lambda rule: rule.name)
    rows = [f"| [`{rule.name}`](#{rule.name}) | {rule.severity} | {_escaped(rule.summary)} |" for rule in rules]
    table = "\n".join(["| rule | severity | what is wrong |", "|---|---|---|", *rows, ""])
    return "\n".join([INTRODUCTION, table, *map(_markdown_section, rules)])


def _markdown_section(rule: Rule) -> str:
    return (
        f"## {rule.name}\n\n{_escaped(rule.summary)} Severity: {rule.severity}. Blames: {rule.blame}.\n\n"
        f"**Why it matters.** {_escaped(rule.why)}\n\n**How to mend it.** {_escaped(_mending(rule))}\n"
    )


def _escaped(text: str) -> str:
    return text.replace("|", r"\|")
