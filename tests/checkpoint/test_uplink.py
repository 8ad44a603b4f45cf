"""The C loop, against a stand-in for the driver that copies as late as a GPU may. test_reader.py has the real one."""

import ctypes
import os
import random
import shutil
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from ctypes import CFUNCTYPE, addressof, c_int, c_size_t, c_uint, c_void_p

import pytest

from layerproof.checkpoint.spans import OpenFiles, Span
from layerproof.checkpoint.uplink import Driver, Lane, Load
from layerproof.errors import TransientError

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

VACATED = 1  # an event's handle


class LateStream:
    """Does what it was given, in order, only when someone waits for it."""

    def __init__(self, failing=None):
        self.queue, self.lock, self.held_by = deque(), threading.Lock(), None
        signatures = {
            "copy": (c_void_p, c_void_p, c_size_t, c_void_p),
            "record": (c_void_p, c_void_p),
            "wait": (c_void_p,),
            "hold": (c_void_p, c_void_p, c_uint),
        }
        self.kept = [
            CFUNCTYPE(c_int, *types)((lambda *_: 700) if name == failing else getattr(self, name))
            for name, types in signatures.items()
        ]
        self.driver = Driver(*(ctypes.cast(function, c_void_p) for function in self.kept))

    def copy(self, target, source, size, stream):
        return self.record((target, source, size), stream) if self.held_by == VACATED else 1

    def record(self, event, stream):
        with self.lock:
            self.queue.append(event)
        return 0

    def wait(self, event=None):
        with self.lock:
            while self.queue and (event is None or event in self.queue):
                if isinstance(work := self.queue.popleft(), tuple):
                    ctypes.memmove(*work)
        return 0

    def hold(self, stream, event, flags):
        self.held_by = event
        return 0

    def lane(self, size):
        buffers = [ctypes.create_string_buffer(size) for _ in range(2)]
        self.kept += buffers
        addresses = tuple(map(addressof, buffers))
        return Lane(None, addresses, addresses, size)


def carried(loads, stream, piece=64, threads=1):
    """What arrives for each list of spans, with the 16 bytes after it. All pass through the same lanes."""
    targets = [ctypes.create_string_buffer(spans[-1].place + spans[-1].length + 16) for spans in loads]
    shared = [
        Load(spans, OpenFiles(), addressof(target), VACATED) for spans, target in zip(loads, targets, strict=True)
    ]
    with ThreadPoolExecutor(threads) as pool:
        lanes = [stream.lane(piece) for _ in range(threads)]
        list(pool.map(lambda lane: [load.carry(stream.driver, lane) for load in shared], lanes))
    stream.wait()
    return [target.raw for target in targets]


@pytest.fixture
def files(tmp_path):
    contents = {str(tmp_path / name): os.urandom(5000) for name in "ab"}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    return contents


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize("piece", [7, 64, 1000, 100_000])
def test_every_span_arrives_in_its_place_and_nothing_beyond(files, piece, threads):
    chance, loads = random.Random(piece), [[] for _ in range(4)]
    for spans in loads:
        place = 0
        for _ in range(20):
            length = chance.choice([1, 63, 64, 65, 128, 900])
            spans.append(Span(chance.choice(list(files)), chance.randrange(4000), length, place))
            place += length + chance.choice([0, 0, 1, 200])

    for spans, target in zip(loads, carried(loads, LateStream(), piece, threads), strict=True):
        for file, offset, length, place in spans:
            assert target[place : place + length] == files[file][offset : offset + length]
        assert target[-16:] == bytes(16)


def test_a_file_that_ends_early_is_named(files):
    whole, cut = files

    with pytest.raises(TransientError, match=f"{cut} became shorter"):
        carried([[Span(whole, 0, 100, 0), Span(cut, 4990, 11, 100)]], LateStream())


@pytest.mark.parametrize(("name", "cause"), [(".", "Is a directory"), ("gone", "No such file")])
def test_a_file_that_cannot_be_read_is_named_with_the_cause(tmp_path, name, cause):
    with pytest.raises(TransientError, match=f"Cannot read {tmp_path / name}: {cause}"):
        carried([[Span(str(tmp_path / name), 0, 100, 0)]], LateStream())


@pytest.mark.parametrize("failing", ["copy", "record", "wait", "hold"])
def test_no_error_of_the_driver_is_lost(files, failing):
    with pytest.raises(RuntimeError, match="CUDA error 700"):
        carried([[Span(next(iter(files)), 0, 10, 0)]], LateStream(failing))
