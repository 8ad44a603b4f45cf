"""The comparison with a source: recipes, the source's own formats, and fused or stacked tensors."""

import re

import pytest
import torch

from layerproof.checkpoint.opening import open_folder
from layerproof.checkpoint.recipe import Recipe
from layerproof.formats.nvfp4 import codec
from layerproof.formats.nvfp4.swizzle import swizzle
from layerproof.selftest.export import write_nvfp4_copy
from tests.support.checkpoints import QUANTISED, source_of

LAYER = "model.layers.1"
DOWN = f"{LAYER}.mlp.down_proj"
RECIPES = ["llama-modelopt", "llama-ct-gptq", "llama-modelopt-awq"]


def rules_naming(outcome, name):
    return {finding.rule for finding in outcome.findings if name in finding.tensors and finding.severity == "error"}


def codes(tensors, name):
    return tensors.get(f"{name}.weight_packed", tensors.get(f"{name}.weight"))


def scale_globally(tensors, name, factor):
    if f"{name}.weight_scale_2" in tensors:
        tensors[f"{name}.weight_scale_2"] *= factor
    else:
        tensors[f"{name}.weight_global_scale"] /= factor


def assert_all_compared(outcome):
    assert outcome.findings == []
    assert all(row.sqnr_db is not None for row in outcome.projections)


@pytest.mark.parametrize("name", QUANTISED)
def test_healthy_checkpoints_match_their_source(run, name, device):
    assert_all_compared(run(name, source_of(name), device=device))


@pytest.mark.parametrize("factor", [0.7, 1.2])
@pytest.mark.parametrize(
    "part", ["self_attn.q_proj", "self_attn.v_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"]
)
@pytest.mark.parametrize("model", RECIPES)
def test_no_recipe_excuses_a_wrong_global_scale(run, edited, model, part, factor):
    name = f"{LAYER}.{part}"
    outcome = run(edited(model, lambda t: scale_globally(t, name, factor)), "llama-bf16")
    assert rules_naming(outcome, name) == {"global-scale-off"}


@pytest.mark.parametrize(
    ("change", "culprit"),
    [
        (lambda t: t[f"{LAYER}.input_layernorm.weight"][5].mul_(3), "input_layernorm"),
        (lambda t: t[f"{LAYER}.input_layernorm.weight"][:16].zero_(), "input_layernorm"),
        (lambda t: t[f"{LAYER}.input_layernorm.weight"][:16].neg_(), "input_layernorm"),
        (lambda t: t[f"{LAYER}.self_attn.q_proj.weight"][:, 8].zero_(), "self_attn.q_proj"),
        (lambda t: t[f"{LAYER}.mlp.up_proj.weight_scale"].view(torch.uint8)[7].sub_(24), "mlp.up_proj"),
        (lambda t: t[f"{DOWN}.weight_scale"].view(torch.uint8)[:, 2].sub_(16), "mlp.down_proj"),
    ],
    ids=["norm tripled", "norm zeroed", "norm negated", "columns zeroed", "row shrunk", "columns shrunk"],
)
def test_awqs_fitted_factors_excuse_no_channel(run, edited, device, change, culprit):
    outcome = run(edited("llama-modelopt-awq", change), "llama-bf16", device=device)
    assert rules_naming(outcome, f"{LAYER}.{culprit}") == {"awq-factors-mismatch"}


def test_awqs_factors_may_not_be_a_little_off_in_many_channels(run, edited):
    def ripple(tensors):
        tensors[f"{LAYER}.input_layernorm.weight"] *= torch.tensor([0.7, 1, 1, 1.3]).repeat(32)

    outcome = run(edited("llama-modelopt-awq", ripple), "llama-bf16")
    assert rules_naming(outcome, f"{LAYER}.input_layernorm") == {"awq-factors-mismatch"}


@pytest.mark.parametrize("offset", [0, 1], ids=["times w", "times 1 + w"])
def test_awq_is_judged_by_the_form_of_norms_that_fits_the_whole_model(run, edited, offset):
    def fold(tensors):
        for name in [name for name in tensors if "post_attention" in name]:
            tensors[name] = (tensors[name].float() + offset) * 2 - offset
            for part in ("gate_proj", "up_proj"):
                scale_globally(tensors, f"{name.rpartition('.post')[0]}.mlp.{part}", 0.5)

    def and_damage(tensors):
        fold(tensors)
        scale_globally(tensors, DOWN, 2 / 3 if offset else 4 / 3)  # what the other reading would cancel

    valid, damaged = (edited("llama-ct", change, model_type="unheard_of") for change in (fold, and_damage))
    assert_all_compared(run(valid, "llama-bf16", projections={"recipe": "awq"}))
    outcome = run(damaged, "llama-bf16", projections={"recipe": "awq"})
    assert rules_naming(outcome, DOWN) == {"global-scale-off"}


