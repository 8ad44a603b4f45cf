"""Starting runs of the deployments. The server makes one run for one idempotency key, however many ask."""

from dataclasses import dataclass
from typing import Any, Literal
from uuid import uuid4

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.responses import DeploymentResponse
from prefect.exceptions import ObjectNotFound

from layerproof.core.errors import LayerproofError, TransientError, UsageError
from layerproof.core.identity import ModelIdentity
from layerproof.report.headline import model_name
from layerproof.service.attempts import (
    VERSION,
    attempt_key,
    attempt_number,
    is_retryable,
    is_unfinished,
    read_attempts,
    this_version,
)
from layerproof.service.client import retry_while_busy
from layerproof.service.definitions import VALIDATE, WATCH
from layerproof.service.watcher.snapshot import Snapshot, source_snapshot
from layerproof.settings import Settings
from layerproof.sources import absolute, canonical_id, check_url
from layerproof.sources.model_card import AUTO
from layerproof.sources.protocol import json_digest

Requester = Literal["watcher", "trigger", "force"]


@dataclass(frozen=True)
class Launch:
    run: FlowRun
    is_new: bool  # or else the same checkpoint and settings had it already


def find_deployment(client: SyncPrefectClient, name: str) -> DeploymentResponse:
    try:
        return client.read_deployment_by_name(f"{name}/{name}")
    except ObjectNotFound:
        raise UsageError(f"The server at {client.api_url} has no {name} deployment. Run `layerproof deploy`.") from None


def run_parameters(model: str, settings: Settings) -> dict[str, Any]:
    """Defaults are left out, so that the worker's own config decides them."""
    return {"model": model, "settings": settings.model_dump(mode="json", exclude_defaults=True)}


def start_validation(snapshot: Snapshot, settings: Settings, *, by: Requester) -> Launch:
    """A new run, unless this checkpoint and these settings have one that will do."""
    settings = settings.model_copy(update={"revision": None})  # the snapshot has pinned it
    source_fingerprint = None
    if (source := settings.source) is not None:
        try:
            source_fingerprint = source_snapshot(source, snapshot).fingerprint
            settings = settings.model_copy(update={"source": source if source == AUTO else absolute(source)})
        except TransientError:
            raise
        except (LayerproofError, OSError):  # the run checks what it can without it, and says what is wrong
            check_url(source)
    parameters = run_parameters(snapshot.model, settings)
    id, revision = snapshot.listing.id, snapshot.listing.revision
    content = snapshot.fingerprint + snapshot.templates
    key = json_digest([canonical_id(id), content, source_fingerprint, parameters["settings"]])
    request = uuid4().hex  # comes back only in a run that this call made

    def start(client: SyncPrefectClient) -> FlowRun:
        attempts = read_attempts(client, f"layerproof {key}")
        made = [run for run in attempts if run.context.get("request") == request]  # by a try whose answer was lost
        if run := made[0] if made else _reusable(client, attempts, by):
            return run
        return client.create_flow_run_from_deployment(
            find_deployment(client, VALIDATE).id,
            parameters=parameters,
            name=model_name(ModelIdentity(id=id, revision=revision)),
            context={"request": request, VERSION: this_version()},
            idempotency_key=attempt_key(f"layerproof {key}", attempt_number(attempts[-1]) + 1 if attempts else 1),
        )

    run = retry_while_busy(start)
    return Launch(run, is_new=run.context.get("request") == request)


def _reusable(client: SyncPrefectClient, attempts: list[FlowRun], by: Requester) -> FlowRun | None:
    match by:
        case "watcher" if attempts and not is_retryable(client, attempts[-1]):
            return attempts[-1]
        case "trigger" if own := [run for run in attempts if run.context.get(VERSION) == this_version()]:
            return None if is_unfinished(client, own[-1]) else own[-1]
    return None


def start_watch(client: SyncPrefectClient, repo: str, move: str) -> FlowRun:
    """Polls one repo now, outside the schedule. The hub may deliver one `move` of a branch several times."""
    return client.create_flow_run_from_deployment(
        find_deployment(client, WATCH).id, parameters={"repo": repo}, idempotency_key=f"layerproof {repo} {move}"
    )
