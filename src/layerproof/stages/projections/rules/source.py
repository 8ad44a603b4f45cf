"""Are the weights the source's, as nearly as their recipe allows?"""

import math
from collections.abc import Iterator, Mapping, Sequence

from layerproof.checkpoint.description import CONFIG
from layerproof.checkpoint.recipe import Recipe, declared_transforms
from layerproof.core.catalogue import catalogue
from layerproof.core.findings import Finding, Rule, Severity
from layerproof.formats.weight import Format
from layerproof.models.names import role_of
from layerproof.stages.projections.job import Matrix, Rescaling
from layerproof.stages.projections.limits import LEAST_CLIPPED_GAIN, WORST_BLOCK_DB, Limits
from layerproof.stages.projections.measurements import Comparison, Measurement, Proved
from layerproof.stages.projections.plan import ProjectionsPlan
from layerproof.stages.projections.rules import CheckResults, Evidence, TensorFault
from layerproof.stages.projections.rules.awq import Compared, chain_of, check_channels
from layerproof.stages.projections.rules.proof import damaged_codes, where
from layerproof.stages.structure.tensors.router_bias import ROUTER_BIAS_CAST_DOWN
from layerproof.stages.structure.tensors.source_tensors import is_embedding, wrong_source


def check(evidence: Evidence) -> CheckResults:
    """Either the faults that the source shows, or the one finding that it is the wrong source."""
    plan, measured, _, proved = evidence
    if plan.matching is None:
        return
    compared = {matrix.role: (matrix, each.comparison) for matrix, each in measured if each.comparison}
    faults, valid = [], []
    for matrix, measurement in measured:
        if measurement.comparison is None or (measurement.values.amax == 0 and matrix.is_learnt_weight):
            continue  # the rules on values report those
        if fault := _deviation(matrix, measurement, plan.recipe, compared):
            faults.append(fault)
        else:
            valid.append((matrix, measurement.comparison))
    if wrong := _wrong_source(plan, compared, faults):
        yield wrong
        return
    yield from _with_proof([*faults, *_stray_blocks(valid, plan.recipe)], proved, compared)
    yield from check_channels(valid)
    yield from _rounded_router_biases(valid)
    yield from _unrotated(plan)


SOURCE_DEVIATION = Rule(
    "source-deviation",
    summary="A weight is further from the source's than its recipe explains, for no cause that layerproof knows.",
    why="The model that would be served is not the one that was trained.",
    hint="Export it again. If the report names another recipe than the one that made it, set projections.recipe.",
    repair="with --source",
)
DAMAGED_ROWS = Rule(
    "damaged-rows",
    summary="A weight matches the source as a whole, but some of its rows or blocks do not.",
    why="An average over millions of values hides them; the outputs that they feed are wrong all the same.",
    hint="Copy or export it again. If GPTQ or the like made it and the report says otherwise, set projections.recipe.",
    repair="with --source",
)
PLAIN_TENSOR_DIFFERS = Rule(
    "plain-tensor-differs",
    summary="An unquantised tensor differs from the source's by more than a cast to BF16 explains.",
    why="Quantisation should have copied it.",
    hint="Copy it from the source, unless AWQ or SmoothQuant made it. After QAT give the trained model as --source.",
    repair="with --source",
)


