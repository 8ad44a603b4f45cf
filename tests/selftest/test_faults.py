"""Every fault of the self-test, planted in the real producers' files. The tokenizer's are in test_tokenizer.py."""

import pytest

from layerproof.checkpoint.opening import open_folder
from layerproof.core.catalogue import STAGES, rules_in
from layerproof.pipeline.commands import check
from layerproof.selftest.faults import FAULTS, source
from layerproof.selftest.fixture import End, Fixture, NoSiteError
from layerproof.settings import Settings
from layerproof.stages.structure import check_structure
from tests.support.checkpoints import CHECKPOINTS, declare_routing, source_of

FAMILIES = ("llama", "qwen3-moe", "deepseek-v3")
NEED_THE_WEIGHTS = [fault for fault in FAULTS if fault.area in ("values", "source")]
FROM_HEADERS = [fault for fault in FAULTS if fault not in NEED_THE_WEIGHTS and fault.area != "tokenizer"]
BOTH_ENDS = pytest.mark.parametrize(
    "end", [pytest.param(End.FIRST, marks=pytest.mark.slow), End.LAST], ids=["first", "last"]
)


def label(fault):
    return fault.plant.__name__


def planted(fault, parent, families, producer, end):
    """The fault in each of those families that has a place for it."""
    for family in families:
        name = f"{family}-{producer}"
        fixture = Fixture(CHECKPOINTS / name, parent / f"{name}-{end.name}" / "model", end)
        if fault.target:
            declare_routing(fixture)
        try:
            culprit = fault.plant_in(fixture)
        except NoSiteError:
            continue
        yield fixture.folder, culprit, fault.settings(Settings(device="cpu"), source_of(name))


@BOTH_ENDS
@pytest.mark.parametrize("fault", FROM_HEADERS, ids=label)
def test_the_structure_stage_names_the_fault_and_nothing_else(fault, end, tmp_path):
    cases = [case for producer in ("modelopt", "ct") for case in planted(fault, tmp_path, FAMILIES, producer, end)]
    assert cases
    for folder, culprit, settings in cases:
        findings = check_structure(open_folder(folder), settings).findings
        assert fault.miss(culprit, findings) is None, folder
        others = [finding for finding in findings if finding.rule not in (fault.rule.name, "missing-mtp")]
        assert [finding.rule for finding in others if finding.severity == "error"] == [], folder


@pytest.mark.parametrize("producer", [pytest.param("modelopt", marks=pytest.mark.slow), "ct"])
@BOTH_ENDS
@pytest.mark.parametrize("fault", NEED_THE_WEIGHTS, ids=label)
def test_check_names_the_fault(fault, end, producer, tmp_path):
    if fault is source.config_of_a_rotated_export and producer == "modelopt":
        pytest.skip("only compressed-tensors declares rotations")
    # A dense layer at one end and an expert at the other, and the other way round in the other dialect.
    families = FAMILIES[:2] if (end is End.FIRST) == (producer == "ct") else FAMILIES[1::-1]
    folder, culprit, settings = next(planted(fault, tmp_path, families, producer, end))
    report = check(str(folder), settings)
    assert fault.miss(culprit, report.findings) is None
    assert report.verdict == ("fail" if fault.severity == "error" else "pass")


def test_every_rule_on_a_checkpoint_has_a_planted_fault():
    modules = [module for stage in ("structure", "projections") for module in (STAGES / stage).rglob("*.py")]
    rules = {rule.name for module in modules for rule in rules_in(module)}
    assert len(rules) > 50
    # Neither is a fault: each says that something went unchecked.
    assert rules - {fault.rule.name for fault in FAULTS} <= {"unsupported-format", "unmatched-tensors"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama-ct-gptq", "llama-modelopt-awq", "deepseek-v4-modelopt", "deepseek-v4-ct-a16"])
@pytest.mark.parametrize(
    "fault", [source.nibbles_swapped, source.scales_swizzled, source.global_scale_doubled], ids=label
)
def test_a_loose_recipe_or_a_native_name_hides_no_fault(fault, name, tmp_path):
    fixture = Fixture(CHECKPOINTS / name, tmp_path / "model", End.LAST)
    culprit = fault.plant_in(fixture)
    report = check(str(fixture.folder), fault.settings(Settings(device="cpu"), source_of(name)))
    assert fault.miss(culprit, report.findings) is None
