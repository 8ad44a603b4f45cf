import base64
import math
import re
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from layerproof.core.catalogue import catalogue
from layerproof.core.identity import ModelIdentity
from layerproof.report.details import GeneratedText, KernelCase, LayerDrift
from layerproof.report.document import Line, hint_spans
from layerproof.report.markdown import escape, pages, to_markdown
from layerproof.report.summaries import HIGHLIGHTS
from layerproof.report.wording import visible
from tests.support.reports import HOSTILE, MODEL, finding, report_of, report_saying, row, stage

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
SYNTAX = st.text("ab1 \n\\`*_[]()<>|&~#!-+.=:/@;", min_size=1, max_size=12).map("x{}y".format)


def tokens(markdown):
    return [token for block in PARSER.parse(markdown) for token in (block, *(block.children or ()))]


def structure(report):
    """All that a parser makes of the pages but their text."""
    markdown = "\n\n".join(f"{page.description}\n\n{page.markdown}" for page in pages(report))
    words = {"text", "code_inline"}
    return [(t.type, t.content if t.type == "html_block" else "") for t in tokens(markdown) if t.type not in words]


def page(report, ending):
    return next(page for page in pages(report) if page.key.endswith(ending))


@pytest.mark.parametrize("text", HOSTILE)
def test_hostile_text_makes_no_markup(text):
    report = report_saying(text)
    assert structure(report) == structure(report_saying("plain"))
    for made in pages(report):
        assert (made.description + made.markdown).replace("\n", "").replace("\t", "").replace("\xa0", "").isprintable()
    names = [token.content for token in tokens(page(report, "summary").markdown) if token.type == "code_inline"]
    assert visible(text) in names


@settings(max_examples=60, deadline=None, derandomize=True)
@given(SYNTAX)
def test_no_name_breaks_out_of_its_table_cell(text):
    report = report_of(stage("projections", projections=[row(name=text, sqnr_db=12.5)]))
    parsed = tokens(page(report, "projections").markdown)
    cells = [parsed[index + 1].children for index, token in enumerate(parsed) if token.type == "td_open"]
    assert [[child.type for child in cell] for cell in cells] == [["code_inline"], ["text"], ["text"]]
    assert cells[1][0].content == "12.5"


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.text("ab1 \\`*_[]()<>|&~#!-+.=;", min_size=1, max_size=12).filter(str.strip))
def test_escaped_prose_reads_as_it_was_written(text):
    _, inline, _ = PARSER.parse(escape(text))
    assert [(child.type, child.content) for child in inline.children] == [("text", " ".join(text.split()))]


def test_what_a_rules_hint_has_in_backticks_is_code():
    findings = [rule.at("It is wrong.") for rule in catalogue().values() if "`" in rule.hint + rule.repair_hint]
    markdown = page(report_of(stage("structure", findings=findings)), "summary").markdown
    paragraphs = [token.children for token in tokens(markdown) if token.type == "inline"]
    shown = ["".join(f"{each.markup}{each.content}{each.markup}" for each in children) for children in paragraphs]
    assert findings and {each.hint for each in findings} <= set(shown)
    assert not any("`" in token.content for token in tokens(markdown) if token.type == "text")


def test_other_backticks_in_a_hint_stay_text():
    _, inline, _ = PARSER.parse(to_markdown([Line(*hint_spans("Rename `*a*` and ` b, then run `check`."))]))
    assert [(child.type, child.content) for child in inline.children] == [
        ("text", "Rename `*a*` and ` b, then run "),
        ("code_inline", "check"),
        ("text", "."),
    ]


@pytest.mark.parametrize("address", ["https://example.invalid/x", "www.example.invalid", "someone@example.invalid"])
def test_an_address_is_code_which_no_renderer_links(address):
    assert escape(f"see {address}") == f"see `{address}`"