@pytest.mark.parametrize(
    ("family", "part"), [("qwen3-moe", "self_attn.k_norm.weight"), ("deepseek-v3", "mlp.gate.e_score_correction_bias")]
)
def test_awq_excuses_no_vector_that_it_cannot_fold_into(run, edited, family, part):
    model = edited(f"{family}-ct", lambda t: t[f"{LAYER}.{part}"].add_(1))
    [finding] = run(model, f"{family}-bf16", projections={"recipe": "awq"}).findings
    assert (finding.rule, finding.tensors) == ("plain-tensor-differs", [f"{LAYER}.{part}".removesuffix(".weight")])


@pytest.mark.parametrize("part", ["attn.attn_sink", "attn.compressor.ape", "ffn.gate.bias", "hc_ffn_fn"])
def test_a_lost_parameter_is_an_error_whatever_it_is_called(run, edited, part):
    outcome = run(edited("deepseek-v4-modelopt", lambda t: t.pop(f"{LAYER}.{part}")), "deepseek-v4-bf16")
    assert rules_naming(outcome, f"{LAYER}.{part}") == {"missing-from-checkpoint"}


def test_a_written_out_head_is_compared_with_the_embedding_that_it_is_tied_to(run, edited):
    def with_head(change):
        return edited("llama-ct", lambda t: t.update({"lm_head.weight": change(t["model.embed_tokens.weight"])}))

    assert_all_compared(run(with_head(torch.clone), "llama-bf16"))
    assert rules_naming(run(with_head(torch.flipud), "llama-bf16"), "lm_head") == {"plain-tensor-differs"}


def test_a_source_in_nvfp4_vouches_for_no_layout(run):
    assert any("may share a fault" in skipped.why for skipped in run("llama-ct", "llama-modelopt").not_checked)


FAULTS = {
    "nibbles-swapped": lambda t: codes(t, DOWN).copy_(codes(t, DOWN) >> 4 | codes(t, DOWN) << 4),
    "scales-swizzled": lambda t: t.update({f"{DOWN}.weight_scale": swizzle(t[f"{DOWN}.weight_scale"])}),
    "damaged-rows": lambda t: codes(t, DOWN)[77].zero_(),
    "source-deviation": lambda t: codes(t, DOWN).copy_(codes(t, DOWN).roll(1, 0)),
}


@pytest.mark.parametrize("rule", FAULTS)
@pytest.mark.parametrize("model", RECIPES)
def test_a_fault_is_diagnosed_under_every_recipe(run, edited, device, model, rule):
    assert rules_naming(run(edited(model, FAULTS[rule]), "llama-bf16", device=device), DOWN) == {rule}


def test_the_diagnosis_says_what_the_remedy_gives(run, edited):
    [finding] = run(edited("llama-ct", FAULTS["nibbles-swapped"]), "llama-bf16").findings
    assert re.search(r"decodes to 20\.\d dB with its nibbles swapped", finding.message)


def test_one_halved_block_scale_is_found(run, edited):
    model = edited("llama-ct", lambda t: t[f"{DOWN}.weight_scale"].view(torch.uint8)[9, 3].sub_(8))
    [finding] = run(model, "llama-bf16").findings
    assert (finding.rule, finding.severity, finding.tensors) == ("damaged-rows", "error", [DOWN])


def test_one_changed_plain_value_is_found_but_a_cast_is_not(run, edited):
    def widen(tensors):
        tensors.update({name: tensor.float() * (1 + 2**-10) for name, tensor in tensors.items()})

    changed = edited("llama-ct", lambda t: t["model.embed_tokens.weight"][200, 3].mul_(1.5))
    assert rules_naming(run(changed, "llama-bf16"), "model.embed_tokens") == {"plain-tensor-differs"}
    assert_all_compared(run("llama-ct", edited("llama-bf16", widen)))


def test_the_recipe_in_the_settings_wins(run):
    assert run("llama-ct-gptq", "llama-bf16", projections={"recipe": "nearest"}).findings[0].rule == "source-deviation"


