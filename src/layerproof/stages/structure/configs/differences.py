"""The finding for a config whose values are not the source's."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from layerproof.core.findings import Finding, Rule, Severity
from layerproof.models.config_keys import mean_the_same

CONFIG_DIFFERS = Rule(
    "config-differs",
    summary="A config differs from the source's in a value that the model computes with.",
    why="Every tensor can be right and the outputs wrong. What may be meant is only a warning: another rotary scaling "
    "factor, context length or sampling default, and a key whose use is not known.",
    hint="Restore the source's value. If the change is meant, give a source that has it too.",
    repair="with --source, if it is an error",
)

NAMED_DIFFERENCES = 8
SHOWN_CHARACTERS = 80
LAYER_COUNT = "the number of layers"


class ConfigDifference(NamedTuple):
    what: str
    ours: object  # None if it is absent
    theirs: object
    severity: Severity = "error"
    keys: str = ""  # under which to look, if `what` is no key

    def __str__(self) -> str:
        if isinstance(self.ours, list) and isinstance(self.theirs, list):
            for place, (one, other) in enumerate(zip(self.ours, self.theirs, strict=False)):
                if not mean_the_same(one, other):
                    return str(ConfigDifference(f"{self.what}[{place}]", one, other))
            return f"{_shown(self.what)} has {len(self.ours):,} entries where the source's has {len(self.theirs):,}"
        where = f" (under {self.keys})" if self.keys else ""
        return f"{_shown(self.what)} is {_shown(self.ours)} where the source's is {_shown(self.theirs)}{where}"


def value_due(what: str, value: object) -> str:
    """The subject of a finding that this value in the config would mend."""
    return f"{what}={value}"


def differences_in(file: str, differences: Iterable[ConfigDifference]) -> Iterator[Finding]:
    """One finding for the errors, and one for the warnings."""
    by_severity: dict[Severity, dict[str, ConfigDifference]] = {}
    for difference in differences:
        by_severity.setdefault(difference.severity, {})[str(difference)] = difference
    for severity, parts in by_severity.items():
        more = f"; and {len(parts) - NAMED_DIFFERENCES:,} more differ" if len(parts) > NAMED_DIFFERENCES else ""
        message = f"In {file}, {'; '.join(list(parts)[:NAMED_DIFFERENCES])}{more}."
        subjects = (value_due(each.what, each.theirs) for each in parts.values())
        yield CONFIG_DIFFERS.at(message, [file], count=len(parts), severity=severity, subjects=subjects)


def _shown(value: object) -> str:
    text = "absent" if value is None else str(value).removesuffix(".0" if isinstance(value, float) else "")
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:SHOWN_CHARACTERS]}..."
