"""The recipe is told from the weights. What the checkpoint says of itself only lowers the evidence asked for."""

import json

import pytest
import torch
from safetensors.torch import load_file

from layerproof.checkpoint.opening import open_folder
from layerproof.checkpoint.recipe import Recipe, declared_recipes
from layerproof.formats.nvfp4 import codec
from layerproof.selftest.export import write_nvfp4_copy
from layerproof.stages.projections.measure.channels import _have_own_factors
from tests.support.checkpoints import CHECKPOINTS

EXPORTS = CHECKPOINTS.parent / "exports"
GEMMA, QUIP, REAP = EXPORTS / "gemma3-bf16", EXPORTS / "llama-ct-quip", EXPORTS / "qwen3-moe-ct-reap"
LAYER = "model.layers.1"
DOWN = f"{LAYER}.mlp.down_proj"
ROTATES = json.loads((QUIP / "config.json").read_text())["quantization_config"]
UNROTATED = {"transform_config": {}}
SIDES = [{"location": location} for location in ("input", "weight_input", "weight_output", "output")]
BOTH_SIDES = ROTATES | {"transform_config": {"config_groups": {"u": {"apply": SIDES}}}}


def errors(outcome):
    return {finding.rule for finding in outcome.findings if finding.severity == "error"}


def blamed(outcome):
    return {name for finding in outcome.findings if finding.severity == "error" for name in finding.tensors}


def declaring(folder, modifier):
    (folder / "recipe.yaml").unlink(missing_ok=True)
    if modifier:
        (folder / "recipe.yaml").write_text(f"stage:\n  modifiers:\n    {modifier}: {{}}\n")
    return folder


def noise(tensor):
    return torch.randn(tensor.shape, generator=torch.Generator().manual_seed(tensor.numel()))


def each(ending, change):
    return lambda tensors: tensors.update({n: change(t) for n, t in tensors.items() if n.endswith(ending)})


@pytest.fixture
def quantised(edited, tmp_path_factory):
    """A source, edited and then rounded to nearest."""

    def quantised(change, source="llama-bf16", **config):
        folder = tmp_path_factory.mktemp("quantised")
        write_nvfp4_copy(open_folder(edited(source, change, **config)), folder)
        return folder

    return quantised


