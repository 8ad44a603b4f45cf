"""In a checkpoint that was rounded to nearest one flipped bit is an error, and no healthy recipe is taken for one."""

import random

import pytest
import torch
from safetensors.torch import load_file

from layerproof.checkpoint.opening import open_folder
from layerproof.formats.nvfp4 import codec
from layerproof.selftest.export import write_nvfp4_copy
from tests.support.checkpoints import CHECKPOINTS, source_of

EXPORTS = CHECKPOINTS.parent / "exports"
DOWN, OUT = "model.layers.1.mlp.down_proj", "model.layers.1.self_attn.o_proj"
SOURCE = load_file(CHECKPOINTS / "llama-bf16/model.safetensors")


def matrices(tensors):
    return [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]


def codes(tensors, name):
    return tensors.get(f"{name}.weight_packed", tensors.get(f"{name}.weight"))


def flip_code(tensors, name, row, column, bit):
    codes(tensors, name)[row, column // 2] ^= 1 << bit + 4 * (column % 2)


def flip_scale(tensors, name, row, block, bit):
    tensors[f"{name}.weight_scale"].view(torch.uint8)[row, block] ^= 1 << bit


def places(outcome):
    assert all(finding.severity == "error" for finding in outcome.findings)
    return {row.name: (row.damaged_row, row.damaged_column) for row in outcome.projections if row.faults}


def rounded_again(change, names=None):
    """For llama-modelopt: its matrices become the source's, after `change`, under the same global scales."""

    def edit(tensors):
        for name in names or matrices(tensors):
            weight = codec.encode(change(SOURCE[f"{name}.weight"].float()), float(tensors[f"{name}.weight_scale_2"]))
            tensors.update({f"{name}.weight": weight.codes, f"{name}.weight_scale": weight.scales})

    return edit


def drift(size):
    generator = torch.Generator().manual_seed(0)
    return lambda weight: weight + torch.randn(weight.shape, generator=generator) * weight.std() * size


@pytest.mark.parametrize(
    "model", ["llama-ct", "llama-modelopt-4over6", EXPORTS / "llama-torchao", EXPORTS / "llama-autoround-rtn-ct"]
)
def test_every_code_of_a_rounded_export_is_proved(run, device, model):
    outcome = run(model, "llama-bf16", device=device)
    assert (outcome.findings, outcome.metrics.codes_proved) == ([], 1)
    assert {row.codes_proved for row in outcome.projections if row.format == "nvfp4"} == {1}


def test_the_report_says_what_was_not_proved(run):
    gptq, smoothed = run("llama-ct-gptq", "llama-bf16"), run(EXPORTS / "llama-ct-smoothquant", "llama-bf16")
    assert gptq.metrics.codes_proved == 0
    assert "single flipped bits in 14 of 14 NVFP4 projections" in [each.what for each in gptq.not_checked]
    assert {row.projection for row in smoothed.projections if row.codes_proved} == {"mlp.down_proj", "self_attn.o_proj"}
    assert run("llama-ct").metrics.codes_proved is None


@pytest.mark.parametrize("bit", range(3))
def test_a_flipped_bit_of_a_code_is_one_error_with_its_place(run, edited, device, bit):
    outcome = run(edited("llama-ct", lambda t: flip_code(t, DOWN, 77, 201, bit)), "llama-bf16", device=device)
    [finding] = outcome.findings
    assert finding.message.endswith(". See the code at row 77, column 201.")
    assert places(outcome) == {DOWN: (77, 201)}


@pytest.mark.parametrize("bit", range(7))
def test_a_flipped_bit_of_a_scale_is_one_error_with_its_place(run, edited, device, bit):
    outcome = run(edited("llama-modelopt", lambda t: flip_scale(t, DOWN, 77, 3, bit)), "llama-bf16", device=device)
    [finding] = outcome.findings
    assert finding.message.endswith(". See the scale of row 77, columns 48 to 63.")
    assert places(outcome) == {DOWN: (77, 48)}


@pytest.mark.parametrize("model", ["llama-modelopt", "llama-ct", "llama-modelopt-4over6"])
def test_a_wrong_scale_under_which_every_code_is_still_the_nearest(run, edited, model):
    def plant(tensors):
        scales, stored = tensors[f"{DOWN}.weight_scale"], codec.unpack(codes(tensors, DOWN)).unflatten(1, (-1, 16))
        top = tensors.get(f"{DOWN}.weight_scale_2") or 1 / tensors[f"{DOWN}.weight_global_scale"]
        flipped = (scales.view(torch.uint8) ^ 1).view(scales.dtype).float()[..., None] * top
        blocks = SOURCE[f"{DOWN}.weight"].float().unflatten(1, (-1, 16))
        is_silent = ((codec.nearest_codes(blocks / flipped) & 7) == (codec.nearest_codes(stored) & 7)).all(-1)
        is_plain = (blocks.abs().amax(-1) / flipped[..., 0] / stored.abs().amax(-1) - 1).abs() > 0.08
        flip_scale(tensors, DOWN, *(is_silent & is_plain).nonzero()[0].tolist(), 0)

    [finding] = run(edited(model, plant), "llama-bf16").findings
    assert (finding.rule, finding.tensors, "the scale" in finding.message) == ("damaged-codes", [DOWN], True)


@pytest.mark.parametrize("bit", [1, 3, 4, 5])
def test_a_flipped_scale_of_a_super_weight_is_not_taken_for_clipping(run, edited, tmp_path, bit):
    """The block's other codes are zero under either scale, and its 6 is still the nearest."""

    def with_super_weight(tensors):
        tensors[f"{DOWN}.weight"][9, 48:64] = torch.eye(16)[2] * 3

    source = edited("llama-bf16", with_super_weight)
    write_nvfp4_copy(open_folder(source), tmp_path)
    assert run(tmp_path, source).findings == []
    assert places(run(edited(tmp_path, lambda t: flip_scale(t, DOWN, 9, 3, bit)), source)) == {DOWN: (9, 48)}


def test_the_sign_of_a_zero_changes_no_value(run, edited):
    def flip(tensors):
        stored = codes(tensors, DOWN)
        stored[stored & 7 == 0] ^= 8

    assert run(edited("llama-ct", flip), "llama-bf16").findings == []


@pytest.mark.parametrize("every", [3, 1], ids=["a third", "all"])
@pytest.mark.parametrize("of_scales", [False, True], ids=["codes", "scales"])
def test_a_flip_in_many_matrices_is_no_recipe(run, edited, device, every, of_scales):
    chance, planted = random.Random(0), {}

    def plant(tensors):
        for name in matrices(tensors)[::every]:
            row, column = chance.randrange(32), chance.randrange(64)
            planted[name] = (row, column // 16)
            flip_scale(tensors, name, row, column // 16, 0) if of_scales else flip_code(tensors, name, row, column, 0)

    model = edited("qwen3-moe-modelopt", plant)
    (model / "recipe.yaml").write_text("GPTQModifier: {}\nQADModifier: {}\nAWQModifier: {}")
    found = places(run(model, source_of("qwen3-moe-modelopt"), device=device))
    assert {name: (row, column // 16) for name, (row, column) in found.items()} == planted


def test_a_quantisers_own_arithmetic_is_not_blamed_beside_flips(run, edited):
    """llmcompressor works out scales in BF16, which leaves a few in each matrix one step from the nearest."""
    model = edited("qwen3-moe-ct", lambda t: [flip_scale(t, name, 20, 1, 1) for name in matrices(t)[1:]])
    found = places(run(model, "qwen3-moe-bf16"))
    assert (len(found), set(found.values())) == (31, {(20, 16)})


def test_a_flip_among_scales_that_clip_is_not_taken_for_a_wrong_global_scale(run, edited):
    model = edited(EXPORTS / "llama-autoround-rtn-ct", lambda t: [flip_code(t, name, 3, 4, 2) for name in matrices(t)])
    outcome = run(model, "llama-bf16")
    assert list(places(outcome).values()) == [(3, 4)] * 14
    assert {finding.rule for finding in outcome.findings} <= {"damaged-codes", "damaged-rows"}


@pytest.mark.parametrize("step", [101, 17, 5])
@pytest.mark.parametrize("stored", ["weight", "weight_scale"])
def test_more_flips_are_never_milder(run, edited, stored, step):
    def plant(tensors):
        for name in matrices(tensors):
            tensors[f"{name}.{stored}"].view(torch.uint8).view(-1)[::step] ^= 1

    assert len(places(run(edited("llama-modelopt", plant), "llama-bf16"))) == 14


def with_gptq_in(*parts):
    gptq = load_file(CHECKPOINTS / "llama-ct-gptq/model.safetensors")
    return lambda tensors: tensors.update({n: t for n, t in gptq.items() if any(part in n for part in parts)})


def in_bf16(tensors):
    for name in matrices(tensors):
        units = (tensors[f"{name}.weight_scale"].bfloat16() * tensors[f"{name}.weight_scale_2"].bfloat16()).bfloat16()
        found = codec.nearest_codes((SOURCE[f"{name}.weight"] / units.repeat_interleave(16, 1)).float())
        tensors[f"{name}.weight"] = found[:, 0::2] | found[:, 1::2] << 4


def gptq_on_one_token(tensors, name):
    """As in an expert that calibration barely reached: few codes move, some of them far."""
    weight, scales = SOURCE[f"{name}.weight"].float(), tensors[f"{name}.weight_scale"].float()
    units = (scales / tensors[f"{name}.weight_global_scale"]).repeat_interleave(16, 1)
    token = torch.randn(2, weight.shape[1], generator=torch.Generator().manual_seed(0))
    token = token[0] * token[1].exp()
    hessian = token.outer(token) + 0.01 * token.square().mean() * torch.eye(len(token))
    spread, found = torch.linalg.cholesky(hessian.double().inverse(), upper=True).float(), []
    for column, (values, unit) in enumerate(zip(weight.T, units.T, strict=True)):
        found.append(codec.nearest_codes(values / unit))
        error = values - codec.unpack(found[-1][:, None])[:, 0] * unit
        weight[:, column:] -= error.outer(spread[column, column:] / spread[column, column])
    tensors[f"{name}.weight_packed"] = torch.stack(found[0::2], 1) | torch.stack(found[1::2], 1) << 4


def barely_calibrated(*parts):
    def edit(tensors):
        with_gptq_in(*parts)(tensors)
        for part in ("gate_proj", "up_proj"):
            gptq_on_one_token(tensors, f"model.layers.0.mlp.{part}")

    return edit


LOOK_ALIKES = {
    "GPTQ in one layer": ("llama-ct", with_gptq_in("layers.0.")),
    "GPTQ in one matrix": ("llama-ct", with_gptq_in("layers.0.mlp.down_proj")),
    "GPTQ that missed one matrix": ("llama-ct", with_gptq_in("layers.0.", "mlp", "q_proj", "k_proj", "v_proj")),
    "GPTQ that barely reached some": ("llama-ct", barely_calibrated("layers.0.")),
    "GPTQ in few, and barely in others": ("llama-ct", barely_calibrated("layers.0.self_attn.q_proj")),
    "light training": (EXPORTS / "llama-ct-qad", dict),
    "training that moved a handful": ("llama-modelopt", rounded_again(drift(2e-5))),
    "training of one matrix": ("llama-modelopt", rounded_again(drift(0.003), [DOWN])),
    "smoothing of the others": (EXPORTS / "llama-ct-smoothquant", dict),
    "arithmetic in BF16": ("llama-modelopt", in_bf16),
    "a search for scales": (EXPORTS / "llama-autoround-rtn-ct", dict),
}


@pytest.mark.parametrize("recipe", LOOK_ALIKES)
def test_a_recipe_that_moves_codes_draws_nothing_and_hides_no_flip_elsewhere(run, edited, recipe):
    healthy = edited(*LOOK_ALIKES[recipe])
    assert run(healthy, "llama-bf16").findings == []
    assert places(run(edited(healthy, lambda t: flip_code(t, OUT, 5, 9, 1)), "llama-bf16")) == {OUT: (5, 9)}


@pytest.mark.parametrize("size", [1e-4, 1e-3, 0.004, 0.008, 0.015])
def test_no_amount_of_training_is_taken_for_flips(run, edited, size):
    assert run(edited("llama-modelopt", rounded_again(drift(size))), "llama-bf16").findings == []
