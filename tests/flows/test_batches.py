"""When shards are written, and when their layers are measured."""

import pytest

from layerproof.stages.projections import runner
from layerproof.store.shards import ShardStore
from tests.support.checkpoints import CHECKPOINTS, copy_of
from tests.support.flow_runs import plant_nan_scale

pytestmark = pytest.mark.usefixtures("warm_device")

MODEL, SOURCE = CHECKPOINTS / "llama-modelopt", str(CHECKPOINTS / "llama-bf16")
STAGES = ["shard", "projections"]


@pytest.fixture
def small_page_cache(monkeypatch):
    monkeypatch.setattr("layerproof.stages.shard.batch_bytes", lambda *_: 1)


def test_a_run_that_streams_nothing_writes_no_copy(validate, home):
    run = validate(MODEL, stages=["structure", "projections"])

    assert (run.report.verdict, run.statuses["shard"]) == ("pass", "skipped")
    assert not list(home.rglob("*.safetensors"))
    assert validate(MODEL, stages=["shard"]).report.model.fingerprint == run.report.model.fingerprint
    assert list(home.rglob("*.safetensors"))


def test_a_large_checkpoints_layers_are_each_measured_before_the_next_is_sharded(
    validate, small_page_cache, monkeypatch, tmp_path
):
    folder, steps, put, measure = copy_of("llama-modelopt", tmp_path), [], ShardStore.put, runner.measure_layer
    plant_nan_scale(folder, "model.layers.0.mlp.up_proj")
    monkeypatch.setattr(ShardStore, "put", lambda *given: steps.append(given[2].stem) or put(*given))
    monkeypatch.setattr(
        runner, "measure_layer", lambda job, settings: steps.append(job.module) or measure(job, settings)
    )

    run = validate(folder, source=SOURCE, stages=STAGES)

    assert steps[::2] == steps[1::2]
    assert len(set(steps)) == len(steps) / 2 == run.stage("projections").metrics["modules"]
    assert [(finding.stage, finding.rule) for finding in run.report.findings] == [("projections", "nan-block-scale")]
    assert {"layer 0", "layer 1"} < run.task_runs().keys()
    assert run.report.source.fingerprint


def test_originals_are_deleted_only_once_they_are_measured(validate, small_page_cache, fake_hub, home):
    fake_hub.push("org/model", {path.name: path.read_bytes() for path in MODEL.iterdir()})

    run = validate("org/model", stages=STAGES, storage={"delete_original": True})

    assert run.report.verdict == "pass"
    assert run.stage("shard").metrics["freed_bytes"] == (MODEL / "model.safetensors").stat().st_size
    assert not list(home.glob("downloads/*/*.safetensors"))


def test_a_plan_that_breaks_is_not_blamed_on_sharding(validate, small_page_cache, monkeypatch):
    monkeypatch.setattr("layerproof.stages.projections.plan.find_method", lambda *_: 1 / 0)

    run = validate(MODEL, stages=STAGES)

    assert (run.statuses["shard"], run.statuses["projections"]) == ("passed", "error")
