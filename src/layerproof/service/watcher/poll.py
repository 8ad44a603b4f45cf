"""Polls one entry of the watch list: which of its checkpoints are new, and which of those are ready."""

import logging
import time
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from layerproof.core.errors import LayerproofError, TransientError
from layerproof.report.wording import counted
from layerproof.service.watcher.candidates import Candidate, candidates, step_order
from layerproof.service.watcher.quota import DeferredError, OrgReader, RefusedError
from layerproof.service.watcher.snapshot import Snapshot, take_snapshot
from layerproof.service.watcher.state import SeenCheckpoint, WatchState, editing_state
from layerproof.settings.watch import WatchedEntry, WatchedOrg, WatchList

log = logging.getLogger(__name__)

PollStatus = Literal["started", "waiting", "unchanged", "failed"]

SAVE_SECONDS = 30  # the state is one file, so it is written for many checkpoints at once


@dataclass(frozen=True)
class PollResult:
    """What a poll found or did for one checkpoint."""

    status: PollStatus
    name: str
    detail: str = ""
    settles_in: float = 0  # seconds, if time is all that it waits for


@dataclass(frozen=True)
class Ready:
    candidate: Candidate
    snapshot: Snapshot
    earlier_attempts: int = 0


@dataclass(frozen=True)
class Observation:
    """One checkpoint as it is now. With neither a snapshot nor an error, it is as the state has it."""

    candidate: Candidate
    stamp: str = ""
    snapshot: Snapshot | None = None
    error: LayerproofError | OSError | None = None


def poll(
    entry: WatchedEntry,
    watch_list: WatchList,
    now: datetime,
    repo: str | None = None,
    retry: Container[str | None] = (),
) -> list[PollResult | Ready]:
    """In the order of their steps. A checkpoint whose run is in `retry` is ready again.

    With `repo`, only that one is polled, because the hub has said that it is new.
    """
    with editing_state() as state:
        if state.was_lost:  # what was there at the start can no longer be told from what is new
            state.entries, state.was_lost = list(map(str, watch_list.watched)), False
        is_first_poll = repo is None and str(entry) not in state.entries
    found = sorted(candidates(entry, watch_list, repo), key=lambda candidate: step_order(candidate.key))
    skip, known = entry.skip_existing and is_first_poll, state.checkpoints
    results: list[PollResult | Ready] = []
    due = (candidate for candidate in found if not _is_unchanged(known.get(candidate.key), candidate.commit, retry))
    org = OrgReader(due, state, watch_list, now) if isinstance(entry, WatchedOrg) else None
    for batch in _batches(_observe(candidate, known.get(candidate.key), retry, org) for candidate in found):
        with editing_state() as state:
            state.last_read |= dict.fromkeys(org.read if org else (), now)
            for observation in batch:
                _record(state, observation, str(entry), now, skip=skip)
        results += [_judge(each, state.checkpoints.get(each.candidate.key), watch_list, now, retry) for each in batch]
    with editing_state() as state:
        if is_first_poll:
            state.entries.append(str(entry))
        if repo is None:
            _record_waits(state, str(entry), results)
    if skip and found:
        log.warning("%s: this is its first poll, so skip_existing skips %s.", entry, counted(len(found), "checkpoint"))
    return results


def record_runs(runs: Sequence[tuple[Ready, str]]) -> None:
    """Called after the runs are made. A watcher that dies in between asks again, and the server gives the same runs."""
    with editing_state() as state:
        for ready, run in runs:
            seen = state.checkpoints.get(ready.candidate.key)
            if seen and seen.fingerprint == ready.snapshot.fingerprint and seen.run != run:
                seen.retries += seen.run is not None
                seen.run, seen.waits_for = run, ""


def _is_unchanged(known: SeenCheckpoint | None, stamp: str, retry: Container[str | None]) -> bool:
    return bool(known and known.is_done and known.run not in retry and stamp and stamp == known.stamp)


