import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from layerproof.checkpoint.opening import open_folder
from layerproof.settings import load_settings
from layerproof.stages import projections
from layerproof.stages.context import Context
from layerproof.stages.structure.context import StructureContext
from layerproof.stages.structure.tensors import source_tensors
from tests.support.checkpoints import CHECKPOINTS


def names_and_shapes(checkpoint, source):
    """The part of the comparison that the structure stage makes."""
    context = StructureContext(checkpoint, [], source)
    wrong = source_tensors.by_headers(checkpoint, source, context.matching)
    return [wrong] if wrong else [finding for check in source_tensors.CHECKS for finding in check(context)]


@pytest.fixture
def run():
    """The stage's outcome for a checkpoint, given by its name in tests/checkpoints or as a folder."""

    def run(model, source=None, **settings):
        models = {
            "checkpoint": open_folder(CHECKPOINTS / model),
            "source": source and open_folder(CHECKPOINTS / source),
        }
        outcome = projections.run(Context(load_settings(None, {"device": "cpu"} | settings), **models))[0]
        if source and all(finding.rule != "wrong-source" for finding in outcome.findings):
            outcome.findings.extend(names_and_shapes(**models))
        return outcome

    return run


@pytest.fixture
def edited(tmp_path_factory):
    """A copy of a checkpoint after `change` has edited its tensors."""

    def edited(name, change, **config):
        folder = shutil.copytree(CHECKPOINTS / name, tmp_path_factory.mktemp("edited") / "model")
        tensors = load_file(CHECKPOINTS / name / "model.safetensors")
        tensors = {key: tensor.clone() for key, tensor in tensors.items()}
        change(tensors)
        save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
        return folder

    return edited
