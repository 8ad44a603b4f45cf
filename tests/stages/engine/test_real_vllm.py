"""Against vLLM itself, with the tests' CPU plugin installed beside it. The tests share its processes."""

import pytest
import torch

from benchmarks import engine_survey
from layerproof.checkpoint.opening import open_folder
from layerproof.core.stages import Stage
from layerproof.pipeline.commands import inspect
from layerproof.selftest.faults import targets as faults
from layerproof.selftest.faults.dialects import modelopts_fp8_without_a_quant_method
from layerproof.selftest.fixture import End, Fixture
from layerproof.settings import Settings
from layerproof.stages.engine import ask
from layerproof.stages.engine.duplicates import merged_with_loader
from layerproof.stages.engine.process import Vllm
from layerproof.stages.fetch import open_headers, resolve
from layerproof.stages.structure import check_structure
from tests.support.checkpoints import CHECKPOINTS
from tests.support.vllm import NEEDS_VLLM, VLLM

pytestmark = NEEDS_VLLM
ENGINE = {"python": VLLM / "bin/python"}


@pytest.fixture(scope="module")
def asked():
    def outcome(model, targets="vllm:h100"):
        if isinstance(model, Fixture):
            model.write()
            model = model.folder
        settings = Settings(targets=targets)
        return ask(vllm, open_headers(resolve(str(model), settings)), settings.targets)

    with Vllm(Settings(engine=ENGINE).engine) as vllm:
        yield outcome


@pytest.fixture
def moe(tmp_path):
    return Fixture(CHECKPOINTS / "qwen3-moe-modelopt", tmp_path / "model", End.LAST)


def named(outcome):
    assert outcome.unfinished is None
    return {finding.rule: finding.tensors for finding in outcome.findings}


@pytest.mark.parametrize(
    ("model", "targets"),
    [
        ("qwen3-moe-ct", "vllm:h100:tp2,vllm:b200:tp2:ep"),
        ("qwen3-moe-modelopt", "vllm:b200:tp2,vllm:h100:tp4:ep"),
        ("qwen3-moe-bf16", "vllm:h100:tp2,vllm:h100:tp2:ep"),
        ("../exports/llama-ct-quip", "vllm:h100:tp1"),
        ("llama-ct-mixed", "vllm:h100:tp1"),
        ("llama-modelopt-fp8kv", "vllm:b200:tp1"),
    ],
)
def test_a_healthy_model_loads_and_draws_nothing(asked, model, targets):
    outcome = asked(CHECKPOINTS / model, targets)
    assert (named(outcome), outcome.not_checked, outcome.metrics.loaded_as) == ({}, [], targets.split(","))


def test_inspect_plays_a_desktop_card():
    report = inspect(str(CHECKPOINTS / "qwen3-moe-modelopt"), Settings(engine=ENGINE, targets="vllm:dgx-spark"))
    assert (report.verdict, report.stage("engine").metrics["loaded_as"]) == ("pass", ["vllm:dgx-spark:tp1"])


@pytest.mark.parametrize(
    ("target", "scale"),
    [("vllm:b200", "weight_scale"), ("vllm:b200:tp2", "weight_scale_2"), ("vllm:b200:tp4:ep", "weight_scale")],
)
def test_the_last_experts_absent_scale_is_named_though_the_loader_lets_it_through(asked, moe, target, scale):
    lost = f"{moe.site('experts.down_proj')}.{scale}"
    del moe.tensors[lost]
    [finding] = asked(moe, target).findings
    assert (finding.rule, finding.tensors) == ("parameter-not-loaded", [lost])
    assert f"on rank {3 if target.endswith('ep') else 0}" in finding.message


@pytest.mark.parametrize(
    ("target", "algorithm", "is_read"),
    [("vllm:b200:tp2:ep", "NVFP4", True), ("vllm:h100", "NVFP4", False), ("vllm:b200", "W4A16_NVFP4", False)],
)
def test_an_experts_absent_input_scale_is_a_fault_where_a_kernel_reads_it(asked, moe, target, algorithm, is_read):
    lost = f"{moe.site('experts.up_proj')}.input_scale"
    del moe.tensors[lost]
    for declaration in moe.declarations:
        declaration["quant_algo"] = algorithm
    assert named(asked(moe, target)) == ({"parameter-not-loaded": [lost]} if is_read else {})


@pytest.mark.parametrize("part", ["o_proj", "k_proj"], ids=["never written", "written in part"])
def test_a_linear_layers_absent_scale_is_named(asked, moe, part):
    lost = f"{moe.site(part)}.weight_scale"
    del moe.tensors[lost]
    assert named(asked(moe)) == {"parameter-not-loaded": [lost]}


def test_a_tensor_that_only_the_last_rank_finds_too_short_is_refused(asked, moe):
    short = f"{moe.site('q_proj')}.weight"
    moe.tensors[short] = moe.tensors[short][:-16].clone()
    [finding] = asked(moe, "vllm:h100:tp2").findings
    assert (finding.rule, finding.tensors, "on rank 1" in finding.message) == ("loader-refuses", [short], True)


