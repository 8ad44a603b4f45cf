"""The stage around the script, with a shell script in place of vLLM's Python."""

import json
import sys

import psutil
import pytest
import torch
from safetensors import safe_open

from layerproof.cli.app import run
from layerproof.core.errors import UsageError
from layerproof.flows.trust import on_this_worker
from layerproof.pipeline.commands import inspect
from layerproof.selftest.fixture import End, Fixture
from layerproof.settings import Settings
from tests.support.checkpoints import CHECKPOINTS, copy_of
from tests.support.waiting import patiently_until

MODEL, AWQ = CHECKPOINTS / "qwen3-moe-modelopt", CHECKPOINTS / "llama-modelopt-awq"
LOADED = {"step": "done", "version": "0.35.0", "model": "Qwen3MoeForCausalLM", "quantization": "modelopt_fp4"}
LAYER = "model.layers.0"
HOLDS_200_MB = "import time; held = bytes([1]) * 200_000_000; time.sleep(600)"


def rank(model=MODEL, *, dropped=(), **record):
    """A rank that used every tensor but those."""
    with safe_open(model / "model.safetensors", "np") as file:
        return {"rank": 0, "parameters": [], "otherwise_used": list({*file.keys()} - {*dropped})} | record


@pytest.fixture
def python_that(tmp_path):
    def write(script):
        file = tmp_path / "python"
        file.write_text(f"#!/bin/sh\n{script}\n")
        file.chmod(0o755)
        return file

    return write


@pytest.fixture
def replying(python_that, tmp_path):
    def report(reply, model=MODEL, **settings):
        (tmp_path / "reply.json").write_text(json.dumps(LOADED | {"ranks": [rank(model)]} | reply))
        python = python_that(
            f'echo "$3 $4 $5" >> {tmp_path}/asked\n'
            f'while read -r line; do echo "$line" >> {tmp_path}/asked; cp {tmp_path}/reply.json a; mv a reply; done'
        )
        return inspect(str(model), Settings(engine={"python": python}, **settings))

    return report


def rules(report):
    return {finding.rule: finding.severity for finding in report.findings if finding.stage == "engine"}


def test_it_is_skipped_without_the_flag_or_a_vllm_target(replying):
    for report in (inspect(str(MODEL), Settings()), replying({}, targets="sglang:h100")):
        assert (report.verdict, report.stage("engine").status) == ("pass", "skipped")


def asked(folder):
    """Each GPU that the script was started for, and each request."""
    lines = (folder / "asked").read_text().splitlines()
    return [tuple(json.loads(line).values())[1:] if line.startswith("{") else line for line in lines]


def test_with_no_target_it_plays_one_h100(replying, tmp_path):
    assert replying({}).stage("engine").metrics["loaded_as"] == ["vllm:h100:tp1"]
    assert asked(tmp_path) == ["h100 9 0", (1, False, [0])]


def test_each_gpu_is_started_once_and_plays_the_ranks_that_differ(replying, tmp_path):
    report = replying({}, targets="vllm:rtx-5090:tp4,sglang:h100,vllm:rtx-5090:tp4:ep,vllm:spark")
    assert asked(tmp_path) == [
        *("rtx-pro-6000 12 0", (4, False, [0, 3]), (4, True, [0, 1, 2, 3])),
        *("dgx-spark 12 1", (1, False, [0])),
    ]
    assert "the loader of sglang:h100:tp1" in [each.what for each in report.not_checked]


def test_the_flag_adds_the_stage_to_a_profile_without_it(python_that, tmp_path):
    flags = ["--config", "quick", "--stages", "structure", "--engine-python", str(python_that("exit 1"))]
    assert run(["check", str(MODEL), *flags]) == 3


def test_a_python_that_does_not_exist_is_misuse(tmp_path):
    with pytest.raises(UsageError, match="--engine-python"):
        inspect(str(MODEL), Settings(engine={"python": tmp_path / "nothing"}))


def test_a_deployed_runs_parameters_may_not_name_a_python():
    with pytest.raises(UsageError, match=r"engine\.python loads code"):
        on_this_worker(Settings(engine={"python": sys.executable}))


