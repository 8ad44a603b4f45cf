"""Keeps the series and the board on the server."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from filelock import FileLock
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter
from prefect.client.schemas.objects import FlowRun
from prefect.settings import get_current_settings

from layerproof.report.markdown import Page
from layerproof.report.series import (
    BOARD_KEY,
    QUEUED,
    RUNNING,
    SERIES_ROWS,
    WAITING,
    Series,
    SeriesRow,
    board_page,
    series_page,
)
from layerproof.report.wording import DIGEST_SHOWN
from layerproof.service.attempts import attempt_number, last_attempts
from layerproof.service.client import run_url
from layerproof.service.verdicts import labelled_figures, stated_verdict
from layerproof.service.watcher.candidates import step_order
from layerproof.service.watcher.state import SeenCheckpoint, current_state, state_file
from layerproof.settings.watch import WatchedEntry, WatchedFolder, WatchList

STEP_NUMBER = re.compile(r"\d+(?=/|$)(?!.*\d(/|$))")  # the last number that ends a folder's name


class Member(NamedTuple):
    """One version of a checkpoint, with its run or what it waits for."""

    name: str
    since: datetime
    run: str | None
    waits_for: str = ""


def publish_series(client: SyncPrefectClient, watch_list: WatchList) -> None:
    """One artifact for each entry and one for the board, each changed in place."""
    with FileLock(state_file().with_name("series.lock")):  # or overlapping watch runs would each make their own
        by_entry: dict[str, dict[str, SeenCheckpoint]] = defaultdict(dict)
        for name, seen in current_state().checkpoints.items():
            by_entry[seen.entry][name] = seen
        watched = [_series(client, entry, by_entry[str(entry)]) for entry in watch_list.watched]
        if watched or client.read_artifacts(artifact_filter=_with_key(BOARD_KEY)):
            _publish(client, board_page([(series, _publish(client, series_page(series))) for series in watched]))


def _series(client: SyncPrefectClient, entry: WatchedEntry, checkpoints: Mapping[str, SeenCheckpoint]) -> Series:
    members: list[Member] = []
    for name, seen in checkpoints.items():
        members += [Member(name, since, run) for run, since in seen.earlier_runs.items() if run != seen.run]
        if seen.run or seen.waits_for:
            members.append(Member(name, seen.since, seen.run, seen.waits_for))
    recent = sorted(members, key=lambda member: (member.since, step_order(member.name)))[-SERIES_ROWS:]
    recent.sort(key=lambda member: step_order(member.name))
    runs = last_attempts(client, [member.run for member in recent if member.run])
    rows = [_row(entry, member, runs.get(member.run or "")) for member in recent]
    return Series(str(entry), rows, len(members) - len(recent), sum(seen.skipped for seen in checkpoints.values()))


def _row(entry: WatchedEntry, member: Member, run: FlowRun | None) -> SeriesRow:
    model = str(run.parameters.get("model")) if run else ""
    if isinstance(entry, WatchedFolder):
        tops = (f"{top}/" for top in (entry.folder, os.path.realpath(entry.folder)))
        name = next((member.name.removeprefix(top) for top in tops if member.name.startswith(top)), member.name)
        lineage = STEP_NUMBER.sub("", name)
    else:
        repo, _, commit = model.partition("@")
        name, lineage = f"{repo}@{commit[:DIGEST_SHOWN]}" if commit else member.name, member.name
    if run is None or run.state is None:
        return SeriesRow(name, lineage, "run deleted" if member.run else WAITING, waits_for=member.waits_for)
    url, attempt = run_url(run.id), attempt_number(run)
    if verdict := stated_verdict(run.state):
        mean_kl, sqnr = labelled_figures(run)
        return SeriesRow(name, lineage, verdict.upper(), url, attempt, mean_kl, sqnr)
    if run.state.is_final():
        status = "no verdict" if run.state_name in ("Completed", "Failed") else str(run.state_name).upper()
    else:
        status = QUEUED if run.state.is_scheduled() else RUNNING
    return SeriesRow(name, lineage, status, url, attempt)


def _publish(client: SyncPrefectClient, page: Page) -> str:
    """Returns its address. It belongs to no run, so it outlives the watch runs when they are cleared away."""
    artifact = next(iter(client.read_artifacts(artifact_filter=_with_key(page.key))), None)
    if artifact is None:
        new = ArtifactCreate(key=page.key, type="markdown", description=page.description, data=page.markdown)
        artifact = client.create_artifact(new)
    elif (artifact.description, artifact.data) != (page.description, page.markdown):
        client.update_artifact(artifact.id, ArtifactUpdate(description=page.description, data=page.markdown))
    return f"{get_current_settings().ui_url}/artifacts/artifact/{artifact.id}"


def _with_key(key: str) -> ArtifactFilter:
    return ArtifactFilter.model_validate({"key": {"any_": [key]}})