def _deviation(matrix: Matrix, measurement: Measurement, recipe: Recipe, compared: Compared) -> TensorFault | None:
    """The one likeliest cause of a matrix's distance from its source, if it is too far."""
    found, name = measurement.comparison, matrix.name
    if found is None or matrix.rescaling is Rescaling.ELEMENTS:
        return None
    db, limits = found.sqnr_db, matrix.limits(found.recipe or recipe)
    if found.diagnosis:
        rule, remedy, mended_db = found.diagnosis
        detail = f"is at {db:.1f} dB from the source, but decodes to {mended_db:.1f} dB {remedy}"
        return TensorFault(catalogue()[rule], name, detail, db, limits.sqnr_db, -db)
    if matrix.is_plain and matrix.rescaling is Rescaling.NONE:
        rows = "" if matrix.is_vector else f" in {found.mismatches.describe('row')}"
        detail = f"differs from the source{rows}, at {db:.1f} dB"
        return TensorFault(PLAIN_TENSOR_DIFFERS, name, detail, badness=-db) if found.mismatches.total else None
    if found.rescaled_sqnr_db >= limits.sqnr_db and (fault := _wrong_gain(matrix, measurement, limits, compared)):
        return fault
    # In a small matrix a few lost rows pull the whole figure down, and naming the rows says more.
    few_rows_lost = found.mismatches.total <= matrix.weight.shape[0] / 8 and found.worst_row_db < limits.worst_row_db
    if not db >= limits.sqnr_db and not few_rows_lost:
        detail = f"is at {db:.1f} dB from the source, where {limits.sqnr_db:g} dB is the least expected"
        return TensorFault(SOURCE_DEVIATION, name, detail, db, limits.sqnr_db, -db)
    if not found.worst_row_db >= limits.worst_row_db:
        zeros = measurement.values.zero_rows
        detail = f"has row {found.worst_row} at {found.worst_row_db:.1f} dB from the source"
        detail += f", and {zeros.describe('zero row')}" if zeros.total else ""
        return TensorFault(DAMAGED_ROWS, name, detail, found.worst_row_db, limits.worst_row_db, -found.worst_row_db)
    return None


GLOBAL_SCALE_INVERTED = Rule(
    "global-scale-inverted",
    summary="The global scale is the reciprocal of the right one.",
    why="The weight decodes many orders of magnitude too large or too small.",
    hint="Take the reciprocal when converting: ModelOpt stores amax / 2688, and compressed-tensors 2688 / amax.",
    repair="with --source",
)
GLOBAL_SCALE_OFF = Rule(
    "global-scale-off",
    summary="A weight has the source's shape of values, but all of them are too large or too small by one factor.",
    why="Its outputs are off by that factor, which a cosine cannot see.",
    hint="Export again. If fused scales were made equal by hand, the block scales had to be computed anew.",
    repair="with --source",
)


def _wrong_gain(matrix: Matrix, measurement: Measurement, limits: Limits, compared: Compared) -> TensorFault | None:
    chain = chain_of(matrix, compared)
    assert measurement.comparison is not None
    low, high = 1 - limits.gain_below, 1 + limits.gain_above
    if measurement.comparison.clipped_on_purpose:
        low = min(low, LEAST_CLIPPED_GAIN)
    if chain is None or low ** max(1, len(chain.others)) <= chain.gain <= high:
        return None
    gain, db, scale = chain.gain, measurement.comparison.rescaled_sqnr_db, measurement.global_scale
    together = f", together with {' and '.join(chain.others)}," if chain.others else ""
    if scale and abs(math.log(abs(scale))) > 1 and low < gain / scale / scale < high:
        rule, detail = GLOBAL_SCALE_INVERTED, f"decodes to {db:.1f} dB with its global scale inverted"
    else:
        rule, detail = GLOBAL_SCALE_OFF, f"is{together} {gain:.4g} times the source; without that, {db:.1f} dB"
    badness = max(abs(gain), 1 / abs(gain)) if gain else math.inf
    return TensorFault(rule, matrix.name, detail, gain, high if gain > 1 else low, badness)


def _stray_blocks(valid: Sequence[tuple[Matrix, Comparison]], recipe: Recipe) -> Iterator[TensorFault]:
    """Single blocks far from the source, in matrices that are otherwise valid.

    A search for scales that heeds the activations leaves such blocks on purpose, and rounds to nearest within them.
    """
    for matrix, found in valid:
        strays = found.mismatches
        if strays.total and not matrix.is_plain and matrix.limits(found.recipe or recipe).judge_blocks:
            detail = f"has blocks under {WORST_BLOCK_DB} dB from the source in {strays.describe('row')}"
            is_chosen = found.clipped_on_purpose and found.proof and not found.proof.lost_blocks
            severity: Severity = "warning" if is_chosen else "error"
            yield TensorFault(DAMAGED_ROWS, matrix.name, detail, strays.total, 0, strays.total, severity)


