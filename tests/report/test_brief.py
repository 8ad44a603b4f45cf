import pytest

from layerproof.core.findings import NotChecked
from layerproof.core.identity import ModelIdentity
from layerproof.report.brief import to_brief
from layerproof.report.files import load_report, remove_report, write_files
from layerproof.report.wording import visible
from layerproof.settings import Settings
from tests.report.test_markdown import tokens
from tests.report.test_schema import FORMAT_1
from tests.support.reports import HOSTILE, finding, large_report, report_of, report_saying, stage


def markup(report):
    return [token.type for token in tokens(to_brief(report)) if token.type not in ("text", "code_inline")]


@pytest.mark.parametrize("text", HOSTILE)
def test_hostile_text_makes_no_markup(text):
    report = report_saying(text)
    assert markup(report) == markup(report_saying("plain"))
    assert visible(text) in [token.content for token in tokens(to_brief(report)) if token.type == "code_inline"]


def test_a_checkpoints_text_mentions_nobody():
    page = to_brief(report_of(stage("structure", findings=[finding(message="Ask @someone now")])))
    assert "Ask `@someone` now" in page


def test_targets_are_spelled_as_they_were_given():
    report = report_of(stage("structure"))
    report.settings = Settings(targets=["vllm:b200", "sglang:h100:tp8:ep"]).model_dump(mode="json")
    assert "for vllm:b200:tp1, sglang:h100:tp8:ep" in to_brief(report)


def test_it_names_no_folder_bucket_or_host():
    model, source = ModelIdentity(id="/home/ann/my work/export"), ModelIdentity(id="s3://secret/team/base")
    said = f"{model.id}/config.json, '/mnt/private/x.py', {source.id} and http://10.1.2.3:8000 differ by 1/2 in </s>."
    unchecked = [NotChecked(what=said, why=said)]
    broken = stage("structure", findings=[finding(message=said)], unfinished=said, not_checked=unchecked)
    page = to_brief(report_of(broken, model=model, source=source))
    assert [word for word in ("ann", "work", "private", "secret", "team", "10.1") if word in page] == []
    assert page.startswith("### ❌\xa0**FAIL** `export`\n")
    assert r"export/config.json, 'x.py', base and … differ by 1/2 in \</s\>." in page


def test_it_gives_the_figures_and_owns_up_to_ignored_rules():
    report = load_report(FORMAT_1)
    report.settings["rules"] = {"dead-expert": "ignore"}
    page = to_brief(report)
    assert "| weights only | 0.00652 ± 0.00051 | 93.4% ± 0.6% |" in page
    assert "dead-expert as ignore" in page


def test_it_stays_short():
    report = large_report(layers=8, experts=8)
    report.findings = [finding(message="long " * 10_000)] * 50
    page = to_brief(report)
    assert len(page) < 10_000
    assert "40 more findings" in page


def test_it_is_removed_with_the_other_files_but_a_page_that_quotes_it_is_not(tmp_path):
    report = report_of(stage("structure"))
    write_files(report, tmp_path)
    remove_report(tmp_path)
    assert not list(tmp_path.iterdir())
    (tmp_path / "report.md").write_text(f"# Our release\n\n{to_brief(report)}")
    remove_report(tmp_path)
    assert (tmp_path / "report.md").exists()
