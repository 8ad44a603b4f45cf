import math

import pytest

from layerproof.core.catalogue import catalogue
from layerproof.core.findings import NotChecked
from layerproof.core.identity import KernelIdentity, ModelIdentity
from layerproof.report.comparison.changes import NEED_A_SOURCE, compare
from layerproof.report.details import KernelCase, LayerDrift
from layerproof.report.record import Environment
from tests.support.reports import ENVIRONMENT, MODEL, finding, report_of, row, skipped_stage, stage

NO_SOURCE = NotChecked(what="nibble order", why="give --source")


def changes(before, after):
    return [f"{change.kind} | {change.what} | {change.detail}" for change in compare(before, after).items]


def kinds(before, after):
    return [change.kind for change in compare(before, after).items if change.what == "warning dead-expert"]


def run(*findings, settings=None, **fields):
    return report_of(stage("structure"), stage("projections", findings=findings, **fields), settings=settings)


def dead(*tensors, severity="warning"):
    return finding("dead-expert", severity, tensors)


def test_equal_runs_have_no_changes():
    assert changes(*(run(dead("a"), projections=[row(sqnr_db=math.nan)]) for _ in range(2))) == []


@pytest.mark.parametrize(
    ("before", "after", "change"),
    [
        ([], [dead("a", "b")], "new | warning dead-expert | in a and 1 more"),
        ([dead("a")], [], "gone | warning dead-expert | was in a"),
        ([dead("a")], [dead("a"), dead("b")], "worse | warning dead-expert | from 1 to 2 cases"),
        ([dead("a", "b")], [dead("a")], "better | warning dead-expert | from 2 to 1 case"),
        ([dead("a")], [dead("a", severity="error")], "worse | error dead-expert | was warning"),
        ([dead("a")], [dead("b")], "new | warning dead-expert | now in b"),
    ],
)
def test_findings_are_new_gone_worse_or_better(before, after, change):
    assert changes(run(*before), run(*after)) == [change]


@pytest.mark.parametrize(
    "lesser",
    [
        report_of(stage("structure")),
        report_of(stage("structure"), skipped_stage("projections")),
        run(unfinished="the worker died"),
        run(not_checked=[NO_SOURCE]),
        run(settings={"rules": {"dead-expert": "ignore"}}),
    ],
    ids=["no such stage", "skipped", "unfinished", "no source", "rule ignored"],
)
def test_a_run_that_checked_less_proves_a_finding_neither_new_nor_gone(lesser):
    assert kinds(lesser, run(dead("a"))) == ["not compared"]
    assert kinds(run(dead("a")), lesser) == ["not compared"]


def test_what_neither_run_checked_hides_nothing():
    sampled = [[NotChecked(what=f"the kernel on {n:,} projections", why="they are sampled")] for n in (999, 1000)]
    assert kinds(run(not_checked=sampled[0]), run(dead("a"), not_checked=sampled[1])) == ["new"]


def test_what_a_source_brought_to_light_may_not_be_new():
    assert kinds(run(), report_of(stage("projections", findings=[dead("a")]), source=MODEL)) == ["not compared"]


@pytest.mark.parametrize(("rule", "kind"), [("config-differs", "not compared"), ("missing-weight", "gone")])
def test_only_a_source_could_show_a_difference_from_it_to_be_gone(rule, kind):
    before = report_of(stage("structure", findings=[finding(rule)]), source=MODEL)
    found = compare(before, report_of(stage("structure"))).items
    assert [change.kind for change in found if rule in change.what] == [kind]
    assert catalogue().keys() >= NEED_A_SOURCE


def test_stages_that_only_one_run_had_or_finished_are_named():
    before = report_of(stage("structure"), stage("mla"), stage("flex"))
    after = report_of(stage("structure"), stage("mla", unfinished="no kernel"), stage("linear"))
    assert changes(before, after) == [
        "worse | mla | no longer finishes",
        "not compared | linear | not run before",
        "not compared | flex | not run this time",
    ]


