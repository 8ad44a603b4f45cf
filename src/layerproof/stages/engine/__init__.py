"""The engine stage: the user's own vLLM loads the checkpoint's headers, as each target's GPU would."""

import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from layerproof.checkpoint.description import Checkpoint
from layerproof.core.errors import CannotRunError
from layerproof.core.findings import Finding, NotChecked, Overruling
from layerproof.core.records import Metrics
from layerproof.engines.vllm import VLLM
from layerproof.report.record import Outcome
from layerproof.settings.targets import Target
from layerproof.stages.context import Context
from layerproof.stages.engine.parameters import cast_tensors, dropped_tensors, unwritten_parameters
from layerproof.stages.engine.process import Vllm, write_headers_only
from layerproof.stages.engine.refusals import refusal
from layerproof.stages.engine.replies import DryLoad

DEFAULT_TARGET = Target(engine=VLLM.name, gpu="h100")
# The structure stage's stand-ins for what the loader decides. Its rules on values and on kernels' sizes are not here.
ON_STRAYS = ["stray-tensor"]
ON_LAYERS = ["engine-refuses", "exclusion-misread", "packed-layer-excluded", "plain-layer-declared-quantised"]
OVERRULED = "The engine stage tried it and found no fault, which overrules this."


class EngineMetrics(Metrics, frozen=True):
    version: str
    model_class: str
    loaded_as: list[str]  # the targets whose load ran to its end


def skip_reason(context: Context) -> str | None:
    settings = context.settings
    if settings.engine.python is None:
        return "give --engine-python, the Python of your vLLM"
    return None if _vllm_targets(settings.targets) else "only vLLM can be asked, and no target names it"


def run(context: Context) -> tuple[Outcome, Context]:
    with Vllm(context.settings.engine) as vllm:
        return ask(vllm, context.checkpoint, context.settings.targets), context


def ask(vllm: Vllm, checkpoint: Checkpoint | None, targets: Sequence[Target]) -> Outcome:
    if checkpoint is None or checkpoint.damage:
        return Outcome(unfinished="not all of the checkpoint's files can be read, so vLLM was not asked")
    if checkpoint.is_draft:
        return Outcome(unfinished="vLLM builds a draft model only beside the model that it drafts for")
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
    speaks_for_all_targets = bool(targets) and not (others or failures)
    return Outcome(
        findings=list(findings.values()),
        not_checked=not_checked,
        unfinished="; ".join(failures) or None,
        metrics=EngineMetrics(
            version=max((load.version for load in loads.values()), default=""),
            model_class=max((load.model for load in loads.values()), default=""),
            loaded_as=[str(target) for target, load in loads.items() if load.step == "done"],
        ),
        overrules=_overruled(findings.values()) if speaks_for_all_targets else [],
    )


def _overruled(findings: Collection[Finding]) -> list[Overruling]:
    """Only a rule's errors: its warnings are about other engines, or layers that were not built.

    A dropped tensor stops no server, but it may be the scale of a layer that was built plain.
    """
    if any(finding.severity == "error" for finding in findings):
        return []
    return [Overruling(rule=rule, reason=OVERRULED) for rule in (ON_STRAYS if findings else ON_STRAYS + ON_LAYERS)]


def _vllm_targets(targets: Sequence[Target]) -> list[Target]:
    return list(dict.fromkeys(target for target in targets or [DEFAULT_TARGET] if target.engine == VLLM.name))


def _judge(checkpoint: Checkpoint, load: DryLoad, target: Target) -> Iterator[Finding | NotChecked]:
    if refused := refusal(checkpoint, load, target):
        yield refused
        return
    yield from unwritten_parameters(checkpoint, load, target)
    yield from cast_tensors(checkpoint, load)
    yield from dropped_tensors(checkpoint, load)
