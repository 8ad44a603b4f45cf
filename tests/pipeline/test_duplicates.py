"""One fault is one error, though two stages see it."""

import math

import pytest

from layerproof.device.lease import release_devices
from layerproof.pipeline.commands import check
from layerproof.selftest.faults import completeness, values
from layerproof.selftest.fixture import End, Fixture
from layerproof.settings import Settings
from tests.support.checkpoints import CHECKPOINTS

pytestmark = pytest.mark.slow

SOURCE = str(CHECKPOINTS / "llama-bf16")
UP, DOWN = "model.layers.1.mlp.up_proj", "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module", autouse=True)
def shared_worker():
    yield
    release_devices()


@pytest.fixture
def severities(tmp_path):
    """By rule, once each of these tensors has been multiplied by its factor."""

    def severities(factors, model="llama-modelopt", **settings):
        fixture = Fixture(CHECKPOINTS / model, tmp_path / "model", End.LAST)
        for name, factor in factors.items():
            fixture.tensors[name] *= factor
        fixture.write()
        report = check(str(fixture.folder), Settings(device="cpu", source=SOURCE, **settings))
        return {finding.rule: finding.severity for finding in report.findings}

    return severities


@pytest.mark.parametrize(
    ("name", "factor", "duplicate"),
    [
        (DOWN, -1, "bad-global-scale"),
        (DOWN, 1e12, "absurd-scale"),
        (DOWN, 1000, "scale-outlier"),
        (UP, 2, "fused-scale-mismatch"),
    ],
)
def test_the_error_is_the_one_that_the_source_shows(severities, name, factor, duplicate):
    assert severities({f"{name}.weight_scale_2": factor}) == {"global-scale-off": "error", duplicate: "info"}


@pytest.mark.parametrize(
    ("factor", "error", "duplicate"),
    [(math.nan, "bad-kv-scale", "non-finite-values"), (1e12, "absurd-scale", "absurd-magnitude")],
)
def test_a_kv_scale_is_scanned_and_yet_gives_one_error(severities, factor, error, duplicate):
    found = severities({"model.layers.1.self_attn.k_proj.k_scale": factor}, "llama-modelopt-fp8kv")
    assert found == {error: "error", duplicate: "info"}


def test_a_dead_expert_is_one_warning(tmp_path):
    fixture = Fixture(CHECKPOINTS / "qwen3-moe-modelopt", tmp_path / "model", End.LAST)
    values.dead_expert.plant_in(fixture)
    found = {finding.rule: finding.severity for finding in check(str(fixture.folder), Settings(device="cpu")).findings}
    assert found == {"dead-expert": "warning", "scale-outlier": "info"}


@pytest.mark.parametrize("other", [UP, DOWN])
def test_an_input_scale_is_another_fault(severities, other):
    found = severities({f"{DOWN}.weight_scale_2": 1e12, f"{other}.input_scale": 1e12})
    assert found == {"global-scale-off": "error", "absurd-scale": "error"}


@pytest.mark.parametrize("grade", ["ignore", "warning"])
def test_an_error_that_the_config_excuses_explains_nothing(severities, grade):
    found = severities({f"{UP}.weight_scale_2": 2}, rules={"global-scale-off": grade})
    assert found["fused-scale-mismatch"] == "error"


@pytest.mark.parametrize(
    ("fault", "source", "error", "duplicate"),
    [
        (completeness.fp8_weight_cast_up_without_its_scale, None, "stray-scale", "magnitude-outlier"),
        (completeness.fp8_weight_cast_up_without_its_scale, SOURCE, "stray-scale", "plain-tensor-differs"),
    ],
    ids=["cast-up", "cast-up-with-source"],
)
def test_values_that_are_wrong_because_of_their_scale_are_one_error(tmp_path, fault, source, error, duplicate):
    fixture = Fixture(CHECKPOINTS / "llama-ct", tmp_path / "model", End.LAST)
    fault.plant_in(fixture)
    report = check(str(fixture.folder), Settings(device="cpu", source=source))
    assert {finding.rule: finding.severity for finding in report.findings} == {error: "error", duplicate: "info"}