def test_a_wrong_source_is_one_finding(run, edited):
    def fine_tune(tensors):
        for tensor in tensors.values():
            tensor += torch.randn(tensor.shape) * tensor.abs().mean() * 0.02

    turned = edited("llama-bf16", lambda t: t.update({n: w.T if w.ndim == 2 else w[:8] for n, w in t.items()}))
    for source in ("qwen3-moe-bf16", edited("llama-bf16", fine_tune), turned):
        assert [finding.rule for finding in run("llama-ct", source).findings] == ["wrong-source"]


def test_a_checkpoint_broken_throughout_is_not_taken_for_a_wrong_source(run, edited):
    def scramble(tensors):
        tensors.update({name: tensor.roll(1, 0) for name, tensor in tensors.items() if name.endswith("_packed")})

    [finding] = run(edited("llama-ct", scramble), "llama-bf16").findings
    assert (finding.rule, finding.count) == ("source-deviation", 14)


def test_tensors_on_one_side_only_are_listed(run, edited):
    extra = {"mtp.0.proj.weight": torch.ones(4, 4), f"{LAYER}.self_attn.q_norm.weight": torch.ones(32)}
    model = edited("llama-ct", lambda t: t.update({"model.new.weight": torch.ones(3)}))
    findings = run(model, edited("llama-bf16", lambda t: t.update(extra))).findings

    assert {(finding.rule, finding.severity, *finding.tensors) for finding in findings} == {
        ("unmatched-tensors", "warning", "model.new"),
        ("missing-from-checkpoint", "warning", "mtp.0.proj"),
        ("missing-from-checkpoint", "error", f"{LAYER}.self_attn.q_norm"),
    }


def test_tensors_lost_with_a_file_are_not_reported_again(run, edited):
    file = edited("llama-ct", lambda t: None) / "model.safetensors"
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    assert run(file.parent, "llama-bf16").findings == []


def stack(tensors, layer, part, suffix):
    return torch.stack([tensors.pop(f"model.layers.{layer}.mlp.experts.{e}.{part}.{suffix}") for e in range(4)])


def stacked_source(join=lambda gate, up: torch.cat([gate, up], 1), turn=lambda stack: stack):
    def change(tensors):
        for layer in range(2):
            gate, up, down = (stack(tensors, layer, part, "weight") for part in ("gate_proj", "up_proj", "down_proj"))
            tensors[f"model.layers.{layer}.mlp.experts.gate_up_proj"] = turn(join(gate, up))
            tensors[f"model.layers.{layer}.mlp.experts.down_proj"] = turn(down)

    return change


def as_granite(tensors):
    stacked_source()(tensors)
    for name in [name for name in tensors if ".experts." in name]:
        linear = "output_linear" if "down" in name else "input_linear"
        tensors[f"{name.partition('.mlp.')[0]}.block_sparse_moe.{linear}.weight"] = tensors.pop(name)


def test_a_source_of_conv1d_modules_is_read_transposed(run, edited):
    source = edited("llama-bf16", lambda t: t.update({n: w.T for n, w in t.items() if "_proj" in n}), model_type="gpt2")
    assert_all_compared(run("llama-ct", source))


def interleaved(gate, up):
    return torch.stack([gate, up], 2).flatten(1, 2)


@pytest.mark.parametrize(
    ("change", "family"),
    [
        (stacked_source(), "qwen3_moe"),
        (as_granite, "granitemoe"),
        (stacked_source(turn=lambda stack: stack.mT), "llama4_text"),
        (stacked_source(interleaved, turn=lambda stack: stack.mT), "gpt_oss"),
    ],
)
def test_experts_apart_match_a_stacked_source(run, edited, change, family):
    assert_all_compared(run("qwen3-moe-ct", edited("qwen3-moe-bf16", change, model_type=family)))


@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_experts_match_a_source_that_has_them_apart(run, edited, device, transposed):
    def change(tensors):
        for layer in range(2):
            for suffix in ("weight", "weight_scale", "weight_scale_2", "input_scale"):
                gate, up, down = (stack(tensors, layer, part, suffix) for part in ("gate_proj", "up_proj", "down_proj"))
                for part, value in (
                    ("gate_up_proj", torch.cat([gate, up], 1) if gate.ndim == 3 else gate),
                    ("down_proj", down),
                ):
                    name = f"model.layers.{layer}.mlp.experts.{part}_{suffix}".removesuffix("_weight")
                    tensors[name] = value.mT if transposed and value.ndim == 3 else value

    def and_damage(tensors):
        change(tensors)
        tensors[f"{LAYER}.mlp.experts.down_proj_weight_scale_2"][2] *= 2

    assert_all_compared(run(edited("qwen3-moe-modelopt", change), "qwen3-moe-bf16", device=device))
    [finding] = run(edited("qwen3-moe-modelopt", and_damage), "qwen3-moe-bf16", device=device).findings
    assert finding.tensors == [f"{LAYER}.mlp.experts.down_proj[2]"]


