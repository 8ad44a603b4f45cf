"""The backward pass that ranks: it works in any family's code, and holds little."""

import shutil
import weakref

import pytest
import torch

from layerproof.checkpoint.opening import open_folder
from layerproof.stages.quality.advice.sensitivity import kl_shares
from layerproof.streaming.binding import Binding
from layerproof.streaming.divergence import kl_divergence
from layerproof.streaming.model import StreamedModel
from layerproof.streaming.plan import make_plan
from tests.support.checkpoints import CHECKPOINTS, source_of
from tests.support.families import FAMILIES, save_family
from tests.support.streaming import reconfigure, rewrite, torch_device

CPU = torch.device("cpu")
WINDOWS = torch.randint(3, 256, (4, 65), generator=torch.Generator().manual_seed(0))


def streamed(folder, dtype=torch.float32, device=CPU, **options):
    return StreamedModel(make_plan(open_folder(folder), False, dtype), device, **options)


def total_share(folder, source):
    ours = make_plan(open_folder(folder), False, source.config.dtype).bindings
    originals = {ours[name]: binding for name, binding in source.plan.bindings.items() if binding.like.ndim > 1}
    with source:
        return sum(kl_shares(source, WINDOWS, originals).values())


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_shares_add_up_to_the_kl_divergence(family, tmp_path):
    def add_noise(tensors):
        for name, tensor in tensors.items():
            if tensor.ndim > 1 and any(part in name for part in ("proj", "experts", "attention.", "mlp.dense", "fc")):
                tensor *= 1 + 0.1 * torch.randn_like(tensor) * ("bias" not in name)

    source = save_family(family, tmp_path / "source")
    if family == "gpt_oss":  # its random router changes its choice at a touch, which has no gradient
        reconfigure(source, num_experts_per_tok=4)
    noisy = rewrite(shutil.copytree(source, tmp_path / "noisy"), add_noise)
    with streamed(source) as one, streamed(noisy) as other, torch.no_grad():
        kl = kl_divergence(*(model(input_ids=WINDOWS[:, :-1], use_cache=False).logits for model in (one, other)))
    ratio = total_share(noisy, streamed(source)) / float(kl.mean())
    assert 0.5 < ratio < 1.5


def test_bf16_gives_what_fp32_does(device):
    name = "deepseek-v3-ct"
    wanted = total_share(CHECKPOINTS / name, streamed(source_of(name)))
    model = streamed(source_of(name), torch.bfloat16, torch_device(device))
    assert total_share(CHECKPOINTS / name, model) == pytest.approx(wanted, rel=0.35)


def test_no_weight_outlives_its_product(monkeypatch):
    """Autograd would keep all of a layer's experts, of which a large model has tens of GB."""
    storages, most = [], 0

    def counting(make):
        def counted(binding, *args):
            nonlocal most
            tensor = make(binding, *args)
            if tensor.ndim > 1:
                storages.append(weakref.ref(tensor.untyped_storage()))
                most = max(most, len({id(storage()) for storage in storages if storage() is not None}))
            return tensor

        return counted

    for method in ("make", "make_experts"):
        monkeypatch.setattr(Binding, method, counting(getattr(Binding, method)))
    name = "qwen3-moe-modelopt"
    assert total_share(CHECKPOINTS / name, streamed(source_of(name), read_ahead=0)) > 0
    assert len(storages) > 60
    assert most <= 2
