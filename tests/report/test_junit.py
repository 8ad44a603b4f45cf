from xml.etree import ElementTree

import pytest

from layerproof.core.findings import NotChecked
from layerproof.report.junit import to_junit
from layerproof.stages.engine.duplicates import merged_with_loader
from tests.support.reports import finding, report_of, skipped_stage, stage


def outcomes(report):
    """Each test case's result, once the totals have been held against them."""
    root = ElementTree.fromstring(to_junit(report))
    cases = {case.get("name"): [c.tag for c in case if c.tag != "system-out"] for case in root.iter("testcase")}
    for element in (root, root.find("testsuite")):
        assert int(element.get("tests")) == len(cases)
        for total, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
            assert int(element.get(total)) == sum(tags == [tag] for tags in cases.values())
    return {name: "".join(tags) or "green" for name, tags in cases.items()}


def test_a_pass_is_green_and_shows_its_warnings_and_what_was_not_checked():
    unchecked = NotChecked(what="nibble order", why="give --source")
    warning = finding("dead-expert", "warning")
    report = report_of(stage("projections", findings=[warning], not_checked=[unchecked]), skipped_stage("quality"))
    assert outcomes(report) == {
        "verdict": "green",
        "projections": "green",
        "quality": "skipped",
        "not checked: nibble order": "skipped",
    }
    assert "dead-expert" in ElementTree.fromstring(to_junit(report)).find(".//system-out").text


def test_a_failure_is_in_its_stage_with_every_rule_and_tensor():
    findings = [finding(tensors=["first.tensor"]), finding("zeroed-tensor", tensors=["second.tensor"])]
    report = report_of(stage("structure"), stage("projections", findings=findings))
    assert outcomes(report) == {"verdict": "failure", "structure": "green", "projections": "failure"}
    text = ElementTree.fromstring(to_junit(report)).find(".//testcase[@name='projections']/failure").text
    assert all(word in text for word in ("nan-block-scale", "first.tensor", "zeroed-tensor", "second.tensor"))


def test_a_stage_whose_error_the_loader_took_over_has_failed_and_is_not_unfinished():
    ours, theirs = finding("shape-mismatch"), finding("loader-refuses")
    report = report_of(stage("structure", findings=[ours]), stage("engine", findings=[theirs]))
    report.findings = merged_with_loader(report.findings)
    assert report.count("error") == 1
    assert outcomes(report) == {"verdict": "failure", "structure": "failure", "engine": "failure"}


@pytest.mark.parametrize(
    ("stages", "expected"),
    [
        ([stage("structure"), stage("mla", unfinished="no kernel")], {"structure": "green", "mla": "error"}),
        ([skipped_stage("quality")], {"quality": "skipped"}),
        ([], {}),
    ],
)
def test_an_incomplete_run_is_never_green(stages, expected):
    assert outcomes(report_of(*stages)) == {"verdict": "error", **expected}
