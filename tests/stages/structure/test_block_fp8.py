"""FP8's tiles against fused groups, ranks and heads. tests/engines/test_against_vllm.py gives vLLM the same cases."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from layerproof import api
from layerproof.checkpoint.opening import open_folder
from layerproof.pipeline.commands import check
from layerproof.settings import Settings
from layerproof.stages.structure import check_structure
from tests.support import block_fp8
from tests.support.other_configs import fp8

KEYS = "model.layers.0.self_attn.k_proj"
BY_HEAD, EVEN, MISPLACED = [128, 64] * 2, [128] * 3, [96] * 4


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


def with_keys_in_tiles(heights, folder):
    """Two heads of 192, and their source. Each tile has a scale of its own."""
    model = block_fp8.write(folder / "model", "fp8", head_dim=192)
    source = block_fp8.save_family("qwen3", folder / "source", **block_fp8.SIZES | {"head_dim": 192})
    values = load_file(source / "model.safetensors")[f"{KEYS}.weight"].float()
    scales = values.abs().max() / 448 * 2.0 ** torch.arange(len(heights))[:, None]
    codes = values / scales.repeat_interleave(torch.tensor(heights), 0)
    keys = {f"{KEYS}.weight": codes.to(torch.float8_e4m3fn), f"{KEYS}.weight_scale_inv": scales.repeat(1, 2)}
    save_file(load_file(model / "model.safetensors") | keys, model / "model.safetensors", {"format": "pt"})
    return model, source


@pytest.mark.parametrize(("heights", "is_fault"), [(BY_HEAD, False), (EVEN, False), (MISPLACED, True)])
def test_keys_whose_tiles_start_afresh_at_each_head_are_decoded_so(heights, is_fault, device, tmp_path):
    model, source = with_keys_in_tiles(heights, tmp_path)
    report = check(str(model), Settings(source=str(source), device=device))
    assert {name for finding in errors(report) for name in finding.tensors} == ({KEYS} if is_fault else set())


def test_such_keys_are_quantised_again_in_the_same_tiles(tmp_path):
    model, source = with_keys_in_tiles(MISPLACED, tmp_path)
    assert api.repair(model, tmp_path / "copy", Settings(source=str(source), device="cpu")).verdict == "pass"
    assert open_folder(tmp_path / "copy").weights[KEYS].row_tiles == tuple(BY_HEAD)


@pytest.mark.parametrize(("heights", "works"), [(BY_HEAD, [2]), (EVEN, [1])])
def test_such_keys_need_a_rank_for_each_head(heights, works, tmp_path):
    model, _ = with_keys_in_tiles(heights, tmp_path)
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"v_head_dim": 128}))
    assert check_structure(open_folder(model), Settings()).metrics.as_tree()["tensor_parallel_sizes"]["h100"] == works


@pytest.mark.parametrize(("outer", "is_refused"), [("mistral3", False), ("llava", True)])
def test_only_mistral3_may_give_a_tensors_scale_the_name_of_a_tiles(outer, is_refused, tmp_path):
    model = fp8(tmp_path / "model", scale="weight_scale_inv")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps({"model_type": outer, "text_config": config}))
    found = errors(check_structure(open_folder(model), Settings(targets="vllm:h100")))
    assert ("stray-tensor" in [finding.rule for finding in found]) == is_refused
