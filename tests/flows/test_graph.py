"""Which tasks run, in what order, and what becomes of a run when one of them breaks."""

import json
import threading
import time
from concurrent.futures import CancelledError
from functools import partial
from importlib import import_module

import pytest

from layerproof.core import progress
from layerproof.core.errors import CannotRunError, TransientError, UsageError
from layerproof.device.inventory import Device
from layerproof.device.lease import lease
from layerproof.pipeline.results import Results
from layerproof.report.record import Outcome
from layerproof.stages.kernels.case import KERNEL_MISMATCH
from layerproof.stages.projections.measurements import LayerResult
from layerproof.stages.projections.runner import measure_layer
from layerproof.stages.structure import check_structure
from tests.support.checkpoints import CHECKPOINTS, copy_of
from tests.support.flow_runs import Run
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("warm_device")

MODEL, SOURCE = CHECKPOINTS / "llama-modelopt", str(CHECKPOINTS / "llama-bf16")
LAYERS = [f"layer {n}" for n in range(json.loads((MODEL / "config.json").read_text())["num_hidden_layers"])]
KERNELS = ["attention", "mla", "flex", "linear"]
AT_ONCE = {"retry_delay_seconds": 0}


def raising(error):
    def check(*_, **__):
        raise error

    return check


def test_the_server_records_the_graph_of_the_design(validate, stubbed_stages):
    run = validate(MODEL, source=SOURCE)

    assert run.state.is_completed()
    assert (sorted(stubbed_stages[:4]), stubbed_stages[4:]) == (sorted(KERNELS), ["generation", "quality"])
    tasks = run.task_runs()
    names = {task.id: name for name, task in tasks.items()}
    inputs = {
        name: {names[edge.id] for edges in task.task_inputs.values() for edge in edges} for name, task in tasks.items()
    }
    assert inputs["structure"] == {"fetch"}
    assert all(inputs[name] == {"structure"} for name in ["shard", "engine", *KERNELS])
    assert inputs["projections"] == {"shard"}
    assert all(inputs[layer] == {"projections"} for layer in LAYERS)  # as their parent
    assert inputs["generation"] == {"projections", "engine", *KERNELS}
    assert inputs["quality"] == inputs["serving"] == {"generation"}
    assert inputs["verdict"] == {"quality", "serving"}


def test_sharding_overlaps_the_kernel_stages(validate, monkeypatch):
    together = threading.Barrier(1 + len(KERNELS), timeout=60)

    def meeting(context, **_):
        together.wait()
        return Outcome(), context

    for stage in ("shard", *KERNELS):
        monkeypatch.setattr(f"layerproof.stages.{stage}.run", meeting)

    assert validate(MODEL, stages=["shard", *KERNELS]).state.is_completed()


def test_a_second_gpu_takes_the_kernel_stages(validate, two_gpus, monkeypatch):
    """The first layer keeps its GPU until all four have run."""
    layer_started, kernels_done, used = threading.Event(), threading.Semaphore(0), {}

    def layer(job, settings):
        if job.label == "layer 0":
            with lease(settings.device) as worker:
                used["layer"] = worker.device
                layer_started.set()
                assert all(kernels_done.acquire(timeout=60) for _ in KERNELS)
        return LayerResult(module=job.module)

    def kernel(stage, context):
        assert layer_started.wait(60)
        with lease(context.settings.device) as worker:
            used[stage] = worker.device
        kernels_done.release()
        return Outcome(), context

    monkeypatch.setattr("layerproof.stages.projections.runner.measure_layer", layer)
    monkeypatch.setattr("layerproof.stages.projections.judge", lambda *_: Outcome())
    for stage in KERNELS:
        monkeypatch.setattr(f"layerproof.stages.{stage}.run", partial(kernel, stage))

    assert validate(MODEL, stages=["projections", *KERNELS]).state.is_completed()
    assert {used[stage] for stage in KERNELS} == set(two_gpus) - {used["layer"]}


def test_stages_that_start_together_are_imported_one_at_a_time(validate, stubbed_stages, monkeypatch):
    importing = threading.Lock()

    def alone(name):
        assert importing.acquire(blocking=False)
        time.sleep(0.02)
        importing.release()
        return import_module(name)

    monkeypatch.setattr("layerproof.pipeline.skipping.import_module", alone)

    assert validate(MODEL, stages=KERNELS).state.is_completed()


def test_stages_adds_inputs_and_runs_nothing_else(validate, stubbed_stages):
    run = validate(MODEL, stages="mla")

    assert run.state.is_completed()
    assert set(run.task_runs()) == {"fetch", "structure", "mla", "verdict"}
    assert {"shard", "projections", "generation"} < {each.what for each in run.report.not_checked}


