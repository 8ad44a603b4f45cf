"""The engine stage: the user's own vLLM loads the checkpoint's headers, as each target's GPU would."""

import tempfile
from pathlib import Path

from layerproof.checkpoint.description import CONFIG, Checkpoint
from layerproof.core.errors import CannotRunError
from layerproof.core.findings import Finding, NotChecked
from layerproof.core.records import Metrics
from layerproof.engines.vllm import VLLM
from layerproof.report.record import Outcome
from layerproof.settings import Settings
from layerproof.settings.targets import Target
from layerproof.stages.context import Context
from layerproof.stages.engine import parameters
from layerproof.stages.engine.process import DryLoad, dry_load, write_headers_only
from layerproof.stages.engine.refusals import LOADER_REFUSES, refusal

DEFAULT_TARGET = Target(engine=VLLM.name, gpu="h100")
# The structure stage's stand-ins for what the loader decides. Its rules on values and on kernels' sizes are not here.
LOADER_DECIDES = (
    "engine-refuses",
    "exclusion-misread",
    "plain-layer-declared-quantised",
    "packed-layer-excluded",
    "stray-tensor",
)


class EngineMetrics(Metrics, frozen=True):
    version: str
    model_class: str
    loaded_as: list[str]  # the targets whose load ran to its end


def skip_reason(settings: Settings) -> str | None:
    if settings.engine.python is None:
        return "give --engine-python, the Python of your vLLM"
    return None if _targets(settings) else "only vLLM can be asked, and no target names it"


def run(context: Context) -> tuple[Outcome, Context]:
    checkpoint, settings = context.checkpoint, context.settings
    if checkpoint is None or checkpoint.damage:
        return Outcome(unfinished="not all of the checkpoint's files can be read, so vLLM was not asked"), context
    loads: dict[Target, DryLoad] = {}
    results: list[Finding | NotChecked] = []
    failures = []
    with tempfile.TemporaryDirectory(prefix="layerproof-headers-") as scratch:
        folder = Path(scratch, "model")
        write_headers_only(checkpoint, folder)
        for target in _targets(settings):
            try:
                loads[target] = load = dry_load(folder, target, settings.engine)
                results += _judge(checkpoint, load, target)
            except CannotRunError as error:
                failures.append(f"as {target}, {error}".replace(str(folder), checkpoint.id))
    found = {(each.rule, *each.tensors[:1]): each for each in reversed(results) if isinstance(each, Finding)}
    speaks_for_all = bool(settings.targets) and all(target.engine == VLLM.name for target in settings.targets)
    outcome = Outcome(
        findings=list(reversed(found.values())),
        not_checked=[each for each in results if isinstance(each, NotChecked)],
        unfinished="; ".join(failures) or None,
        metrics=EngineMetrics(
            version=max((load.version for load in loads.values()), default=""),
            model_class=max((load.model for load in loads.values()), default=""),
            loaded_as=[str(target) for target, load in loads.items() if load.step == "done"],
        ),
        overrules=list(LOADER_DECIDES) if speaks_for_all and not (results or failures) else [],
    )
    return outcome, context


def _targets(settings: Settings) -> list[Target]:
    return list(dict.fromkeys(target for target in settings.targets or [DEFAULT_TARGET] if target.engine == VLLM.name))


def _judge(checkpoint: Checkpoint, load: DryLoad, target: Target) -> list[Finding | NotChecked]:
    if refused := refusal(load, target):
        return [refused]
    results = [result for check in parameters.CHECKS for result in check(checkpoint, load)]
    if not (load.generates or checkpoint.config.get("architectures")):
        message = f"{CONFIG} has no architectures, so vLLM {load.version} loads it as an embedding model."
        results.append(LOADER_REFUSES.at(message, [CONFIG]))
    return results
