"""Repairs of the real quantisers' checkpoints, and of faults that hide each other."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from layerproof.checkpoint.opening import open_folder
from layerproof.core.errors import UsageError
from layerproof.formats.nvfp4.codec import global_scale_for
from layerproof.formats.nvfp4.swizzle import swizzle
from layerproof.formats.weight import Format
from layerproof.pipeline.commands import check
from layerproof.repair.copy import content, writer
from layerproof.selftest.faults import completeness, config, scales, source, values
from layerproof.selftest.fixture import SHARDS, End, Fixture
from tests.support.checkpoints import CHECKPOINTS, copy_of, source_of
from tests.support.repairs import differing, fixture_of, planted, repaired, settings_for, tensors_in

LLAMA = CHECKPOINTS / "llama-bf16"
slow = pytest.mark.slow


def label(value):
    return getattr(value, "name", None)


@slow
@pytest.mark.parametrize(
    ("fault", "name"),
    [
        (scales.every_global_scale_reciprocal, "qwen3-moe-ct"),
        (scales.every_global_scale_reciprocal, "deepseek-v3-modelopt"),
        (source.nibbles_swapped_in_every_weight, "llama-ct-gptq"),
        (source.nibbles_swapped, "llama-modelopt-awq"),
        (source.global_scale_doubled, "llama-ct-gptq"),
        (source.global_scale_doubled, "llama-modelopt-4over6"),
        (source.experts_exchanged, "deepseek-v4-modelopt"),
        (source.codes_overwritten_with_noise, "qwen3-moe-modelopt"),
        (completeness.absent_mlp_projection, "deepseek-v3-modelopt"),
    ],
    ids=label,
)
def test_the_quantisers_own_bytes_come_back(fault, name, tmp_path):
    needs_none = fault is scales.every_global_scale_reciprocal
    copy, report = repaired(planted(fault, name, tmp_path), None if needs_none else source_of(name))
    assert (report.verdict, differing(copy, CHECKPOINTS / name)) == ("pass", set())


@slow
@pytest.mark.parametrize("name", ["llama-ct", "llama-modelopt"])
def test_a_converter_that_inverted_every_scale_is_undone(name, tmp_path):
    """The reciprocal of a large input scale is a plausible one, and draws no finding."""
    fixture = fixture_of(name, tmp_path)
    fixture.tensors[f"{fixture.site()}.{fixture.input_scale}"].fill_(2688 / 256 if "ct" in name else 256 / 2688)
    fixture.write()
    healthy = tensors_in(fixture.folder)
    for key, tensor in fixture.tensors.items():
        if key.endswith((fixture.global_scale, fixture.input_scale)):
            tensor.reciprocal_()
    fixture.write()

    copy, report = repaired(fixture.folder)

    assert report.verdict == "pass"
    assert tensors_in(copy) == healthy


def unshared(name, parent):
    """As a quantiser leaves it that knows of no fusion."""
    fixture = fixture_of(name, parent)
    originals = load_file(source_of(name) / "model.safetensors")
    for weight in (each for each in fixture.weights if each.format is Format.NVFP4):
        inputs = fixture.tensors[f"{weight.name}.{fixture.input_scale}"]
        matrix = originals[f"{weight.name}.weight"]
        fixture.quantise(weight.name, matrix, global_scale_for(matrix))
        fixture.put(weight.name, {fixture.input_scale: inputs})
    fixture.write()
    return fixture


@pytest.mark.parametrize("name", ["llama-ct", pytest.param("qwen3-moe-modelopt", marks=slow)])
def test_fused_scales_are_shared_at_the_loss_that_is_reported(name, tmp_path):
    model, with_source = unshared(name, tmp_path).folder, settings_for(source_of(name))

    copy, report = repaired(model)

    [change] = report.repair.changes
    before, after = (check(str(folder), with_source) for folder in (model, copy))
    losses = [
        old.sqnr_db - new.sqnr_db
        for old, new in zip(before.all_projections, after.all_projections, strict=True)
        if old.format == "nvfp4"
    ]
    assert (before.verdict, after.findings, change.fidelity) == ("fail", [], "small loss")
    assert 0.1 < change.loss_db == pytest.approx(max(losses), abs=0.25)
    assert not any(key.endswith(("weight", "weight_packed")) for key in differing(model, copy))


@slow
def test_a_member_whose_scale_is_nearly_the_groups_keeps_its_size(tmp_path):
    """Each of its block scales, times the ratio, is nearest to itself."""
    fixture = fixture_of("llama-modelopt", tmp_path)
    name, partner = sorted(
        (fixture.site("gate_proj"), fixture.site("up_proj")), key=lambda each: fixture.values(each).abs().max()
    )
    fixture.quantise(name, fixture.values(name), float(fixture.tensors[f"{partner}.{fixture.global_scale}"]) / 1.03)
    fixture.write()

    copy, report = repaired(fixture.folder)

    before, after = fixture.values(name), Fixture(copy, tmp_path / "again", End.LAST).values(name)
    assert report.verdict == "pass"
    assert (before * after).sum() / before.square().sum() == pytest.approx(1, abs=0.01)


@slow
def test_a_member_with_its_own_scale_in_every_layer_is_known_by_its_size(tmp_path):
    fixture = fixture_of("llama-ct", tmp_path)
    for name in fixture.sites("up_proj"):
        block_scales = fixture.tensors[f"{fixture.multiply(name, fixture.global_scale, 2)}.{fixture.scales}"]
        block_scales.copy_(block_scales.float() / 2)
    fixture.write()
    copy, report = repaired(fixture.folder)
    assert (report.verdict, differing(copy, CHECKPOINTS / "llama-ct")) == ("pass", set())


@slow
def test_swizzled_scales_are_made_only_as_they_are_written(tmp_path, monkeypatch):
    """Held until then, they would be a ninth of the model."""
    monkeypatch.setattr(content, "BATCH_ELEMENTS", 1)
    held, of = [], content.Content.of
    monkeypatch.setattr(content.Content, "of", lambda data: (held.append(data), of(data))[1])
    model = shutil.copytree(CHECKPOINTS.parent / "exports/llama-torchao", tmp_path / "model")

    _, report = repaired(model, LLAMA, "vllm:h100")

    assert (report.verdict, report.repair.changes[0].rules) == ("pass", ["fused-scale-mismatch"])
    assert {each.numel() for each in held if isinstance(each, torch.Tensor)} == {1}


@slow
def test_with_the_source_fused_scales_are_shared_at_no_loss(tmp_path):
    copy, report = repaired(unshared("llama-modelopt", tmp_path).folder, LLAMA)
    assert report.repair.changes[0].loss_db < 0.1
    assert differing(copy, CHECKPOINTS / "llama-modelopt") == set()


@slow
def test_rounding_to_nearest_inside_a_calibrated_checkpoint_is_said(tmp_path):
    _, report = repaired(planted(values.one_nan_block_scale, "llama-ct-gptq", tmp_path), LLAMA)
    [change] = report.repair.changes
    assert report.verdict == "pass"
    assert "rounded to nearest" in change.what
    assert "GPTQ" in change.what


@pytest.fixture
def writes(monkeypatch):
    """The size of each file that is written."""
    sizes, write = [], writer._write
    monkeypatch.setattr(writer, "_cloned", lambda *_: False)
    monkeypatch.setattr(writer, "_write", lambda what, *rest: (sizes.append(what.length), write(what, *rest)))
    return sizes


def shards_among(sizes):
    return sum(size > 50_000 for size in sizes)


def test_faults_that_hide_each_other_are_mended_in_one_writing(tmp_path, writes, monkeypatch):
    monkeypatch.setattr(content, "BATCH_ELEMENTS", 1)  # so that each matrix is made in several batches
    fixture = fixture_of("llama-modelopt", tmp_path)
    source.nibbles_swapped_in_every_weight.plant(fixture)
    for name in fixture.sites("up_proj"):
        fixture.put(name, {fixture.scales: swizzle(fixture.tensors[f"{name}.{fixture.scales}"])})
    scales.every_global_scale_reciprocal.plant(fixture)
    config.saved_from_inside_torch_compile.plant(fixture)
    fixture.write_shards()

    copy, report = repaired(fixture.folder, LLAMA)

    assert (report.verdict, differing(copy, CHECKPOINTS / "llama-modelopt")) == ("pass", set())
    assert shards_among(writes) == len(SHARDS)
    index = json.loads((copy / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(len(data) for *_, data in tensors_in(copy).values())


@slow
def test_a_fault_beneath_another_has_only_its_shard_written_again(tmp_path, writes):
    fixture = fixture_of("llama-modelopt", tmp_path)
    name = fixture.site("o_proj")
    fixture.bytes_of(name, fixture.codes)[-1] ^= 0x88
    source.nibbles_swapped_in_every_weight.plant(fixture)
    fixture.write_shards()

    copy, report = repaired(fixture.folder, LLAMA)

    assert (report.verdict, differing(copy, CHECKPOINTS / "llama-modelopt")) == ("pass", set())
    assert shards_among(writes) == len(SHARDS) + 1


@slow
def test_an_expert_that_repeats_another_is_not_given_that_ones_input_scale(tmp_path):
    fixture = fixture_of("qwen3-moe-ct", tmp_path)
    twin, name = fixture.sites("experts.down_proj")[-2:]
    fixture.put(name, {key.removeprefix(f"{twin}."): each for key, each in fixture.tensors.items() if twin in key})
    fixture.write()

    _, report = repaired(fixture.folder, source_of("qwen3-moe-ct"))

    assert [fault.why for fault in report.repair.left if fault.is_error] == [
        "It holds another's input scale too, and its own would take calibrating again."
    ]


@slow
def test_a_lost_shard_of_a_weights_only_export_is_quantised_again(tmp_path):
    fixture = fixture_of("deepseek-v4-ct-a16", tmp_path)
    fixture.write_shards()
    (fixture.folder / SHARDS[1]).unlink()

    copy, report = repaired(fixture.folder, source_of("deepseek-v4-ct-a16"))

    assert [fault for fault in report.repair.left if fault.is_error] == []
    weights = open_folder(copy).weights  # one that has no peer in the other shard comes back unquantised
    assert weights.keys() == {weight.name for weight in fixture.weights}
    assert weights[fixture.site("experts.down_proj")].format is Format.NVFP4


@pytest.mark.parametrize(
    ("name", "asked", "expected"),
    [
        ("llama-modelopt", "model.layers.1.self_attn.k_proj", {"q_proj", "k_proj", "v_proj"}),
        pytest.param("llama-ct-mixed", "*.1.*.[od]*_proj", {"o_proj", "down_proj"}, marks=slow),
        pytest.param("qwen3-moe-ct", "model.layers.1.mlp.experts", {"gate_proj", "up_proj", "down_proj"}, marks=slow),
        pytest.param(
            "qwen3-moe-modelopt", "*.1.mlp.experts.2.up_proj", {"gate_proj", "up_proj", "down_proj"}, marks=slow
        ),
    ],
)
def test_chosen_modules_go_back_to_bf16_with_all_that_is_run_as_one_with_them(name, asked, expected, tmp_path):
    model = copy_of(name, tmp_path)

    copy, report = repaired(model, source_of(name), bf16=[asked])

    restored, theirs, ours = report.repair.changes[0].names, tensors_in(source_of(name)), tensors_in(copy)
    assert (report.verdict, report.repair.left) == ("pass", [])
    assert {each.rpartition(".")[2] for each in restored} == expected
    assert all(ours[f"{each}.weight"] == theirs[f"{each}.weight"] for each in restored)
    assert {key.rpartition(".")[0] for key in differing(model, copy)} == set(restored)
    assert ours[f"{restored[0]}.weight"][0] is torch.bfloat16


@pytest.mark.parametrize(("with_source", "words"), [(True, "names no module"), (False, "Give --source")])
def test_modules_that_cannot_be_had_are_misuse(with_source, words, tmp_path):
    with pytest.raises(UsageError, match=words):
        repaired(copy_of("llama-ct", tmp_path), LLAMA if with_source else None, bf16=["model.layers.7"])
