"""A weight under a name that has the right role, but that its family's loader does not know."""

import pytest

from layerproof.checkpoint.opening import open_folder
from layerproof.settings import Settings
from layerproof.stages.structure import check_structure
from tests.support.checkpoints import CHECKPOINTS, source_of
from tests.support.repairs import fixture_of


def errors_after_renaming(name, old, new, parent, source=None, **config):
    fixture = fixture_of(name, parent)
    fixture.tensors = {key.replace(old, new): tensor for key, tensor in fixture.tensors.items()}
    fixture.config |= config
    fixture.write()
    findings = check_structure(open_folder(fixture.folder), Settings(), source and open_folder(source)).findings
    return [(finding.rule, finding.tensors[0]) for finding in findings if finding.severity == "error"]


@pytest.mark.parametrize("with_source", [False, True])
@pytest.mark.parametrize(
    ("name", "old", "new", "culprit"),
    [
        ("llama-ct", "1.mlp.down_proj", "1.mlp.w2", "model.layers.1.mlp.w2"),
        ("llama-ct", ".mlp.down_proj", ".mlp.w2", "model.layers.0.mlp.w2"),
        ("qwen3-moe-ct", "lm_head", "output", "output"),
        ("qwen3-moe-ct", "1.mlp.experts.3.up_proj", "1.mlp.experts.3.w3", "model.layers.1.mlp.experts.3.w3"),
    ],
)
def test_another_familys_name(name, old, new, culprit, with_source, tmp_path):
    source = CHECKPOINTS / source_of(name) if with_source else None
    assert ("misnamed-weight", culprit) in errors_after_renaming(name, old, new, tmp_path, source)


@pytest.mark.parametrize(
    ("old", "new"), [("lm_head", "embed_out"), ("lm_head", "v_head"), ("model.embed_tokens", "model.wte")]
)
def test_only_an_unknown_family_may_call_its_head_or_embedding_anything(old, new, tmp_path):
    assert errors_after_renaming("qwen3-moe-ct", old, new, tmp_path) == [("missing-weight", old)]
    errors = errors_after_renaming("qwen3-moe-ct", old, new, tmp_path / "other", model_type="next_month")
    assert "missing-weight" not in dict(errors)


@pytest.mark.parametrize(("layer", "expected"), [("", []), ("1", [("misnamed-weight", "model.layers.1.mlp.w2")])])
def test_an_unknown_family_may_have_any_name_that_all_its_layers_have(layer, expected, tmp_path):
    old, new = f"{layer}.mlp.down_proj", f"{layer}.mlp.w2"
    assert errors_after_renaming("llama-ct", old, new, tmp_path, model_type="next_month") == expected
