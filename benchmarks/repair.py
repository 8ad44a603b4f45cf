"""Writing a repaired copy against `cp` on the same files, in one run.

    python benchmarks/repair.py [--experts 16] [--layers 4] [--rounds 3] [--scratch FOLDER]

The model has NVFP4 experts in DeepSeek-V4-Pro's shapes, and is in the page cache for both sides. Each side is timed
until its writes have reached the disk. `write` is the writer alone. `whole` adds hashing the model and the copy, as
two `check`s do that find their results in the cache.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from synthetic import Shapes, write_moe

from layerproof.checkpoint.opening import open_folder
from layerproof.pipeline.run import run_scope
from layerproof.repair import RepairRun
from layerproof.repair.copy.draft import Draft
from layerproof.repair.copy.edits import Edits, edited
from layerproof.repair.copy.originals import original_files
from layerproof.repair.copy.writer import Staging
from layerproof.repair.kinds.layouts import mapped, swapped
from layerproof.settings import Settings


def drafts(model: Path, to: Path) -> dict[str, Draft]:
    same = Draft(to, original_files(open_folder(model)))
    tensors = same.checkpoint.tensors
    codes = {tensor: mapped(same, tensor, swapped) for tensor in tensors.values() if tensor.dtype == "U8"}
    return {
        "write, unchanged": same,
        "write, every tensor renamed": edited(same, Edits(renamed={name: f"module.{name}" for name in tensors})),
        "write, every nibble swapped": edited(same, Edits(tensors=codes)),
    }


def write(draft: Draft) -> None:
    with Staging(draft.folder).held() as staging:
        staging.write(draft)
        staging.publish()


def seconds(work: Callable[[], object], to: Path) -> float:
    os.sync()
    started = time.perf_counter()
    work()
    os.sync()
    taken = time.perf_counter() - started
    shutil.rmtree(to)
    return taken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--experts", type=int, default=16)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scratch", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch, run_scope():
        os.environ["LAYERPROOF_HOME"] = f"{scratch}/home"
        model, to = (
            write_moe(Path(scratch, "model"), Shapes(7168, 3072), options.layers, options.experts),
            Path(scratch, "copy"),
        )
        sides: dict[str, Callable[[], object]] = {"cp": lambda: subprocess.run(["cp", "-r", model, to], check=True)}
        sides |= {name: lambda draft=draft: write(draft) for name, draft in drafts(model, to).items()}
        sides["whole, measured before"] = lambda: RepairRun(str(model), to, Settings()).write()
        RepairRun(str(model), to, Settings())
        rounds = [{name: seconds(work, to) for name, work in sides.items()} for _ in range(options.rounds)]
        size = sum(path.stat().st_size for path in model.iterdir())
    times = {name: statistics.median(each[name] for each in rounds) for name in sides}
    for name, taken in times.items():
        print(f"{name:<30}{taken:7.2f} s{size / taken / 1e9:7.2f} GB/s{taken / times['cp']:7.2f} x cp")


if __name__ == "__main__":
    main()
