"""Runs that were in progress when `layerproof up` stopped. Prefect leaves them Running, each holding a slot."""

import logging
import time
from typing import Any

import httpx

from layerproof.service.definitions import pools

log = logging.getLogger(__name__)

BUSY_PAUSES = (0.2, 0.5, 1.0, 2.0, 4.0)  # the server answers 503 while SQLite is locked


def crash_leftovers(api_url: str) -> None:
    """Call only while no worker runs. Should it fail, the lost heartbeats end those runs a few minutes later."""
    in_progress = {
        "work_pools": {"name": {"any_": [pool.name for pool in pools()]}},
        "flow_runs": {"state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}},
    }
    crashed = {"type": "CRASHED", "message": "`layerproof up` stopped while it was in progress."}
    try:
        for run in _post(f"{api_url}/flow_runs/filter", in_progress):
            _post(f"{api_url}/flow_runs/{run['id']}/set_state", {"state": crashed, "force": True})
    except httpx.HTTPError as error:
        log.debug("Runs in progress were not marked Crashed: %s", error)


def _post(url: str, body: dict[str, Any]) -> Any:
    for pause in BUSY_PAUSES:
        response = httpx.post(url, json=body, timeout=30, trust_env=False)
        if response.status_code != httpx.codes.SERVICE_UNAVAILABLE:
            break
        time.sleep(pause)
    return response.raise_for_status().json()
