import pytest
import torch
from safetensors.torch import save_file

from layerproof.checkpoint import reader
from layerproof.checkpoint.model import open_folder
from layerproof.errors import TransientError


@pytest.fixture
def tensors(tmp_path):
    tensors = {
        "wide": torch.randn(300, 70),
        "odd": torch.randint(255, (1001,), dtype=torch.uint8),
        "aligned": torch.randn(64, 64).bfloat16(),
        "next": torch.randn(64, 64).bfloat16(),
        "ids": torch.arange(7),
        "empty": torch.zeros(0, 4),
        "scale": torch.tensor(0.25).bfloat16(),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    return tensors


def test_tensors_arrive_whole_across_pieces(tmp_path, tensors, device, monkeypatch):
    monkeypatch.setattr(reader, "PIECE_BYTES", 4096)
    stored = open_folder(tmp_path).tensors
    rows = stored["wide"].rows(17, 40)

    loaded = reader.Reader(torch.device(device, 0)).read([*stored.values(), rows])

    for name, tensor in tensors.items():
        assert torch.equal(loaded[stored[name]].cpu(), tensor), name
    assert torch.equal(loaded[rows].cpu(), tensors["wide"][17:40])
    assert loaded.scalar(stored["scale"]) == 0.25


def test_a_file_that_shrinks_is_an_error_not_stale_memory(tmp_path, tensors):
    stored = open_folder(tmp_path).tensors
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.truncate(stored["wide"].offset + 100)

    with pytest.raises(TransientError, match="shorter"):
        reader.Reader(torch.device("cpu")).read([stored["wide"]])
