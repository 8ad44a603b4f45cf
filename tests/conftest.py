import os
import socket
import sys

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run side by side, and their tensors are small
os.environ["DO_NOT_TRACK"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

# No test meets the user's own AWS account, a real endpoint or a cloud's metadata service.
_closed_port = socket.socket()  # held and never listened on, so connections to it are refused
_closed_port.bind(("127.0.0.1", 0))
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID="none",
    AWS_SECRET_ACCESS_KEY="none",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL=f"http://127.0.0.1:{_closed_port.getsockname()[1]}",
    **dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"], os.devnull),
)

pytest_plugins = ["tests.support.fake_hub", "tests.support.prefect_server", "tests.support.s3"]

QUICK_FLOW_TEST = "test_the_server_records_the_graph_of_the_design"


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    """What needs the hub or a Prefect server is slow. One test of the graph stays, so that `make test` runs a flow."""
    for item in items:
        needs_server = "prefect_api_url" in item.fixturenames and item.name != QUICK_FLOW_TEST
        if needs_server or item.get_closest_marker("hub"):
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def session_home(tmp_path_factory):
    """Keeps fixtures that outlive a test out of the user's own LAYERPROOF_HOME."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LAYERPROOF_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="module", autouse=True)
def gpu_given_back():
    """A warm worker keeps its GPU locked, and the tests in another process would wait for it for ever."""
    yield
    if (lease := sys.modules.get("layerproof.device.lease")) and lease._process_pool._locks:
        lease.release_devices()


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """Every test starts with no shards, cached results or reports."""
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("LAYERPROOF_HOME", str(folder))
    return folder


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """A `--device` choice: the test runs on the CPU, and on a GPU too where there is one."""
    return request.param
