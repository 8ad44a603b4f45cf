"""The serving stage against the real vLLM on a CPU: healthy servers over several seeds, and one with each fault.

python -m benchmarks.serving EXPORT OTHER_EXPORT [--seeds N] [--tokens N] [--only PATTERN]

The two are NVFP4 exports of one model, with input scales. vLLM is that of tests/vllm-on-cpu, in .tools/vllm.
It prints a row of a Markdown table for each run, and exits with 1 if any is judged wrongly.
"""

import argparse
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from layerproof.checkpoint.opening import open_folder
from layerproof.settings import Settings
from layerproof.stages import serving
from layerproof.stages.context import Context
from layerproof.stages.quality.text import CPU_CONTEXT
from tests.support.vllm import served, with_unshared_scales, with_yarn


@dataclass(frozen=True)
class Case:
    name: str
    validated: Path
    serves: Path
    rule: str | None = None  # that must be the only finding
    flags: tuple[str, ...] = ()
    card: str = "h100"


def cases(export: Path, other: Path, unshared: Path) -> list[Case]:
    faults = [
        ("unshared fused scales", unshared, unshared, "server-merges-fused-scales", ()),
        ("YaRN left on", export, export, "server-rope-differs", with_yarn(export)),
        ("an FP8 KV cache", export, export, "server-quantises-kv-cache", ("--kv-cache-dtype", "fp8")),
        ("another export", export, other, "server-has-another-checkpoint", ()),
    ]
    return [
        Case(f"{way}: {name}", *rest, card=card)
        for way, card in (("weights only", "h100"), ("W4A4", "b200"))
        for name, *rest in [("healthy", export, export), *faults]
    ]


def judged_rightly(case: Case, url: str, tokens: int, seed: int) -> bool:
    checkpoint = open_folder(case.validated)
    settings = Settings(device="cpu", serving={"endpoint": url, "seed": seed, "tokens": tokens})
    outcome, _ = serving.run(Context(settings, checkpoint=checkpoint, shards=checkpoint))
    rules, figures = [finding.rule for finding in outcome.findings], outcome.metrics.as_tree()
    numbers = (f"{figures.get(key, 0):.2g}" for key in ("mean_kl", "floor_kl", "limit_kl"))
    verdict = outcome.unfinished or ", ".join(rules) or "pass"
    print("|", " | ".join(map(str, [case.name, seed, *numbers, figures.get("passes"), verdict])), "|", flush=True)
    print(*(finding.message for finding in outcome.findings), figures, outcome.not_checked, file=sys.stderr, flush=True)
    return outcome.unfinished is None and rules == [case.rule] * (case.rule is not None)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path)
    parser.add_argument("other", type=Path)
    parser.add_argument("--seeds", type=int, default=10, help="for each healthy server")
    parser.add_argument("--tokens", type=int, default=CPU_CONTEXT)
    parser.add_argument("--only", default="", help="a pattern for the names of the cases")
    given, wrong = parser.parse_args(), 0
    print("| server | seed | KL | floor | limit | passes | verdict |\n|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        unshared = with_unshared_scales(given.export, Path(scratch, "unshared"))
        for case in (case for case in cases(given.export, given.other, unshared) if re.search(given.only, case.name)):
            with served(case.serves, "--max-model-len", str(2 * given.tokens), *case.flags, card=case.card) as url:
                seeds = range(1 if case.rule else given.seeds)
                with ThreadPoolExecutor(len(seeds)) as threads:  # so the server batches them, as it would its users
                    wrong += list(threads.map(partial(judged_rightly, case, url, given.tokens), seeds)).count(False)
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