def _observe(
    candidate: Candidate, known: SeenCheckpoint | None, retry: Container[str | None], org: OrgReader | None
) -> Observation:
    try:
        stamp = candidate.stamp()
        if _is_unchanged(known, stamp, retry):
            return Observation(candidate)
        snapshot = org.snapshot(candidate) if org else take_snapshot(candidate.location)
    except (LayerproofError, OSError) as error:
        return Observation(candidate, error=error)
    return Observation(candidate, snapshot.listing.revision or stamp, snapshot)


def _batches(observations: Iterable[Observation]) -> Iterator[list[Observation]]:
    """By time, so that a long poll that is cut short keeps most of its work."""
    batch, started = [], time.monotonic()
    for observation in observations:
        batch.append(observation)
        if time.monotonic() - started > SAVE_SECONDS:
            yield batch
            batch, started = [], time.monotonic()
    yield batch


def _record(state: WatchState, observation: Observation, entry: str, now: datetime, *, skip: bool) -> None:
    candidate, snapshot = observation.candidate, observation.snapshot
    seen = state.checkpoints.get(candidate.key)
    if snapshot is not None:
        if seen is None:
            seen = SeenCheckpoint(fingerprint=snapshot.fingerprint, since=now, skipped=skip)
        elif seen.fingerprint != snapshot.fingerprint or seen.templates not in (None, snapshot.templates):
            seen = seen.replaced_by(snapshot.fingerprint, now)
        seen.stamp, seen.templates = observation.stamp, snapshot.templates
    elif seen is None and skip and isinstance(observation.error, TransientError):  # it is there, though unread
        seen = SeenCheckpoint(fingerprint="", stamp=candidate.commit, since=now, skipped=True)
    elif seen and not (seen.fingerprint or seen.stamp) and isinstance(observation.error, RefusedError):
        del state.checkpoints[candidate.key]  # it was not there after all, so it is new when it comes
        return
    if seen is not None:
        seen.entry = entry
        state.checkpoints[candidate.key] = seen


def _judge(
    observation: Observation,
    seen: SeenCheckpoint | None,
    watch_list: WatchList,
    now: datetime,
    retry: Container[str | None],
) -> PollResult | Ready:
    name, snapshot = observation.candidate.key, observation.snapshot
    if observation.error is not None:
        return _unread(name, observation.error)
    if snapshot is None or seen is None or (seen.is_done and seen.run not in retry):
        return PollResult("unchanged", name)
    if not snapshot.has_weights:
        return PollResult("waiting", name, "it holds no safetensors weights")
    quiet = max(0.0, (now - seen.since).total_seconds())
    if quiet < watch_list.settle_seconds:
        left = watch_list.settle_seconds - quiet
        return PollResult("waiting", name, f"it must stay unchanged for {left:.0f} s more", settles_in=left)
    try:
        # One that stays broken is validated in the end, so that it fails in plain sight.
        why = snapshot.why_incomplete() if quiet < watch_list.patience_seconds else None
    except (LayerproofError, OSError) as error:
        return _unread(name, error)
    if why:
        return PollResult("waiting", name, why)
    return Ready(observation.candidate, snapshot, earlier_attempts=seen.retries + 1 if seen.run else 0)


def _unread(name: str, error: Exception) -> PollResult:
    if isinstance(error, FileNotFoundError):
        return PollResult("waiting", name, f"{error.filename or 'one of its files'} is gone, or is being moved")
    return PollResult("waiting" if isinstance(error, DeferredError | RefusedError) else "failed", name, str(error))


def _record_waits(state: WatchState, entry: str, results: Sequence[PollResult | Ready]) -> None:
    """For the series. A checkpoint that was deleted before its run is no longer waited for."""
    waits = {result.name: result.detail for result in results if isinstance(result, PollResult)}
    waits |= {result.candidate.key: "its run has yet to be made" for result in results if isinstance(result, Ready)}
    for name, seen in state.checkpoints.items():
        if seen.entry == entry and not seen.is_done:
            seen.waits_for = waits.get(name, "")
