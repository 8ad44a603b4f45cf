"""A layer's pass: row_batches and batching, the kernel's sample, the cache, and kernels that misbehave."""

import os
import sys
from itertools import pairwise
from unittest.mock import Mock

import pytest
import torch

from layerproof.checkpoint.opening import open_folder
from layerproof.core.errors import CannotRunError
from layerproof.device.lease import release_devices
from layerproof.formats.nvfp4 import codec
from layerproof.io.reader import Reader
from layerproof.settings import Settings
from layerproof.settings.sections import ProjectionSettings
from layerproof.stages.linear import reference as linear_reference
from layerproof.stages.projections import runner
from layerproof.stages.projections.measure import batching, kernel_outputs, measure_on_device
from layerproof.stages.projections.plan import plan_layers
from layerproof.stages.projections.runner import measure_layer
from layerproof.stages.projections.verdict import judge
from tests.support.checkpoints import CHECKPOINTS, copy_of
from tests.support.kernels import write_file

DOWN = "model.layers.1.mlp.down_proj"


def job_for(model, source=None, module="model.layers.1"):
    plan = plan_layers(open_folder(CHECKPOINTS / model), source and open_folder(CHECKPOINTS / source), Settings())
    return next(job for job in plan.jobs if job.module == module)


def test_row_batches_and_read_groups_change_no_measurement(edited, monkeypatch):
    def change(tensors):
        tensors[f"{DOWN}.weight_scale"].view(torch.uint8)[[3, 120], [1, 2]] = 0x7F
        tensors["model.layers.1.self_attn.q_proj.weight"][101].zero_()

    job = job_for(edited("llama-ct-mixed", change), "llama-bf16")
    at_once = measure_on_device(torch.device("cpu"), job, ProjectionSettings(), None).measurements
    monkeypatch.setattr(batching, "BATCH_ELEMENTS", 5000)
    monkeypatch.setattr(batching, "GROUP_BYTES", 30_000)
    in_batches = measure_on_device(torch.device("cpu"), job, ProjectionSettings(), None).measurements

    assert len(list(batching.row_batches(job.matrices))) > 3 * len(job.matrices)
    for one, other in zip(at_once, in_batches, strict=True):
        assert one.values[1:5] == other.values[1:5]
        assert (one.comparison and one.comparison[:5]) == pytest.approx(other.comparison and other.comparison[:5])
        assert (one.comparison and one.comparison.proof) == (other.comparison and other.comparison.proof)


@pytest.mark.parametrize("batch_elements", [5000, 2**25])
@pytest.mark.parametrize(
    "model", ["qwen3-moe-ct", "llama-ct-gptq", "../exports/llama-ct-smoothquant", "../exports/llama-autoround-rtn-ct"]
)
def test_a_healthy_layer_and_its_source_are_read_once_and_in_order(model, batch_elements, monkeypatch):
    monkeypatch.setattr(batching, "BATCH_ELEMENTS", batch_elements)
    monkeypatch.setattr(batching, "GROUP_BYTES", 30_000)
    job, asked = job_for(model, "qwen3-moe-bf16" if "moe" in model else "llama-bf16"), []

    class Recording(Reader):
        def start(self, tensors):
            tensors = sorted(set(tensors), key=lambda tensor: tensor.offset)
            asked.extend(tensors)
            return super().start(tensors)

    measure_on_device(torch.device("cpu"), job, ProjectionSettings(), "torch", reader=Recording(torch.device("cpu")))

    theirs = [tensor for tensors in job.source_modules.values() for tensor in tensors]
    for whole in (tensor for tensor in (*job.tensors, *theirs) if tensor.numel > 1):
        parts = [part for part in asked if (part.file, part.name) == (whole.file, whole.name)]
        assert sum(part.length for part in parts) == whole.length, whole.name
        assert all(one.offset + one.length == following.offset for one, following in pairwise(parts))


def test_the_sample_of_experts_is_seeded_and_holds_the_extremes(edited):
    def change(tensors):
        for name, tensor in tensors.items():
            if name.endswith("weight_scale_2"):
                tensor.fill_(1e-9 if ".experts.2." in name else 1.0 if ".experts.1." in name else 1e-4)

    job = job_for(edited("qwen3-moe-modelopt", change))

    def sample(experts):
        result = measure_on_device(torch.device("cpu"), job, ProjectionSettings(kernel_experts=experts), "torch")
        return [
            matrix.role.expert for matrix, each in zip(job.matrices, result.measurements, strict=True) if each.kernel
        ]

    assert sample(2) == [1] * 3 + [2] * 3 + [None] * 4
    assert len(sample("all")) == 4 + 4 * 3