def test_it_is_given_headers_and_configs_but_no_weights_or_code(python_that, tmp_path):
    model = copy_of("llama-ct", tmp_path)
    (model / "configuration_evil.py").write_text("raise SystemExit")
    python = python_that(f"""cp -r "$(head -1 | cut -d'"' -f4)" {tmp_path}/given""")
    inspect(str(model), Settings(engine={"python": python}))
    given, original = ((folder / "model.safetensors").read_bytes() for folder in (tmp_path / "given", model))
    end = 8 + int.from_bytes(original[:8], "little")
    assert given == original[:end] + bytes(len(original) - end)
    assert (tmp_path / "given/config.json").exists() and not list((tmp_path / "given").glob("*.py"))


@pytest.mark.parametrize(
    ("script", "limits", "cause"),
    [
        ("echo Segmentation fault; exit 139", {}, "Segmentation fault"),
        ("echo '{' > reply", {}, "gave no answer"),
        ("sleep 600 & {note}; wait", {"timeout_seconds": 0.5}, "engine.timeout_seconds"),
        (f"{sys.executable} -c '{HOLDS_200_MB}' & {{note}}; wait", {"memory_gb": 0.1}, "engine.memory_gb"),
    ],
)
def test_a_script_that_fails_leaves_the_run_incomplete(python_that, tmp_path, script, limits, cause):
    pid = tmp_path / "pid"
    python = python_that(script.replace("{note}", f"echo $! > new; mv new {pid}"))  # it may be killed at any step
    report = inspect(str(MODEL), Settings(engine={"python": python, **limits}))
    assert (report.verdict, rules(report)) == ("incomplete", {})
    assert cause in report.stage("engine").reason
    if pid.exists():
        patiently_until(lambda: has_ended(int(pid.read_text())))


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_file_that_cannot_be_started_leaves_the_run_incomplete(python_that):
    python = python_that("")
    python.write_bytes(b"for another machine")
    report = inspect(str(MODEL), Settings(engine={"python": python}))
    assert (report.verdict, "cannot be started" in report.stage("engine").reason) == ("incomplete", True)


@pytest.mark.slow
@pytest.mark.parametrize(("version", "cause"), [(None, "No module named 'vllm'"), ("0.2.7", "drive vLLM 0.2.7")])
def test_no_vllm_or_one_that_the_script_cannot_drive_is_no_fault(python_that, tmp_path, version, cause):
    if version:
        (tmp_path / "site/vllm").mkdir(parents=True)
        (tmp_path / "site/vllm/__init__.py").write_text(f"__version__ = {version!r}")
    python = python_that(f'PYTHONPATH=$PYTHONPATH:{tmp_path}/site exec {sys.executable} "$@"')
    report = inspect(str(MODEL), Settings(engine={"python": python}))
    assert (report.verdict, rules(report)) == ("incomplete", {})
    assert cause in report.stage("engine").reason


def raised(kind, text, file="model_executor/models/qwen3.py", **how):
    return {"type": kind, "text": text, "file": file, "on_purpose": True} | how


