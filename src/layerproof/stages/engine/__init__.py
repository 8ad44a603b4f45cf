"""The engine stage: the user's own vLLM loads the checkpoint's headers, as each target's GPU would."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from layerproof.checkpoint.description import Checkpoint
from layerproof.core.errors import CannotRunError
from layerproof.core.findings import Finding, NotChecked
from layerproof.core.records import Metrics
from layerproof.engines.vllm import VLLM
from layerproof.report.record import Outcome
from layerproof.settings import Settings
from layerproof.settings.targets import Target
from layerproof.stages.context import Context
from layerproof.stages.engine.parameters import cast_tensors, dropped_tensors, unwritten_parameters
from layerproof.stages.engine.process import Vllm, write_headers_only
from layerproof.stages.engine.refusals import refusal
from layerproof.stages.engine.replies import DryLoad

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
    return None if _vllm_targets(settings.targets) else "only vLLM can be asked, and no target names it"


def run(context: Context) -> tuple[Outcome, Context]:
    checkpoint, settings = context.checkpoint, context.settings
    if checkpoint is None or checkpoint.damage:
        return Outcome(unfinished="not all of the checkpoint's files can be read, so vLLM was not asked"), context
    with Vllm(settings.engine) as vllm:
        return ask(vllm, checkpoint, settings.targets), context


def ask(vllm: Vllm, checkpoint: Checkpoint, targets: Sequence[Target]) -> Outcome:
    loads: dict[Target, DryLoad] = {}
    findings: dict[object, Finding] = {}  # a fault that several targets meet is told once
    others = [str(target) for target in targets if target.engine != VLLM.name]
    not_checked = [NotChecked(what=f"the loader of {target}", why="only vLLM can be asked") for target in others]
    failures = []
    with tempfile.TemporaryDirectory(prefix="layerproof-headers-") as scratch:
        folder = Path(scratch, "model")
        write_headers_only(checkpoint, folder)
        for target in _vllm_targets(targets):
            try:
                loads[target] = load = vllm.dry_load(folder, target)
                if load.error:
                    load.error.text = load.error.text.replace(str(folder), checkpoint.id)
                for result in _judge(checkpoint, load, target):
                    if isinstance(result, Finding):
                        fault = result.tensors[0] if result.tensors else result.message.replace(str(target), "")
                        findings.setdefault((result.rule, fault), result)
                    elif result not in not_checked:
                        not_checked.append(result)
            except CannotRunError as error:
                failures.append(f"as {target}, {error}")
    return Outcome(
        findings=list(findings.values()),
        not_checked=not_checked,
        unfinished="; ".join(failures) or None,
        metrics=EngineMetrics(
            version=max((load.version for load in loads.values()), default=""),
            model_class=max((load.model for load in loads.values()), default=""),
            loaded_as=[str(target) for target, load in loads.items() if load.step == "done"],
        ),
        overrules=list(LOADER_DECIDES) if targets and not (others or findings or failures) else [],
    )


def _vllm_targets(targets: Sequence[Target]) -> list[Target]:
    return list(dict.fromkeys(target for target in targets or [DEFAULT_TARGET] if target.engine == VLLM.name))


def _judge(checkpoint: Checkpoint, load: DryLoad, target: Target) -> Iterator[Finding | NotChecked]:
    if refused := refusal(checkpoint, load, target):
        yield refused
        return
    yield from unwritten_parameters(checkpoint, load, target)
    yield from cast_tensors(checkpoint, load)
    yield from dropped_tensors(checkpoint, load)