def test_quality_runs_without_a_source(validate, stubbed_stages):
    assert validate(MODEL, stages="quality").statuses["quality"] == "passed"


@pytest.mark.parametrize("keep_going", [False, True])
def test_errors_upstream_hold_back_only_streaming(validate, stubbed_stages, monkeypatch, keep_going):
    faulty = Outcome(findings=[KERNEL_MISMATCH.at("planted")])
    monkeypatch.setattr("layerproof.stages.structure.check_structure", lambda *_: faulty)

    run = validate(MODEL, source=SOURCE, keep_going=keep_going)

    assert (run.state.name, run.report.exit_code) == ("Failed", 1)
    assert run.statuses["projections"] == "passed"
    assert sorted(stubbed_stages) == sorted(KERNELS + ["generation", "quality"] * keep_going)
    tasks = run.task_runs()
    assert (tasks["structure"].state_name, tasks["structure"].run_count) == ("Failed", 1)
    if not keep_going:
        assert tasks["generation"].state_name == "Skipped"
        assert "--keep-going" in run.stage("generation").reason


@pytest.mark.slow
def test_what_cannot_stream_is_refused_before_sharding(validate, tmp_path, home):
    folder = copy_of("llama-bf16", tmp_path)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "unheard-of", "architectures": ["Unheard"]}))

    run = validate(folder, stages="generation")

    assert run.state.name == "Incomplete"
    assert (run.statuses["shard"], run.statuses["generation"]) == ("skipped", "error")
    assert "unheard" in run.stage("generation").reason.lower()
    assert not list(home.rglob("*.safetensors"))


def test_a_checkpoint_with_no_readable_file_fails_and_skips_what_needs_its_tensors(validate, stubbed_stages, tmp_path):
    folder = copy_of("llama-ct", tmp_path)
    for file in folder.glob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:100])

    run = validate(folder, keep_going=True, stages="shard,projections,mla")
    assert run.state.name == "Failed"
    assert [run.statuses[name] for name in ("shard", "projections", "mla")] == ["skipped", "skipped", "passed"]

    ignored = {finding.rule: "ignore" for finding in run.report.findings}
    assert validate(folder, stages="projections", rules=ignored).state.name == "Incomplete"


@pytest.mark.parametrize("retries", [2, 60])  # Prefect takes at most 50 delays
def test_a_transient_fault_is_retried(validate, monkeypatch, retries):
    faults = [TransientError("the disk blinked")] * 2

    def flaky(*arguments):
        if faults:
            raise faults.pop()
        return check_structure(*arguments)

    monkeypatch.setattr("layerproof.stages.structure.check_structure", flaky)
    run = validate(MODEL, stages="structure", flow=AT_ONCE | {"retries": retries})

    assert run.state.is_completed()
    assert run.task_runs()["structure"].run_count == 3


@pytest.mark.parametrize(
    ("error", "tries"),
    [(TransientError("planted"), 4), (CannotRunError("planted"), 1), (TimeoutError("planted"), 1)],
    ids=["transient", "lasting", "unforeseen"],
)
def test_a_stage_that_breaks_is_no_pass_and_the_rest_go_on(validate, stubbed_stages, monkeypatch, error, tries):
    monkeypatch.setattr("layerproof.stages.shard.shard", raising(error))

    run = validate(MODEL, stages="shard,projections,linear", flow=AT_ONCE)

    assert (run.state.name, run.report.exit_code) == ("Incomplete", 3)
    assert [run.statuses[name] for name in ("shard", "projections", "linear")] == ["error", "skipped", "passed"]
    assert "planted" in run.stage("shard").reason
    assert run.task_runs()["shard"].run_count == tries


@pytest.mark.parametrize(
    ("error", "tries"),
    [(TransientError("planted"), 4), (KeyError("planted"), 1)],
    ids=["transient", "unforeseen"],
)
def test_a_layer_whose_task_died_is_no_pass(validate, monkeypatch, error, tries):
    def dying(job, settings):
        if job.label == "layer 0":
            raise error
        return measure_layer(job, settings)

    monkeypatch.setattr("layerproof.stages.projections.runner.measure_layer", dying)
    run = validate(MODEL, source=SOURCE, stages="projections", flow=AT_ONCE)

    assert run.state.name == "Incomplete"
    assert "layer 0" in run.stage("projections").reason
    assert 1 in {row.layer for row in run.report.projections}
    assert run.task_runs()["layer 0"].run_count == tries


