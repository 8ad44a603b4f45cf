import functools

import pytest

from layerproof.report.record import Outcome
from tests.support import flow_runs


@pytest.fixture
def validate(prefect_server):
    return functools.partial(flow_runs.validate, prefect_server)


@pytest.fixture(scope="module")
def released_at_last():
    from layerproof.device.lease import release_devices

    yield
    release_devices()


@pytest.fixture
def warm_device(prefect_server, released_at_last, monkeypatch):
    """The runs of one test file share a device process, which takes seconds to start."""
    monkeypatch.setattr("layerproof.flows.supervision.release_devices", lambda: None)


@pytest.fixture
def slow_stages(monkeypatch):
    """Replaces the kernel and streaming checks, for tests of the graph. Lists the stages as they are called."""
    called = []

    def passing(stage):
        called.append(str(stage))
        return Outcome()

    monkeypatch.setattr("layerproof.tasks.kernels.check_kernel_stage", lambda stage, *_: passing(stage))
    monkeypatch.setattr("layerproof.tasks.streaming.check_generation", lambda *_: passing("generation"))
    monkeypatch.setattr("layerproof.tasks.streaming.check_quality", lambda *_: passing("quality"))
    return called
