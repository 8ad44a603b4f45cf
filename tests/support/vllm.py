"""The real vLLM serving on loopback, as tests/vllm-on-cpu/install sets it up. Its tests are `slow`.

    pytestmark = NEEDS_VLLM

    with served(CHECKPOINTS / "llama-ct", "--kv-cache-dtype", "fp8", card="b200") as url:
        ...

A server takes about half a minute to start, so let tests share one.
"""

import contextlib
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import httpx
import pytest

from tests.support.s3 import free_ports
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
    (port,) = free_ports(1)
    url = f"http://127.0.0.1:{port}"
    command = [SERVE, VLLM, model, "--port", str(port), *flags]
    with tempfile.TemporaryDirectory(prefix="vllm-") as scratch:
        log = Path(scratch, "log.txt")
        environment = os.environ | {"TORCH_CPU_CARD": card, "VLLM_CACHE_ROOT": scratch, "VLLM_CONFIG_ROOT": scratch}
        with log.open("wb") as output:
            server = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
        try:
            patiently_until(lambda: server.poll() is not None or httpx.get(f"{url}/health").is_success)
            assert server.poll() is None, f"vLLM did not start:\n{log.read_text()[-6000:]}"
            yield url
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()