@pytest.mark.parametrize(
    ("step", "error", "verdict"),
    [
        ("config", raised("ValueError", "Unknown ModelOpt quant algo", "config/model.py"), "fail"),
        ("config", raised("StrictDataclassClassValidationError", "got 10 and 8", raised_in="library"), "fail"),
        ("build", raised("AssertionError", "5 is not divisible by 2"), "fail"),
        ("build", raised("NotImplementedError", "No compressed-tensors compatible scheme was found"), "fail"),
        ("load", raised("KeyError", "'model.layers.0.meta.kernel'", on_purpose=False), "fail"),
        ("load", raised("RuntimeError", "exceeds dimension size", raised_in="script", on_purpose=False), "fail"),
        ("build", raised("RuntimeError", "Min capability: 89", "layers/quantization/a.py"), "fail"),
        ("build", raised("RuntimeError", "Offload requires huge pages"), "incomplete"),
        ("setup", raised("ValueError", "anything"), "incomplete"),
        ("config", raised("ValueError", "pass `trust_remote_code=True`"), "incomplete"),
        ("config", raised("AmbiguousAttributeError", "a per-layer attribute", raised_in="library"), "incomplete"),
        ("build", raised("ValueError", "No valid MLA prefill", "platforms/interface.py"), "incomplete"),
        ("build", raised("ValueError", "not enough values to unpack", on_purpose=False), "incomplete"),
        ("build", raised("RuntimeError", "it did not start", causes=["ImportError"]), "incomplete"),
        ("build", raised("AssertionError", "no device", raised_in="torch"), "incomplete"),
        ("load", raised("ModuleNotFoundError", "quack"), "incomplete"),
        ("load", raised("TypeError", "unhashable type", raised_in="script", on_purpose=False), "incomplete"),
        ("load", raised("RuntimeError", "Cannot copy out of meta tensor", raised_in="script"), "incomplete"),
    ],
)
def test_a_refusal_is_told_from_a_failure_of_the_platform(replying, step, error, verdict):
    report = replying({"step": step, "error": error, "tensor": f"{LAYER}.a" if step == "load" else None})
    assert (report.verdict, rules(report)) == (verdict, {"loader-refuses": "error"} if verdict == "fail" else {})


def test_a_refusal_that_two_targets_meet_is_told_once(replying):
    report = replying({"step": "config", "error": raised("ValueError", "No.")}, targets="vllm:h100,vllm:b200")
    assert [finding.rule for finding in report.findings] == ["loader-refuses"]


def written(name, *shares, sources=()):
    """A parameter in as many layers as there are shares."""
    layers = {f"model.layers.{number}": share for number, share in enumerate(shares)}
    return {
        "parameters": [
            {"name": f"{layer}.{name}", "share": share, "sources": [f"{layer}.{source}" for source in sources]}
            for layer, share in layers.items()
        ]
    }


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (written("mlp.gate.weight_scale", 0), "parameter-not-loaded"),
        (written("self_attn.attn.k_scale", 0), None),
        (written("mlp.experts.w13_input_scale", 0), None),
        (written("self_attn.qkv_proj.weight", 0.8, sources=["self_attn.q_proj.weight"]), "parameter-not-loaded"),
        (written("mixer.conv.weight", 0.5, 1, sources=["mixer.q_conv.weight"]), "parameter-not-loaded"),
        (written("mlp.down_proj.weight", 0.9, 0.9, sources=["mlp.down_proj.weight"]), None),
        ({"dropped": [f"{LAYER}.input_layernorm.weight"]}, "tensor-dropped"),
        ({"dropped": ["lm_head.weight", f"{LAYER}.self_attn.o_proj.input_scale"]}, None),
        ({"cut": {f"{LAYER}.self_attn.o_proj.weight": 0.5}}, "tensor-dropped"),
        ({"cut": {f"{LAYER}.input_layernorm.weight": 0.5}}, None),
        ({"casts": {f"{LAYER}.mlp.gate.weight": ["bfloat16", "float8_e4m3fn"]}}, "tensor-cast"),
        ({"casts": {f"{LAYER}.mlp.up_proj.weight_scale": ["uint8", "float8_e4m3fn"]}}, "tensor-cast"),
        ({"casts": {f"{LAYER}.mlp.up_proj.scale": ["float8_e8m0fnu", "float32"]}}, None),
        ({"casts": {f"{LAYER}.mlp.gate.weight": ["float32", "bfloat16"], "a.weight": ["int8", "uint8"]}}, None),
    ],
)
def test_what_the_loader_lets_through(replying, record, expected):
    assert list(rules(replying({"ranks": [rank(**record)]}))) == ([expected] if expected else [])


def test_a_tensor_that_any_rank_reads_to_its_end_is_not_dropped(replying):
    one, other = f"{LAYER}.input_layernorm.weight", "model.embed_tokens.weight"
    assert rules(replying({"ranks": [rank(dropped=[one]), rank(cut={other: 0.5})]})) == {}


