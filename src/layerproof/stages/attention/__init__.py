"""The `attention` stage: each implementation's output, time and memory, and the longest sequence that fits."""

import functools
import math
import re
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch

from layerproof.backends import attention
from layerproof.backends.attention import AttentionKernel, Implementation, load_attention_kernel
from layerproof.core.findings import NotChecked
from layerproof.core.stages import Stage
from layerproof.core.units import GB
from layerproof.device.memory import free_cached_memory, vram_cap
from layerproof.models.architecture import Architecture
from layerproof.report.record import Outcome
from layerproof.settings import Settings
from layerproof.stages.context import Context
from layerproof.stages.kernels.case import Case, Result, Suite, call, worst
from layerproof.stages.kernels.fp64_attention import PEAKED_STD, QUERY_STD, compare_attention, random_qkv, sampled_rows
from layerproof.stages.kernels.measure import KERNEL_MEMORY, seconds_per_call, with_peak
from layerproof.stages.kernels.runner import KernelMetrics, run_suites

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
CPU_LONGEST = 1024  # a CPU's memory has no limit that can safely be run into
SEARCHED = ("plain", "chunked")  # for their longest length; the fused back ends would fill a card only after hours
STEP = 256  # the largest length that fits is found to within this, or to within a 32nd

# Estimates leave out copies of the operands and workspaces. A chunked kernel that keeps its scores is far past this.
MEMORY_MARGIN, MEMORY_SLACK_BYTES = 2.0, 2**24

# Beyond these a config is damaged, which is for `structure` to say.
MOST_HEADS, LARGEST_HEAD = 1024, 1024

NO_MODEL_HEADS = NotChecked(
    what="attention at the checkpoint's own head shapes",
    why="its config gives no usable num_attention_heads, num_key_value_heads and head size",
)


@dataclass(frozen=True)
class Heads:
    count: int
    kv_count: int
    size: int
    value_size: int

    def __str__(self) -> str:
        return f"model-{self.count}x{self.size}-kv-{self.kv_count}x{self.value_size}"

    @classmethod
    def named_in(cls, text: str) -> "Heads | None":
        """Parses a case's name, so that a case made from a checkpoint can be repeated without it."""
        match = re.search(r"model-(\d+)x(\d+)-kv-(\d+)x(\d+)", text)
        return cls._if_valid(int(match[1]), int(match[3]), int(match[2]), int(match[4])) if match else None

    @classmethod
    def of_config(cls, config: dict[str, Any]) -> "Heads | None":
        number = Architecture(config).size
        count = number("num_attention_heads", "n_heads", "n_head")
        if unrotated := number("qk_nope_head_dim"):  # MLA, in the expanded form that prefill runs
            return cls._if_valid(count, count, unrotated + number("qk_rope_head_dim"), number("v_head_dim"))
        size = number("head_dim") or number("hidden_size", "d_model", "n_embd") // max(count, 1)
        kv_count = number("num_key_value_heads", "num_kv_heads") or count
        return cls._if_valid(count, kv_count, size, number("v_head_dim") or size)

    @classmethod
    def _if_valid(cls, count: int, kv_count: int, size: int, value_size: int) -> "Heads | None":
        valid = 0 < kv_count <= count <= MOST_HEADS and count % kv_count == 0
        valid = valid and 0 < size <= LARGEST_HEAD and 0 < value_size <= LARGEST_HEAD
        return cls(count, kv_count, size, value_size) if valid else None


