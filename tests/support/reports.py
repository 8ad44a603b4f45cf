"""Reports made up for tests of what renders them."""

import random

import pytest

from layerproof.core.findings import Finding, NotChecked
from layerproof.core.identity import KernelIdentity, ModelIdentity
from layerproof.core.stages import Stage
from layerproof.report.assembly import assemble
from layerproof.report.details import (
    Advice,
    GeneratedText,
    KernelCase,
    LayerDrift,
    ProjectionRow,
    RankedGroup,
    RestoredQuality,
)
from layerproof.report.record import Environment, Outcome, StageResult, StageSummary

MODEL = ModelIdentity(id="org/model", revision="3f2a91c" + "0" * 33, fingerprint="a" * 64)
ENVIRONMENT = Environment(device="NVIDIA H100 80GB HBM3", driver="580.65", versions={"torch": "2.13.0"})
DENSE = ("self_attn.q_a_proj", "self_attn.q_b_proj", "self_attn.kv_proj", "self_attn.o_proj")
EXPERTS = ("gate_proj", "up_proj", "down_proj")

# Text that means something to markdown, HTML, XML, a spreadsheet, a terminal, rich or UTF-8.
HOSTILE = [
    pytest.param(text, id=name)
    for name, text in {
        "html": '</title></svg></details><img src=x onerror="document.title=1"><script>alert(1)</script>&amp;',
        "markdown": "![x](y) [x](y) **x** _x_ ~~x~~ `x` ``x a|b a\\|b \\",
        "lines": "a\n\n# b\n- c\n```\n| d |\r\n---\u2028e",
        "list": "1. a",
        "xml": "]]>\x00\x0b\ufffe<!--",
        "formula": '=HYPERLINK("x"),1',
        "terminal": "\x1b[2J\x1b]0;x\x07\x9b31m\rPASS\b\u202e",
        "rich": "[/bold] [red]x[/red] :smile: {x} {{ 7 * 7 }}",
        "surrogate": "a\ud800b\udcff",
    }.items()
]


def finding(rule="nan-block-scale", severity="error", tensors=("model.layers.1.mlp.up_proj",), **fields):
    defaults = {"blame": "checkpoint", "message": "It has 3 NaN block scales.", "hint": "Export it again."}
    return Finding(rule=rule, severity=severity, tensors=list(tensors), **defaults | {"count": len(tensors)} | fields)


def row(layer=0, projection="mlp.up_proj", expert=None, **fields):
    part = projection if expert is None else projection.replace("experts", f"experts.{expert}")
    defaults = {"name": f"model.layers.{layer}.{part}", "format": "nvfp4", "rows": 3072, "columns": 7168}
    return ProjectionRow(layer=layer, projection=projection, expert=expert, **defaults | fields)


def stage(name, *, findings=(), metrics=None, **fields):
    findings = [found.model_copy(update={"stage": Stage(name)}) for found in findings]
    outcome = Outcome(findings=findings, **fields)
    failed = any(found.severity == "error" for found in findings)
    status = "failed" if failed else "passed" if outcome.unfinished is None else "error"
    summary = StageSummary(name=name, status=status, reason=outcome.unfinished, seconds=4.2, metrics=metrics or {})
    return StageResult(summary=summary, outcome=outcome)


def skipped_stage(name, reason="not asked for"):
    summary = StageSummary(name=name, status="skipped", reason=reason)
    return StageResult(summary=summary, outcome=Outcome(not_checked=[NotChecked(what=name, why=reason)]))


def report_of(*stages, model=MODEL, source=None, environment=ENVIRONMENT, settings=None):
    return assemble(stages, model=model, source=source, environment=environment, settings=settings or {}, seconds=41)


def large_report(layers=61, experts=384):
    """DeepSeek-V4-Pro's counts, with a NaN in one expert of the last layer and a dead expert in the first."""
    noise = random.Random(0)

    def measured(layer, projection, expert=None):
        used = noise.uniform(0.2, 0.45) if expert is None or expert % 24 == 0 else None
        sqnr, amax = noise.gauss(20.4, 0.1), noise.lognormvariate(-1.5 + layer / 50, 0.3)
        figures = {"sqnr_db": sqnr, "worst_row_db": sqnr - 1.5, "gain": noise.gauss(0.997, 0.001), "weight_amax": amax}
        return row(layer, projection, expert, kernel_allowance_used=used, global_scale=amax / 2688, **figures)

    rows = [measured(layer, kind) for layer in range(layers) for kind in DENSE]
    rows += [
        measured(layer, f"mlp.experts.{kind}", expert)
        for layer in range(layers)
        for expert in range(experts)
        for kind in EXPERTS
    ]
    dead, broken = rows[layers * len(DENSE) + 3], rows[-2]
    dead.faults = ["dead-expert"]
    broken.faults, broken.sqnr_db, broken.bad_values = ["nan-block-scale"], float("nan"), 3
    findings = [finding(tensors=[broken.name]), finding("dead-expert", "warning", [dead.name], message="It is zero.")]
    drift = [
        LayerDrift(layer=i, own_error=noise.uniform(0.02, 0.05), drift=0.03 * (i + 1) ** 0.5) for i in range(layers)
    ]
    return report_of(
        stage("structure"), stage("projections", findings=findings, projections=rows), stage("quality", drift=drift)
    )


def report_saying(text):
    """A report of every kind of section, with `text` in each place that a checkpoint or a kernel can reach."""
    model = ModelIdentity(id=text, revision=text)
    found = finding(tensors=[text, text + "2"], message=text, hint=text)
    rows = [row(name=text, projection=text, sqnr_db=3.0, weight_amax=1.0, faults=[found.rule])]
    cases = [
        KernelCase(stage="mla", kernel=text, case=text, passed=passed, metrics={text: text}, repeat=text)
        for passed in (True, False)
    ]
    figures = dict.fromkeys(RestoredQuality.model_fields, 1) | {"served": "weights only"}
    ranking = [RankedGroup(modules=[text, text], added_bytes=1, estimated_kl=0.1)]
    advice = Advice(modules=[text], measured=figures, modelopt=[text], llmcompressor=[text], ranking=ranking)
    return report_of(
        stage("structure", unfinished=text, not_checked=[NotChecked(what=text, why=text)], metrics={text: [text]}),
        stage("projections", findings=[found, found.model_copy(update={"severity": "warning"})], projections=rows),
        stage("mla", kernel_cases=cases, kernels={"mla": KernelIdentity(name=text, origin=text, version=text)}),
        stage("generation", texts=[GeneratedText(prompt=text, streamed=text, reference=text)]),
        stage(
            "quality",
            drift=[LayerDrift(layer=0, own_error=0.1, drift=0.1)],
            metrics={"worst": [{text: text}]},
            advice=advice,
        ),
        model=model,
        source=model,
        settings={"generation": {"prompts": [text]}},
    )
