"""What a run's processes import, since the user waits for each."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

from layerproof.pipeline.warm_up import WORKER_MODULES


def test_the_modules_that_a_worker_imports_ahead_exist():
    """The worker itself passes over one that does not."""
    assert [module for module in WORKER_MODULES.values() if find_spec(module) is None] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "unneeded"),
    [
        ("layerproof.__main__", {"layerproof.cli"}),
        ("layerproof.cli.app", {"httpx", "numpy", "huggingface_hub"}),
        ("layerproof.flows.supervision", {"torch", "huggingface_hub", "layerproof.service.watcher"}),
    ],
)
def test_a_module_imports_only_what_it_needs(module, unneeded):
    script = f"import sys, {module}; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert unneeded.intersection(imported.split()) == set()
