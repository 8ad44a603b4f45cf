"""Creates or updates the pools, deployments, nightly schedules and automations on a server."""

import contextlib
import os
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate, DeploymentUpdate, WorkPoolCreate, WorkPoolUpdate
from prefect.client.schemas.filters import DeploymentFilter
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.events.schemas.automations import AutomationCore
from prefect.exceptions import ObjectAlreadyExists
from prefect.workers.process import ProcessWorker
from pydantic import ValidationError

from layerproof.core.errors import CannotRunError, UsageError
from layerproof.service.client import connect, retry_while_busy
from layerproof.service.definitions import (
    GPU_POOL,
    PREFECT,
    PREFECT_FILE,
    VALIDATE,
    WATCH,
    automations,
    deployment_names,
    pools,
)
from layerproof.service.launch import find_deployment, run_parameters
from layerproof.settings.watch import WATCH_LIST_VARIABLE, NightlyModel, WatchList
from layerproof.sources import locate
from layerproof.sources.protocol import json_digest

# Marks the schedules that come from the watch list. Those that people add in the UI are left alone.
LISTED = "listed-"
# Where prefect.yaml notes the watch list that it was given, to tell it from one that was saved in the UI.
DEPLOYED_LIST = "LAYERPROOF_DEPLOYED_WATCH_LIST"

Schedules = dict[str | None, DeploymentScheduleCreate]  # by slug


def deploy_all(watch_list: WatchList, file: Path | None, gpu_runs: int | None, crash_after: int | None) -> str | None:
    """`file` is where the watcher will read `watch_list`. With none, returns any that was saved in the UI."""
    schedules = nightly_schedules(watch_list.nightly)
    with connect() as client:
        _create_pools(client, gpu_runs)
        saved = {each.name: _saved_parameters(each, file) for each in _deployments(client)}
        try:
            _apply_prefect_file(file)
        finally:
            retry_while_busy(lambda client: _restore_parameters(client, saved))
        _set_schedules(client, schedules)
        for written in automations(crash_after):
            _set_automation(client, AutomationCore.model_validate(written))
    if watch_list.watched:  # the schedule's first tick is minutes away
        retry_while_busy(lambda client: client.create_flow_run_from_deployment(find_deployment(client, WATCH).id))
    return saved.get(WATCH, {}).get("watch_list")


def _deployments(client: SyncPrefectClient) -> list[DeploymentResponse]:
    ours = {"name": {"any_": deployment_names()}}
    return client.read_deployments(deployment_filter=DeploymentFilter.model_validate(ours))


def _saved_parameters(deployment: DeploymentResponse, file: Path | None) -> dict[str, Any]:
    """The defaults that `prefect deploy` would erase, less a watch list that is ours to replace."""
    saved = dict(deployment.parameters)
    deployed = deployment.job_variables.get("env", {}).get(DEPLOYED_LIST, saved.get("watch_list"))
    if file is not None or saved.get("watch_list") == deployed:
        saved.pop("watch_list", None)
    return saved


def _restore_parameters(client: SyncPrefectClient, saved: dict[str, dict[str, Any]]) -> None:
    for deployment in _deployments(client):
        if (parameters := deployment.parameters | saved.get(deployment.name, {})) != deployment.parameters:
            client.update_deployment(deployment.id, DeploymentUpdate(parameters=parameters))


def _create_pools(client: SyncPrefectClient, gpu_runs: int | None) -> None:
    template = ProcessWorker.get_default_base_job_template()  # `prefect work-pool create` would ask GitHub for it
    for pool in pools():
        with contextlib.suppress(ObjectAlreadyExists):
            client.create_work_pool(WorkPoolCreate(**pool.model_dump(), type="process", base_job_template=template))
    if gpu_runs is not None:
        client.update_work_pool(GPU_POOL, WorkPoolUpdate(concurrency_limit=gpu_runs))


def _apply_prefect_file(watch_list: Path | None) -> None:
    """Through Prefect's own command, so that the file means the same whoever applies it."""
    done = subprocess.run(
        [*PREFECT, "--no-prompt", "deploy", "--prefect-file", PREFECT_FILE, "--all"],
        env=os.environ | {"DO_NOT_TRACK": "1", WATCH_LIST_VARIABLE: str(watch_list or "")},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode:
        raise CannotRunError(f"`prefect deploy` could not apply {PREFECT_FILE}:\n{done.stdout[-1500:]}")


def _set_automation(client: SyncPrefectClient, automation: AutomationCore) -> None:
    present = client.read_automations_by_name(automation.name)
    if not present:
        client.create_automation(automation)
    elif (present[0].trigger, present[0].actions) != (automation.trigger, automation.actions):
        # An update forgets which runs the automation is waiting on, so it is made only when needed.
        client.update_automation(present[0].id, automation)


def nightly_schedules(entries: Iterable[NightlyModel]) -> Schedules:
    return {schedule.slug: schedule for schedule in map(_schedule, entries)}


def _set_schedules(client: SyncPrefectClient, wanted: Schedules) -> None:
    deployment = find_deployment(client, VALIDATE)
    present = {schedule.slug: schedule for schedule in deployment.schedules}
    stale = [schedule for slug, schedule in present.items() if slug and slug.startswith(LISTED) and slug not in wanted]
    for old in stale:
        client.delete_deployment_schedule(deployment.id, old.id)
    # A model's new schedule, as after a release that changed its profile, is paused if the one that it replaces was.
    paused = [old.parameters.get("model") for old in stale if not old.active]
    if absent := [schedule for slug, schedule in wanted.items() if slug not in present]:
        new = [each.model_copy(update={"active": each.parameters["model"] not in paused}) for each in absent]
        client.create_deployment_schedules(deployment.id, new)


def _schedule(entry: NightlyModel) -> DeploymentScheduleCreate:
    try:
        when = CronSchedule(cron=entry.cron, timezone=entry.timezone)
    except ValidationError:
        raise UsageError(
            f"The nightly entry for {entry} has cron '{entry.cron}' in the zone '{entry.timezone}'. "
            "Give five fields, such as '0 2 * * *', and a zone such as Europe/Paris."
        ) from None
    if not entry.model.startswith("/"):  # a folder need only exist on the worker
        locate(entry.model)
    parameters = run_parameters(entry.model, entry.run_settings())
    # The slug follows the content, so an unchanged entry keeps its schedule, paused or not, and its queued runs.
    content = json_digest([entry.cron, entry.timezone, parameters])[:8]
    name = re.sub(r"[^a-z0-9]+", "-", Path(entry.model).name.lower())
    return DeploymentScheduleCreate(schedule=when, parameters=parameters, slug=f"{LISTED}{name}-{content}")
