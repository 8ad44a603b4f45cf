"""What one engine or GPU refuses and another serves. tests/engines/test_against_vllm.py asks the real vLLM."""

import pytest
import torch

from layerproof.checkpoint.opening import open_folder
from layerproof.selftest.faults import dialects
from layerproof.selftest.faults.completeness import in_fp8
from layerproof.selftest.fixture import End, Fixture
from layerproof.settings import Settings
from layerproof.stages.structure import check_structure
from tests.support.checkpoints import CHECKPOINTS, declare_routing

VLLM, SGLANG = "vllm:h100", "sglang:h100"
LAYER = "model.layers.1"


@pytest.fixture
def copy(tmp_path):
    return lambda name: declare_routing(Fixture(CHECKPOINTS / name, tmp_path / "model", End.LAST))


def findings_of(model, targets=()):
    if isinstance(model, Fixture):
        model.write()
    folder = model.folder if isinstance(model, Fixture) else CHECKPOINTS / model
    findings = check_structure(open_folder(folder), Settings(targets=targets)).findings
    return [finding for finding in findings if finding.rule not in ("missing-mtp", "sensitive-layer-quantised")]


def errors(model, target):
    return [finding.rule for finding in findings_of(model, target) if finding.severity == "error"]


def failing(model):
    return {target for target in (VLLM, SGLANG) if errors(model, target)}


def assert_refused_by(engine, target, model, rule, culprit):
    """One error with the target, and with none one warning that names the engine."""
    for targets, severity in ((target, "error"), ((), "warning")):
        [finding] = findings_of(model, targets)
        assert (finding.rule, finding.severity) == (rule, severity)
        assert engine in finding.message and culprit in finding.tensors


def dequantise(fixture, prefix):
    for weight in fixture.weights:
        if weight.name.startswith(prefix) and weight.dialect:
            fixture.dequantise(weight.name)


def readmit(fixture, entry):
    for excluded in fixture.exclusion_lists:
        excluded.remove(entry)


@pytest.mark.parametrize(
    ("model", "entry", "misled"),
    [
        ("qwen3-moe-modelopt", LAYER + ".self_attn.{}_proj", set()),
        ("qwen3-moe-modelopt", LAYER + ".self_attn.qkv_proj", set()),
        ("qwen3-moe-modelopt", "*.1.self_attn.{}_proj", {VLLM, SGLANG}),
        ("qwen3-moe-modelopt", LAYER + ".self_attn.{}_proj*", {SGLANG}),
        ("qwen3-moe-modelopt", "layers.1.self_attn.{}_proj", {VLLM}),
        ("llama-modelopt", "layers.1.self_attn.{}_proj", set()),
        ("qwen3-moe-ct", r"re:.*1\.self_attn\.{}_proj", set()),
        ("qwen3-moe-ct", LAYER + ".self_attn.qkv_proj", set()),
        ("qwen3-moe-ct", "layers.1.self_attn.{}_proj", {VLLM}),
    ],
)
def test_an_exclusion_is_tried_on_the_fused_name(copy, model, entry, misled):
    fixture = copy(model)
    for letter in "qkv":
        fixture.dequantise(f"{LAYER}.self_attn.{letter}_proj")
        fixture.exclude(entry.format(letter))
    assert failing(fixture) == misled


def test_a_starred_member_misses_in_a_family_with_no_mapper(copy):
    fixture = copy("deepseek-v3-modelopt")
    for name in ("model.layers.0.mlp.gate_proj", "model.layers.0.mlp.up_proj"):
        fixture.dequantise(name)
        fixture.exclude(f"{name}*")
    assert_refused_by("vLLM", VLLM, fixture, "exclusion-misread", name)


@pytest.mark.parametrize(
    ("entry", "misled"),
    [
        (LAYER + ".mlp.experts", set()),
        (LAYER + ".mlp.experts*", set()),
        (LAYER + ".mlp.experts.*", {SGLANG}),
        (LAYER + ".mlp", {SGLANG}),
        ("*.1.mlp.experts.*", {VLLM, SGLANG}),
    ],
)
def test_an_exclusion_is_tried_on_all_experts_at_once(copy, entry, misled):
    fixture = copy("qwen3-moe-modelopt")
    dequantise(fixture, f"{LAYER}.mlp.experts")
    fixture.exclude(entry)
    assert failing(fixture) == misled


