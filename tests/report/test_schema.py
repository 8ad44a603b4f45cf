import json
import math
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator, ValidationError

from layerproof.cli.app import run
from layerproof.report.comparison.changes import compare
from layerproof.report.files import FILE_NAMES, load_report, write_files
from layerproof.report.markdown import pages
from layerproof.report.schema import report_schema
from layerproof.report.summaries import HIGHLIGHTS
from layerproof.report.terminal import report_lines
from layerproof.stages.generation import GenerationMetrics
from layerproof.stages.serving.metrics import ServingMetrics
from tests.support.checkpoints import CHECKPOINTS
from tests.support.reports import finding, report_of, row, stage

PUBLISHED = json.loads((Path(__file__).parents[2] / "docs" / "report.schema.json").read_text())
# A real run's report, shortened. Never edit it: users have files like it, and every release must open them.
FORMAT_1 = Path(__file__).parent / "format-1" / "report.json"

obeys = Draft202012Validator(PUBLISHED).validate


def contains(later, earlier):
    """Whether `later` is `earlier` with, at most, more keys."""
    if isinstance(earlier, dict):
        return all(key in later and contains(later[key], value) for key, value in earlier.items())
    if isinstance(earlier, list):
        return len(later) == len(earlier) and all(map(contains, later, earlier))
    return later == earlier


def test_the_published_schema_is_current():
    Draft202012Validator.check_schema(PUBLISHED)
    assert report_schema() == PUBLISHED, "run: python -m layerproof.report.schema > docs/report.schema.json"


@pytest.mark.parametrize(
    ("command", "model"), [("inspect", "llama-ct"), pytest.param("check", "llama-bf16", marks=pytest.mark.slow)]
)
def test_real_reports_obey_it(command, model, tmp_path):
    for _ in range(2 if command == "inspect" else 1):  # the second has a comparison with the first
        assert run([command, str(CHECKPOINTS / model), "--out", str(tmp_path)]) == 0
        obeys(json.loads((tmp_path / "report.json").read_text()))
    keys = [page.key.rpartition("-")[2] for page in pages(load_report(tmp_path))]
    assert keys == (["summary"] if command == "inspect" else ["summary", "maps", "projections"])


def test_figures_that_are_not_finite_obey_it_and_other_words_do_not():
    report = report_of(stage("projections", findings=[finding(measured=math.inf)], projections=[row(gain=math.nan)]))
    written = json.loads(report.model_dump_json())
    obeys(written)
    written["projections"][0]["gain"] = "high"
    with pytest.raises(ValidationError):
        obeys(written)


def test_a_report_of_format_1_opens_renders_and_compares(tmp_path):
    stored = json.loads(FORMAT_1.read_text())
    obeys(stored)
    report = load_report(FORMAT_1)
    write_files(report, tmp_path)

    assert contains(json.loads((tmp_path / "report.json").read_text()), stored)
    culprit = "model.layers.1.mlp.experts.2.down_proj"
    assert all(culprit in (tmp_path / name).read_text() for name in FILE_NAMES)
    assert len(pages(report)) == 6
    assert report_lines(report, None, 80)[0].plain.startswith("FAIL  exports/qwen3-moe-nvfp4")
    assert compare(report, report).items == []


def test_the_metrics_that_the_summary_picks_out_are_those_of_a_real_run():
    report = load_report(FORMAT_1)
    absent = {(name, key) for name, keys in HIGHLIGHTS.items() for key in keys if report.metric(name, key) is None}
    # It ran on a CPU, with nothing to reuse and no server.
    typed = {"generation": GenerationMetrics, "serving": ServingMetrics}
    assert absent <= {(name, key) for name, metrics in typed.items() for key in metrics.model_fields}


def test_keys_from_a_later_release_do_not_stop_a_report_opening(tmp_path):
    stored = json.loads(FORMAT_1.read_text())
    stored["novelty"] = stored["findings"][0]["novelty"] = 1
    (tmp_path / "report.json").write_text(json.dumps(stored))
    obeys(stored)
    assert load_report(tmp_path) == load_report(FORMAT_1)
