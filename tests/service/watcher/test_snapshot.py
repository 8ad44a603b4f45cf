import pytest

from layerproof.service.watcher.snapshot import take_snapshot
from layerproof.sources import locate
from tests.support.checkpoints import copy_of


@pytest.mark.parametrize(("file", "is_new"), [("additional_chat_templates/tool_use.jinja", True), ("README.md", False)])
def test_a_named_template_makes_a_new_checkpoint_and_a_model_card_does_not(file, is_new, tmp_path):
    folder = copy_of("llama-ct", tmp_path)
    before = take_snapshot(locate(str(folder))).fingerprint
    (folder / file).parent.mkdir(exist_ok=True)
    (folder / file).write_text("{% broken")
    assert (take_snapshot(locate(str(folder))).fingerprint != before) == is_new