def test_one_member_listed_wrongly_is_one_finding(copy):
    fixture = copy("llama-modelopt")
    fixture.exclude(fixture.site("q_proj"))
    [finding] = findings_of(fixture, VLLM)
    assert (finding.rule, finding.tensors) == ("packed-layer-excluded", [fixture.site("q_proj")])


def test_the_keys_of_a_list_are_not_joined(copy):
    fixture = copy("llama-modelopt")
    fixture.quant_config = None
    fixture.dequantise(fixture.site("o_proj"))
    fixture.declarations[0]["exclude_modules"] = [fixture.site("o_proj")]
    assert failing(fixture) == {VLLM, SGLANG}


def test_sglang_takes_an_entry_for_mla_to_mean_every_layer(copy):
    fixture = copy("deepseek-v3-modelopt")
    fixture.make_fit_for_sglang()
    fixture.dequantise(fixture.site("q_b_proj"))
    fixture.exclude(fixture.site("q_b_proj"))
    assert failing(fixture) == {SGLANG}


def test_targets_with_fused_names_load_and_still_need_their_input_scales(copy):
    fixture = copy("llama-ct")
    fixture.declarations[0]["config_groups"]["group_0"]["targets"] = ["re:.*(qkv|o|gate_up|down)_proj"]
    assert errors(fixture, "vllm:b200") == []
    del fixture.tensors[f"{fixture.site('k_proj')}.{fixture.input_scale}"]
    assert errors(fixture, "vllm:b200") == ["missing-input-scale"]


@pytest.mark.parametrize("model", ["qwen3-moe-modelopt", "qwen3-moe-ct", "deepseek-v3-modelopt", "deepseek-v3-ct"])
def test_only_some_families_quantise_a_router_that_is_not_excluded(copy, model):
    fixture = copy(model)
    readmit(fixture, router := fixture.site("mlp.gate"))
    if model.startswith("qwen3"):
        assert_refused_by("vLLM", VLLM, fixture, "plain-layer-declared-quantised", router)
    else:
        assert findings_of(fixture, VLLM) == []
    fixture.quantise(router, fixture.tensors[f"{router}.weight"])
    assert ("engine-refuses" in errors(fixture, VLLM)) == model.startswith("deepseek")


@pytest.mark.parametrize(("rows_of_scales", "is_fault"), [(6, False), (8, False), (12, True)])
def test_the_tiles_of_fp8_keys_may_start_afresh_at_each_head(copy, rows_of_scales, is_fault):
    dialects.in_block_fp8(fixture := copy("llama-ct"))
    fixture.config["head_dim"] = 192
    keys = torch.ones(4 * 192, 128).to(torch.float8_e4m3fn)
    fixture.put(fixture.site("k_proj"), {"weight": keys, "weight_scale_inv": torch.ones(rows_of_scales, 1)})
    assert ("format-mismatch" in errors(fixture, VLLM)) == is_fault


def test_such_a_router_must_be_listed_under_block_fp8_too(copy):
    dialects.in_block_fp8(fixture := copy("qwen3-moe-ct"), tile=32)
    listed, router = fixture.declarations[0]["modules_to_not_convert"], fixture.site("mlp.gate")
    listed[:] = {*listed, *fixture.sites("mlp.gate")}
    assert findings_of(fixture, VLLM) == []
    listed.remove(router)
    assert_refused_by("vLLM", VLLM, fixture, "plain-layer-declared-quantised", router)


def test_a_tied_head_must_be_excluded_from_modelopt(copy):
    fixture = copy("llama-modelopt")
    readmit(fixture, "lm_head")
    assert_refused_by("vLLM", VLLM, fixture, "plain-layer-declared-quantised", "lm_head")


def test_the_class_linear_does_not_reach_the_head(copy):
    fixture = copy("qwen3-moe-ct")
    readmit(fixture, "lm_head")
    assert failing(fixture) == set()
    fixture.quantise("lm_head", fixture.tensors["lm_head.weight"])
    assert failing(fixture) == {VLLM, SGLANG}
    fixture.declarations[0]["config_groups"]["group_0"]["targets"].append("lm_head")
    assert failing(fixture) == set()


