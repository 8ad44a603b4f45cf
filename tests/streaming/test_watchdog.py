import time

import psutil
import pytest
import torch

from layerproof.checkpoint.opening import open_folder
from layerproof.core import progress
from layerproof.device.lease import lease, own_workers
from layerproof.device.worker import WorkerTimeoutError
from layerproof.settings import Settings
from layerproof.stages.generation import check_generation, refusal
from layerproof.stages.quality import check_quality
from layerproof.streaming.plan import make_plan
from layerproof.streaming.reference import Placement, load_reference
from layerproof.streaming.stock import StockModel
from layerproof.streaming.watchdog import call_with_watchdog
from tests.support import worker_calls
from tests.support.checkpoints import CHECKPOINTS, copy_of
from tests.support.streaming import reconfigure

CALLS = {
    "refusal": lambda checkpoint, settings: refusal(checkpoint, settings),
    "generation": lambda checkpoint, settings: check_generation(checkpoint, checkpoint, settings),
    "quality": lambda checkpoint, settings: check_quality(checkpoint, checkpoint, settings),
}


def work_steadily(device, seconds):
    with progress.track("work", 10 * seconds) as advance:
        for _ in range(10 * seconds):
            time.sleep(0.1)
            advance(1)
    return "done"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "stage"),
    [("refusal", "generation"), ("refusal", "quality"), ("generation", "generation"), ("quality", "quality")],
)
def test_a_hang_kills_the_worker_and_names_the_setting(call, stage, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = reconfigure(copy_of("llama-bf16", tmp_path), model_type="own", auto_map={"AutoConfig": "own.OwnConfig"})
    (folder / "own.py").write_text("import time\ntime.sleep(3600)\n")
    settings = Settings(device="cpu", trust_remote_code=True, stages=[stage], **{stage: {"timeout_seconds": 2}})
    with own_workers():
        with lease("cpu") as worker:
            pid = worker.call(worker_calls.pid)
        with pytest.raises(WorkerTimeoutError, match=rf"no progress from cpu within 2 s.*{stage}\.timeout_seconds"):
            CALLS[call](open_folder(folder), settings)
        assert not psutil.pid_exists(pid)


@pytest.mark.slow
def test_work_that_makes_progress_may_outlast_the_limit():
    with own_workers():
        call_with_watchdog("cpu", "the limit", 600, work_steadily, 0)  # imports this module in the worker
        assert call_with_watchdog("cpu", "the limit", 4, work_steadily, 6) == "done"


def test_the_full_load_reports_progress_at_each_tensor():
    checkpoint, updates = open_folder(CHECKPOINTS / "llama-bf16"), []
    with progress.listening(updates.append):
        load_reference(make_plan(checkpoint, False), torch.device("cpu"), Placement.FULL)
    assert updates[-1].done == updates[-1].total == len(checkpoint.tensors)


@pytest.mark.slow
def test_airllms_own_copy_reports_progress_at_each_layer(tmp_path):
    checkpoint, updates = open_folder(copy_of("llama-bf16", tmp_path)), []
    with progress.listening(updates.append):
        StockModel(checkpoint, False, device="cpu", layer_shards_saving_path=tmp_path)
    assert updates[-1].done == updates[-1].total > 2
