"""Turns every layer's measurements into findings, metrics and a row for each projection."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from layerproof.checkpoint.recipe import Recipe
from layerproof.core.findings import Finding, NotChecked, Overruling, Rule, Severity, Violation
from layerproof.core.records import Metrics
from layerproof.formats.weight import Format
from layerproof.models.families import family_of
from layerproof.report.details import ProjectionRow
from layerproof.report.ranking import nan_as_worst
from layerproof.report.record import Outcome
from layerproof.settings import Settings
from layerproof.stages.projections.job import Matrix, Rescaling
from layerproof.stages.projections.measurements import LayerResult, Measurement, Proved
from layerproof.stages.projections.plan import ProjectionsPlan
from layerproof.stages.projections.rules import (
    Evidence,
    Measurements,
    TensorFault,
    kernel,
    proof,
    source,
    values,
    zeros,
)
from layerproof.stages.structure.quantisation.scales import SCALE_OUTLIER
from layerproof.stages.structure.tensors.source_tensors import WRONG_SOURCE

# Of a matrix's faults, those that say most come first. None stands for the others, such as those that the source shows.
PRECEDENCE = (
    values.NAN_BLOCK_SCALE,
    values.NON_FINITE_VALUES,
    values.NEGATIVE_BLOCK_SCALE,
    values.BAD_AWQ_FACTOR,
    zeros.ZEROED_TENSOR,
    None,
    values.ABSURD_MAGNITUDE,
    zeros.ZEROED_ROWS,
    zeros.ZEROED_CODES,
    values.MARLIN_FLUSHED_SCALES,
)


class ProjectionsMetrics(Metrics, frozen=True):
    bytes: int
    modules: int
    modules_reused: int
    scanned: int
    compared_with_source: int
    nvfp4_projections: int
    through_kernel: int
    recipe: str
    recipe_from: str  # weights, declared or settings
    made_by: str  # in words, and all that were found
    codes_proved: float | None = None  # the share of the NVFP4 codes
    median_sqnr_db: float | None = None
    worst_sqnr_db: float | None = None
    kernel_allowance_used: float | None = None
    peak_vram_gb: float | None = None


def judge(plan: ProjectionsPlan, results: Sequence[LayerResult], settings: Settings) -> Outcome:
    """Some rules compare across layers, so none is applied until all are in."""
    by_module = {result.module: result for result in results}
    done = [job for job in plan.jobs if job.module in by_module and not by_module[job.module].unfinished]
    measured = [pair for job in done for pair in zip(job.matrices, by_module[job.module].measurements, strict=True)]

    proved = proof.prove(measured, plan.recipe)
    found = list(source.check(Evidence(plan, measured, settings, proved)))
    checks = [values.check, zeros.check, kernel.check]
    if any(isinstance(each, Finding) and each.rule == WRONG_SOURCE.name for each in found):
        measured = [(matrix, each._replace(comparison=None)) for matrix, each in measured]  # they mean nothing
        proved = {}
    found += [each for check in checks for each in check(Evidence(plan, measured, settings, proved))]

    faults = _one_error_each([each for each in found if isinstance(each, TensorFault)], settings)
    crashes = {finding.rule: finding for result in results for finding in result.kernel_findings}
    identity = next((result.kernel for result in results if result.kernel), None)
    skipped = [each for each in found if isinstance(each, NotChecked)]
    return Outcome(
        findings=[*(each for each in found if isinstance(each, Finding)), *_findings(faults), *crashes.values()],
        not_checked=[*_not_compared(plan, measured), *_not_proved(measured, proved, faults), *skipped],
        metrics=_metrics(plan, measured, proved, results),
        unfinished=_unfinished(plan, by_module),
        overrules=[_true_outliers(measured, faults)],
        kernels={"projections": identity} if identity else {},
        projections=list(_rows(measured, proved, faults)),
    )


def _one_error_each(faults: list[TensorFault], settings: Settings) -> list[TensorFault]:
    """A matrix keeps the error that says most. One that the config's `rules` excuse hides no other."""

    def rank(fault: TensorFault) -> int:
        return PRECEDENCE.index(fault.rule if fault.rule in PRECEDENCE else None)

    of_weights = [fault for fault in faults if fault.rule.blame == "checkpoint"]
    first: dict[str, int] = {}  # by weight, to which its AWQ factors belong
    for fault in sorted(of_weights, key=rank):
        if settings.severity_of(fault.rule.name, fault.severity or fault.rule.severity) == "error":
            first.setdefault(fault.tensor.removesuffix(".pre_quant_scale"), rank(fault))
    duplicates = {fault for fault in of_weights if rank(fault) > first.get(fault.tensor, math.inf)}
    return [fault for fault in faults if fault not in duplicates]


