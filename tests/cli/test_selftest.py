import json

import pytest

from layerproof.cli.app import run
from layerproof.selftest.checkpoints import AREAS
from layerproof.selftest.faults import FAULTS
from layerproof.stages.structure.targets import fusion

FUSION_FAULTS = sum(fault.area == "fusion" for fault in FAULTS)


@pytest.mark.slow
def test_it_catches_the_faults_of_the_chosen_areas(capsys, tmp_path):
    assert run(["selftest", "--only", "Healthy,fusion", "--device", "cpu", "--out", str(tmp_path)]) == 0
    totals = f"PASS  {FUSION_FAULTS} of {FUSION_FAULTS} faults caught, 4 of 4 healthy controls passed"
    assert capsys.readouterr().out.splitlines()[-1] == totals
    assert {result["area"] for result in json.loads((tmp_path / "selftest.json").read_text())} == {"healthy", "fusion"}


@pytest.mark.slow
@pytest.mark.parametrize("area", AREAS)
def test_every_area_of_the_checkpoints_passes(area, capsys):
    assert run(["selftest", "--only", area, "--device", "cpu"]) == 0, capsys.readouterr().out


def test_it_fails_when_a_check_is_broken(capsys, monkeypatch):
    monkeypatch.setattr(fusion, "CHECKS", [])
    assert run(["selftest", "--only", "fusion", "--device", "cpu"]) == 1
    assert capsys.readouterr().out.count("MISSED") == FUSION_FAULTS


def test_an_unknown_area_gets_the_nearest(capsys):
    assert run(["selftest", "--only", "file"]) == 2
    assert "Did you mean 'files'?" in capsys.readouterr().err
