"""The fallback to plain pinned copies, on the CPU. test_reader.py runs it on a GPU."""

import contextlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch

from layerproof.io import host_to_device, ring
from layerproof.io.ranges import ByteRange, OpenFiles

GPU = torch.device("cuda", 0)


def warnings_in(caplog):
    """Threads that other tests left behind may log too."""
    return [record.getMessage() for record in caplog.records if record.name == ring.log.name]


@pytest.fixture
def streams(monkeypatch):
    """Stand-ins for the copier's stream and the caller's, with ordinary memory for pinned."""
    copying, computing, empty = Mock(), Mock(), torch.empty
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: copying)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: computing)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch, "empty", lambda *shape, pin_memory=False, **rest: empty(*shape, **rest))
    return copying, computing


@pytest.fixture
def uncached(monkeypatch):
    monkeypatch.setattr(ring, "_library", ring._library.__wrapped__)
    ring.why_no_ring.cache_clear()
    yield
    ring.why_no_ring.cache_clear()


@pytest.mark.parametrize(
    ("compiler", "cause"), [("", "needs a C compiler"), ("/usr/bin/false", "cannot build"), ("/usr/bin/true", "TMPDIR")]
)
def test_a_ring_that_cannot_be_built_gives_plain_copies_and_a_warning(
    compiler, cause, streams, uncached, monkeypatch, caplog
):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("PATH", "")

    assert isinstance(host_to_device.copier(GPU), host_to_device.PlainCopier)
    ring.warn_if_no_ring()

    [warning] = warnings_in(caplog)
    assert "plain pinned copies" in warning
    assert cause in warning


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize("error", [None, OSError("libcuda.so.1: cannot open shared object file")])
def test_the_ring_needs_the_drivers_library(error, uncached, monkeypatch, caplog):
    monkeypatch.setattr(ring, "cuda_driver", Mock(side_effect=error))

    ring.warn_if_no_ring()

    assert ring.why_no_ring() == (error and str(error))
    assert len(warnings_in(caplog)) == bool(error)


def test_plain_copies_wait_for_queued_kernels_and_arrive_whole(streams, tmp_path):
    (copying, computing), data, file = streams, os.urandom(5000), tmp_path / "weights"
    file.write_bytes(data)
    with torch.inference_mode():
        target = torch.zeros(4096, dtype=torch.uint8)
    written_at_waits, copies_awaited = [], []
    copying.record_event().synchronize = lambda: copies_awaited.append(True)
    copying.wait_event.side_effect = lambda event: written_at_waits.append((event, bool(target.any())))
    ranges = [ByteRange(str(file), 7, 1001, 0), ByteRange(str(file), 2000, 2900, 1024)]

    fill = host_to_device.PlainCopier(GPU, 512).plan(ranges, OpenFiles())
    computing.record_event.assert_called_once()  # as the read is planned, not when a thread gets to it
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(fill, [target] * 3))

    assert written_at_waits[0] == (computing.record_event(), False)
    assert len(copies_awaited) == 8  # once a piece, before its pinned memory is reused
    arrived = target.numpy().tobytes()
    assert (arrived[:1001], arrived[1024:]) == (data[7:1008], data[2000:4900] + bytes(172))
