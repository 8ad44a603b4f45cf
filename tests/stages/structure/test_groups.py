"""The keys of a compressed-tensors group, by which loaders choose how to read its layers."""

import pytest

from layerproof.checkpoint.opening import open_folder
from layerproof.settings import Settings
from layerproof.stages.structure import check_structure
from tests.support.checkpoints import CHECKPOINTS
from tests.support.groups import HARMLESS, MISFITS, with_group_edited
from tests.support.repairs import differing, fixture_of, repaired


def graded(folder):
    findings = check_structure(open_folder(folder), Settings()).findings
    return [f"{finding.severity} {finding.rule}" for finding in findings]


@pytest.mark.parametrize("case", MISFITS | HARMLESS)
def test_a_group_must_declare_what_its_tensors_are(case, tmp_path):
    name, *edit = (MISFITS | HARMLESS)[case]
    assert graded(with_group_edited(fixture_of(name, tmp_path), *edit)) == ["error format-mismatch"] * (case in MISFITS)


@pytest.mark.parametrize(
    ("own", "shared", "is_wrong"),
    [
        ("dense", "nvfp4-pack-quantized", True),
        (None, "float-quantized", False),
        ("nvfp4-pack-quantized", "mixed-precision", False),
        (None, "mixed-precision", False),
    ],
)
def test_nvfp4_is_unpacked_by_its_groups_own_format(own, shared, is_wrong, tmp_path):
    fixture = fixture_of("llama-ct", tmp_path)
    fixture.declarations[0]["format"] = shared
    assert graded(with_group_edited(fixture, "group_0", None, {"format": own})) == ["error format-mismatch"] * is_wrong


def test_repair_declares_nvfp4_as_loaders_know_it(tmp_path):
    fixture = fixture_of("llama-ct", tmp_path)
    healthy = open_folder(CHECKPOINTS / "llama-ct").config
    fixture.declarations[0]["format"] = "dense"
    with_group_edited(fixture, "group_0", None, {"format": "dense"})
    with_group_edited(fixture, "group_0", "input_activations", {"group_size": 32})
    copy, report = repaired(with_group_edited(fixture, "group_0", "weights", {"strategy": "channel"}))
    assert (report.verdict, open_folder(copy).config, differing(copy, fixture.folder)) == ("pass", healthy, set())