@dataclass(frozen=True)
class AttentionShape:
    heads: Heads
    queries: int
    keys: int
    batch: int = 1

    def of_operands(self) -> list[tuple[int, ...]]:
        heads = self.heads
        return [
            (self.batch, heads.count, self.queries, heads.size),
            (self.batch, heads.kv_count, self.keys, heads.size),
            (self.batch, heads.kv_count, self.keys, heads.value_size),
        ]

    def estimated_bytes(self, implementation: Implementation, dtype: torch.dtype) -> int:
        """The operands, the output and, unless it is fused, the scores and the fp32 copies they are made from."""
        q, k, v = (torch.Size(shape).numel() for shape in self.of_operands())
        out = q // self.heads.size * self.heads.value_size
        total = (q + k + v + out) * dtype.itemsize
        if implementation.score_bytes:
            rows = min(self.queries, implementation.chunk or self.queries)
            total += self.batch * self.heads.count * rows * self.keys * implementation.score_bytes
            if dtype != torch.float32:
                total += k * (self.heads.count // self.heads.kv_count) * torch.float32.itemsize
        return total


@dataclass(frozen=True)
class Attention:
    """Every row is verified."""

    name: str
    dtype: str
    shape: AttentionShape
    causal: bool = False
    query_std: float = QUERY_STD
    scale: float | None = None

    def run(self, kernel: AttentionKernel, device: torch.device) -> Result:
        shapes, scale = self.shape.of_operands(), self.scale or self.shape.heads.size**-0.5
        q, k, v = random_qkv(*shapes, query_std=self.query_std, dtype=DTYPES[self.dtype], device=device)
        rows = torch.arange(self.shape.queries, device=device)
        visible = (rows <= rows.unsqueeze(1)).expand(len(q), -1, -1) if self.causal else None
        output = _attend(kernel, q, k, v, self.causal, scale)
        result = compare_attention(output, q, k, v, rows, visible, scale)
        if kernel.implementation.chunk and not result.failed:
            unchunked = _attend(load_attention_kernel("plain", device), q, k, v, self.causal, scale)
            return result.with_metrics(difference_from_plain=(output - unchunked).abs().max().item())
        return result


@dataclass(frozen=True)
class Benchmark:
    """Time and memory at one length; sampled rows are verified."""

    dtype: str
    heads: Heads
    length: int
    cap_gb: float | None

    @property
    def name(self) -> str:
        return f"{self.dtype}-{self.heads.count}x{self.length}x{self.heads.size}"

    @property
    def shape(self) -> AttentionShape:
        return AttentionShape(self.heads, self.length, self.length)

    def run(self, kernel: AttentionKernel, device: torch.device) -> Result:
        result = self.run_if_it_fits(kernel, device)
        room = f"--max-vram-gb {self.cap_gb:g}" if self.cap_gb else "this device's free memory"
        return result or Result(skipped=f"it does not fit in {room}")

    def run_if_it_fits(self, kernel: AttentionKernel, device: torch.device) -> Result | None:
        """On a CPU the estimate decides whether it fits."""
        estimate, scale = self.shape.estimated_bytes(kernel.implementation, DTYPES[self.dtype]), self.heads.size**-0.5
        if device.type == "cpu" and self.cap_gb and estimate > self.cap_gb * GB:
            return None
        shapes = self.shape.of_operands()
        try:
            with vram_cap(device, self.cap_gb):
                q, k, v = random_qkv(*shapes, query_std=QUERY_STD, dtype=DTYPES[self.dtype], device=device)
                run = functools.partial(_attend, kernel, q, k, v, False, scale)
                output, peak = with_peak(run, device)
                result = compare_attention(output, q, k, v, sampled_rows(self.length, device), None, scale)
                del output
                ms = round(seconds_per_call(run, device) * 1e3, 3)
        except torch.OutOfMemoryError:
            return None
        peak += q.nbytes + k.nbytes + v.nbytes
        result = result.with_metrics(ms=ms, peak_gb=round(peak / GB, 3), estimated_gb=round(estimate / GB, 3))
        if peak > MEMORY_MARGIN * estimate + MEMORY_SLACK_BYTES:
            detail = f"it took {peak / GB:.3g} GB where {estimate / GB:.3g} GB was expected"
            return result.with_fault(KERNEL_MEMORY, detail, warning=True)
        return result

    def first_chunk_fits(self, kernel: AttentionKernel, device: torch.device) -> bool:
        """A chunked call reaches its peak in its first chunk, so that alone is run, beside all else the call holds."""
        shapes, dtype = self.shape.of_operands(), DTYPES[self.dtype]
        try:
            with vram_cap(device, self.cap_gb):
                q, k, v, _output = (torch.zeros(shape, dtype=dtype, device=device) for shape in [*shapes, shapes[0]])
                _attend(kernel, q[:, :, : kernel.implementation.chunk], k, v, False, 1.0)
        except torch.OutOfMemoryError:
            return False
        return True


@dataclass(frozen=True)
class MaxLengthSearch:
    """Doubles the length until memory runs out, then bisects for the largest that fits."""

    name: str
    first: Benchmark
    max_seconds: float  # for one call

    def run(self, kernel: AttentionKernel, device: torch.device) -> Result:
        result, fits, too_long, length = Result(), 0, math.inf, self.first.length
        limit = None  # what stopped whole runs before memory did
        while too_long - fits > max(STEP, fits / 32) and not result.failed:
            benchmark, fitted = replace(self.first, length=length), False
            if device.type == "cuda":
                free_cached_memory(device)  # or a small operand would pin a huge block of the previous length
            if limit is None:
                if measured := benchmark.run_if_it_fits(kernel, device):
                    result = worst(result, measured).with_metrics(**measured.metrics, verified_length=length)
                    fitted = True
                    limit = self._other_limit(measured, length, device) if too_long == math.inf else None
            elif kernel.implementation.chunk and device.type == "cuda":
                fitted = benchmark.first_chunk_fits(kernel, device)
            else:
                break
            fits, too_long = (length, too_long) if fitted else (fits, length)
            length = fits * 2 if too_long == math.inf else int(fits + too_long) // 2 // STEP * STEP
        stopped_by = "a fault" if result.failed else "memory" if too_long < math.inf else limit
        key = "largest_length" if stopped_by == "memory" else "longest_tried"
        result = result.with_metrics(largest_length=fits, stopped_by=stopped_by)
        return result.with_highlights(**{f"{key}_{kernel.identity.name}_{self.first.dtype}": fits})

    def _other_limit(self, measured: Result, length: int, device: torch.device) -> str | None:
        ms = measured.metrics["ms"]
        if isinstance(ms, float) and 4 * ms / 1e3 > self.max_seconds:  # time is quadratic
            return "time"
        return "the limit for a CPU" if device.type == "cpu" and length >= CPU_LONGEST else None


def _attend(kernel: AttentionKernel, *args: Any) -> torch.Tensor:
    """Calls the kernel with TF32 off, which a container's default or another kernel's module may have switched on."""
    backends: Any = torch.backends  # their switches are made at run time
    with ExitStack() as restore:
        for switch in (backends.cuda.matmul, backends.mkldnn.matmul):
            restore.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
            switch.fp32_precision = "ieee"
        return call(kernel.implementation.attend, *args)


GROUPED, NARROW = Heads(4, 2, 64, 64), Heads(3, 3, 128, 128)
GPU_BENCHMARKS = Heads(24, 24, 128, 128), (512, 1024, 2048, 4096)
CPU_BENCHMARKS = Heads(4, 4, 64, 64), (512, 1024)


def suites(context: Context, on_gpu: bool) -> list[Suite]:
    settings, checkpoint = context.settings, context.checkpoint
    heads = Heads.of_config(checkpoint.text_config) if checkpoint else Heads.named_in(" ".join(context.cases))
    flags = ["--max-vram-gb", f"{settings.max_vram_gb:g}"] if settings.max_vram_gb else []
    found = []
    for name, implementation in attention.BUILT_IN.items():
        if on_gpu or implementation.on_cpu:
            ours = name in SEARCHED
            cases = [case for dtype in DTYPES for case in _cases(settings, on_gpu, heads, dtype, search=ours)]
            found.append(Suite(Stage.ATTENTION, load_attention_kernel, name, cases, name, not ours, flags=flags))
    return found


def _cases(settings: Settings, on_gpu: bool, model_heads: Heads | None, dtype: str, search: bool) -> list[Case]:
    cases: list[Case] = [
        Attention(f"{dtype}-causal", dtype, AttentionShape(GROUPED, 333, 333, batch=2), causal=True),
        Attention(f"{dtype}-cross", dtype, AttentionShape(NARROW, 77, 1031), scale=0.06),
    ]
    if dtype != "fp32":  # whose tolerance is finer than the rounding of a score of 100
        cases.append(Attention(f"{dtype}-peaked", dtype, AttentionShape(GROUPED, 300, 300), query_std=PEAKED_STD))
    if model_heads:
        length = 1031 if on_gpu else 67 if model_heads.count * model_heads.size > 2048 else 300
        shape = AttentionShape(model_heads, length, length)
        cases.append(Attention(f"{dtype}-{model_heads}", dtype, shape, causal=True))
    heads, lengths = GPU_BENCHMARKS if on_gpu else CPU_BENCHMARKS
    cases += [Benchmark(dtype, heads, length, settings.max_vram_gb) for length in lengths]
    if search:
        first = Benchmark(dtype, heads, STEP, settings.max_vram_gb)
        cases.append(MaxLengthSearch(f"{dtype}-largest", first, settings.kernels.rung_seconds))
    return cases


class AttentionMetrics(KernelMetrics, frozen=True, extra="allow"):
    """Adds `largest_length_KERNEL_DTYPE`, or `longest_tried_KERNEL_DTYPE` if memory was not what ended the search."""

    __pydantic_extra__: dict[str, int]


def run(context: Context) -> tuple[Outcome, Context]:
    outcome = run_suites(Stage.ATTENTION, context, suites, AttentionMetrics)
    if context.checkpoint and Heads.of_config(context.checkpoint.text_config) is None:
        outcome.not_checked.insert(0, NO_MODEL_HEADS)
    return outcome, context
