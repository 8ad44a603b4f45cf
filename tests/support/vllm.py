"""The real vLLM serving on loopback, as tests/vllm-on-cpu/install sets it up. Its tests are `slow`.

    pytestmark = NEEDS_VLLM

    with served(CHECKPOINTS / "llama-ct", "--kv-cache-dtype", "fp8", card="b200") as url:
        ...

A server takes about half a minute to start, so let tests share one.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import pytest

from layerproof.checkpoint.opening import open_folder
from layerproof.models.rope import rope_tables
from layerproof.selftest.fixture import End, Fixture
from layerproof.stages.serving.process import GUARD
from tests.support.ports import free_port
from tests.support.waiting import patiently_until

ROOT = Path(__file__).parents[2]
VLLM = ROOT / ".tools/vllm"
SERVE = ROOT / "tests/vllm-on-cpu/serve"
NEEDS_VLLM = [
    pytest.mark.slow,
    pytest.mark.skipif(not (VLLM / "plugin").exists(), reason="run: tests/vllm-on-cpu/install .tools/vllm"),
]


@contextlib.contextmanager
def served(model, *flags, card="h100"):
    """Yields the server's URL. An h100 decodes NVFP4 weights only; a b200 quantises activations too."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-P", GUARD, SERVE, VLLM, model, "--port", str(port), *flags]
    with tempfile.TemporaryDirectory(prefix="vllm-") as scratch:
        log = Path(scratch, "log.txt")
        environment = os.environ | {"TORCH_CPU_CARD": card, "VLLM_CACHE_ROOT": scratch, "VLLM_CONFIG_ROOT": scratch}
        with log.open("wb") as output:
            server = subprocess.Popen(
                command, env=environment, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
            )
        with server:  # the guard stops vLLM once its input is closed, even if the tests are killed
            patiently_until(lambda: server.poll() is not None or httpx.get(f"{url}/health").is_success)
            assert server.poll() is None, f"vLLM did not start:\n{log.read_text()[-6000:]}"
            yield url


def with_unshared_scales(healthy, folder):
    """A right copy of an NVFP4 checkpoint, but that each projection has a global scale of its own."""
    copy = Fixture(healthy, folder, End.FIRST)
    for name in (name for leaf in ("q", "k", "v", "gate", "up") for name in copy.sites(f"{leaf}_proj")):
        input_scale = copy.tensors[f"{name}.{copy.input_scale}"]
        copy.quantise(name, copy.values(name))
        copy.put(name, {copy.input_scale: input_scale})
    copy.write()
    return folder


def with_yarn(model, factor=4.0):
    """The flags with which a model card tells how to serve a longer context."""
    config = open_folder(model).config
    rope = {"rope_type": "yarn", "factor": factor, "rope_theta": rope_tables(config)[""]["rope_theta"]}
    rope["original_max_position_embeddings"] = config["max_position_embeddings"]
    return "--hf-overrides", json.dumps({"rope_parameters": rope})
