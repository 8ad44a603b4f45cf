"""The small healthy checkpoints in tests/checkpoints."""

import shutil
from pathlib import Path

CHECKPOINTS = Path(__file__).parent.parent / "checkpoints"
HEALTHY = sorted(path.parent.name for path in CHECKPOINTS.glob("*/config.json"))
QUANTISED = [name for name in HEALTHY if not name.endswith("-bf16")]
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def source_of(name):
    families = (source.removesuffix("bf16") for source in HEALTHY if source.endswith("-bf16"))
    return CHECKPOINTS / f"{max((family for family in families if name.startswith(family)), key=len)}bf16"


def copy_of(name, parent):
    """A copy that a test may damage."""
    return Path(shutil.copytree(CHECKPOINTS / name, parent / name))


def declare_routing(fixture):
    """A DeepSeek-V3 config that transformers made lacks these keys of the published one, and vLLM needs them."""
    if fixture.config["model_type"] == "deepseek_v3":
        fixture.config |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    return fixture
