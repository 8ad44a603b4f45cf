import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from layerproof.backends.linear import LinearKernel, load_linear_kernel
from layerproof.core.identity import KernelIdentity
from layerproof.device.memory import peak_memory
from layerproof.formats.nvfp4 import codec
from layerproof.formats.nvfp4.codec import Packed
from layerproof.selftest.kernels.linear import NaiveLinear
from layerproof.stages.linear import reference as linear_reference
from layerproof.stages.projections.measure.kernel_outputs import error_metrics, run_kernel

NAMES = ("error", "gain", "worst_row", "cosine", "mse", "amax", "used")


def measure(kernel, weight, seed=0):
    return dict(zip(NAMES, error_metrics([run_kernel(kernel, [weight], seed)])[0].tolist(), strict=True))


def kernel_of(code):
    return LinearKernel(KernelIdentity(name="test", origin="", version=""), code.SCHEME, True, code)


def gaussian(n, k, row_sizes=1.0):
    return codec.encode(torch.randn(n, k, generator=torch.Generator().manual_seed(0)) * row_sizes)


@pytest.fixture(params=["auto", "emulated-w4a4", "rounds its weights"])
def right(request, device):
    if request.param == "rounds its weights":
        return kernel_of(NaiveLinear(product=lambda x, weight: x @ codec.decode(weight).bfloat16().float().T))
    return load_linear_kernel(request.param, torch.device(device))


def test_a_right_kernel_passes_awkward_weights(right, device):
    one_loud_row = torch.tensor([300.0] + [1.0] * 63).unsqueeze(1)
    one_live_row = torch.eye(64)[:, :1]
    weights = [gaussian(2, 16), gaussian(2, 1040), gaussian(64, 64, one_loud_row), gaussian(64, 64, one_live_row)]
    for weight in weights:
        assert all(measure(right, weight.to(device), seed)["used"] < 0.8 for seed in range(20))


def test_a_zero_weight_agrees_perfectly(right, device):
    measured = measure(right, gaussian(8, 32, 0.0).to(device))
    assert measured == {"error": 0, "gain": 1, "worst_row": 0, "cosine": 1, "mse": 0, "amax": 0, "used": 0}


def test_no_scale_is_held_against_a_right_kernel(right, device):
    weight = gaussian(48, 64).to(device)
    for global_scale in (1e-13, 3e-4, 1.0, 1e6):
        for input_scale in (1e-13, 1.3e-4, 1.0, 1e6, None, 0.0, -1.0, math.nan, math.inf, 1e-42):
            assert measure(right, replace(weight, global_scale=global_scale, input_scale=input_scale))["used"] < 0.8


def test_the_inputs_fill_the_stored_input_scale():
    seen = []
    spy = NaiveLinear(inputs=lambda x, input_scale: seen.append((x.abs().max().item(), input_scale)) or x)
    run_kernel(kernel_of(spy), [replace(gaussian(8, 64), input_scale=1e-4)], 0)
    assert seen == [(pytest.approx(2688e-4, rel=0.01), 1e-4)]


def test_runs_reduced_together_get_the_metrics_that_they_get_alone():
    kernel = load_linear_kernel("auto", torch.device("cpu"))
    weights = [gaussian(48, 64).rows(start, start + 16) for start in (0, 16, 32)]
    weights[1] = replace(weights[1], global_scale=0.5, input_scale=1e-4)
    runs = [run_kernel(kernel, [weight], 0) for weight in weights]
    torch.testing.assert_close(error_metrics(runs), torch.cat([error_metrics([one]) for one in runs]))


def test_weights_run_together_get_the_metrics_that_they_get_alone(right, device):
    weights = [gaussian(64, 64).rows(start, start + 16).to(device) for start in (0, 16, 32, 48)]
    weights[1] = replace(weights[1], global_scale=0.5, input_scale=1e-4)
    together = error_metrics([run_kernel(right, weights[:3], 0), run_kernel(right, weights[3:], 0)])
    alone = torch.cat([error_metrics([run_kernel(right, [weight], 0)]) for weight in weights])
    torch.testing.assert_close(together, alone, rtol=1e-3, atol=0)  # a batched product sums in another order