@pytest.mark.parametrize(
    ("name", "is_refused"),
    [
        (LAYER + ".mlp.experts.2.up_proj.input_quantizer._amax", True),
        (LAYER + ".self_attn.o_proj.weight_zero_point", True),
        (LAYER + ".mlp.gate.input_global_scale", True),
        ("v_head.summary.weight", True),
        (LAYER + ".self_attn.o_proj.g_idx", False),
        ("model.rotary_emb.inv_freq", False),
    ],
)
def test_a_tensor_with_no_parameter(copy, name, is_refused):
    fixture = copy("qwen3-moe-ct")
    fixture.tensors[name] = torch.ones(1)
    if is_refused:
        assert_refused_by("vLLM", VLLM, fixture, "stray-tensor", name)
    assert failing(fixture) == ({VLLM} if is_refused else set())


@pytest.mark.parametrize(("model", "strays"), [("qwen3-moe-ct", 8), ("qwen3-moe-modelopt", 0)])
def test_only_linear_layers_of_compressed_tensors_refuse_undeclared_input_scales(copy, model, strays):
    fixture = copy(model)
    fixture.quant_config = None
    fixture.declarations[0]["config_groups"]["group_0"]["input_activations"] = None
    assert sum(finding.count for finding in findings_of(fixture, VLLM)) == strays


@pytest.mark.parametrize(
    "edit",
    [
        lambda file: file.pop("producer"),
        lambda file: file["producer"].update(name="mine"),
        lambda file: file["quantization"].update(quant_algo="W4A16_NVFP4"),
        lambda file: file["quantization"].pop("group_size"),
    ],
)
def test_what_vllm_asks_of_hf_quant_config_json_alone(copy, edit):
    fixture = copy("llama-modelopt")
    del fixture.config["quantization_config"]
    assert findings_of(fixture, VLLM) == []
    edit(fixture.quant_config)
    assert_refused_by("vLLM", VLLM, fixture, "engine-refuses", "hf_quant_config.json")


@pytest.mark.parametrize("rewrite", [lambda _: None, dialects.in_modelopt_fp8, in_fp8], ids=["nvfp4", "fp8", "mixed"])
def test_vllm_needs_a_quant_method_whatever_the_algorithm(copy, rewrite):
    fixture = copy("llama-modelopt")
    rewrite(fixture)
    assert findings_of(fixture, VLLM) == []
    del fixture.declarations[0]["quant_method"]
    assert_refused_by("vLLM", VLLM, fixture, "engine-refuses", "config.json")


def test_no_architectures(copy):
    fixture = copy("llama-ct")
    fixture.config["architectures"] = []
    assert_refused_by("vLLM", VLLM, fixture, "engine-refuses", "config.json")
    fixture.config["model_type"] = "gemma2"
    assert "engine-refuses" not in errors(fixture, VLLM)


@pytest.mark.parametrize(
    ("model", "part", "targets", "severity"),
    [
        ("llama-ct", "k_proj", "vllm:rtx5090", "error"),
        ("llama-ct", "k_proj", (), "warning"),
        ("llama-ct", "k_proj", VLLM, None),
        ("llama-modelopt", "k_proj", "vllm:b200", "warning"),
        ("qwen3-moe-ct", "experts.up_proj", "vllm:b200", None),
    ],
)
def test_unequal_input_scales_in_a_fused_group(copy, model, part, targets, severity):
    fixture = copy(model)
    name = fixture.multiply(fixture.site(part), fixture.input_scale, 1 / 3)
    found = [(finding.rule, finding.severity, finding.tensors) for finding in findings_of(fixture, targets)]
    assert found == [("fused-input-scale-mismatch", severity, [name])] * bool(severity)


@pytest.mark.parametrize(
    ("model", "target", "severity", "is_refused"),
    [
        ("qwen3-moe-modelopt", "sglang:b200", "warning", False),
        ("qwen3-moe-modelopt", "sglang:dgx-spark", "error", True),
        ("qwen3-moe-ct", "sglang:b200", "error", False),
        ("qwen3-moe-ct", SGLANG, "error", True),
    ],
)
def test_what_sglang_does_with_an_experts_unequal_global_scales(copy, model, target, severity, is_refused):
    fixture = copy(model)
    fixture.multiply(fixture.site("experts.up_proj"), fixture.global_scale, 2)
    [finding] = findings_of(fixture, target)
    assert (finding.severity, "refused at start-up" in finding.hint) == (severity, is_refused)


