import os
import subprocess
import sys

import pytest
import torch
from blake3 import blake3

from layerproof.store.digests import PIECE_BYTES

pytest.importorskip("triton")


def assert_equals_the_library(device, count, size):
    from layerproof.store import triton_blake3

    pieces = torch.randint(256, (count, size), dtype=torch.uint8, generator=torch.Generator().manual_seed(size))

    found = triton_blake3.hashes(pieces.to(device)).tolist()

    assert list(map(bytes, found)) == [blake3(piece.numpy().data).digest() for piece in pieces]


@pytest.mark.slow
def test_in_the_interpreter():
    """Triton chooses the interpreter as it is imported, hence a process of its own."""
    subprocess.run([sys.executable, __file__], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "size"), [(3, 4096), (1, PIECE_BYTES), (520, PIECE_BYTES)])  # the last is over 2 GiB
def test_on_a_gpu(count, size):
    assert_equals_the_library("cuda", count, size)


if __name__ == "__main__":
    assert_equals_the_library("cpu", 2, 4096)