def test_a_kernel_may_write_every_output_to_one_buffer():
    buffer, plain = torch.empty(16, 8, dtype=torch.bfloat16), NaiveLinear()

    def prepare(*weight):
        return lambda x: buffer.copy_(plain.prepare(*weight)(x))

    weights = [gaussian(16, 64).rows(start, start + 8) for start in (0, 8)]
    checked = run_kernel(kernel_of(SimpleNamespace(SCHEME="W4A16", prepare=prepare)), weights, 0)
    assert error_metrics([checked])[:, -1].max() < 0.8


def test_a_kernel_that_rewrites_its_weight_is_judged_against_the_original():
    def prepare(codes, *scales):
        if len(prepared) == 2:
            raise NotImplementedError
        prepared.append(codes.bitwise_and_(0x77))
        return NaiveLinear().prepare(codes, *scales)

    prepared, weights = [], [gaussian(24, 64).rows(start, start + 8) for start in (0, 8, 16)]
    checked = run_kernel(kernel_of(SimpleNamespace(SCHEME="W4A16", prepare=prepare)), weights, 0)
    assert checked.declined == {2}
    assert error_metrics([checked])[:2, -1].min() > 1


def test_the_metrics_of_a_doubled_output():
    right, doubled = (measure(kernel_of(NaiveLinear(out=lambda y, _, c=c: y * c)), gaussian(64, 256)) for c in (1, 2))
    assert [doubled[name] for name in NAMES[:4]] == pytest.approx([1, 2, 1, 1], abs=0.01)
    assert doubled["amax"] == 2 * right["amax"]
    assert doubled["mse"] == pytest.approx(right["mse"] / right["error"] ** 2, rel=0.01)
    assert doubled["used"] > 100


def test_a_fault_in_one_small_row_is_not_drowned():
    sizes = torch.ones(512, 1)
    sizes[7] = 1e-3
    measured = measure(kernel_of(NaiveLinear(out=lambda y, _: y * (sizes.T == 1))), gaussian(512, 64, sizes))
    assert measured["error"] < 0.002
    assert measured["used"] > 1


@pytest.mark.parametrize("change", [lambda y, _: y[:1], lambda y, _: y.index_fill(1, torch.tensor(3), math.nan)])
def test_a_wrong_shape_or_one_nan_fails(change):
    assert math.isnan(measure(kernel_of(NaiveLinear(out=change)), gaussian(8, 32))["used"])


@pytest.mark.parametrize("chunk_rows", [7, 49, 50, 1000])
def test_chunks_and_neighbours_do_not_change_a_weights_result(right, device, monkeypatch, chunk_rows):
    tall = gaussian(250, 64).to(device)
    weights = [replace(tall.rows(50 * at, 50 * at + 50), input_scale=3.0**-at) for at in range(5)]
    alone = torch.cat([error_metrics([run_kernel(right, [weight], 0)]) for weight in weights])
    monkeypatch.setattr(linear_reference, "CHUNK_BYTES", chunk_rows * 64 * 4)
    torch.testing.assert_close(error_metrics([run_kernel(right, weights, 0)]), alone, rtol=1e-3, atol=0)


@pytest.mark.gpu
def test_a_huge_weight_takes_little_memory_and_no_wait():
    device = torch.device("cuda:0")
    codes = torch.randint(256, (129280, 3584), dtype=torch.uint8, device=device)
    weight = Packed(codes, torch.ones(129280, 448, device=device).to(torch.float8_e4m3fn), 1e-3)
    kernel = load_linear_kernel("auto", device)
    error_metrics([run_kernel(kernel, [weight.rows(0, 16)], 0)])
    torch.cuda.set_sync_debug_mode("error")
    try:
        with peak_memory(device) as peak:
            [result] = error_metrics([run_kernel(kernel, [weight], 1)])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result[-1] < 0.5
    assert peak.bytes < 400e6
