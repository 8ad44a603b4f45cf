"""Repairs in this process, and ways of comparing what they write."""

import json

import torch
from safetensors.torch import load_file

from layerproof.repair import RECORD, RepairRun
from layerproof.selftest.fixture import End, Fixture
from layerproof.settings import Settings
from tests.support.checkpoints import CHECKPOINTS


def settings_for(source=None, target=None, **others):
    return Settings(device="cpu", source=source, targets=[target] if target else [], **others)


def repaired(model, source=None, target=None, bf16=(), **others):
    """The copy's folder, which lies beside the model's, and its report."""
    to = model.with_name(f"{model.name}-repaired")
    return to, RepairRun(str(model), to, settings_for(source, target, **others), bf16).write()


def fixture_of(name, parent, end=End.LAST):
    return Fixture(CHECKPOINTS / name, parent / "model", end)


def planted(fault, name, parent, end=End.LAST):
    """The folder of a real quantiser's checkpoint with one of the self-test's faults."""
    fixture = fixture_of(name, parent, end)
    fault.plant_in(fixture)
    return fixture.folder


def tensors_in(folder):
    """As the safetensors library reads them."""
    return {
        name: (tensor.dtype, tuple(tensor.shape), tensor.flatten().view(torch.uint8).numpy().tobytes())
        for file in folder.glob("*.safetensors")
        for name, tensor in load_file(file).items()
    }


def differing(one, other):
    one, other = tensors_in(one), tensors_in(other)
    return {name for name in one.keys() | other.keys() if one.get(name) != other.get(name)}


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def records_in(folder):
    return json.loads((folder / RECORD).read_text())["repairs"]


def reasons(report, rule):
    return " ".join(fault.why for fault in report.repair.left if fault.rule == rule)
