"""A global scale that is far from its peers is no fault if the source's weight is as large."""

import pytest
from safetensors.torch import load, save_file

from layerproof.checkpoint.description import SINGLE_FILE
from layerproof.pipeline.commands import check
from layerproof.selftest.fixture import End, Fixture
from layerproof.settings import Settings
from tests.support.checkpoints import CHECKPOINTS, copy_of

pytestmark = pytest.mark.slow

DOWN, OUT = "model.layers.1.mlp.down_proj", "model.layers.1.self_attn.o_proj"
MATCHES_SOURCE = "The decoded values match the source's, so the scale does no harm."


def with_an_outlier(folder, factor=1024, name="llama-modelopt"):
    """An export, not yet written, and its source. One weight of each is `factor` times as large."""
    model, source = Fixture(CHECKPOINTS / name, folder / "model", End.LAST), copy_of("llama-bf16", folder)
    model.multiply(DOWN, model.global_scale, factor)
    tensors = load((source / SINGLE_FILE).read_bytes())
    tensors[f"{DOWN}.weight"] *= factor
    save_file(tensors, source / SINGLE_FILE, {"format": "pt"})
    return model, source


def found(model, source, **settings):
    model.write()
    report = check(str(model.folder), Settings(device="cpu", source=source and str(source), **settings))
    assert (report.verdict == "fail") == any(stage.status == "failed" for stage in report.stages)
    return report.verdict, {finding.rule: finding.severity for finding in report.findings}


@pytest.mark.parametrize(("name", "factor"), [("llama-modelopt", 1024), ("llama-ct", 1 / 1024)])
def test_the_source_shows_an_outlier_to_be_true(tmp_path, name, factor):
    model, source = with_an_outlier(tmp_path, factor, name)
    assert found(model, None) == ("fail", {"scale-outlier": "error"})
    assert found(model, source) == ("pass", {"scale-outlier": "info"})


@pytest.mark.parametrize("weight", [DOWN, OUT])
def test_it_does_not_vouch_for_a_scale_that_it_contradicts(tmp_path, weight):
    model, source = with_an_outlier(tmp_path)
    model.multiply(weight, model.global_scale, 2 if weight == DOWN else 1024)
    assert found(model, source, rules={"global-scale-off": "ignore"}) == ("fail", {"scale-outlier": "error"})


def test_it_does_not_vouch_for_an_input_scale(tmp_path):
    model, source = with_an_outlier(tmp_path)
    model.multiply(OUT, model.input_scale, 1e-4)
    assert found(model, source) == ("fail", {"scale-outlier": "error"})


def test_a_quantised_source_may_share_the_fault(tmp_path):
    model, _ = with_an_outlier(tmp_path)
    assert found(model, model.folder) == ("fail", {"scale-outlier": "error"})


@pytest.mark.parametrize(("global_scale", "verdict"), [(0.1, "pass"), (1.0, "fail"), (3.5, "fail")])
def test_too_large_a_scale_is_not_cleared_if_it_makes_block_scales_subnormal(tmp_path, global_scale, verdict):
    model, source = with_an_outlier(tmp_path, factor=1)
    model.quantise(DOWN, load((source / SINGLE_FILE).read_bytes())[f"{DOWN}.weight"], global_scale)
    model.write()
    report = check(str(model.folder), Settings(device="cpu", source=str(source)))
    [outlier] = [finding for finding in report.findings if finding.rule == "scale-outlier"]
    assert (report.verdict, outlier.message.endswith(MATCHES_SOURCE)) == (verdict, verdict == "pass")
