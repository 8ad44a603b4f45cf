"""The files in deployments/, and the names that they share with the code. Nothing here imports Prefect."""

import sys
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from layerproof.settings.loading import read_yaml

DEPLOYMENTS = Path(__file__).parent.parent / "deployments"
PREFECT_FILE = DEPLOYMENTS / "prefect.yaml"
PREFECT = (sys.executable, "-P", "-m", "prefect")  # the one installed beside us, whatever PATH holds

VALIDATE, WATCH = "validate-checkpoint", "watch-checkpoints"
INCOMPLETE, MISUSE = "Incomplete", "Misuse"  # the failed states that do not mean a bad checkpoint
LOOPBACK = "127.0.0.1"
GPU_POOL = "layerproof-gpu"
HEARTBEAT = "prefect.flow-run.heartbeat"


class Pool(BaseModel):
    name: str
    description: str
    concurrency_limit: int


def pools() -> list[Pool]:
    return [Pool.model_validate(pool) for pool in read_yaml(DEPLOYMENTS / "pools.yaml")["pools"]]


def deployment_names() -> list[str]:
    return [deployment["name"] for deployment in read_yaml(PREFECT_FILE)["deployments"]]


def automations(crash_after: int | None = None) -> list[dict[str, Any]]:
    """In Prefect's own form. `crash_after` replaces the seconds for which a run may send no heartbeat."""
    written: list[dict[str, Any]] = read_yaml(DEPLOYMENTS / "automations.yaml")["automations"]
    for automation in written:
        if crash_after is not None and HEARTBEAT in automation["trigger"]["after"]:
            automation["trigger"]["within"] = crash_after
    return written
