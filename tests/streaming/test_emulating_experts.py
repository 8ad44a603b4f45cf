"""A batch of experts is emulated in a few launches. Each must still get its own rows and its own scales."""

from dataclasses import astuple

import pytest
import torch

from layerproof.checkpoint.opening import open_folder
from layerproof.formats.nvfp4 import codec
from layerproof.models.names import role_of
from layerproof.stages.quality.ranges import Ranges
from layerproof.streaming.emulation import WEIGHTS_ONLY, Emulation, Emulator, Observer, Quantisation
from layerproof.streaming.model import StreamedModel
from layerproof.streaming.plan import make_plan
from tests.support.streaming import TINY, random_model, reconfigure, rewrite, torch_device

EXPERTS = 12
READ_AHEAD = 400_000  # a batch is four experts' gate and up, or nine's down
ROUNDED = Emulation(fp4_activations=True, fp8_activations=True)


def stored(matrix, kind, input_scale):
    if kind == "NVFP4":
        packed = codec.encode(matrix)
        scales = {"weight_scale": packed.scales, "weight_scale_2": torch.tensor(packed.global_scale)}
        return {"weight": packed.codes, **scales, "input_scale": torch.tensor(input_scale / 2688)}
    values = {"weight": (matrix.float() * 256).to(torch.float8_e4m3fn), "weight_scale": torch.tensor(1 / 256)}
    return values | ({"input_scale": torch.tensor(input_scale / 448)} if kind == "FP8" else {})


def checkpoint_of(folder, kind):
    """Its input scales are all different, and run from far too small to far too large."""

    def quantise(tensors):
        modules = [name.removesuffix(".weight") for name in tensors if ".experts." in name]
        for index, module in enumerate(modules):
            own = ["NVFP4", "FP8"][role_of(module).expert == 7] if kind == "mixed" else kind
            leaves = stored(tensors[f"{module}.weight"], own, 0.01 * 1.7 ** (index * 5 % len(modules)))
            tensors |= {f"{module}.{leaf}": tensor for leaf, tensor in leaves.items()}

    sizes = {"num_experts": EXPERTS, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "num_hidden_layers": 1}
    rewrite(random_model(folder, "qwen3_moe", **TINY | sizes), quantise)
    if kind == "dynamic FP8":
        reconfigure(folder, quantization_config={"quant_method": "fp8", "activation_scheme": "dynamic"})
    return open_folder(folder)


def emulated(checkpoint, device, emulation, *, in_batches):
    """The logits, the ranges by name, and how many matrices were observed one at a time."""
    ranges, singly = Ranges(), []
    observer = Observer(lambda *given: singly.append(ranges.add(*given)), ranges.add, ranges.add_each)
    streamed = StreamedModel(make_plan(checkpoint, False, torch.float32), device, read_ahead=READ_AHEAD, grouped=True)
    with streamed, Emulator(streamed, Quantisation(checkpoint)).applying(emulation, observer):
        streamed.batch_hook = streamed.batch_hook if in_batches else None
        logits = streamed(torch.arange(10, 250, device=device).view(2, -1)).logits
    return logits, {stats.name: astuple(stats)[1:] for stats in ranges.stats()}, len(singly)


@pytest.mark.parametrize(("kind", "left_singly"), [("NVFP4", 0), ("FP8", 0), ("dynamic FP8", 0), ("mixed", 4 * 2 + 9)])
def test_a_batch_is_rounded_and_measured_as_its_experts_are_one_by_one(kind, left_singly, tmp_path, device):
    checkpoint, device = checkpoint_of(tmp_path, kind), torch_device(device)
    plain, ranges, singly = emulated(checkpoint, device, WEIGHTS_ONLY, in_batches=True)
    _, wanted, each = emulated(checkpoint, device, WEIGHTS_ONLY, in_batches=False)
    assert (singly, each) == (left_singly, 3 * EXPERTS)
    assert ranges.keys() == wanted.keys() and len(ranges) == (0 if kind == "dynamic FP8" else 3 * EXPERTS)
    assert all(ranges[name] == pytest.approx(wanted[name], rel=1e-3, abs=1e-3) for name in wanted)
    for emulation in [ROUNDED, *[Emulation(shared_expert_scales=True)] * (kind == "NVFP4")]:
        ours, theirs = (emulated(checkpoint, device, emulation, in_batches=how)[0] for how in (True, False))
        assert (ours - theirs).norm() < 0.02 * (plain - theirs).norm()
