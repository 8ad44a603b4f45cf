"""What the watcher has seen, kept across restarts. Every later version must still open format 1."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock
from pydantic import AwareDatetime, BaseModel

from layerproof.core.errors import CannotRunError
from layerproof.store.home import area, write_atomically

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
EARLIER_RUNS_KEPT = 500  # of one checkpoint


class SeenCheckpoint(BaseModel):
    fingerprint: str  # of the weights and configs; empty if it was to be skipped and could not be read
    templates: str | None = None  # as a Snapshot has it; None until it is next read, in a state that lacks the key
    stamp: str = ""  # cheap to read, and the same for as long as nothing at all has changed
    since: AwareDatetime  # when this fingerprint was first seen
    run: str | None = None  # the id of the flow run that it got
    skipped: bool = False  # it was there before an entry with `skip_existing`
    entry: str = ""  # of the watch list, which it was last seen under
    retries: int = 0  # runs after its first
    waits_for: str = ""  # why it has no run yet
    earlier_runs: dict[str, AwareDatetime] = {}  # of its earlier fingerprints, with when each was first seen

    @property
    def is_done(self) -> bool:
        return self.run is not None or self.skipped

    def replaced_by(self, fingerprint: str, now: datetime) -> "SeenCheckpoint":
        runs = self.earlier_runs | ({self.run: self.since} if self.run else {})
        return SeenCheckpoint(
            fingerprint=fingerprint,
            since=now,
            skipped=not (self.fingerprint or self.stamp),  # this is the first reading of one that was there before
            earlier_runs=dict(list(runs.items())[-EARLIER_RUNS_KEPT:]),
        )


class WatchState(BaseModel):
    format_version: int = FORMAT_VERSION
    entries: list[str] = []  # those of the watch list that have been listed at least once
    checkpoints: dict[str, SeenCheckpoint] = {}  # by absolute path, or by repo@branch
    last_read: dict[str, AwareDatetime] = {}  # of the repos of organisations, which take turns
    was_lost: bool = False  # it was damaged, and no poll has come since


def state_file() -> Path:
    return area("watch") / "state.json"


@contextmanager
def editing_state() -> Iterator[WatchState]:
    """Watch runs overlap, so keep the block short: it holds a lock. It reads and writes every checkpoint."""
    path = state_file()
    with FileLock(path.with_suffix(".lock")):
        state = read_state(path)
        yield state
        content = state.model_dump_json(indent=2).encode()
        for file in (path, _backup_of(path)):
            if not file.exists() or file.read_bytes() != content:
                write_atomically(file, content)


def current_state() -> WatchState:
    with editing_state() as state:
        return state


def read_state(path: Path) -> WatchState:
    """From its backup if need be: only the state knows what `skip_existing` skipped, and so what is new."""
    was_lost = False
    for file in (path, _backup_of(path)):
        try:
            return _parse(file)
        except FileNotFoundError:
            continue
        except (ValueError, LookupError, TypeError):
            kept = file.rename(file.with_name(f"damaged-{datetime.now(UTC):%Y%m%dT%H%M%S}-{file.name}"))
            log.warning("The watcher's state was unreadable. It is kept as %s.", kept)
            was_lost = True
    if was_lost:  # Starting afresh repeats no run: the server remembers each one's idempotency key.
        log.warning("It has no backup. Every checkpoint without a run gets one, even under skip_existing.")
    return WatchState(was_lost=was_lost)


def _parse(file: Path) -> WatchState:
    data = json.loads(file.read_bytes())
    if data["format_version"] > FORMAT_VERSION:
        raise CannotRunError(
            f"{file} has format {data['format_version']}, and this layerproof reads up to {FORMAT_VERSION}. "
            "Upgrade it, or give it another LAYERPROOF_HOME."
        )
    return WatchState.model_validate(data)


def _backup_of(path: Path) -> Path:
    return path.with_suffix(".backup")