@pytest.mark.parametrize("has_recipe", [True, False], ids=["with recipe.yaml", "without"])
@pytest.mark.parametrize(
    ("model", "source", "recipe", "made_by"),
    [
        ("llama-ct-gptq", "llama-bf16", "gptq", "error compensation"),
        (EXPORTS / "llama-ct-smoothquant", "llama-bf16", "awq", "smoothing"),
        (EXPORTS / "llama-ct-qad", "llama-bf16", "nearest", "further training"),
        (EXPORTS / "llama-autoround-rtn-ct", "llama-bf16", "nearest", "rounding to nearest"),
        (EXPORTS / "llama-autoround", "llama-bf16", "gptq", "error compensation"),
        (QUIP, "llama-bf16", "rotated", "rotation"),
        (EXPORTS / "gemma3-ct", GEMMA, "nearest", "rounding to nearest"),
        (EXPORTS / "gemma3-ct-awq", GEMMA, "awq", "smoothing"),
        (REAP, "qwen3-moe-bf16", "nearest", "rounding to nearest, expert pruning"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_real_exports_pass_and_are_named(run, edited, device, model, source, recipe, made_by, has_recipe):
    outcome = run(model if has_recipe else declaring(edited(model, dict), None), source, device=device)
    assert [finding.rule for finding in outcome.findings] == ["experts-pruned"] * (model == REAP)
    assert (outcome.metrics.recipe, outcome.metrics.recipe_from, outcome.metrics.made_by) == (
        recipe,
        "weights",
        made_by,
    )
    assert not has_recipe or run(model).findings == []


@pytest.mark.parametrize(
    ("text", "declared"),
    [
        ("# AWQModifier: {}\nstage: {QuantizationModifier: {ignore: [GPTQModifier]}}", set()),
        ("stage:\n  AWQModifier:\n    mappings: !!python/tuple [a, b]\n  GPTQModifier: {}", {"awq", "gptq"}),
        ('GPTQModifier: {}\n\t"broken', {"gptq"}),
        ("\0", set()),
    ],
)
def test_only_a_recipes_keys_declare_anything(edited, text, declared):
    folder = edited("llama-ct", dict)
    (folder / "recipe.yaml").write_text(text)
    assert declared_recipes(open_folder(folder)) == declared


@pytest.mark.parametrize("modifier", ["GPTQModifier", "AWQModifier", "QuIPModifier", "QADModifier"])
def test_a_recipe_that_is_only_declared_loosens_nothing(run, edited, modifier):
    model = edited("llama-ct", lambda t: t[f"{DOWN}.weight_scale"].view(torch.uint8)[9, 3].sub_(8))
    outcome = run(declaring(model, modifier), "llama-bf16")
    assert (outcome.metrics.recipe, blamed(outcome)) == ("nearest", {DOWN})


def at_random(share, change):
    return lambda stored: torch.where(noise(stored).erf().abs() < share, change(stored), stored)


def as_bytes(change):
    return lambda scales: change(scales.view(torch.uint8)).view(scales.dtype)


WIDESPREAD = {
    "signs flipped": each("_packed", at_random(0.02, lambda codes: codes ^ 0x08)),
    "low bits flipped": each("_packed", at_random(0.4, lambda codes: codes ^ 0x11)),
    "a part of each row": each("_packed", lambda codes: torch.cat([codes[:, :24], codes[:, 24:] ^ 0x01], 1)),
    "scales jittered": each("weight_scale", as_bytes(at_random(0.8, lambda scales: scales - 2))),
    "a few scales quartered": each("weight_scale", as_bytes(at_random(0.005, lambda scales: scales - 16))),
    "global scales low": each("weight_global_scale", lambda scale: scale * 1.028),
    "nibbles swapped": each("_packed", lambda codes: codes >> 4 | codes << 4),
    "rows rolled": each(("_packed", "weight_scale"), as_bytes(lambda stored: stored.roll(1, 0))),
    "codes random": each("_packed", lambda codes: (noise(codes) * 1e4).int().byte()),
}


@pytest.mark.parametrize("config", [{}, {"quantization_config": BOTH_SIDES}], ids=["", "rotation declared"])
@pytest.mark.parametrize("damage", WIDESPREAD)
def test_widespread_damage_is_no_recipe(run, edited, damage, config):
    outcome = run(edited("llama-ct", WIDESPREAD[damage], **config), "llama-bf16")
    assert outcome.metrics.recipe == Recipe.NEAREST
    assert len(blamed(outcome)) >= 7


@pytest.mark.parametrize("damage", ["signs flipped", "low bits flipped", "a few scales quartered"])
def test_nor_does_declaring_gptq_make_it_one(run, edited, damage):
    assert errors(run(declaring(edited("llama-ct", WIDESPREAD[damage]), "GPTQModifier"), "llama-bf16"))


def test_tuned_rounding_passes_undeclared(run, edited):
    outcome = run(edited(EXPORTS / "llama-autoround", dict, quantization_config=ROTATES | UNROTATED), "llama-bf16")
    assert (outcome.findings, outcome.metrics.recipe) == ([], "trained")


def drift(size):
    return each("_proj.weight", lambda weight: weight + noise(weight) * weight.float().std(1, keepdim=True) * size)


def test_far_drift_needs_declaring_and_slight_drift_does_not(run, quantised):
    slight, far = run(quantised(drift(0.03)), "llama-bf16"), quantised(drift(0.1))
    assert (slight.findings, slight.metrics.recipe) == ([], "trained")
    assert errors(run(far, "llama-bf16")) == {"source-deviation"}
    assert run(declaring(far, "QADModifier"), "llama-bf16").findings == []


@pytest.mark.parametrize(
    "model", ["llama-ct-gptq", *(EXPORTS / f"llama-ct-{n}" for n in ("qad", "smoothquant", "quip"))]
)
def test_no_recipe_excuses_a_fine_tune_as_the_source(run, edited, model):
    source = edited("llama-bf16", each("weight", lambda weight: weight + noise(weight) * weight.abs().mean() * 0.05))
    [finding] = run(model, source).findings
    assert finding.rule == "wrong-source"
    assert "further training" in finding.message


def test_smoothing_whose_norms_were_not_saved_fails_declared_or_not(run, edited):
    norms = {n: t for n, t in load_file(CHECKPOINTS / "llama-bf16/model.safetensors").items() if "norm" in n}
    model = edited(EXPORTS / "llama-ct-smoothquant", lambda tensors: tensors.update(norms))
    assert errors(run(model, "llama-bf16")) == {"global-scale-off"}
    assert f"{LAYER}.self_attn.q_proj" in blamed(run(declaring(model, None), "llama-bf16"))


@pytest.mark.parametrize("model_type", ["gemma3_text", "unheard_of"])
@pytest.mark.parametrize("offset", [1, 0], ids=["into 1 + w", "into w"])
def test_awq_must_fold_into_the_form_that_the_norms_have(run, quantised, model_type, offset):
    def fold(tensors):
        for layer in ("model.layers.0", LAYER):
            norm = f"{layer}.pre_feedforward_layernorm.weight"
            factors = (noise(tensors[norm]) * 0.4).exp()
            tensors[norm] = ((tensors[norm] + offset) / factors - offset).bfloat16()
            for part in ("gate_proj", "up_proj"):
                tensors[f"{layer}.mlp.{part}.weight"] *= factors

    outcome = run(declaring(quantised(fold, GEMMA, model_type=model_type), "AWQModifier"), GEMMA)
    assert bool(errors(outcome)) == (offset == 0)


@pytest.mark.parametrize("model", ["gemma3-ct", "gemma3-ct-awq"])
def test_only_the_rounding_of_one_plus_w_is_excused(run, edited, model):
    name = f"{LAYER}.post_feedforward_layernorm"
    assert blamed(run(edited(EXPORTS / model, lambda t: t[f"{name}.weight"][3].add_(0.01)), GEMMA)) == {name}


def test_norms_that_multiply_by_w_may_not_be_rounded_so(run, edited):
    assert errors(run(edited(EXPORTS / "gemma3-ct", dict, model_type="llama"), GEMMA)) == {"plain-tensor-differs"}


def test_a_rotation_that_the_engine_is_not_told_of_fails(run, edited):
    model = edited(QUIP, dict, quantization_config=ROTATES | UNROTATED)
    assert errors(run(model, "llama-bf16")) == {"source-deviation"}


def test_a_rotation_of_both_sides_passes_and_a_matrix_that_it_does_not_explain_fails(run, edited, quantised):
    def rotate(weight):
        rows, columns = (torch.linalg.qr(noise(torch.empty(size, size))).Q for size in weight.shape)
        return rows @ weight.float() @ columns

    model = quantised(each("_proj.weight", rotate))
    outcome = run(edited(model, dict, quantization_config=BOTH_SIDES), "llama-bf16")
    assert (outcome.findings, outcome.metrics.recipe) == ([], "rotated")
    doubled = edited(model, lambda t: t[f"{DOWN}.weight_scale_2"].mul_(2), quantization_config=BOTH_SIDES)
    assert blamed(run(doubled, "llama-bf16")) == {DOWN}


def test_what_a_rotation_leaves_alone_is_still_compared(run, edited):
    model = edited(QUIP, lambda t: t["model.norm.weight"].mul_(1.1))
    assert blamed(run(model, "llama-bf16")) == {"model.norm"}


@pytest.mark.parametrize("with_embedding", [True, False])
def test_a_rotated_residual_stream_needs_its_embedding_rotated(run, quantised, with_embedding):
    def rotate(tensors):
        turn = torch.linalg.qr(noise(torch.empty(128, 128))).Q
        for name, weight in tensors.items():
            layer, _, leaf = name.removesuffix(".weight").replace(".self_attn", "").replace(".mlp", "").rpartition(".")
            if leaf in ("o_proj", "down_proj"):
                tensors[name] = turn.T @ weight.float()
            elif leaf.endswith("_proj"):
                norm = "post_attention_layernorm" if leaf in ("gate_proj", "up_proj") else "input_layernorm"
                tensors[name] = (weight.float() * tensors[f"{layer}.{norm}.weight"]) @ turn
            elif leaf == "embed_tokens" and with_embedding:
                tensors[name] = weight.float() @ turn
        each("layernorm.weight", torch.ones_like)(tensors)

    outcome = run(quantised(rotate), "llama-bf16")
    assert (outcome.metrics.recipe == "rotated") == (not errors(outcome)) == with_embedding


def test_pruned_experts_are_compared_with_those_that_their_router_rows_name(run, edited):
    router = f"{LAYER}.mlp.gate.weight"
    outcome = run(edited(REAP, lambda t: t.update({router: t[router][[1, 0, 2]]})), "qwen3-moe-bf16")
    assert errors(outcome) == {"weights-exchanged"}
    assert all(row.sqnr_db is not None for row in run(REAP, "qwen3-moe-bf16").projections)


@pytest.mark.parametrize(
    ("model", "verdict"),
    [(EXPORTS / "llama-autoround-rtn-ct", ("damaged-rows", "warning")), ("llama-ct", ("damaged-codes", "error"))],
    ids=["searched scales", "max scales"],
)
def test_a_clipped_block_is_a_warning_only_where_the_quantiser_searched_for_scales(run, edited, model, verdict):
    def clip(tensors):
        scale = tensors[f"{DOWN}.weight_scale"]
        scale.view(torch.uint8)[9, 3] -= 24
        source = load_file(CHECKPOINTS / "llama-bf16/model.safetensors")[f"{DOWN}.weight"][9, 48:64].float()
        codes = codec.nearest_codes(source / scale[9, 3].float() * tensors[f"{DOWN}.weight_global_scale"])
        tensors[f"{DOWN}.weight_packed"][9, 24:32] = codes[0::2] | codes[1::2] << 4

    [finding] = run(edited(model, clip), "llama-bf16").findings
    assert (finding.rule, finding.severity) == verdict


def test_weights_that_lack_the_rotation_which_the_config_undoes(run, edited):
    assert errors(run(edited("llama-ct", dict, quantization_config=ROTATES), "llama-bf16")) == {"weights-not-rotated"}


@pytest.mark.parametrize("modifier", ["AWQModifier", None])
def test_mild_smoothing_with_the_sources_norms_copied_back_fails(run, edited, modifier):
    source = load_file(GEMMA / "model.safetensors")
    norms = {name: tensor for name, tensor in source.items() if "pre_feedforward" in name}
    outcome = run(declaring(edited(EXPORTS / "gemma3-ct-awq", lambda t: t.update(norms)), modifier), GEMMA)
    assert errors(outcome) == {"awq-factors-mismatch"}
    assert blamed(outcome) <= {name.removesuffix(".weight") for name in norms}


def test_clipping_gives_no_column_a_factor_of_its_own():
    wanted = noise(torch.empty(128, 256)) * (noise(torch.empty(256)) * 0.4).exp()
    blocks = wanted.unflatten(1, (-1, 16))
    limits = blocks.abs().amax(-1, keepdim=True) * 0.6
    assert not _have_own_factors(blocks.clamp(-limits, limits).flatten(1), wanted).any()


def smoothed_under_gqa(tensors):
    """Two heads of values, of 32 rows, each feed two of o_proj's four. Both links are smoothed."""
    for layer in ("model.layers.0", LAYER):
        norm, values, out = (
            f"{layer}.{part}.weight" for part in ("input_layernorm", "self_attn.v_proj", "self_attn.o_proj")
        )
        inputs, rows = (noise(tensors[norm]) * 0.4).exp(), (noise(tensors[values][:, 0]) * 0.4).exp()
        tensors[norm] /= inputs
        for part in "qkv":
            tensors[f"{layer}.self_attn.{part}_proj.weight"] *= inputs
        tensors[values] /= rows[:, None]
        tensors[out] *= torch.cat([rows[:32], rows[:32], rows[32:], rows[32:]])


@pytest.mark.parametrize(
    ("part", "damage"),
    [
        (None, None),
        ("o_proj", lambda weight: weight[:, 32:48:4].zero_()),
        ("o_proj", lambda weight: weight[:, 32:48:4].mul_(4)),
        ("v_proj", lambda weight: weight[40:42].mul_(8)),
    ],
    ids=["healthy", "columns zeroed", "columns grown", "rows grown"],
)
def test_grouped_queries_leave_no_channel_of_the_values_free(run, quantised, device, part, damage):
    def change(tensors):
        smoothed_under_gqa(tensors)
        if damage:
            damage(tensors[f"{LAYER}.self_attn.{part}.weight"])

    outcome = run(quantised(change), "llama-bf16", device=device)
    assert errors(outcome) == ({"awq-factors-mismatch"} if damage else set())
    assert (f"{LAYER}.self_attn.{part}" in blamed(outcome)) == bool(damage)