@pytest.mark.parametrize(("draft_layers", "expected"), [(1, {}), (0, {"tensor-dropped": "warning"})])
def test_a_layer_past_the_last_may_be_dropped_if_it_is_a_draft(replying, tmp_path, draft_layers, expected):
    model = Fixture(MODEL, tmp_path / "model", End.LAST)
    model.tensors[f"model.layers.{model.config['num_hidden_layers']}.enorm.weight"] = torch.ones(8)
    model.config["num_nextn_predict_layers"] = draft_layers
    model.write()
    assert rules(replying({"ranks": [rank()]}, model.folder)) == expected


@pytest.mark.parametrize(
    ("reply", "targets", "severity"),
    [
        ({}, "vllm:h100", "info"),
        ({}, "vllm:h100,sglang:h100", "error"),
        ({"step": "setup", "error": {"type": "ImportError", "text": "", "files": []}}, "vllm:h100", "error"),
    ],
    ids=["loaded", "another engine too", "not asked"],
)
def test_a_clean_load_overrules_our_own_rule_for_that_engine_alone(replying, reply, targets, severity):
    report = replying(reply, AWQ, targets=targets)
    [finding] = (finding for finding in report.findings if finding.rule == "engine-refuses")
    assert (finding.severity, "overrules" in finding.message) == (severity, severity == "info")
    assert (report.verdict, report.stage("structure").status) == (
        ("pass", "passed") if severity == "info" else ("fail", "failed")
    )


def test_a_load_overrules_no_warning(replying):
    report = replying({}, AWQ, targets="vllm:h100", rules={"engine-refuses": "warning"})
    assert [finding.severity for finding in report.findings if finding.rule == "engine-refuses"] == ["warning"]


def test_a_load_that_drops_a_tensor_overrules_only_the_rule_on_strays(replying, tmp_path):
    model = Fixture(AWQ, tmp_path / "model", End.LAST)
    model.tensors[f"{model.site()}.weight_quantizer._amax"] = torch.ones(())
    model.write()
    report = replying({"ranks": [rank(AWQ)]}, model.folder, targets="vllm:h100")
    graded = {(finding.rule, finding.severity) for finding in report.findings}
    assert graded >= {("stray-tensor", "info"), ("tensor-dropped", "warning"), ("engine-refuses", "error")}


def test_two_faults_stay_two_errors(replying, tmp_path):
    model = Fixture(MODEL, tmp_path / "model", End.LAST)
    model.multiply(model.site("k_proj"), model.global_scale, 2)
    del model.tensors[f"{model.site('o_proj')}.weight_scale"]
    model.write()
    refused = {"step": "load", "error": raised("ValueError", "No."), "tensor": f"{model.site('k_proj')}.weight"}
    findings = replying(refused, model.folder).findings
    errors = {finding.rule for finding in findings if finding.severity == "error"}
    assert errors == {"fused-scale-mismatch", "missing-scale", "loader-refuses"}


@pytest.mark.parametrize(("grade", "expected"), [("error", "loader-refuses"), ("warning", "stray-tensor")])
def test_a_fault_that_both_see_is_one_error_with_all_its_tensors(replying, tmp_path, grade, expected):
    model = Fixture(MODEL, tmp_path / "model", End.LAST)
    strays = [f"{name}.weight_quantizer._amax" for name in model.sites("o_proj")]
    model.tensors |= {name: torch.ones(()) for name in strays}
    model.write()
    refused = {"step": "load", "error": raised("ValueError", "No."), "tensor": strays[0]}
    report = replying(refused, model.folder, targets="vllm:h100", rules={"loader-refuses": grade})
    [error] = (finding for finding in report.findings if finding.severity == "error")
    assert (error.rule, error.tensors, error.count) == (expected, strays, len(strays))
    assert "a quantiser's own state" in error.message and "Remove the tensor" in error.hint


def test_a_draft_model_is_not_asked_about(replying, tmp_path):
    model = Fixture(CHECKPOINTS / "llama-ct", tmp_path / "model", End.LAST)
    model.config["architectures"] = ["LlamaForCausalLMEagle3"]
    model.tensors["fc.weight"] = torch.ones(8, 8)
    model.write()
    assert "draft model" in replying({}, model.folder).stage("engine").reason
    assert not (tmp_path / "asked").exists()
