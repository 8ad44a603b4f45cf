"""Whether the advice on what to keep in BF16 holds when a real quantiser follows it, and beats lists drawn at random.

python -m benchmarks.choosing SOURCE_DIR WORK_DIR --python PYTHON_WITH_THE_QUANTISER [--producer llmcompressor]
"""

import argparse
import random
import subprocess
import sys
from pathlib import Path

from layerproof.checkpoint.opening import open_folder
from layerproof.cli.app import run
from layerproof.core.stages import Stage
from layerproof.pipeline.run import Run, run_scope
from layerproof.report.advice import promise
from layerproof.report.files import write_files
from layerproof.report.record import Report
from layerproof.settings import Settings
from layerproof.stages.context import Context
from layerproof.stages.fetch import resolve
from layerproof.stages.quality.advice.groups import for_llmcompressor, for_modelopt, projection_groups
from layerproof.streaming.plan import make_plan

RECIPES = Path(__file__).parent.parent / "tests/checkpoints/recipes"
SPELLINGS = {"modelopt": for_modelopt, "llmcompressor": for_llmcompressor}
STAGES = (Stage.FETCH, Stage.STRUCTURE, Stage.SHARD, Stage.PROJECTIONS, Stage.QUALITY)


def export_and_measure(arguments: argparse.Namespace, name: str, keep: list[str]) -> Report:
    folder, script = arguments.work / name, RECIPES / f"make_{arguments.producer}.py"
    command = [arguments.python, script, arguments.source, folder, "NVFP4", "--keep", *keep]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(done.stderr)
    settings = Settings(source=str(arguments.source), stages=list(STAGES), quality={"advice": not keep})
    stages = Run(STAGES, settings)
    report = stages.report(stages.in_order(Context(settings, resolve(str(folder), settings))))
    write_files(report, arguments.work / f"{name}-report")
    return report


def random_list(arguments: argparse.Namespace, size: int, seed: int) -> list[str]:
    """Whole groups that add as nearly `size` bytes as they can."""
    plans = (make_plan(open_folder(folder), False) for folder in (arguments.work / "all", arguments.source))
    groups, modules = projection_groups(*plans), []
    for group in random.Random(seed).sample(groups, len(groups)):
        if group.added_bytes <= size:
            modules, size = modules + group.source_modules, size - group.added_bytes
    return list(map(SPELLINGS[arguments.producer], modules))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--producer", choices=SPELLINGS, default="modelopt")
    parser.add_argument("--random", type=int, default=3, help="how many random lists to try")
    arguments = parser.parse_args()
    with run_scope():
        advice = export_and_measure(arguments, "all", []).advice
        if advice is None or advice.measured is None:
            sys.exit(f"There is no advice: {advice and advice.reason}")
        lists = {"advised": getattr(advice, arguments.producer)}
        print(promise(advice, advice.measured), lists["advised"], sep="\n", flush=True)
        for seed in range(arguments.random):
            lists[f"random-{seed}"] = random_list(arguments, advice.measured.added_bytes, seed)
        for name, keep in lists.items():
            export_and_measure(arguments, name, keep)
    run(["diff", *(str(arguments.work / f"{name}-report") for name in ("all", *lists))])


if __name__ == "__main__":
    main()
