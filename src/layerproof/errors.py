"""What can go wrong around a check. A fault in what is checked is a finding, never an exception."""

from collections.abc import Iterable
from difflib import get_close_matches


class LayerproofError(Exception):
    """Its message names the cause and the next step, and is shown without a traceback."""


class UsageError(LayerproofError):
    """The request is wrong: a bad flag, a bad config, no such model. Exit code 2."""


class CannotRunError(LayerproofError):
    """A stage applies but cannot finish here. The run is incomplete: exit code 3."""


class TransientError(CannotRunError):
    """A fault of the infrastructure that another try may not meet. Only these are retried."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """The sentence that follows a refused word: the nearest valid one, or else all of them."""
    options = sorted(choices)
    if nearest := get_close_matches(word.lower(), options, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(options)}."
