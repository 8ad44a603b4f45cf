"""A config's list of layer names, and the ways in which quantisers and engines match against it."""

import fnmatch
import math
import re
import time
from collections.abc import Iterable, Sequence
from functools import cached_property

import regex

# Real patterns take microseconds a name, and a model has a few thousand names that differ in more than the expert.
PATTERN_SECONDS = 5.0  # for all the matching of one list
MAX_PATTERN_LENGTH = 100_000  # an alternation of every layer of a large model is under 10,000
MAX_DEPTH = 16
MAX_REPEATS = 100_000  # counted repeats are unrolled when compiled, which has no time limit


class BadPatternError(ValueError):
    """The message is a sentence about one entry."""


class NameList:
    """Each method is given the spellings of one layer's name, and says whether any is on the list."""

    def __init__(self, entries: Iterable[str]) -> None:
        self.entries = frozenset(entries)
        self._globs = [entry for entry in self.entries if not entry.startswith("re:") and set(entry) & set("*?[")]
        self._any_glob = re.compile("|".join(map(fnmatch.translate, self._globs)) or "(?!)")
        self._patterns = {entry: _compiled(entry) for entry in sorted(self.entries) if entry.startswith("re:")}
        self._seconds_left = PATTERN_SECONDS
        self._has_substring: dict[str, bool] = {}

    def has(self, names: Sequence[str]) -> bool:
        """Exact names."""
        return not self.entries.isdisjoint(names)

    def names_a_child(self, names: Sequence[str]) -> bool:
        """Any entry that begins with a name and a dot, or that has the first name after some prefix."""
        return not self._parents.isdisjoint(names) or f".{names[0]}" in self._joined

    @cached_property
    def leaves(self) -> frozenset[str]:
        """The last dotted part of each entry."""
        return frozenset(entry.rpartition(".")[2] for entry in self.entries)

    @cached_property
    def _joined(self) -> str:
        return "\n".join(self.entries)

    @cached_property
    def _parents(self) -> frozenset[str]:
        return frozenset(parent for entry in self.entries for parent in parents_of(entry))

    def matches_glob(self, names: Sequence[str]) -> bool:
        """Exact names and globs."""
        return any(name in self.entries or self._any_glob.match(name) for name in names)

    def matches_parent(self, names: Sequence[str]) -> bool:
        """Exact names and globs, for the layer or for any module that holds it."""
        return self.matches_glob([name[: dot.start()] for name in names for dot in re.finditer(r"\.|$", name)])

    def matches_substring(self, names: Sequence[str]) -> bool:
        """Any entry that is a plain substring of a name."""
        lines = "\n".join(names)
        if lines not in self._has_substring:  # all of a layer's experts ask the same
            self._has_substring[lines] = any(entry in lines for entry in self.entries)
        return self._has_substring[lines]

    def matches_regex(self, names: Sequence[str]) -> bool:
        """Exact names, and `re:` patterns anchored at the start. No globs."""
        return self.has(names) or any(self._matches(entry, name) for entry in self._patterns for name in names)

    def _matches(self, entry: str, name: str) -> bool:
        started = time.thread_time()
        try:
            if self._seconds_left <= 0:
                raise TimeoutError
            return self._patterns[entry].match(name, timeout=self._seconds_left) is not None
        except TimeoutError:
            raise BadPatternError(f"{entry!a:.200} takes over {PATTERN_SECONDS:g} s to match.") from None
        finally:
            self._seconds_left -= time.thread_time() - started


def parents_of(name: str) -> list[str]:
    """The names of the modules that hold it, as deep as any model nests them."""
    parts = name.split(".", MAX_DEPTH)
    return [".".join(parts[:end]) for end in range(1, len(parts))]


def _compiled(entry: str) -> regex.Pattern[str]:
    pattern = entry.removeprefix("re:")
    repeats = (max(1.0, float(count)) for count in re.findall(r"\{\s*(\d+)", pattern))
    if len(pattern) > MAX_PATTERN_LENGTH or math.prod(repeats) > MAX_REPEATS:
        limits = f"{MAX_PATTERN_LENGTH:,} characters or {MAX_REPEATS:,} counted repeats"
        raise BadPatternError(f"{entry!a:.200} is over the limit of {limits}.")
    try:
        re.compile(pattern)  # the loaders use `re`, which accepts less than `regex` but cannot be timed out
        return regex.compile(pattern)
    except (re.error, regex.error, RecursionError, OverflowError) as error:
        raise BadPatternError(f"{entry!a:.200} is not a regular expression: {error}.") from None
