import os

import pytest
import torch
from safetensors.torch import save_file

from layerproof.checkpoint.opening import open_folder
from layerproof.core.errors import TransientError
from layerproof.io import host_to_device, ring
from layerproof.io.reader import Reader
from layerproof.store import digests, hashing_reader
from layerproof.store.hashing_reader import HashingReader
from layerproof.store.layout import lay_out

PIECE = 4096


@pytest.fixture
def tensors(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "PIECE_BYTES", PIECE)
    tensors = {"empty": torch.zeros(0), "odd": torch.randn(3, 5).half(), "stacked_scales": torch.rand(3)}
    for expert in range(12):
        tensors |= {f"{expert}.weight": torch.randn(40, 64), f"{expert}.scale": torch.rand(())}
    save_file(tensors, tmp_path / "model.safetensors")
    return tensors


@pytest.fixture
def stored(tmp_path, tensors):
    return open_folder(tmp_path).tensors


def flip_a_bit(tensor):
    with open(tensor.file, "r+b") as file:  # noqa: PTH123
        [byte] = os.pread(file.fileno(), 1, tensor.offset)
        os.pwrite(file.fileno(), bytes([byte ^ 1]), tensor.offset)


def test_tensors_rows_and_scalars_arrive_and_each_layout_has_its_usual_digest(stored, tensors, device):
    halves = list(stored.values())[::2], list(stored.values())[1::2]
    reader = HashingReader(torch.device(device, 0), [lay_out(half) for half in halves])
    rows, item = stored["3.weight"].rows(7, 30), stored["stacked_scales"].item(2)
    asked = [name for name in stored if not name.startswith("1")]

    loaded = reader.read([*map(stored.get, asked), rows, item])

    for name in asked:
        assert torch.equal(loaded[stored[name]].cpu(), tensors[name]), name
    assert torch.equal(loaded[rows].cpu(), tensors["3.weight"][7:30])
    assert loaded.scalar(item) == tensors["stacked_scales"][2]
    assert reader.digests() == [digests.digest(half) for half in halves]


@pytest.mark.gpu
def test_plain_copies_are_hashed_too(stored, tensors, monkeypatch):
    for module in (host_to_device, ring):
        monkeypatch.setattr(module, "why_no_ring", lambda: "there is no compiler")
    monkeypatch.setattr(hashing_reader, "reader_for", Reader)  # the device's own may have made its ring
    reader = HashingReader(torch.device("cuda", 0), [lay_out(stored.values())])

    assert torch.equal(reader.read([stored["5.weight"]])[stored["5.weight"]].cpu(), tensors["5.weight"])
    assert reader.digests() == [digests.digest(stored.values())]


def test_reading_in_order_reads_each_byte_once(stored, tensors, monkeypatch):
    counts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: counts.append(count := preadv(*arguments)) or count)
    reader = HashingReader(torch.device("cpu"), [lay_out(stored.values())])

    pending = [reader.start([stored[f"{expert}.weight"], stored[f"{expert}.scale"]]) for expert in range(12)]

    for expert, load in enumerate(pending):
        assert torch.equal(load.result()[stored[f"{expert}.weight"]], tensors[f"{expert}.weight"])
    reader.digests()
    assert sum(counts) == sum(tensor.length for tensor in stored.values())


def test_the_digest_is_of_the_bytes_that_were_handed_out(stored, device):
    before = digests.digest(stored.values())
    reader = HashingReader(torch.device(device, 0), [lay_out(stored.values())])
    reader.read([stored["4.weight"]])

    flip_a_bit(stored["4.weight"])

    assert reader.digests() == [before] != [digests.digest(stored.values())]


def test_bytes_that_differ_when_read_again_are_refused(stored, device):
    reader = HashingReader(torch.device(device, 0), [lay_out(stored.values())])
    reader.read(stored.values())
    reader.read([stored["9.weight"]])

    flip_a_bit(stored["4.weight"])

    with pytest.raises(TransientError, match="changed while it was read"):
        reader.read([stored["4.weight"]])


def test_a_model_that_is_its_own_source_has_both_digests_of_the_bytes_handed_out(stored):
    before = digests.digest(stored.values())
    reader = HashingReader(torch.device("cpu"), [lay_out(stored.values()), lay_out(stored.values())])
    reader.read([stored["4.weight"]])

    flip_a_bit(stored["4.weight"])

    assert reader.digests() == [before, before]
