"""junit.xml: a test case for the verdict and for each stage. Only a pass leaves it green."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from layerproof.core.findings import Finding
from layerproof.report.headline import headline, model_key, subject
from layerproof.report.record import Report, StageSummary
from layerproof.report.wording import visible


def to_junit(report: Report) -> str:
    suite = Element("testsuite", name=subject(report), timestamp=f"{report.finished_at:%Y-%m-%dT%H:%M:%S}")
    classname = f"layerproof.{model_key(report.model.id)}"

    def case(name: str, seconds: float = 0.0) -> Element:
        return SubElement(suite, "testcase", classname=classname, name=visible(name), time=f"{seconds:.3f}")

    verdict = case("verdict")
    if report.verdict != "pass":
        problem = "failure" if report.verdict == "fail" else "error"
        SubElement(verdict, problem, type=report.verdict, message=headline(report))
    for stage in report.stages:
        findings = [finding for finding in report.findings if finding.stage == stage.name]
        _add_findings(case(stage.name, stage.seconds), stage, findings)
    stage_reasons = {(stage.name, stage.reason) for stage in report.stages}
    for unchecked in report.not_checked:
        if (unchecked.stage, unchecked.why) not in stage_reasons:
            SubElement(case(f"not checked: {unchecked.what}"), "skipped", message=visible(unchecked.why))

    root = Element("testsuites", name="layerproof")
    root.append(suite)
    counts = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    for element in (root, suite):
        element.attrib |= {name: str(len(suite.findall(path))) for name, path in counts.items()}
        element.set("time", f"{report.seconds:.3f}")
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _add_findings(case: Element, stage: StageSummary, findings: list[Finding]) -> None:
    if errors := [finding for finding in findings if finding.severity == "error"]:
        rules = ", ".join(dict.fromkeys(finding.rule for finding in errors))
        SubElement(case, "failure", type=rules, message=visible(errors[0].message)).text = _as_text(errors)
    elif stage.status == "failed":
        SubElement(case, "failure", message="Its error is reported under a later stage, which met the same fault.")
    elif stage.status != "passed":
        SubElement(case, "skipped" if stage.status == "skipped" else "error", message=visible(stage.reason or ""))
    if lesser := [finding for finding in findings if finding.severity != "error"]:
        SubElement(case, "system-out").text = _as_text(lesser)


def _as_text(findings: Iterable[Finding]) -> str:
    def lines(finding: Finding) -> list[str]:
        title = f"{finding.severity}  {finding.rule}  ({finding.blame})"
        return [title, finding.message, *(f"  {name}" for name in finding.tensors), finding.hint]

    return "\n\n".join("\n".join(map(visible, lines(finding))) for finding in findings)