def test_the_report_states_what_the_kernel_missed(run):
    outcome = run("qwen3-moe-ct", projections={"kernel_experts": 1})
    assert (outcome.metrics.through_kernel, outcome.metrics.nvfp4_projections) == (14, 32)
    assert "the linear kernel on 18 of 32 NVFP4 projections" in [skipped.what for skipped in outcome.not_checked]


@pytest.mark.parametrize("changed", ["llama-ct", "llama-bf16"])
def test_changed_bytes_are_measured_again_though_size_and_time_are_the_same(run, tmp_path, changed):
    model, source = copy_of("llama-ct", tmp_path), copy_of("llama-bf16", tmp_path)
    assert run(model, source).metrics.modules_reused == 0
    assert run(model, source).metrics.modules_reused == 4

    file = tmp_path / changed / "model.safetensors"
    before, tensor = file.stat(), open_folder(file.parent).weights[DOWN].data
    with file.open("r+b") as stream:
        stream.seek(tensor.offset)
        stream.write(bytes(512))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    fresh, again = run(model, source), run(model, source)
    assert (fresh.metrics.modules_reused, again.metrics.modules_reused) == (3, 4)
    assert fresh.findings[0].tensors == [DOWN]
    assert (again.findings, again.projections) == (fresh.findings, fresh.projections)


def test_the_same_bytes_are_measured_again_if_the_config_turns_them(run, edited):
    def reused(family):
        return run(edited("llama-bf16", lambda _: None, model_type=family)).metrics.modules_reused

    assert [reused("opt"), reused("bloom"), reused("gpt2")] == [0, 4, 2]  # which stores its two layers transposed


def test_a_layer_without_a_result_is_no_pass():
    settings = Settings(device="cpu")
    plan = plan_layers(open_folder(CHECKPOINTS / "llama-ct"), None, settings)
    results = [measure_layer(job, settings) for job in plan.jobs if job.label != "layer 1"]
    assert judge(plan, results, settings).unfinished.startswith("layer 1:")


KERNEL = """
import ctypes, time
from layerproof.formats.nvfp4.codec import Packed, decode
SCHEME = "W4A16"
def prepare(codes, scales, global_scale, input_scale):
    weight = decode(Packed(codes, scales, global_scale))
    return lambda x: {}
"""


@pytest.mark.parametrize(
    ("output", "rule"),
    [
        ("(x.float() @ weight.T * 1.1).to(x.dtype)", "kernel-mismatch"),
        pytest.param("ctypes.string_at(0)", "kernel-crashed", marks=pytest.mark.slow),
        ("1 / 0", "kernel-crashed"),
        pytest.param("time.sleep(600)", "kernel-hung", marks=pytest.mark.slow),
    ],
)
def test_a_bad_kernel_is_blamed_and_the_checkpoint_is_still_judged(run, edited, tmp_path, output, rule):
    kernel = tmp_path / "bad_kernel.py"
    kernel.write_text(KERNEL.format(output))
    model = edited("llama-ct", lambda t: t[f"{DOWN}.weight_scale"].view(torch.uint8)[0, 0].fill_(0x7F))

    outcome = run(model, kernels={"linear": str(kernel), "timeout_seconds": 8 if rule == "kernel-hung" else 600})

    blamed = {(finding.rule, finding.blame) for finding in outcome.findings}
    assert blamed == {(rule, "kernel"), ("nan-block-scale", "checkpoint")}


@pytest.mark.parametrize("error", ["__import__('torch').OutOfMemoryError()", "OSError(28, 'No space left')"])
def test_what_the_machine_lacks_is_not_blamed_on_the_kernel(run, tmp_path, error):
    kernel = write_file(tmp_path, KERNEL.format("fail()") + f"def fail():\n    raise {error}")
    outcome = run("llama-ct", kernels={"linear": kernel})
    assert (outcome.findings, outcome.metrics.scanned) == ([], run("llama-ct").metrics.scanned)
    assert "could not be checked" in outcome.unfinished


