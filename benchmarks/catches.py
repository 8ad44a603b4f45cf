"""How many planted faults of each kind each command catches, without a source and with one.

python -m benchmarks.catches [--kind TEXT]
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from layerproof.core.findings import Finding
from layerproof.core.stages import Stage
from layerproof.formats.weight import Dialect
from layerproof.pipeline.commands import check, inspect
from layerproof.pipeline.run import Run, run_scope
from layerproof.report.record import Report
from layerproof.selftest.fault import PlantedFault, fault
from layerproof.selftest.faults import FAULTS
from layerproof.selftest.fixture import End, Fixture, NoSiteError
from layerproof.selftest.models import TinyModel, write_quantised, write_source
from layerproof.settings import Settings
from layerproof.stages.context import Context
from layerproof.stages.fetch import resolve

CHECKPOINTS = Path(__file__).parent.parent / "tests/checkpoints"
# A fault goes into the first of these that has a place for it. They are trained, as `quality` needs.
HOSTS = {
    f"{family}-{export}": f"{family}-bf16"
    for family in ("llama", "qwen3-moe", "deepseek-v3")
    for export in ("ct", "modelopt", "modelopt-fp8kv")
    if (CHECKPOINTS / f"{family}-{export}").exists()
}
STAGES = (Stage.FETCH, Stage.STRUCTURE, Stage.SHARD, Stage.PROJECTIONS, Stage.GENERATION, Stage.QUALITY)

CALIBRATION = "input or KV-cache scales calibrated wrongly in every layer"
KIND_OF_AREA = {
    "files": "a damaged, absent or stale file",
    "completeness": "an absent or misshapen tensor",
    "config": "a config that is impossible or contradicts the tensors",
    "dialects": "a config that is impossible or contradicts the tensors",
    "scales": "a scalar scale that is absent, invalid or far from its peers",
    "fusion": "a fused group with unequal scales or formats",
    "targets": "what the `--target` refuses or misreads",
    "tokenizer": "a broken tokenizer, chat template or stop token",
    "values": "NaN, zeroed or absurd values",
}
# What looks right by itself.
RULES_OF_KIND = {
    "a valid config, tokenizer or template that is not the source's": (
        "config-differs tokenizer-differs chat-template-differs stop-tokens-differ"
    ),
    "tensors left out or cut, with a config to match": "missing-from-checkpoint source-shape-mismatch experts-pruned",
    "swapped nibbles, swizzled scales, weights transposed, exchanged or not rotated": (
        "nibbles-swapped scales-swizzled weight-transposed weights-exchanged weights-not-rotated"
    ),
    "a wrong global scale or norm": "global-scale-inverted global-scale-off plain-tensor-differs awq-factors-mismatch",
    "noise, a lost expert, or another model's weights": "source-deviation zeroed-tensor wrong-source",
    "a damaged row or block, or flipped bits": "damaged-rows damaged-codes",
}


@fault("input-scale-too-small")
def input_scales_a_hundred_times_too_small(fixture: Fixture) -> str:
    for name in fixture.sites("down_proj"):
        fixture.multiply(name, fixture.input_scale, 0.01)
    return ""


@fault("kv-scale-too-small")
def kv_scales_a_hundred_times_too_small(fixture: Fixture) -> str:
    return _multiply_kv_scales(fixture, 0.01)


@fault("kv-scale-too-large")
def kv_scales_stored_as_amax(fixture: Fixture) -> str:
    return _multiply_kv_scales(fixture, 448)


def _multiply_kv_scales(fixture: Fixture, factor: float) -> str:
    if not (names := [name for name in fixture.tensors if name.endswith((".k_scale", ".v_scale"))]):
        raise NoSiteError("k_scale")
    for name in names:
        fixture.tensors[name] *= factor
    return ""


def faults_by_kind() -> dict[str, list[PlantedFault]]:
    kind_of_rule = {rule: kind for kind, rules in RULES_OF_KIND.items() for rule in rules.split()}
    kinds: dict[str, list[PlantedFault]] = {kind: [] for kind in (*KIND_OF_AREA.values(), *RULES_OF_KIND)}
    for each in FAULTS:
        kinds[kind_of_rule[each.rule.name] if each.needs_source else KIND_OF_AREA[each.area]].append(each)
    calibration = input_scales_a_hundred_times_too_small, kv_scales_a_hundred_times_too_small, kv_scales_stored_as_amax
    return kinds | {CALIBRATION: list(calibration)}


def validate(model: str, settings: Settings) -> Report:
    """The flow's stages that judge a checkpoint, without Prefect."""
    settings = settings.model_copy(update={"stages": list(STAGES)})
    run = Run(STAGES, settings)
    return run.report(run.in_order(Context(settings, resolve(model, settings))))


COMMANDS = (inspect, check, validate)


def hosts(planted: PlantedFault, scratch: Path) -> Iterator[tuple[Path, Path]]:
    """Healthy checkpoints and their sources. A tokenizer's faults are written for the self-test's tokenizer."""
    if planted.area != "tokenizer":
        yield from ((CHECKPOINTS / export, CHECKPOINTS / source) for export, source in HOSTS.items())
    yield from (selftest_model(model, scratch) for model in TinyModel)


@cache
def selftest_model(model: TinyModel, scratch: Path) -> tuple[Path, Path]:
    source = write_source(model, scratch / model)
    return write_quantised(source, scratch / f"{model}-nvfp4", Dialect.COMPRESSED_TENSORS), source


def plant(planted: PlantedFault, scratch: Path) -> tuple[Path, Path, Path]:
    """The damaged checkpoint, the healthy one and their source."""
    for healthy, source in hosts(planted, scratch):
        fixture = Fixture(healthy, Path(tempfile.mkdtemp(dir=scratch)) / "model", End.LAST)
        try:
            planted.plant_in(fixture)
        except NoSiteError:
            continue
        return fixture.folder, healthy, source
    raise NoSiteError(planted.name)


@cache
def findings(command: Callable[[str, Settings], Report], model: Path, source: Path | None, target: str | None):
    settings = Settings(source=source and str(source), targets=[target] if target else [])
    return command(str(model), settings).findings


def catches(planted: PlantedFault, scratch: Path) -> list[bool]:
    """For each command, without the source and with it: does the fault's rule, or one new to the host, find it?"""
    damaged, healthy, source = plant(planted, scratch)

    def grave(found: list[Finding]) -> set[str]:
        return {finding.rule for finding in found if finding.severity in ("error", planted.severity)}

    def rules(command: Callable[[str, Settings], Report], given: Path | None) -> set[str]:
        before, after = (grave(findings(command, model, given, planted.target)) for model in (healthy, damaged))
        return after - (before - {planted.rule.name})

    cells = []
    for given in (None, source):
        found: set[str] = set()
        for command in COMMANDS:
            # `validate` begins with all that `check` does, and takes far longer.
            found = found if found and command is validate else rules(command, given)
            cells.append(bool(found))
            print(planted.name, command.__name__, bool(given), *sorted(found), sep="\t", file=sys.stderr)
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", default="", help="only the kinds whose names hold this text")
    wanted = parser.parse_args().kind
    with tempfile.TemporaryDirectory() as scratch, run_scope():
        os.environ["LAYERPROOF_HOME"] = f"{scratch}/home"
        for kind, faults in faults_by_kind().items():
            if wanted in kind:
                counts = map(sum, zip(*(catches(each, Path(scratch)) for each in faults), strict=True))
                cells = ("all" if count == len(faults) else count or "-" for count in counts)
                print("|", " | ".join(map(str, (kind, len(faults), *cells))), "|", flush=True)


if __name__ == "__main__":
    main()