def _true_outliers(measured: Measurements, faults: list[TensorFault]) -> Overruling:
    confirmed = frozenset(matrix.name for matrix, each in measured if _source_can_confirm(matrix, each))
    return Overruling(
        rule=SCALE_OUTLIER.name,
        reason="The decoded values match the source's, so the scale does no harm.",
        severities=("error", "warning"),
        subjects=confirmed.difference(fault.tensor for fault in faults),
    )


def _source_can_confirm(matrix: Matrix, measurement: Measurement) -> bool:
    """A quantised source may share a wrong global scale, and AWQ's factors may absorb one.

    So may the block scales, which costs precision once they are subnormal.
    """
    stats = measurement.values
    if matrix.is_plain or not measurement.comparison or not stats.amax or any(stats.subnormal_scales):
        return False
    return matrix.rescaling is Rescaling.NONE and all(rows.weight.format is Format.PLAIN for rows in matrix.source)


def _not_compared(plan: ProjectionsPlan, measured: Measurements) -> Iterator[NotChecked]:
    layout = "nibble order, scale layout and distance from the source"
    if plan.source is None:
        if any(matrix.weight.format is Format.NVFP4 for matrix, _ in measured):
            yield NotChecked(what=layout, why="give --source")
    elif plan.method.rotated:
        yield NotChecked(what=layout, why="the weights were rotated; the quality stage compares the models' outputs")
    elif not any(each.comparison for _, each in measured):
        yield NotChecked(what=layout, why="nothing could be compared with this source")
    elif plan.recipe is Recipe.AWQ:
        what = "the gains of projections outside the usual attention and MLP, or beside fused ones, and of biases"
        yield NotChecked(what=what, why="AWQ changes them by factors that it does not store; see the quality stage")
        family = family_of(plan.checkpoint.text_config)
        if not (family.plain_norms or family.offset_norms):
            why = "layerproof does not know the family, and took the form under which AWQ's factors cancel"
            yield NotChecked(what="whether the norms multiply by w or by 1 + w", why=why)
    unpaired = plan.matching.unmatched if plan.matching and plan.matching.pairs else ()
    if names := [weight.name for weight in unpaired if weight.format is not Format.PLAIN]:
        what = f"the distance from the source of {len(names):,} quantised weights, such as {names[0]}"
        yield NotChecked(what=what, why="the source has nothing to compare them with")
    if copies := sum(matrix.source[0].weight.format is Format.NVFP4 for matrix, each in measured if each.comparison):
        why = "the source holds them in NVFP4 too, and may share a fault; give the model that was quantised"
        yield NotChecked(what=f"nibble order and scale layout of {copies:,} projections", why=why)


def _not_proved(
    measured: Measurements, proved: Mapping[str, Proved], faults: list[TensorFault]
) -> Iterator[NotChecked]:
    nvfp4 = [matrix.name for matrix, each in measured if each.comparison and matrix.weight.format is Format.NVFP4]
    if left := len(set(nvfp4) - proved.keys() - {fault.tensor for fault in faults}):
        why = "they are not the source's values rounded to nearest, so no one code can be called wrong"
        yield NotChecked(what=f"single flipped bits in {left:,} of {len(nvfp4):,} NVFP4 projections", why=why)