def test_sglang_takes_modelopts_nvfp4_for_w4a4(copy):
    fixture = copy("llama-modelopt")
    fixture.quant_config = None
    fixture.declarations[0]["config_groups"]["group_0"]["input_activations"] = None
    fixture.tensors = {name: each for name, each in fixture.tensors.items() if not name.endswith("input_scale")}
    assert_refused_by("SGLang", "sglang:b200", fixture, "w4a4-without-input-scales", "model.layers.0.mlp.up_proj")
    assert findings_of(fixture, f"{SGLANG},vllm:b200") == []
    fixture.declarations[0]["quant_algo"] = "W4A16_NVFP4"
    assert findings_of(fixture, "sglang:b200") == []


@pytest.mark.parametrize(("key", "value"), [("topk_method", None), ("topk_method", "greedy"), ("scoring_func", None)])
def test_vllm_takes_deepseeks_routing_from_keys_that_transformers_does_without(copy, key, value):
    fixture = copy("deepseek-v3-modelopt")
    fixture.make_fit_for_sglang()
    assert failing(fixture) == set()
    del fixture.config[key]
    fixture.config |= {key: value} if value else {}
    [finding] = findings_of(fixture, VLLM)
    assert (finding.rule, finding.severity, key in finding.message) == ("routing-not-declared", "error", True)
    assert findings_of(fixture, SGLANG) == findings_of(fixture) == []


@pytest.mark.parametrize(
    ("model", "config", "is_stray"),
    [
        ("llama-ct", {}, True),
        ("llama-ct", {"architectures": ["OwnForCausalLM"]}, False),
        ("qwen3-moe-ct", {}, False),
    ],
)
def test_a_norm_in_every_layer_that_the_family_lacks_is_a_stray(copy, model, config, is_stray):
    fixture = copy(model)
    fixture.config |= config
    for layer in range(fixture.config["num_hidden_layers"]):
        fixture.tensors.setdefault(f"model.layers.{layer}.self_attn.q_norm.weight", torch.ones(32))
    assert errors(fixture, VLLM) == ["stray-tensor"] * is_stray


def test_layers_that_an_engine_takes_only_plain(copy):
    assert failing(copy("deepseek-v3-ct")) == {SGLANG}
    [finding] = findings_of("deepseek-v4-modelopt", VLLM)
    assert finding.rule == "engine-refuses" and all("compressor" in name for name in finding.tensors)


@pytest.mark.parametrize(
    ("model", "target", "fits"),
    [
        ("qwen3-moe-modelopt", "vllm:b200:tp2", True),  # its experts are 64 wide
        ("qwen3-moe-modelopt", "vllm:l40s:tp2", True),
        ("qwen3-moe-modelopt", "vllm:rtx-pro-6000:tp2", False),
        ("qwen3-moe-modelopt", "vllm:dgx-spark:tp2", False),
        ("qwen3-moe-modelopt", "vllm:dgx-spark:tp2:ep", True),
        ("qwen3-moe-modelopt", "sglang:h100:tp2", True),
        ("qwen3-moe-ct", "sglang:h100:tp2", False),
        ("qwen3-moe-ct", "sglang:b200:tp2", True),
        ("llama-modelopt", "vllm:rtx-pro-6000:tp4", True),
    ],
)
def test_sizes_go_by_the_kernel(model, target, fits):
    assert errors(model, target) == ([] if fits else ["tensor-parallel-misfit"])


@pytest.mark.parametrize(("target", "fits"), [("vllm:h100", True), ("vllm:b200", False), ("sglang:h100", False)])
def test_experts_that_cannot_be_dealt_out_evenly(copy, target, fits):
    fixture = copy("qwen3-moe-modelopt")
    fixture.config["num_local_experts"] = 3
    for router in fixture.sites("mlp.gate"):
        fixture.take(router.replace("gate", "experts.3"))
        fixture.tensors[f"{router}.weight"] = fixture.tensors[f"{router}.weight"][:3].clone()
    assert errors(fixture, f"{target}:tp2") == []
    assert errors(fixture, f"{target}:tp2:ep") == ([] if fits else ["tensor-parallel-misfit"])
