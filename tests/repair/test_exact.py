"""Tensors that are all there, in the wrong order or place, come back as they were: calibration and input scales too."""

import pytest
import torch.nn.functional as F
from torch import uint8

from layerproof.formats.nvfp4.swizzle import swizzle
from layerproof.repair.copy import content
from tests.support.checkpoints import CHECKPOINTS, source_of
from tests.support.repairs import differing, fixture_of, repaired

slow = pytest.mark.slow


def assert_healthy_again(fixture, name):
    fixture.write_shards()
    copy, report = repaired(fixture.folder, source_of(name))
    assert (report.verdict, differing(copy, CHECKPOINTS / name)) == ("pass", set())


def exchange(fixture, one, other):
    ones, others = fixture.take(one), fixture.take(other)
    fixture.put(one, others)
    fixture.put(other, ones)


def swap_nibbles(fixture, name):
    codes = fixture.bytes_of(name, fixture.codes)
    codes.copy_(codes >> 4 | codes << 4)


def padded(scales):
    return F.pad(scales.view(uint8), (0, -scales.shape[1] % 4, 0, -len(scales) % 128)).view(scales.dtype)


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        pytest.param("llama-ct-gptq", swizzle, id="swizzled"),
        pytest.param("llama-modelopt-awq", lambda scales: swizzle(scales).flatten().view(uint8), id="flat", marks=slow),
        pytest.param("qwen3-moe-modelopt", padded, id="only padded", marks=slow),
    ],
)
def test_block_scales_that_were_padded_to_whole_tiles(name, stored, tmp_path, monkeypatch):
    monkeypatch.setattr(content, "BATCH_ELEMENTS", 1)
    fixture = fixture_of(name, tmp_path)
    for weight in (*fixture.sites("k_proj"), *fixture.sites("up_proj")):
        fixture.put(weight, {fixture.scales: stored(fixture.tensors[f"{weight}.{fixture.scales}"])})
    swap_nibbles(fixture, fixture.site("k_proj"))
    assert_healthy_again(fixture, name)


def test_weights_that_were_exchanged_between_layers(tmp_path):
    fixture = fixture_of("llama-ct", tmp_path)
    exchange(fixture, *fixture.sites("down_proj"))
    assert_healthy_again(fixture, "llama-ct")


@slow
def test_three_experts_in_a_ring_of_which_one_has_its_nibbles_swapped(tmp_path):
    fixture, experts = fixture_of("deepseek-v3-ct", tmp_path), "model.layers.1.mlp.experts"
    exchange(fixture, f"{experts}.0", f"{experts}.1")
    exchange(fixture, f"{experts}.1", f"{experts}.2")
    swap_nibbles(fixture, f"{experts}.2.down_proj")
    assert_healthy_again(fixture, "deepseek-v3-ct")


@slow
def test_a_projection_that_lost_its_scales_in_every_layer_stays_in_nvfp4(tmp_path):
    fixture = fixture_of("llama-modelopt", tmp_path)
    for weight in fixture.sites("k_proj"):
        del fixture.tensors[f"{weight}.{fixture.scales}"]
    assert_healthy_again(fixture, "llama-modelopt")


@slow
@pytest.mark.parametrize("factor", [2, float("nan")])
def test_global_scales_of_which_none_is_left_to_go_by(factor, tmp_path):
    fixture = fixture_of("llama-ct", tmp_path)
    for weight in (each for each in fixture.weights if each.global_scale):
        fixture.multiply(weight.name, fixture.global_scale, factor)
    assert_healthy_again(fixture, "llama-ct")


@slow
def test_a_reciprocal_that_only_its_fused_partners_show_to_be_one(tmp_path):
    """Smoothing leaves a largest value that no 16-bit number has."""
    fixture = fixture_of("llama-modelopt-awq", tmp_path)
    fixture.tensors[f"{fixture.sites('k_proj')[0]}.{fixture.global_scale}"].reciprocal_()
    fixture.write()
    copy, report = repaired(fixture.folder)
    assert (report.verdict, differing(copy, CHECKPOINTS / "llama-modelopt-awq")) == ("pass", set())
