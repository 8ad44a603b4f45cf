"""Removes an earlier report from `--out` before the arguments are parsed, so that no mistake can leave its PASS."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise

from layerproof.cli.selftest import REPORT as SELFTEST_REPORT
from layerproof.core.errors import UsageError
from layerproof.core.paths import expanded
from layerproof.report.files import remove_report
from layerproof.settings.loading import read_yaml

WRITE_NO_REPORT = ("explain", "diff", "up", "deploy", "webhook", "storage")  # any other word may be a misspelt `check`


def remove_earlier_report(arguments: Sequence[str]) -> None:
    if {"-h", "--help", "--version"}.intersection(arguments) or (out := _out(arguments)) is None:
        return
    if arguments[0] in WRITE_NO_REPORT:
        return
    with suppress(OSError, ValueError):  # the command will refuse this folder in its own words
        if arguments[0] == "selftest":
            (expanded(out) / SELFTEST_REPORT).unlink()
        else:
            remove_report(expanded(out))


def _out(arguments: Sequence[str]) -> str | None:
    """From a flag, or else from a config file, whatever else is wrong with either."""
    by_set = [value.removeprefix("out=") for value in _values(arguments, "--set") if value.startswith("out=")]
    if given := [*by_set, *_values(arguments, "--out")]:
        return given[-1]
    for config in _values(arguments, "--config"):
        with suppress(UsageError):
            if isinstance(out := read_yaml(expanded(config)).get("out"), str):
                return out
    return None


def _values(arguments: Sequence[str], flag: str) -> Iterator[str]:
    for before, argument in pairwise(["", *arguments]):
        if before == flag:
            yield argument
        elif argument.startswith(f"{flag}="):
            yield argument.removeprefix(f"{flag}=")
