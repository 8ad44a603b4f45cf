import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from layerproof.formats.nvfp4 import codec
from layerproof.formats.nvfp4.swizzle import swizzle, unswizzle
from tests.support.checkpoints import CHECKPOINTS

NAME = "model.layers.1.mlp.down_proj"


def test_every_code_and_scale_decodes_as_ml_dtypes_does():
    codes = np.tile(np.arange(256, dtype=np.uint8), (256, 1))
    scales = np.repeat(np.arange(256, dtype=np.uint8)[:, None], 32, axis=1)
    nibbles = np.stack([codes & 15, codes >> 4], axis=-1).reshape(256, 512)
    values = nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    expected = values * scales.view(ml_dtypes.float8_e4m3fn).astype(np.float32).repeat(16, axis=1) * np.float32(0.3)

    weight = codec.Packed(torch.from_numpy(codes), torch.from_numpy(scales).view(torch.float8_e4m3fn), 0.3)

    np.testing.assert_array_equal(codec.decode(weight).numpy(), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_many_matrices_decode_as_each_does_alone(dtype, device):
    weights = [codec.encode(size * torch.randn(8, 32, device=device)) for size in (1e-3, 0.3, 7.0)]
    alone = torch.stack([codec.decode(weight, dtype) for weight in weights])
    assert torch.equal(codec.decode_many(weights, dtype), alone)


def test_rounding_and_its_ties_are_those_of_ml_dtypes():
    values = np.delete(np.arange(-7 * 64, 7 * 64, dtype=np.float32) / 64, 7 * 64)
    expected = values.astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    np.testing.assert_array_equal(codec.nearest_codes(torch.from_numpy(values)).numpy(), expected)


def test_decoding_agrees_with_compressed_tensors():
    compressors = pytest.importorskip("compressed_tensors.compressors")
    from compressed_tensors.quantization import preset_name_to_scheme

    tensors = load_file(CHECKPOINTS / "llama-ct-a16/model.safetensors")
    stored = {key.removeprefix(f"{NAME}."): value for key, value in tensors.items() if key.startswith(NAME)}
    ours = codec.decode(
        codec.Packed(stored["weight_packed"], stored["weight_scale"], 1 / stored["weight_global_scale"].item())
    )
    compressor = compressors.BaseCompressor.get_value_from_registry("nvfp4-pack-quantized")
    theirs = compressor.decompress(stored, preset_name_to_scheme("NVFP4A16", ["Linear"]))["weight"]

    torch.testing.assert_close(ours, theirs.float(), rtol=2**-7, atol=0)  # it rounds to BF16 twice


def test_encoding_gives_the_bytes_that_modelopt_wrote():
    theirs = load_file(CHECKPOINTS / "llama-modelopt/model.safetensors")
    ours = codec.encode(load_file(CHECKPOINTS / "llama-bf16/model.safetensors")[f"{NAME}.weight"])

    assert ours.global_scale == theirs[f"{NAME}.weight_scale_2"].item()
    assert torch.equal(ours.scales.view(torch.uint8), theirs[f"{NAME}.weight_scale"].view(torch.uint8))
    assert torch.equal(ours.codes, theirs[f"{NAME}.weight"])


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(seed=st.integers(0, 2**31), rows=st.integers(1, 9), blocks=st.integers(1, 9), exponent=st.integers(-40, 20))
def test_a_round_trip_is_within_a_step_and_then_stable(seed, rows, blocks, exponent):
    matrix = torch.randn(rows, blocks * 16, generator=torch.Generator().manual_seed(seed)) * 2.0**exponent
    weight = codec.encode(matrix)
    decoded = codec.decode(weight)

    steps = (weight.scales.float() * weight.global_scale).repeat_interleave(16, dim=1)
    assert ((decoded - matrix).abs() <= steps * 1.0001).all()  # half the widest gap, from 4 to 6
    assert torch.equal(codec.decode(codec.encode(decoded, weight.global_scale)), decoded)


def test_zeros_encode_to_zeros():
    assert not codec.decode(codec.encode(torch.zeros(2, 32))).any()


def test_activations_clip_above_their_scale_and_vanish_far_below_it():
    x = torch.tensor([[5000.0] * 16 + [1e-4] * 16 + [6.0] * 16])
    assert codec.round_activations(x, 1.0)[0, ::16].tolist() == [2688.0, 0.0, 6.0]


def test_swizzling_follows_the_published_formula_and_can_be_undone():
    scales = torch.randint(1, 127, (200, 7), dtype=torch.uint8)
    swizzled = swizzle(scales)
    r, c = torch.meshgrid(torch.arange(200), torch.arange(7), indexing="ij")
    places = (r // 128 * 2 + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4

    assert torch.equal(swizzled.flatten()[places], scales)
    assert torch.equal(unswizzle(swizzled)[:200, :7], scales)