def as_block_fp8(matrix):
    scales = torch.stack([tile.abs().unflatten(1, (-1, 32)).amax((0, 2)) for tile in matrix.split(32)]) / 448
    full = scales.repeat_interleave(32, 0)[: len(matrix)].repeat_interleave(32, 1)
    values = (matrix / full).to(torch.float8_e4m3fn)
    return {"weight": values, "weight_scale_inv": scales}, values.float() * full


def as_mxfp4(matrix):
    blocks = matrix.unflatten(1, (-1, 32))
    exponents = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    nibbles = codec.nearest_codes(blocks / exponents.exp2()).flatten(1)
    packed = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
    scales = (exponents[..., 0] + 127).to(torch.uint8).view(torch.float8_e8m0fnu)
    return {"weight": packed.view(torch.int8), "scale": scales}, codec.unpack(packed) * exponents.exp2().expand_as(
        blocks
    ).flatten(1)


@pytest.mark.parametrize("quantise", [as_block_fp8, as_mxfp4])
def test_a_source_that_is_itself_quantised(run, edited, tmp_path, device, quantise):
    def store(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            stored, _ = quantise(tensors[name].float())
            tensors.update({name.removesuffix("weight") + suffix: value for suffix, value in stored.items()})

    def expand(tensors):
        tensors.update({name: quantise(t.float())[1] for name, t in tensors.items() if name.endswith("_proj.weight")})

    write_nvfp4_copy(open_folder(edited("llama-bf16", expand)), tmp_path)
    source = edited("llama-bf16", store)

    assert_all_compared(run(tmp_path, source, device=device))
    damaged = edited(tmp_path, lambda t: scale_globally(t, DOWN, 1.2))
    assert rules_naming(run(damaged, source, device=device), DOWN) == {"global-scale-off"}


def test_svdquant_is_compared_with_its_low_rank_part(run, edited):
    def decompose(tensors):
        from safetensors.torch import load_file

        factors = torch.rand(256) + 0.5
        smoothed = load_file(source_of("llama-modelopt") / "model.safetensors")[f"{DOWN}.weight"].float() / factors
        u, s, v = torch.linalg.svd(smoothed, full_matrices=False)
        a, b = v[:32], u[:, :32] * s[:32]
        rest = codec.encode(smoothed - b @ a)
        stored = {"weight": rest.codes, "weight_scale": rest.scales, "weight_scale_2": torch.tensor(rest.global_scale)}
        stored |= {"pre_quant_scale": factors, "svdquant_lora_a": a, "svdquant_lora_b": b}
        tensors.update({f"{DOWN}.{suffix}": value for suffix, value in stored.items()})

    model = edited("llama-modelopt", decompose)
    assert_all_compared(run(model, "llama-bf16"))
    assert rules_naming(run(edited(model, FAULTS["nibbles-swapped"]), "llama-bf16"), DOWN) == {"nibbles-swapped"}


@pytest.mark.parametrize("recipe", Recipe)
def test_every_recipe_that_is_detected_can_be_set(run, recipe):
    outcome = run("llama-ct", "llama-bf16", projections={"recipe": recipe.upper()})
    assert outcome.metrics.recipe == recipe
    assert any("rotated" in skipped.why for skipped in outcome.not_checked) == (recipe is Recipe.ROTATED)


def test_a_model_and_its_source_the_wrong_way_round(run):
    [finding] = run("llama-bf16", "llama-ct").findings
    assert (finding.rule, "swapped" in finding.message) == ("wrong-source", True)


def test_what_the_source_lacks_is_listed_as_not_compared(run, edited):
    def listed(source):
        return [each.what for each in run("llama-ct", source).not_checked if "distance from the source" in each.what]

    assert listed("llama-bf16") == []
    [what] = listed(edited("llama-bf16", lambda tensors: tensors.pop(f"{DOWN}.weight")))
    assert DOWN in what
