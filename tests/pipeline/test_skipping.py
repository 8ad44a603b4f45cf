"""Which stages run, and why the others do not. The stages are stubs, and there is no Prefect."""

import sys
from dataclasses import replace
from functools import partial

import pytest

from layerproof.core.errors import TransientError, UsageError
from layerproof.core.findings import Finding
from layerproof.core.stages import KERNEL_STAGES, Stage
from layerproof.pipeline.results import Results
from layerproof.pipeline.run import Run
from layerproof.report.record import Outcome
from layerproof.settings import load_settings
from layerproof.stages.context import Context
from layerproof.stages.fetch import open_headers, resolve
from tests.support.checkpoints import CHECKPOINTS

MODEL, SOURCE = str(CHECKPOINTS / "llama-ct"), str(CHECKPOINTS / "llama-bf16")
ERROR = Finding(rule="nan-block-scale", severity="error", blame="checkpoint", message="planted", hint="")


class Pipeline:
    """Every stage passes, unless `planted` has an outcome or an exception for it."""

    def __init__(self):
        self.called, self.planted, self.cannot_stream = [], {}, None
        self.checkpoint = open_headers(resolve(MODEL, load_settings()))

    def stub(self, stage, context):
        self.called.append(stage)
        if isinstance(outcome := self.planted.get(stage, Outcome()), BaseException):
            raise outcome
        return outcome, replace(context, checkpoint=self.checkpoint)

    def run(self, **overrides):
        given = {"device": "cpu", "source": SOURCE, "engine": {"python": sys.executable}}
        given["serving"] = {"endpoint": "http://127.0.0.1:1"}
        settings = load_settings(None, given | overrides)
        run = Run(list(Stage), settings, MODEL)
        self.report = run.report(run.in_order(Context(settings)))
        self.reasons = {stage.name: stage.reason for stage in self.report.stages}
        self.statuses = {stage.name: stage.status for stage in self.report.stages}
        return self.report.verdict


@pytest.fixture
def pipeline(monkeypatch):
    pipeline = Pipeline()
    for stage in Stage:
        monkeypatch.setattr(f"layerproof.stages.{stage}.run", partial(pipeline.stub, stage))
    monkeypatch.setattr("layerproof.stages.generation.refusal", lambda *_: pipeline.cannot_stream)
    return pipeline


def test_by_default_every_stage_runs_in_order(pipeline):
    assert (pipeline.run(), pipeline.called) == ("pass", list(Stage))


@pytest.mark.parametrize(
    ("asked", "inputs"),
    [
        ("structure", "fetch"),
        ("mla", "fetch structure"),
        ("projections", "fetch structure"),
        ("quality", "fetch structure shard"),
    ],
)
def test_a_stage_brings_its_inputs_and_the_rest_are_listed_as_not_checked(pipeline, asked, inputs):
    assert (pipeline.run(stages=asked), pipeline.called) == ("pass", [*inputs.split(), asked])
    assert {each.what for each in pipeline.report.not_checked} == set(Stage) - set(pipeline.called)


def test_quality_needs_no_source(pipeline):
    assert (pipeline.run(source=None), pipeline.statuses["quality"]) == ("pass", "passed")


@pytest.mark.parametrize("stage", ["structure", "projections", "mla"])
def test_an_error_finding_skips_only_the_stages_that_run_the_model(pipeline, stage):
    pipeline.planted[stage] = Outcome(findings=[ERROR])

    assert pipeline.run() == "fail"
    assert set(Stage) - set(pipeline.called) == {"generation", "quality", "serving"}
    assert pipeline.reasons["generation"] == f"errors in {stage} (--keep-going runs it anyway)"


@pytest.mark.parametrize(
    ("overrides", "verdict"), [({"keep_going": True}, "fail"), ({"rules": {ERROR.rule: "warning"}}, "pass")]
)
def test_keep_going_or_a_milder_rule_skips_nothing(pipeline, overrides, verdict):
    pipeline.planted["structure"] = Outcome(findings=[ERROR])

    assert (pipeline.run(**overrides), pipeline.called) == (verdict, list(Stage))


@pytest.mark.parametrize(
    ("stage", "skipped"), [("fetch", list(Stage)[1:]), ("shard", ["projections", "generation", "quality", "serving"])]
)
def test_files_that_were_not_written_skip_the_stages_that_read_them(pipeline, stage, skipped):
    pipeline.planted[stage] = OSError("planted")

    assert pipeline.run() == "incomplete"
    assert [name for name in Stage if name not in pipeline.called] == skipped
    assert {pipeline.reasons[name] for name in skipped} == {f"{stage} did not finish"}


@pytest.mark.parametrize("error", [KeyError("planted"), SystemExit("planted"), TransientError("planted")], ids=repr)
def test_a_check_that_breaks_skips_nothing_and_rules_out_a_pass(pipeline, error):
    pipeline.planted["structure"] = error

    assert (pipeline.run(), pipeline.called) == ("incomplete", list(Stage))
    assert "planted" in pipeline.reasons["structure"]


def test_a_checkpoint_with_no_tensors_cannot_pass_by_skipping(pipeline):
    pipeline.checkpoint = replace(pipeline.checkpoint, tensors={})

    assert (pipeline.run(), pipeline.called) == ("incomplete", ["fetch", "structure", "engine", *KERNEL_STAGES])


@pytest.mark.parametrize(("stages", "shard"), [("projections,generation", "skipped"), ("shard,generation", "passed")])
def test_a_model_that_cannot_stream_is_sharded_only_if_that_is_asked_for(pipeline, stages, shard):
    pipeline.cannot_stream = "planted"

    assert (pipeline.run(stages=stages), pipeline.statuses["shard"]) == ("incomplete", shard)
    assert (pipeline.statuses["generation"], pipeline.reasons["generation"]) == ("error", "planted")
    assert ("projections" in pipeline.called) == ("projections" in stages)


def test_misuse_is_raised(pipeline):
    pipeline.planted["mla"] = UsageError("planted")

    with pytest.raises(UsageError, match="planted"):
        pipeline.run()


def test_a_transient_fault_is_raised_to_a_caller_that_will_retry(pipeline):
    pipeline.planted["fetch"] = TransientError("planted")
    settings = load_settings(None, {"stages": "fetch"})

    with pytest.raises(TransientError):
        Run(list(Stage), settings).stage(Stage.FETCH, Results(Context(settings)), will_retry=True)
