"""The projections stage, through the real flow, against the plain loop and against the disk. One run, one GPU.

    python -m benchmarks.projections [--layers 2] [--experts 384] [--scratch FOLDER]

The checkpoint has DeepSeek-V4-Pro's shapes. Start-up (a worker process, CUDA, compiling kernels) is paid on a small
checkpoint before each timed flow, and stated apart.
"""

import argparse
import mmap
import os
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors import safe_open

from benchmarks.synthetic import V4_PRO, write_moe
from layerproof.checkpoint.opening import open_folder
from layerproof.core import progress
from layerproof.formats.nvfp4.format import MAGNITUDES
from layerproof.pipeline.commands import check
from layerproof.report.record import StageSummary
from layerproof.service.connection import server_for_command
from layerproof.settings import load_settings
from layerproof.stages.shard import shard
from layerproof.store.home import area

DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"
COLD_PIECE, WARM_PIECE = 32 * 2**20, 4 * 2**20  # the fastest for each
ROUNDS = 5  # of the warm flow, which takes about a second; the median counts
EXPERTS_WITH_A_SOURCE = 16


def plain_loop(files: Iterable[Path]) -> float:
    """Open each tensor with safetensors, move it, decode through a table, multiply, take a cosine."""
    table = torch.tensor([*MAGNITUDES, *(-value for value in MAGNITUDES)], device=DEVICE)
    started = time.perf_counter()
    for path in files:
        with safe_open(path, "pt") as file:
            for name in [key.removesuffix("_scale_2") for key in file.keys() if key.endswith("_scale_2")]:  # noqa: SIM118
                codes, scales, scale = (file.get_tensor(name + end).to(DEVICE) for end in ("", "_scale", "_scale_2"))
                values = torch.stack([table[(codes & 15).long()], table[(codes >> 4).long()]], dim=-1).flatten(1)
                weight = values * scales.float().repeat_interleave(16, dim=1) * scale
                x = torch.randn(16, weight.shape[1], device=DEVICE)
                rounded = x.bfloat16() @ weight.bfloat16().T
                torch.cosine_similarity((x @ weight.T).flatten(), rounded.float().flatten(), dim=0).item()
    return time.perf_counter() - started