def test_figures_are_worse_only_beyond_the_noise_and_where_both_runs_measured():
    def measured(*sqnrs):
        return run(projections=[row(layer, sqnr_db=sqnr) for layer, sqnr in enumerate(sqnrs)])

    assert changes(measured(20.4, 20.4, None), measured(20.0, None, 3.0)) == []
    assert changes(measured(20.4, 20.4, 15.0), measured(18.0, 14.0, 20.0)) == [
        "worse | SQNR (dB) | from 20.4 to 14.0 in layer 1 mlp.up_proj, and 1 more",
        "better | SQNR (dB) | from 15.0 to 20.0 in layer 2 mlp.up_proj",
    ]
    assert changes(measured(20.4), measured(math.nan)) == [
        "worse | SQNR (dB) | from 20.4 to NaN in layer 0 mlp.up_proj"
    ]


def test_a_kernel_nearer_its_limit_and_a_noisier_layer_are_worse_though_both_pass():
    def measured(used, error):
        case = KernelCase(stage="mla", kernel="flash-mla", case="one key", passed=True, allowance_used=used)
        drift = LayerDrift(layer=7, own_error=error, drift=error)
        return report_of(
            stage("mla", kernel_cases=[case]), stage("quality", drift=[drift], metrics={"mean_kl": error * 5})
        )

    assert changes(measured(0.4, 0.040), measured(0.5, 0.045)) == []
    assert changes(measured(0.4, 0.04), measured(0.9, 0.08)) == [
        "worse | tolerance used by kernel cases | from 40% to 90% in mla flash-mla one key",
        "worse | own error | from 4.0% to 8.0% in layer 7",
        "worse | mean KL divergence | from 0.2 to 0.4 with weights only",
    ]


def test_weights_libraries_gpu_kernels_and_settings_are_reported_when_they_change():
    def made(model, environment, version, settings):
        kernels = {"mla": KernelIdentity(name="flash-mla", origin="hub", version=version)}
        return report_of(stage("mla", kernels=kernels), model=model, environment=environment, settings=settings)

    before = made(MODEL, ENVIRONMENT, "v1", {"out": "/a", "generation": {"max_new_tokens": 12}})
    after = made(
        ModelIdentity(id=MODEL.id, revision="b" * 40, fingerprint="c" * 64),
        Environment(device="NVIDIA H200", driver="590.1", versions={"torch": "2.14.0"}),
        "v2",
        {"out": "/b", "generation": {"max_new_tokens": 4}},
    )
    assert changes(before, after) == [
        "changed | revision | from 3f2a91c to bbbbbbb",
        "changed | weights or config | from aaaaaaa to ccccccc",
        "changed | setting generation.max_new_tokens | from 12 to 4",
        "changed | device | from NVIDIA H100 80GB HBM3 to NVIDIA H200",
        "changed | driver | from 580.65 to 590.1",
        "changed | torch | from 2.13.0 to 2.14.0",
        "changed | kernel for mla | from v1 to v2",
    ]


def test_weights_that_were_not_read_are_neither_changed_nor_the_same():
    read, unread = ModelIdentity(id="/m", fingerprint="a" * 64), ModelIdentity(id="/m")
    before = report_of(stage("structure"), model=read)
    after = report_of(stage("structure"), model=unread, environment=Environment(versions=ENVIRONMENT.versions))
    assert [(change.kind, change.what) for change in compare(before, after).items] == [("not compared", "weights")]


def test_a_kl_divergence_at_another_context_is_not_called_worse():
    def at(context, kl):
        return report_of(stage("quality", metrics={"context": context, "mean_kl": kl}))

    assert changes(at(256, 0.1), at(256, 0.3)) == ["worse | mean KL divergence | from 0.1 to 0.3 with weights only"]
    assert changes(at(256, 0.1), at(4096, 0.3)) == [
        "not compared | mean KL divergence | from 0.1 to 0.3 with weights only, but the runs have different context "
        "lengths"
    ]


def test_another_source_is_reported():
    before, after = (report_of(stage("structure"), source=source) for source in (None, ModelIdentity(id="/bf16")))
    assert changes(before, after) == ["changed | source | from none to /bf16"]


def test_a_setting_that_an_earlier_release_lacked_is_no_change_but_a_regraded_rule_is():
    before = report_of(stage("structure"), settings={"quality": {"max_kl": 1}, "rules": {}})
    settings = {"quality": {"max_kl": 2, "advice": False}, "rules": {"dead-expert": "ignore"}}
    changes = compare(before, report_of(stage("structure"), settings=settings)).items
    assert {change.what for change in changes if "setting" in change.what} == {
        "setting quality.max_kl",
        "setting rules.dead-expert",
    }
