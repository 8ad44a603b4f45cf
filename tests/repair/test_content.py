import pytest
import torch

from layerproof.repair.copy import content
from layerproof.repair.copy.content import Content, Segment

ROWS = torch.arange(300 * 4, dtype=torch.int16).view(300, 4)
BYTES = ROWS.numpy().tobytes()


@pytest.fixture
def made(monkeypatch):
    """Lazy rows, and the batches that were asked of them."""
    monkeypatch.setattr(content, "BATCH_ELEMENTS", 1)
    asked = []
    return Content.lazy(
        len(BYTES), ROWS.shape, lambda start, stop: asked.append((start, stop)) or ROWS[start:stop]
    ), asked


def test_a_matrix_is_made_a_batch_at_a_time(made):
    rows, asked = made
    assert (rows.read(), asked) == (BYTES, [(0, 128), (128, 256), (256, 300)])


def test_only_the_rows_that_are_read_are_made(made):
    rows, asked = made
    assert (rows.cut(1100, 7).read(), asked) == (BYTES[1100:1107], [(128, 256)])


@pytest.mark.parametrize(
    ("offset", "length"), [(0, 0), (0, 9999), (3, 2), (9, 1030), (1023, 1400), (2405, 99), (9999, 1)]
)
def test_any_range_of_mixed_segments_is_that_of_their_bytes(offset, length, made, tmp_path):
    (tmp_path / "file").write_bytes(b"0123456789")
    joined = Content.joined([Content([Segment(str(tmp_path / "file"), 2, 8)]), made[0], Content.of(b"end")])
    expected = bytearray(b"23456789" + BYTES + b"end")
    expected[6:11] = b"patch"
    assert (
        joined.overwritten([(6, Content.of(b"patch"))]).cut(offset, length).read() == expected[offset : offset + length]
    )