@pytest.mark.parametrize(
    ("target", "error"),
    [
        ("stages.projections.plan_layers", KeyError),
        ("stages.projections.judge", KeyError),
        ("pipeline.run.assemble", KeyError),
        ("pipeline.run.ask_if_it_streams", KeyError),
        ("pipeline.run.ask_if_it_streams", SystemExit(0)),
        ("stages.structure.check_structure", SystemExit(0)),
    ],
)
def test_a_crash_anywhere_else_is_no_pass_and_no_fault_of_the_checkpoint(validate, monkeypatch, target, error):
    monkeypatch.setattr(f"layerproof.{target}", raising(error))

    assert validate(MODEL, source=SOURCE, stages="shard,projections").state.name == "Incomplete"


@pytest.mark.parametrize("source", [None, SOURCE], ids=["alone", "with source"])
def test_a_run_in_which_every_layer_breaks_is_incomplete(validate, monkeypatch, source):
    monkeypatch.setattr("layerproof.stages.projections.runner.measure_layer", raising(SystemExit(0)))

    assert validate(MODEL, source=source, stages="projections").state.name == "Incomplete"


@pytest.mark.parametrize("target", ["structure.run", "shard.run", "projections.runner.measure_layer", "mla.run"])
def test_misuse_inside_a_task_ends_the_run_as_misuse(validate, stubbed_stages, monkeypatch, target):
    monkeypatch.setattr(f"layerproof.stages.{target}", raising(UsageError("planted")))

    state = validate(MODEL, stages="shard,projections,mla,linear").state

    assert (state.name, state.message) == ("Misuse", "planted")


def test_misuse_in_one_branch_stops_the_other(validate, monkeypatch):
    sharding, stopped = threading.Event(), threading.Event()

    def long_shard(_, **__):
        with pytest.raises(CancelledError), progress.track("shard", 1) as advance:
            sharding.set()
            until(lambda: advance(0), seconds=60)
        stopped.set()

    def misused(_):
        assert sharding.wait(60)
        raise UsageError("planted")

    monkeypatch.setattr("layerproof.stages.shard.run", long_shard)
    monkeypatch.setattr("layerproof.stages.mla.run", misused)

    assert validate(MODEL, stages="shard,mla").state.name == "Misuse"
    assert stopped.wait(60)


def test_layers_run_side_by_side_and_the_stage_takes_the_wall_time(validate, monkeypatch):
    two_gpus = (Device("cuda:0", "gpu"), Device("cuda:1", "gpu"))
    monkeypatch.setattr("layerproof.stages.projections.devices", lambda _: two_gpus)
    together, times = threading.Barrier(2, timeout=60), []

    def meeting(job, settings):
        times.append(time.monotonic())
        if job.label in LAYERS[:2]:
            together.wait()
        result = measure_layer(job, settings)
        times.append(time.monotonic())
        return result

    monkeypatch.setattr("layerproof.stages.projections.runner.measure_layer", meeting)
    run = validate(MODEL, source=SOURCE, stages="projections")

    assert run.state.is_completed()
    assert max(times) - min(times) <= run.stage("projections").seconds <= run.report.seconds


def test_prefect_never_walks_a_checkpoint_or_its_results(validate, stubbed_stages, monkeypatch):
    from prefect.utilities import collections

    walked, is_dataclass = set(), collections.is_dataclass  # it is asked of all that is not a container

    def noting(value):
        walked.add(type(value).__name__)
        return is_dataclass(value)

    monkeypatch.setattr(collections, "is_dataclass", noting)
    assert validate(MODEL, source=SOURCE).state.is_completed()

    assert {Results.__name__, "Opaque"} < walked
    assert not walked & {"Checkpoint", "Context", "LayerJob", "LayerResult", "StageResult", "Outcome", "Report"}


def test_check_kernels_runs_the_kernel_stages_alone(prefect_server, stubbed_stages):
    from layerproof.flows.kernels import check_kernels

    run = Run(check_kernels({"device": "cpu"}, return_state=True), prefect_server)

    assert run.state.is_completed()
    assert set(run.task_runs()) == {*KERNELS, "verdict"}
    assert check_kernels({"stages": "projections"}, return_state=True).name == "Misuse"


def test_check_kernels_is_incomplete_when_a_kernel_cannot_load(prefect_server):
    from layerproof.flows.kernels import check_kernels

    settings = {"device": "cpu", "stages": "linear", "kernels": {"linear": "scaled-mm"}}
    run = Run(check_kernels(settings, return_state=True), prefect_server)

    assert run.state.name == "Incomplete"
    assert "scaled-mm" in run.stage("linear").reason
