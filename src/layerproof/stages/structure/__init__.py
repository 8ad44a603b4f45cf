"""The structure stage: all that headers, index, configs and scalar scales can decide. It does not import torch."""

import re
from collections import Counter
from dataclasses import replace

from layerproof.checkpoint.description import PARAMS, Checkpoint
from layerproof.checkpoint.matching import Matching, match
from layerproof.core.findings import Finding, NotChecked
from layerproof.core.gc_pause import gc_paused
from layerproof.core.records import Metrics
from layerproof.engines import ENGINES
from layerproof.report.record import Outcome
from layerproof.settings import Settings
from layerproof.stages.context import Context
from layerproof.stages.structure import files
from layerproof.stages.structure.configs import (
    architectures,
    auto_map,
    generation,
    model,
    processor,
    source_config,
    tying,
    values,
)
from layerproof.stages.structure.context import StructureContext
from layerproof.stages.structure.quantisation import declarations, format_methods, scales, siblings, unsupported
from layerproof.stages.structure.targets import fusion, parallelism, rotations, strays, support
from layerproof.stages.structure.tensors import (
    drafts,
    layers,
    parts,
    router_bias,
    shapes,
    source_tensors,
    spellings,
    wrappers,
)
from layerproof.stages.structure.text import chat_template, stop_tokens, tokenizer

# Each file asks one question, with the functions in its CHECKS. Findings of one severity are reported in this order.
QUESTIONS = (
    files,
    tokenizer,
    chat_template,
    stop_tokens,
    wrappers,
    spellings,
    values,
    source_config,
    architectures,
    generation,
    processor,
    auto_map,
    tying,
    unsupported,
    layers,
    parts,
    model,
    drafts,
    siblings,
    shapes,
    source_tensors,
    router_bias,
    scales,
    fusion,
    declarations,
    format_methods,
    strays,
    support,
    parallelism,
    rotations,
)


class StructureMetrics(Metrics, frozen=True):
    files: int
    tensors: int
    bytes: int
    layers: int
    weights: dict[str, int]  # by format
    dialect: str | None
    tensor_parallel_sizes: dict[str, list[int]]  # that work, by GPU
    engine_rules_read_from: dict[str, str]  # each engine's version


@gc_paused()
def run(context: Context) -> tuple[Outcome, Context]:
    checkpoint, source = context.checkpoint, context.source
    assert checkpoint is not None
    matching = match(checkpoint, source) if source else None
    return check_structure(checkpoint, context.settings, source, matching), replace(context, matching=matching)


@gc_paused()
def check_structure(
    checkpoint: Checkpoint, settings: Settings, source: Checkpoint | None = None, matching: Matching | None = None
) -> Outcome:
    """With every finding, though several may be of one fault: `repair` goes by each of them."""
    context = StructureContext(checkpoint, settings.targets, source, matching)
    if wrong := source and source_tensors.by_headers(checkpoint, source, context.matching):
        context = StructureContext(checkpoint, settings.targets)
    results = [result for question in QUESTIONS for check in question.CHECKS for result in check(context)]
    findings = [result for result in (wrong, *results) if isinstance(result, Finding)]
    if checkpoint.params is not None:
        findings = list(map(_of_params, findings))
    unread = (finding.message for finding in findings if finding.rule == unsupported.UNSUPPORTED_FORMAT.name)
    return Outcome(
        findings=findings,
        not_checked=[result for result in results if isinstance(result, NotChecked)],
        unfinished=next(unread, None) or context.config.failure or (context.source_config or context.config).failure,
        metrics=StructureMetrics(
            files=len(checkpoint.headers),
            tensors=len(checkpoint.tensors),
            bytes=sum(tensor.length for tensor in checkpoint.tensors.values()),
            layers=len(context.layers.get(context.decoder, ())),
            weights=Counter(str(weight.format) for weight in context.weights),
            dialect=checkpoint.foreign_dialect or next((str(w.dialect) for w in context.weights if w.dialect), None),
            tensor_parallel_sizes=parallelism.working_sizes(context),
            engine_rules_read_from={engine.name: engine.version for engine in ENGINES.values()},
        ),
    )


def _of_params(finding: Finding) -> Finding:
    """In Mistral's layout, what the checks say of config.json holds for the params.json that it was made from."""
    config = re.compile(r"\bconfig\.json")
    tensors = [config.sub(PARAMS, name) for name in finding.tensors]
    return finding.model_copy(update={"message": config.sub(PARAMS, finding.message), "tensors": tensors})
