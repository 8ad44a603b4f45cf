"""What can go wrong around a check. A fault in what is checked is a finding, never an exception."""

import logging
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
    return did_you_mean(word, options) or f"Choose from: {', '.join(options)}."


def did_you_mean(word: str, choices: Iterable[str]) -> str | None:
    nearest = get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else None


def is_for_the_caller(error: BaseException, *, will_retry: bool) -> bool:
    """Misuse ends the run, and a transient fault may be retried. Any other error leaves its work unfinished."""
    return isinstance(error, UsageError) or (will_retry and isinstance(error, TransientError))


def reason_for(error: BaseException) -> str:
    """Why something could not finish, in one line for the report. The traceback goes to the debug log."""
    logging.getLogger(__name__).debug("A stage could not finish.", exc_info=error)
    return str(error) if isinstance(error, CannotRunError) else f"{type(error).__name__}: {error}"
