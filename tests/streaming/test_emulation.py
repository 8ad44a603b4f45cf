from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache

from layerproof.checkpoint.opening import open_folder
from layerproof.streaming.emulation import WEIGHTS_ONLY, Emulation, Emulator, Quantisation, Quantiser, Rounding
from layerproof.streaming.teacher_forcing import Pass, teacher_forced
from tests.support.checkpoints import CHECKPOINTS, copy_of
from tests.support.streaming import TINY, all_logits, random_model, reconfigure, rewrite, streamed_model

WINDOWS = torch.randint(256, (1, 41), generator=torch.Generator().manual_seed(0))
FP8_CACHE = Emulation(kv_cache=Rounding.FP8)
MLA = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
FAMILIES = {
    "llama": TINY,
    "gemma2": TINY | {"sliding_window": 8},
    "gpt_neox": {key: value for key, value in TINY.items() if key not in ("head_dim", "num_key_value_heads")},
    "deepseek_v3": TINY | MLA | {"num_key_value_heads": 4},
    "lfm2": TINY | {"layer_types": ["conv", "full_attention"]},
}


def served(folder, emulation, device="cpu"):
    with streamed_model(folder, device) as streamed:
        emulator = Emulator(streamed, Quantisation(open_folder(folder)))
        [predictions] = teacher_forced([Pass(streamed, WINDOWS, partial(emulator.applying, emulation))], "")
        return all_logits(predictions), emulator


def fp8(x, scale):
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


@pytest.mark.parametrize(
    ("name", "gpu", "said"),
    [
        ("llama-modelopt", "h100", "weights only"),
        ("llama-modelopt", "b200", "NVFP4 activations"),
        ("llama-ct-a16", "b200", "weights only"),
        ("llama-ct-mixed", "a100", "weights only"),
        ("llama-ct-mixed", "h100", "FP8 activations"),
        ("llama-ct-mixed", "b200", "NVFP4 and FP8 activations"),
        ("llama-modelopt-fp8kv", "h100", "an FP8 KV cache"),
    ],
)
def test_a_target_serves_what_its_gpu_can(name, gpu, said):
    assert str(Quantisation(open_folder(CHECKPOINTS / name)).served_by("vllm", gpu)) == said


def test_compressed_tensors_declares_a_kv_cache_and_fp8_for_the_weights_alone(tmp_path):
    folder = copy_of("llama-ct-mixed", tmp_path)
    table = open_folder(folder).config["quantization_config"] | {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}
    table["config_groups"]["group_0"]["input_activations"] = None
    quantisation = Quantisation(open_folder(reconfigure(folder, quantization_config=table)))
    assert quantisation.served_by("vllm", "h100") == FP8_CACHE


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_the_cache_is_rounded_as_in_decoding_token_by_token(family, tmp_path):
    k_scale, v_scale = 1e-3, 1e-3 if family == "deepseek_v3" else 2e-3  # both clip, and so cannot be mistaken

    class Fp8Cache(DynamicCache):
        def update(self, keys, values, *args, **kwargs):
            return super().update(fp8(keys, k_scale), fp8(values, v_scale), *args, **kwargs)

    folder = random_model(tmp_path, family, **FAMILIES[family])
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    cache, layers = Fp8Cache(config=model.config), f"{model.base_model_prefix}.layers"
    with torch.no_grad():
        wanted = torch.cat([model(token, past_key_values=cache).logits[0] for token in WINDOWS[:, :-1].split(1, 1)])
    unscaled, _ = served(folder, FP8_CACHE)
    scales = {f"{layers}.{n}.attn.{kind}_scale": value for n in (0, 1) for kind, value in (("k", 1e-3), ("v", 2e-3))}
    rewrite(folder, lambda tensors: tensors.update({name: torch.tensor(value) for name, value in scales.items()}))
    logits, emulator = served(folder, FP8_CACHE)
    assert emulator.emulated_whole_cache
    assert (logits - wanted).norm() < 0.02 * (unscaled - wanted).norm()


def test_a_cache_of_an_engines_own_design_is_not_emulated():
    logits, emulator = served(CHECKPOINTS / "deepseek-v4-modelopt", FP8_CACHE)
    assert not emulator.emulated_whole_cache and logits.isfinite().all()


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("llama-modelopt", "model.layers.0.self_attn.v_proj.weight_scale_2"),
        ("llama-ct", "model.layers.1.mlp.up_proj.weight_global_scale"),
        ("qwen3-moe-modelopt", "model.layers.0.mlp.experts.1.up_proj.weight_scale_2"),
    ],
)
def test_a_fused_group_is_decoded_under_the_scale_that_an_engine_keeps(name, tensor, tmp_path, device):
    folder = rewrite(copy_of(name, tmp_path), lambda tensors: tensors[tensor].mul_(0.25))
    emulation = Quantisation(open_folder(folder)).served_by("vllm", "h100")
    healthy, _ = served(CHECKPOINTS / name, WEIGHTS_ONLY, device)
    torch.testing.assert_close(served(folder, emulation, device)[0], healthy)
    assert not torch.allclose(served(folder, WEIGHTS_ONLY, device)[0], healthy, atol=1e-2)


def test_fp8_inputs_are_scaled_by_the_token_the_group_or_the_stored_scale(device):
    x = torch.randn(3, 40, generator=torch.Generator().manual_seed(0)) * torch.tensor([[1e-4], [1], [1e4]])

    def dynamic(rows):
        return fp8(rows, rows.abs().amax(1, keepdim=True) / 448)

    def rounded(*options):
        return Quantiser("", Rounding.FP8, *options).round(x.to(device)).cpu()

    torch.testing.assert_close(rounded(None), dynamic(x))
    torch.testing.assert_close(rounded(None, 32), torch.cat([dynamic(part) for part in x.split(32, 1)], 1))
    torch.testing.assert_close(rounded(0.5), fp8(x, 0.5))


def test_each_head_may_have_its_own_scale():
    keys = torch.full((1, 2, 3, 16), 1000.0)
    assert Quantiser("", Rounding.FP8, (1.0, 0.5)).round(keys)[0, :, 0, 0].tolist() == [448, 224]
