"""FP8's tiles against fused groups, ranks and heads. tests/engines/test_against_vllm.py gives vLLM the same cases."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from layerproof.checkpoint.opening import open_folder
from layerproof.pipeline.commands import check
from layerproof.settings import Settings
from layerproof.stages.structure import check_structure
from tests.support import block_fp8

KEYS = "model.layers.0.self_attn.k_proj"


def errors(outcome):
    return [finding for finding in outcome.findings if finding.severity == "error"]


@pytest.mark.parametrize("method", block_fp8.CONFIGS)
@pytest.mark.parametrize("case", block_fp8.CASES)
def test_no_tile_may_be_cut(case, method, tmp_path):
    split, sizes, refused_under = block_fp8.CASES[case]
    checkpoint = open_folder(block_fp8.write(tmp_path, method, **sizes))
    found = errors(check_structure(checkpoint, Settings(targets=f"vllm:h100:{split}")))
    assert [finding.rule for finding in found] == ["tensor-parallel-misfit"] * (method in refused_under)
    assert errors(check_structure(checkpoint, Settings())) == []


@pytest.mark.parametrize(("width", "works"), [(128, [1, 2, 4]), (256, [1, 2, 4, 8])])
def test_an_experts_tile_may_be_cut_no_finer_than_32(width, works, tmp_path):
    sizes = block_fp8.MOE | {"moe_intermediate_size": width, "num_experts": 8, "num_attention_heads": 8}
    outcome = check_structure(open_folder(block_fp8.write(tmp_path, "fp8", **sizes)), Settings())
    assert outcome.metrics.as_tree()["tensor_parallel_sizes"]["h100"] == works


@pytest.mark.parametrize(("heights", "is_fault"), [([128, 64] * 2, False), ([128] * 3, False), ([96] * 4, True)])
def test_keys_whose_tiles_start_afresh_at_each_head_are_decoded_so(heights, is_fault, device, tmp_path):
    model = block_fp8.write(tmp_path / "model", "fp8", head_dim=192)
    source = block_fp8.save_family("qwen3", tmp_path / "source", **block_fp8.SIZES | {"head_dim": 192})
    values = load_file(source / "model.safetensors")[f"{KEYS}.weight"].float()
    scales = values.abs().max() / 448 * 2.0 ** torch.arange(len(heights))[:, None]
    codes = values / scales.repeat_interleave(torch.tensor(heights), 0)
    keys = {f"{KEYS}.weight": codes.to(torch.float8_e4m3fn), f"{KEYS}.weight_scale_inv": scales.repeat(1, 2)}
    save_file(load_file(model / "model.safetensors") | keys, model / "model.safetensors", {"format": "pt"})

    report = check(str(model), Settings(source=str(source), device=device))
    assert {name for finding in errors(report) for name in finding.tensors} == ({KEYS} if is_fault else set())