def _metrics(
    plan: ProjectionsPlan, measured: Measurements, proved: Mapping[str, Proved], results: Sequence[LayerResult]
) -> ProjectionsMetrics:
    nvfp4 = [each for matrix, each in measured if matrix.weight.format is Format.NVFP4]
    optional: dict[str, float] = {}
    if sqnrs := [each.comparison.sqnr_db for each in nvfp4 if each.comparison]:
        optional |= {"median_sqnr_db": statistics.median(sqnrs), "worst_sqnr_db": min(sqnrs)}
        sizes = (
            matrix.weight.shape for job in plan.jobs for matrix in job.matrices if matrix.weight.format is Format.NVFP4
        )
        optional["codes_proved"] = sum(each.codes for each in proved.values()) / sum(map(math.prod, sizes))
    if shares := [each.kernel.allowance_used for each in nvfp4 if each.kernel]:
        optional["kernel_allowance_used"] = max(shares, key=nan_as_worst)
    if peaks := [result.peak_vram_gb for result in results if result.peak_vram_gb and not result.reused]:
        optional["peak_vram_gb"] = max(peaks)
    is_pruned = plan.matching and plan.matching.pruned_routers
    return ProjectionsMetrics(
        bytes=sum(tensor.length for job in plan.jobs for tensor in job.tensors),
        modules=len(plan.jobs),
        modules_reused=sum(result.reused for result in results),
        scanned=len(measured),
        compared_with_source=sum(each.comparison is not None for _, each in measured),
        nvfp4_projections=len(nvfp4),
        through_kernel=len(shares),
        recipe=(Recipe.ROTATED if plan.method.rotated else plan.recipe).value,
        recipe_from=plan.method.basis,
        made_by=", ".join((*plan.method.names, "expert pruning") if is_pruned else plan.method.names),
        **optional,
    )


def _findings(faults: Iterable[TensorFault]) -> list[Finding]:
    grouped: dict[tuple[Rule, Severity], list[Violation]] = defaultdict(list)
    for rule, tensor, detail, measured, limit, badness, severity in faults:
        grouped[rule, severity or rule.severity].append(Violation(tensor, detail, measured, limit, badness))
    return [finding for (rule, severity), found in grouped.items() for finding in rule.over(found, severity=severity)]


def _unfinished(plan: ProjectionsPlan, results: dict[str, LayerResult]) -> str | None:
    reasons = defaultdict(list)
    for job in plan.jobs:
        result = results.get(job.module, LayerResult(module=job.module, unfinished="its task did not finish"))
        if reason := result.unfinished or result.kernel_not_checked:
            reasons[reason].append(job.label)
    parts = [
        f"{labels[0]}{f' and {len(labels) - 1} more' * (len(labels) > 1)}: {why}" for why, labels in reasons.items()
    ]
    if plan.undecodable:
        first, others = plan.undecodable[0], len(plan.undecodable) - 1
        parts.append(f"{first.name}{f' and {others:,} more' * bool(others)} could not be decoded: it {first.defect}")
    if not plan.jobs:
        parts.append("the checkpoint has no readable tensor")
    return "; ".join(parts) or None


def _rows(
    measured: Measurements, proved: Mapping[str, Proved], faults: Iterable[TensorFault]
) -> Iterator[ProjectionRow]:
    broken = defaultdict(list)
    for fault in faults:
        broken[fault.tensor].append(fault.rule.name)
    for matrix, (stats, global_scale, input_scale, found, output) in measured:
        weight, role = matrix.weight, matrix.role
        if weight.format is Format.PLAIN and (matrix.is_vector or not matrix.is_learnt_weight):
            continue
        in_decoder, (rows, columns) = role.stack == "layers", weight.shape
        codes, damage = proved.get(weight.name, (None, None))
        yield ProjectionRow(
            name=weight.name,
            layer=role.layer if in_decoder else None,
            projection=role.part if in_decoder or not role.stack else f"{role.stack}.{role.part}",
            expert=role.expert,
            format=weight.format,
            rows=rows,
            columns=columns,
            global_scale=global_scale,
            input_scale=input_scale,
            weight_amax=stats.amax,
            bad_values=stats.non_finite.total + stats.negative_scales.total,
            zero_rows=stats.zero_rows.total,
            sqnr_db=found and found.sqnr_db,
            gain=found and found.gain,
            worst_row_db=found and found.worst_row_db,
            codes_proved=codes and codes / (rows * columns),
            damaged_row=damage and damage.row,
            damaged_column=damage and damage.column,
            faults=broken.get(weight.name, []),
            **{f"kernel_{name}": figure for name, figure in (output._asdict() if output else {}).items()},
        )
