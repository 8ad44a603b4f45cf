"""The fused comparison gives each row what the reference in plain torch gives it."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import save_file

from layerproof.checkpoint.opening import open_folder
from layerproof.formats.nvfp4 import codec
from layerproof.io.reader import Reader
from layerproof.settings import Settings
from layerproof.stages.projections.measure import batching, tables
from layerproof.stages.projections.measure.compare import SUMS
from layerproof.stages.projections.measure.departures import KINDS
from layerproof.stages.projections.plan import plan_layers

pytest.importorskip("triton")

FAULTS = {  # to the codes, the scales' bytes and the source
    "none": lambda codes, scales, source: None,
    "a code": lambda codes, scales, source: codes[-1, -1].bitwise_xor_(0x10),
    "every code": lambda codes, scales, source: codes.random_(generator=torch.Generator().manual_seed(0)),
    "every scale": lambda codes, scales, source: scales.sub_(1),
    "scales for a four": lambda codes, scales, source: scales.add_(5).clamp_(max=0x7E),
    "small scales": lambda codes, scales, source: (scales[0].zero_(), scales[1].fill_(3)),
    "a drift": lambda codes, scales, source: source.mul_(1.02),
    "out of range": lambda codes, scales, source: source[0].mul_(8),
    "a dead row": lambda codes, scales, source: source[0].mul_(1e-6),
}


def assert_equals_the_reference(device, folder, shapes):
    ours, theirs, generator = {}, {}, torch.Generator().manual_seed(0)
    for layer, (rows, blocks, dtype) in enumerate(shapes):
        for expert, plant in enumerate(FAULTS.values()):
            source = torch.randn(rows, blocks * 16, generator=generator).to(dtype)
            weight, name = codec.encode(source), f"model.layers.{layer}.mlp.experts.{expert}.up_proj.weight"
            plant(weight.codes, weight.scales.view(torch.uint8), source)
            theirs[name] = source
            ours |= {name: weight.codes, f"{name}_scale": weight.scales}
            ours[f"{name}_scale_2"] = torch.tensor(weight.global_scale)
    for name, tensors in (("ours", ours), ("theirs", theirs)):
        (folder / name).mkdir()
        save_file(tensors, folder / name / "model.safetensors")
    settings = Settings(projections={"recipe": "nearest"})
    jobs = plan_layers(open_folder(folder / "ours"), open_folder(folder / "theirs"), settings).jobs
    assert len(jobs) == len(shapes)

    for job in jobs:
        group = list(batching.row_batches(job.matrices))
        loaded = Reader(device).read(tensor for batch in group for tensor in batch.tensors)
        found = {}
        for use_triton in (False, True):
            with patch.object(tables, "can_use_triton", return_value=use_triton):
                found[use_triton] = tables.row_tables(group, loaded, job)
        for place, fault in enumerate(FAULTS):
            fused, reference = found[True][place], found[False][place]
            torch.testing.assert_close(fused[:, :SUMS], reference[:, :SUMS], rtol=1e-3, atol=1e-3, equal_nan=True)
            differs = fused[:, SUMS:] != reference[:, SUMS:]
            if fault != "a code":  # two codes of a block may be equally wrong, to within the rounding of a division
                columns = slice(SUMS + KINDS, SUMS + 2 * KINDS)
                differs[:, KINDS : 2 * KINDS] = fused[:, columns] // 16 != reference[:, columns] // 16
            # And in millions of values, one lies as near to a limit.
            rows = differs.any(1)
            assert rows.sum() <= len(rows) // 100, (job.module, fault, fused[rows][:2], reference[rows][:2])


@pytest.mark.slow
def test_in_the_interpreter():
    """Triton chooses the interpreter as it is imported, hence a process of its own."""
    subprocess.run([sys.executable, __file__], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


SHAPES = [(2, 1, torch.float16), (3, 19, torch.bfloat16), (2, 3, torch.float32), (2, 2, torch.float64)]


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    assert_equals_the_reference(torch.device("cuda", 0), tmp_path, [*SHAPES, (771, 131, torch.bfloat16)])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        assert_equals_the_reference(torch.device("cpu"), Path(scratch), SHAPES)