def test_a_tensor_that_is_dropped_or_cut_short_is_named(asked, moe):
    bias, long = f"{moe.site('o_proj')}.bias", f"{moe.site('q_proj')}.weight"
    moe.tensors |= {bias: torch.zeros(moe.config["hidden_size"]), long: moe.tensors[long].repeat(2, 1)}
    assert named(asked(moe, "vllm:h100:tp2")) == {"tensor-dropped": [bias, long]}


def test_bytes_that_are_taken_for_values_are_named(asked, moe):
    scale = f"{moe.site('o_proj')}.weight_scale"
    moe.tensors[scale] = moe.tensors[scale].view(torch.uint8)
    assert named(asked(moe)) == {"tensor-cast": [scale]}


def test_a_refusal_is_told_in_vllms_words_with_the_tensor(asked, moe):
    stray = f"{moe.site('o_proj')}.weight_quantizer._amax"
    moe.tensors[stray] = torch.ones(())
    [finding] = asked(moe).findings
    assert (finding.rule, finding.tensors) == ("loader-refuses", [stray])
    assert "There is no module or parameter named" in finding.message


def scale_lost(fixture):
    del fixture.tensors[f"{fixture.site('experts.up_proj')}.weight_scale"]


def members_excluded_by_globs(fixture):
    for leaf in ("q_proj", "k_proj", "v_proj"):
        fixture.dequantise(fixture.site(leaf))
        fixture.exclude(fixture.site(leaf).replace("model.layers", "*"))


def no_producer(fixture):
    del fixture.config["quantization_config"], fixture.quant_config["producer"]


@pytest.mark.parametrize(
    ("plant", "target", "rule"),
    [
        (scale_lost, "vllm:h100", "missing-scale"),
        (members_excluded_by_globs, "vllm:h100", "exclusion-misread"),
        (no_producer, "vllm:h100", "engine-refuses"),
        (modelopts_fp8_without_a_quant_method.plant, "vllm:h100", "engine-refuses"),
        (faults.no_architectures.plant, "vllm:h100", "engine-refuses"),
        (lambda fixture: fixture.config.update(architectures=["Qwen3ForCausalLM"]), "vllm:h100", "wrong-architecture"),
        (faults.tied_head_not_excluded.plant, "vllm:h100", "plain-layer-declared-quantised"),
        (faults.awq_for_vllm.plant, "vllm:h100", "engine-refuses"),
        (lambda fixture: None, "vllm:h100:tp3", "tensor-parallel-misfit"),
    ],
)
def test_a_fault_that_our_rule_sees_too_is_one_error(asked, moe, plant, target, rule):
    plant(moe)
    theirs = [finding.model_copy(update={"stage": Stage.ENGINE}) for finding in asked(moe, target).findings]
    ours = check_structure(open_folder(moe.folder), Settings(targets=target)).findings
    [error] = (finding for finding in merged_with_loader([*ours, *theirs]) if finding.severity == "error")
    assert (error.stage, rule in error.message) == (Stage.ENGINE, True)


def test_a_refusal_of_the_config_names_the_target(asked):
    [finding] = asked(CHECKPOINTS / "llama-ct", "vllm:h100:tp3").findings
    assert "as vllm:h100:tp3 refuses the config" in finding.message and "divisible" in finding.message


def test_a_quantisation_that_vllm_does_not_recognise_has_its_own_hint(asked, moe):
    del moe.config["quantization_config"]["quant_method"]
    [finding] = asked(moe).findings
    assert (finding.rule, "took the checkpoint for unquantised" in finding.hint) == ("loader-refuses", True)


def test_with_no_architectures_it_would_serve_embeddings(asked, moe):
    del moe.config["architectures"]
    [finding] = asked(moe).findings
    assert "embedding model" in finding.message


@pytest.mark.parametrize("needs_it", [False, True])
def test_the_checkpoints_code_is_never_run(asked, moe, tmp_path, needs_it):
    moe.config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    if needs_it:
        moe.config |= {"model_type": "own", "architectures": ["Model"]}
    moe.write()
    (moe.folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    outcome = asked(moe.folder)
    assert (outcome.findings, bool(outcome.unfinished), (tmp_path / "ran").exists()) == ([], needs_it, False)


def test_a_kernel_that_the_played_gpu_lacks_is_no_fault_of_the_checkpoint(asked):
    outcome = asked(CHECKPOINTS / "deepseek-v3-ct", "vllm:b200")
    assert (outcome.findings, outcome.overrules, "could not drive" in outcome.unfinished) == ([], [], True)


def test_the_survey_has_a_row_for_each_checkpoint(tmp_path, capsys):
    model = CHECKPOINTS / "llama-ct"
    (tmp_path / "list").write_text(f"{model}=vllm:h100:tp3\n{model}=sglang:h100\n{tmp_path}/absent\n")
    assert engine_survey.main(["--engine-python", str(ENGINE["python"]), str(model), f"@{tmp_path}/list"]) == 1
    rows = capsys.readouterr().out.splitlines()[2:6]
    assert [row.split(" | ")[1] for row in rows] == ["loads", "error", "not checked", "not checked"]
