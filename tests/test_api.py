import pytest

from layerproof.api import Settings, UsageError, check
from tests.support.checkpoints import CHECKPOINTS


def test_a_model_and_its_source_may_be_paths():
    report = check(CHECKPOINTS / "llama-ct", Settings(source=CHECKPOINTS / "llama-bf16", device="cpu"))
    assert (report.verdict, report.source.id) == ("pass", str(CHECKPOINTS / "llama-bf16"))


@pytest.mark.parametrize("settings", ["quick", {"device": "cpu"}])
def test_settings_of_another_type_are_misuse(settings):
    with pytest.raises(UsageError, match="load_settings"):
        check(CHECKPOINTS / "llama-ct", settings)