def test_a_device_that_is_full_before_the_first_read_is_not_the_kernels_fault(monkeypatch):
    monkeypatch.setattr(runner, "HashingReader", Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(CannotRunError, match="ran out of memory"):
        runner._measure_and_hash(torch.device("cpu"), runner._pickled(job_for("llama-ct"), []), Settings(), "torch")


def test_layers_go_through_the_kernel_again_whenever_it_may_have_changed(run, tmp_path, monkeypatch):
    def reused(**kernels):
        return run("llama-ct", kernels=kernels).metrics.modules_reused

    assert [reused(), reused(), reused(reuse=False)] == [0, 4, 2]  # two of the four have no projection
    (tmp_path / "fastgemm-2.0.dist-info").mkdir()
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    assert reused() == 2
    wrong = write_file(tmp_path, KERNEL.format("(x.float() @ weight.T * 2).to(x.dtype)"), "doubling")
    assert [reused(linear=wrong), reused(linear=wrong)] == [2, 2]


@pytest.mark.slow
def test_a_kernel_that_is_mended_during_a_run_leaves_no_pass_for_the_broken_one(run, tmp_path, monkeypatch):
    broken, mended = (KERNEL.format(f"(x.float() @ weight.T * {gain}).to(x.dtype)") for gain in ("2.0", "1"))
    file, kernel_for = tmp_path / "edited_kernel.py", runner._kernel_for

    def mend_and_restart(job, settings, worker):
        identity, why_not = kernel_for(job, settings, worker)
        if identity and file.read_text() == broken:
            file.write_text(mended)
            worker.stop()
        return identity, why_not

    file.write_text(broken)
    with monkeypatch.context() as patch:
        patch.setattr(runner, "_kernel_for", mend_and_restart)
        assert "changed during the run" in run("llama-ct", kernels={"linear": str(file)}).unfinished

    file.write_text(broken)
    release_devices()
    assert [finding.rule for finding in run("llama-ct", kernels={"linear": str(file)}).findings] == ["kernel-mismatch"]


def test_a_weight_that_the_kernel_refuses_is_not_checked_in_row_batches(tmp_path, monkeypatch):
    source = KERNEL.format("(x.float() @ weight.T).to(x.dtype)") + "refusal = lambda n, k: n > 200 and 'too tall'"
    monkeypatch.setattr(batching, "BATCH_ELEMENTS", 5000)
    job = job_for("llama-ct")
    measurements = measure_on_device(
        torch.device("cpu"), job, ProjectionSettings(), write_file(tmp_path, source, "short")
    ).measurements
    heights = {
        matrix.weight.shape[0]
        for matrix, measurement in zip(job.matrices, measurements, strict=True)
        if measurement.kernel
    }
    assert max(heights) <= 200 < max(matrix.weight.shape[0] for matrix in job.matrices)


def test_the_worst_row_batch_speaks_for_a_weight_however_many_runs_are_pending(tmp_path, monkeypatch):
    source = KERNEL.format("(x.float() @ weight.T * (2 if weight.shape == (19, 256) else 1)).to(x.dtype)")
    monkeypatch.setattr(batching, "BATCH_ELEMENTS", 5000)
    monkeypatch.setattr(kernel_outputs, "PENDING_ROWS", 50)
    job = job_for("llama-ct")
    measurements = measure_on_device(
        torch.device("cpu"), job, ProjectionSettings(), write_file(tmp_path, source, "uneven")
    ).measurements
    checked = {
        matrix.weight.name: each.kernel for matrix, each in zip(job.matrices, measurements, strict=True) if each.kernel
    }
    assert (len(checked), [name for name, found in checked.items() if found.allowance_used > 1]) == (7, [DOWN])


@pytest.mark.parametrize("group", [1, 3, 8])
def test_among_weights_of_one_shape_a_wrong_one_and_a_declined_one_stay_apart(edited, tmp_path, monkeypatch, group):
    wrong, declined = "model.layers.1.mlp.experts.2.down_proj", "model.layers.1.mlp.experts.1.down_proj"

    def change(tensors):
        tensors[f"{wrong}.weight_scale_2"].fill_(0.25)
        tensors[f"{declined}.weight_scale_2"].fill_(0.5)

    source = KERNEL.format("(x.float() @ weight.T * (2 if global_scale == 0.25 else takes(global_scale))).to(x.dtype)")
    source += "\ndef takes(scale):\n    if scale == 0.5:\n        raise NotImplementedError\n    return 1\n"
    monkeypatch.setattr(linear_reference, "CHUNK_BYTES", 64 * 128 * 4)
    monkeypatch.setattr(linear_reference, "CHUNKS_AT_ONCE", group)
    monkeypatch.setattr(codec, "decode_blocks", spy := Mock(wraps=codec.decode_blocks))
    job, everything = job_for(edited("qwen3-moe-modelopt", change)), ProjectionSettings(kernel_experts="all")

    measurements = measure_on_device(
        torch.device("cpu"), job, everything, write_file(tmp_path, source, "choosy")
    ).measurements

    checked = {
        matrix.weight.name: each.kernel for matrix, each in zip(job.matrices, measurements, strict=True) if each.kernel
    }
    assert (len(checked), declined in checked) == (15, False)
    assert [name for name, found in checked.items() if found.allowance_used > 1] == [wrong]
    assert max(len(call.args[0]) for call in spy.mock_calls if call.args[0][0].shape in {(64, 128), (128, 64)}) == group


def test_a_kernel_that_cannot_load_leaves_the_stage_unfinished(run):
    outcome = run("llama-ct", kernels={"linear": "no_such_kernel_module"})
    assert "no_such_kernel_module" in outcome.unfinished
    assert outcome.metrics.through_kernel == 0