def test_generated_text_keeps_its_lines_and_cannot_close_its_fence():
    streamed = "def f():\n\treturn 1\n```\n# heading"
    report = report_of(stage("generation", texts=[GeneratedText(prompt="p", streamed=streamed, reference="other")]))
    made = page(report, "generation")
    assert [t.content for t in tokens(made.markdown) if t.type == "fence"] == ["p\n", streamed + "\n", "other\n"]
    assert "differs" in made.markdown


def test_the_summary_card_gives_the_verdict_and_names_stay_searchable():
    message = "model.layers.1.mlp.up_proj has 3 NaN block scales."
    summary = pages(report_of(stage("projections", findings=[finding(message=message)])))[0]
    assert summary.description.startswith("FAIL")
    assert "1 error" in summary.description
    assert message in summary.markdown


def test_an_incomplete_runs_summary_opens_with_the_cause():
    summary = pages(report_of(stage("structure"), stage("mla", unfinished="the kernel cannot load")))[0]
    assert summary.description.startswith("INCOMPLETE")
    assert summary.markdown.index("the kernel cannot load") < summary.markdown.index("Stages")


def test_a_failing_kernel_case_is_in_the_open_with_the_command_that_repeats_it():
    cases = [
        KernelCase(stage="mla", kernel="mine", case=name, passed=used < 1, allowance_used=used, repeat=f"run {name}")
        for name, used in (("healthy", 0.4), ("off", 3.0), ("nan", math.nan))
    ]
    made = page(report_of(stage("mla", kernel_cases=cases)), "kernels")
    assert made.description == "2 of 3 cases failed"
    in_the_open = made.markdown.partition("<details>")[0]
    assert "run nan\nrun off\n" in in_the_open
    assert "healthy" not in in_the_open


def test_a_standard_error_stands_beside_its_figure():
    drift = [LayerDrift(layer=0, own_error=0.1, drift=0.1)]
    report = report_of(stage("quality", drift=drift, metrics={"mean_kl": 0.25, "mean_kl_se": 0.01}))
    assert "| `mean_kl` | 0.25 ± 0.01 |" in page(report, "quality").markdown


def test_a_stage_that_the_report_has_no_code_for_is_shown_with_its_metrics(monkeypatch):
    monkeypatch.delitem(HIGHLIGHTS, "shard")
    summary = page(report_of(stage("shard", metrics={"novelty": 7})), "summary").markdown
    assert "| shard |" in summary
    assert "| `novelty` | 7 |" in summary


def test_keys_follow_the_model_across_revisions_and_tell_models_apart():
    def keys(model):
        return [page.key for page in pages(report_of(stage("projections", projections=[row()]), model=model))]

    assert keys(MODEL) == keys(ModelIdentity(id=MODEL.id, revision="b" * 40))
    ids = ["org/model", "org/Model", "org-model", "/a/x/ckpt", "/b/x/ckpt", "/模型", "/" + "x" * 300, "/\udcff", ""]
    every = [key for id in ids for key in keys(ModelIdentity(id=id))]
    assert len(set(every)) == 3 * len(ids)
    assert all(re.fullmatch("[a-z0-9][a-z0-9-]{0,80}", key) for key in every)


def test_pictures_are_svg_images_as_wide_as_an_artifact():
    images = [t for made in pages(report_saying("plain")) for t in re.findall(r"base64,([^)]+)", made.markdown)]
    assert [ElementTree.fromstring(base64.b64decode(data)).get("width") for data in images] == ["690"] * 3


def test_a_pass_says_what_it_covers_and_which_rules_were_off():
    settings = {"rules": {"dead-expert": "ignore"}}
    summary = page(report_of(stage("structure"), settings=settings), "summary").markdown
    checked, not_checked = summary.partition("# Checked")[2].split("# Not checked")
    assert "tensor shapes" in checked and "no --source" in checked
    assert "ignored in the config" in not_checked
    assert "# Checked" not in page(report_of(stage("structure", findings=[finding()])), "summary").markdown