def _with_proof(faults: list[TensorFault], proved: Mapping[str, Proved], compared: Compared) -> Iterator[TensorFault]:
    """One fault for each matrix. Where a coarser rule has seen the damage, the proof only says where it is."""
    shapes = {matrix.name: matrix.weight.shape for matrix, _ in compared.values()}
    unseen = {name: each.damage for name, each in proved.items() if each.damage}
    for fault in faults:
        if fault.severity == "warning" and fault.tensor in unseen:
            continue  # it looks clipped on purpose, but this quantiser did not make all of it
        damage = unseen.pop(fault.tensor, None)
        if damage and fault.rule in (DAMAGED_ROWS, SOURCE_DEVIATION) and damage.blocks < shapes[fault.tensor][0]:
            yield fault._replace(detail=fault.detail + where(damage))
        else:
            yield fault
    yield from (damaged_codes(name, damage) for name, damage in unseen.items())


def _rounded_router_biases(valid: Sequence[tuple[Matrix, Comparison]]) -> Iterator[TensorFault]:
    """One that was cast down and up again has the source's dtype, so the structure stage cannot see it."""
    for matrix, found in valid:
        if matrix.is_vector and matrix.role.is_router_bias and found.sqnr_db < math.inf:
            dtypes = {weight.data.dtype for weight in (matrix.weight, matrix.source[0].weight) if weight.data}
            if dtypes == {"F32"}:
                yield TensorFault(ROUTER_BIAS_CAST_DOWN, matrix.name, "is F32, but holds the source's values rounded")


WEIGHTS_NOT_ROTATED = Rule(
    "weights-not-rotated",
    summary="transform_config has the engine rotate activations, but no weight holds the inverse of that rotation.",
    why="Nothing undoes the rotation, so those layers' outputs are noise.",
    hint="Take config.json and the weights from the same export, or remove transform_config.",
    repair="with --source",
)


def _unrotated(plan: ProjectionsPlan) -> Iterator[Finding]:
    locations = {location for _, location in declared_transforms(plan.checkpoint)}
    has_both_halves = any({side, f"weight_{side}"} <= locations for side in ("input", "output"))
    if has_both_halves and plan.method.basis == "weights" and not plan.method.rotated:
        yield WEIGHTS_NOT_ROTATED.at(f"{CONFIG} rotates activations, but the weights are not rotated.", [CONFIG])


RELATED_DB = 10  # the embeddings of two models that were trained apart are at -3 dB
UNEXPLAINED = (SOURCE_DEVIATION, PLAIN_TENSOR_DIFFERS)


def _wrong_source(plan: ProjectionsPlan, compared: Compared, faults: Sequence[TensorFault]) -> Finding | None:
    """A quantiser copies the embeddings. If they differ, and most other things too, it did not read this source."""
    assert plan.source is not None and plan.matching is not None
    differing = {fault.tensor for fault in faults if fault.rule in UNEXPLAINED} | plan.matching.misshapen.keys()
    weights = [matrix.weight for matrix, _ in compared.values()]
    names = [weight.name for weight in weights] + list(plan.matching.misshapen)
    decoded = {matrix.name for matrix, _ in compared.values() if matrix.source[0].weight.format is Format.NVFP4}
    if decoded and decoded <= differing and all(weight.format is Format.PLAIN for weight in weights):
        detail = "it is in NVFP4, and the checkpoint is not quantised. Are the two swapped?"
    else:
        plain = [each.name for each, _ in compared.values() if each.is_plain and each.rescaling is Rescaling.NONE]
        embeddings = [name for name in names if is_embedding(role_of(name))]
        most_differ = any(len(differing.intersection(kind)) > max(2, len(kind) / 2) for kind in (names, plain))
        most_differ |= len(plain) > len(embeddings) and differing.issuperset(plain)  # smoothing leaves only a few
        if not most_differ or not differing.issuperset(embeddings or plain):
            return None
        detail = (
            f"{len(differing):,} of the {len(names):,} tensors that they share differ, unquantised ones among them."
        )
        if any(found.sqnr_db > RELATED_DB for matrix, found in compared.values() if matrix.name in embeddings):
            detail += " They are close, as after further training."
    return wrong_source(plan.source, detail)
