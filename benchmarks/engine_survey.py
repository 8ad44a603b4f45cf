"""Asks a real vLLM's loader about many checkpoints, as the `engine` stage does, and prints a table.

python -m benchmarks.engine_survey --engine-python PATH MODEL[=TARGET,...] ... [@FILE]

A MODEL is a folder or a hub name, and only its configs and headers are read. @FILE has more of them, one a line.
The exit code is 1 if any checkpoint drew an error.
"""

import argparse
import sys
import time
from collections import Counter
from pathlib import Path

from layerproof.core.errors import LayerproofError
from layerproof.report.record import Outcome
from layerproof.settings import Settings
from layerproof.stages.context import Context
from layerproof.stages.engine import ask, skip_reason
from layerproof.stages.engine.process import Vllm
from layerproof.stages.fetch import open_headers, resolve

NOTE_CHARACTERS = 300


def survey(vllm: Vllm, model: str, settings: Settings) -> Outcome:
    if reason := skip_reason(Context(settings)):
        return Outcome(unfinished=reason)
    try:
        checkpoint = open_headers(resolve(model, settings))
    except LayerproofError as error:
        return Outcome(unfinished=str(error))
    return ask(vllm, checkpoint, settings.targets)


def answer_of(outcome: Outcome) -> str:
    if any(finding.severity == "error" for finding in outcome.findings):
        return "error"
    return "not checked" if outcome.unfinished else "loads"


def row(model: str, outcome: Outcome, seconds: float) -> str:
    loaded_as = " ".join(getattr(outcome.metrics, "loaded_as", ()))
    notes = [*(f"{finding.rule}: {finding.message}" for finding in outcome.findings), outcome.unfinished or ""]
    note = " ".join(each[:NOTE_CHARACTERS] for each in notes).strip()
    cells = (model, answer_of(outcome), loaded_as, f"{seconds:.0f}", note)
    return f"| {' | '.join(cell.replace('|', '/') for cell in cells)} |"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, fromfile_prefix_chars="@", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--engine-python", type=Path, required=True, metavar="PATH")
    parser.add_argument("models", nargs="+", metavar="MODEL[=TARGET,...]")
    options = parser.parse_args(arguments)
    engine = {"python": options.engine_python}
    try:
        entries = [entry.partition("=") for entry in options.models if entry.strip()]
        runs = [(model, Settings(engine=engine, targets=targets or [])) for model, _, targets in entries]
    except (LayerproofError, ValueError) as error:
        parser.error(str(error))
    answers = Counter[str]()
    print("| checkpoint | answer | loaded as | seconds | notes |\n|---|---|---|---|---|")
    with Vllm(Settings(engine=engine).engine) as vllm:
        for model, settings in runs:
            start = time.monotonic()
            outcome = survey(vllm, model, settings)
            answers[answer_of(outcome)] += 1
            print(row(model, outcome, time.monotonic() - start), flush=True)
    print(f"\nOf {len(runs)}: " + ", ".join(f"{answer} {count}" for answer, count in answers.most_common()))
    return int(answers["error"] > 0)


if __name__ == "__main__":
    sys.exit(main())
