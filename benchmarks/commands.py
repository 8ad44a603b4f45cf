"""What a user waits for: whole commands, start-up included, on a MoE of Qwen3-30B-A3B's shapes. One GPU, Linux.

    python -m benchmarks.commands SCRATCH [--against CLONE] [--layers 4 20] [--cases check validate cold]
                                  [--rounds 3]

Each release runs each command once on one layer first, so that its kernels are compiled and its database is made.
Bytes are the read calls of a command and all its children, Python's own files among them.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

from benchmarks.clones import clone

PIECE = 4 * 2**20
COMMANDS = {"check": ["check"], "validate": ["validate", "--stages", "projections,generation,quality", "--keep-going"]}


class Timed(NamedTuple):
    seconds: float
    bytes_read: int
    report: dict


@dataclass(frozen=True)
class Release:
    name: str
    clone: Path
    scratch: Path

    def run(self, command: str, layers: int, *, fresh: bool = True) -> Timed:
        home, models = self.scratch / f"home-{self.name}", self.scratch / str(layers)
        (home / "tmp").mkdir(parents=True, exist_ok=True)  # for its GPU lock, so that both can warm up at once
        if fresh:
            self.forget()
        arguments = [*COMMANDS[command], models / "nvfp4", "--source", models / "bf16", "--out", home / "out"]
        path = os.pathsep.join([str(self.clone / "src"), os.environ.get("PYTHONPATH", "")])
        own = {"LAYERPROOF_HOME": str(home), "TMPDIR": str(home / "tmp"), "PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
        before, started = bytes_read(), time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-P", "-m", "layerproof", *arguments], env=os.environ | own, capture_output=True, text=True
        )
        seconds = time.perf_counter() - started
        if done.returncode:
            print(f"{self.name} {command} exited with {done.returncode}:\n{done.stdout[:1500]}{done.stderr[-1500:]}")
        return Timed(seconds, bytes_read() - before, json.loads((home / "out" / "report.json").read_text()))

    def forget(self) -> None:
        for area in ("shards", "results"):
            shutil.rmtree(self.scratch / f"home-{self.name}" / area, ignore_errors=True)

    def time(self, command: str, layers: int, how: str = "") -> Timed:
        timed = self.run(command, layers, fresh=how != "unchanged")
        size = sum(path.stat().st_size for path in weight_files(self.scratch, layers))
        stages = ", ".join(f"{s['name']} {s['seconds']:.1f}" for s in timed.report["stages"] if s["seconds"] >= 0.1)
        print(
            f"{self.name:<6} {command:<8} {layers:>2} layers {how:<9} {timed.seconds:6.1f} s, read "
            f"{timed.bytes_read / size:.2f}x of {size / 1e9:.1f} GB; reported {timed.report['seconds']:.1f} ({stages})"
        )
        return timed


def bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def weight_files(scratch: Path, layers: int) -> list[Path]:
    return sorted((scratch / str(layers)).glob("*/*.safetensors"))


def evict(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def seconds_to_read(files: list[Path]) -> float:
    pieces = iter([(path, offset) for path in files for offset in range(0, path.stat().st_size, PIECE)])

    def read(_: int) -> None:
        buffer = bytearray(PIECE)
        for path, offset in pieces:
            with path.open("rb", buffering=0) as file:
                os.preadv(file.fileno(), [buffer], offset)

    started = time.perf_counter()
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(read, range(16)))
    return time.perf_counter() - started


def build(scratch: Path, depths: list[int]) -> None:
    from benchmarks.qwen3_moe import write_models

    write_models(scratch, depths)


def compare(releases: list[Release], command: str, few: int, many: int, rounds: int) -> None:
    """The releases take turns, since a shared host's speed drifts within minutes."""
    times: dict[tuple[Release, int | str], list[float]] = defaultdict(list)
    for _, layers, release in product(range(rounds), (few, many), releases):
        times[release, layers].append(release.time(command, layers).seconds)
        if (command, layers) == ("validate", many):
            times[release, "unchanged"].append(release.time(command, layers, "unchanged").seconds)
        release.forget()  # or its shards would be written back to the disk during the next timing
    median = {case: statistics.median(seconds) for case, seconds in times.items()}
    figures = {
        f"at {many} layers": [median[each, many] for each in releases],
        "for each added layer": [(median[each, many] - median[each, few]) / (many - few) for each in releases],
    }
    if command == "validate":
        figures["unchanged"] = [median[each, "unchanged"] for each in releases]
    for what, (ours, *others) in figures.items():
        against = "".join(f", against {theirs:.2f} s: {theirs / ours:.1f}x as fast" for theirs in others)
        print(f"= {command} {what}: {ours:.2f} s{against}")


def cold(release: Release, layers: int) -> None:
    files = weight_files(release.scratch, layers)
    evict(files)
    reading = seconds_to_read(files)
    start_up = release.run("check", 1).seconds
    evict(files)
    seconds = release.time("check", layers, "cold").seconds
    print(
        f"= cold: {seconds:.1f} s less {start_up:.1f} s on one warm layer is {(seconds - start_up) / reading:.0%} "
        f"of reading the files ({reading:.1f} s)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path, help="needs 45 GB; its models are used again")
    parser.add_argument("--against", type=clone, help="a clone of another release")
    parser.add_argument("--layers", type=int, nargs=2, default=[4, 20])
    parser.add_argument("--cases", nargs="+", choices=[*COMMANDS, "cold"], default=[*COMMANDS, "cold"])
    parser.add_argument("--rounds", type=int, default=3, help="of `check`, whose layers add little; the median counts")
    options = parser.parse_args()
    scratch, (few, many) = options.scratch.absolute(), options.layers
    clones = {"this": Path(__file__).parents[1], "other": options.against}
    releases = [Release(name, top, scratch) for name, top in clones.items() if top]
    if not (scratch / str(many)).exists():
        with ProcessPoolExecutor(1, get_context("spawn")) as process:  # which gives the GPU's memory back
            process.submit(build, scratch, sorted({1, few, many})).result()
    with ThreadPoolExecutor() as threads:
        threads.submit(os.sync)
        list(threads.map(Release.run, releases, ["validate" if "validate" in options.cases else "check"] * 2, [1, 1]))
    for case in options.cases:
        if case == "cold":
            cold(releases[0], many)
        else:
            compare(releases, case, few, many, options.rounds if case == "check" else 1)


if __name__ == "__main__":
    main()