def evict(files: Iterable[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_rate(path: Path, piece: int, flags: int = 0) -> float:
    """Of sixteen threads that read and do nothing else, in bytes a second."""
    offsets = iter(range(0, path.stat().st_size, piece))

    def read(_: int) -> None:
        buffer = mmap.mmap(-1, piece)  # page-aligned, as O_DIRECT needs
        for offset in offsets:
            descriptor = os.open(path, os.O_RDONLY | flags)
            os.preadv(descriptor, [buffer], offset)
            os.close(descriptor)

    started = time.perf_counter()
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(read, range(16)))
    return path.stat().st_size / (time.perf_counter() - started)


def shard_files() -> list[Path]:
    return list({path.stat().st_ino: path for path in area("shards").rglob("*.safetensors")}.values())


def timed_flow(model: Path, warm_up: Path, *, cold: bool = False, **overrides: Any) -> tuple[StageSummary, float]:
    """The projections stage, and the seconds of start-up before it."""
    from layerproof.flows import supervision
    from layerproof.flows.validate import validate_checkpoint

    settings = load_settings(None, {"device": DEVICE, "stages": "shard,projections"} | overrides)
    shutil.rmtree(area("results"))
    source = settings.source and f"{warm_up}-source"
    start_up = check(str(warm_up), settings.model_copy(update={"source": source})).seconds
    shutil.rmtree(area("results"))
    evicting = 0.0

    def evict_as_the_layers_start(update: progress.Update) -> None:  # sharding has just read them
        nonlocal evicting
        if cold and update.label == "projections" and not evicting:
            started = time.perf_counter()
            evict(shard_files())
            evicting = time.perf_counter() - started

    # The flow is to use the worker that `check` has warmed. One of its own would wait for ever for that worker's GPU.
    scopes = dict.fromkeys(["run_scope", "warming_up"], lambda *_, **__: nullcontext())
    with mock.patch.multiple(supervision, **scopes), progress.listening(evict_as_the_layers_start):
        report = supervision.result_of(validate_checkpoint(str(model), settings, return_state=True)).report
    [stage] = [stage for stage in report.stages if stage.name == "projections"]
    if stage.status != "passed" or stage.metrics["modules_reused"]:
        raise SystemExit(f"The stage did not do the work that is timed: {stage} {report.findings}")
    return stage.model_copy(update={"seconds": stage.seconds - evicting}), start_up


def print_rate(what: str, stage: StageSummary, start_up: float, baseline: float | None = None) -> None:
    metrics = stage.metrics
    print(
        f"{what:<30} {float(str(metrics['bytes'])) / stage.seconds / 1e9:6.2f} GB/s "
        f"{f'{baseline / stage.seconds:5.2f}x' if baseline else '':>6}  "
        f"{metrics['through_kernel']}/{metrics['nvfp4_projections']} through the kernel, "
        f"{metrics.get('peak_vram_gb', 0):.2f} GB of VRAM, {start_up:.1f} s of start-up"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--experts", type=int, default=384)
    parser.add_argument("--scratch", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.scratch) as name:
        scratch = Path(name)
        os.environ["LAYERPROOF_HOME"] = str(scratch / "home")
        warm_up = write_moe(scratch / "small", V4_PRO, 1, 2)
        write_moe(scratch / "small-source", V4_PRO, 1, 2, quantised=False)
        model = write_moe(scratch / "model", V4_PRO, options.layers, options.experts)
        files = sorted(model.glob("*.safetensors"))
        size = sum(path.stat().st_size for path in files)
        print(f"{size / 1e9:.1f} GB on {torch.cuda.get_device_name() if DEVICE != 'cpu' else 'the CPU'}")

        shard(open_folder(model), load_settings())
        layer_files = shard_files()
        syncing = threading.Thread(target=os.sync)  # so that no timing competes with writing back
        syncing.start()
        with server_for_command(preload="layerproof.flows.validate"):
            syncing.join()
            plain_loop(warm_up.glob("*.safetensors"))
            plain = plain_loop(files)
            print(f"{'plain loop, warm':<30} {size / plain / 1e9:6.2f} GB/s")
            ceiling = statistics.harmonic_mean(read_rate(path, WARM_PIECE) for path in layer_files)
            print(f"{'page cache, reading alone':<30} {ceiling / 1e9:6.2f} GB/s")
            rounds = sorted((timed_flow(model, warm_up) for _ in range(ROUNDS)), key=lambda timed: timed[0].seconds)
            for name, place in (("best", 0), ("median", ROUNDS // 2), ("worst", -1)):
                print_rate(f"flow, warm, {name} of {ROUNDS}", *rounds[place], plain)
            everything = {"kernel_experts": "all"}
            print_rate("flow, warm, kernel on all", *timed_flow(model, warm_up, projections=everything), plain)

            cold = timed_flow(model, warm_up, cold=True)
            rates = []
            for how, flags in (("buffered", 0), ("direct", os.O_DIRECT)):
                evict(layer_files)
                rates.append(read_rate(layer_files[0], COLD_PIECE, flags))
                print(f"{f'disk, {how}':<30} {rates[-1] / 1e9:6.2f} GB/s")
            print_rate("flow, cold, against the best", *cold, size / max(rates))

            for folder in (model, area("shards")):
                shutil.rmtree(folder)
            shape = V4_PRO, options.layers, min(options.experts, EXPERTS_WITH_A_SOURCE)
            model = write_moe(scratch / "model", *shape)
            source = write_moe(scratch / "source", *shape, quantised=False)
            stage, start_up = timed_flow(model, warm_up, source=str(source))
            print_rate("flow, warm, with a source", stage, start_up)
            both = sum(path.stat().st_size for folder in (model, source) for path in folder.glob("*.safetensors"))
            print(f"{'  counting the source too':<30} {both / stage.seconds / 1e9:6.2f} GB/s")


if __name__ == "__main__":
    main()
