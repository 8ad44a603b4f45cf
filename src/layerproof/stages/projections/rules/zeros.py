"""Is anything zero that a trained model would not have so? These rules need no source."""

import math
from collections.abc import Iterator

from layerproof.core.findings import Rule, Severity
from layerproof.formats.nvfp4.format import BLOCK
from layerproof.models.families import family_of
from layerproof.stages.projections.job import Matrix
from layerproof.stages.projections.limits import MANY_FAINT_BLOCKS, MIN_FAINT_BLOCKS, SOME_FAINT_BLOCKS
from layerproof.stages.projections.measurements import Measurement
from layerproof.stages.projections.rules import CheckResults, Evidence, Measurements, TensorFault


def check(evidence: Evidence) -> CheckResults:
    plan, measured = evidence.plan, evidence.measured
    yield from _zeros(measured, plain_norms=family_of(plan.checkpoint.text_config).plain_norms)
    for matrix, measurement in measured:
        yield from _zeroed_codes(matrix, measurement)


ZEROED_CODES = Rule(
    "zeroed-codes",
    summary="Blocks have codes that are zero or all small, under scales that were made for larger values.",
    why="A quantiser picks each scale so that the block's largest code is at least 3, so those values are lost. It is "
    "a warning while under 1% of the blocks are small and none is zero.",
    hint="Copy or export it again. A hole left by a broken copy, or a buffer filled only in part, looks like this.",
    repair="with --source",
)


def _zeroed_codes(matrix: Matrix, measurement: Measurement) -> Iterator[TensorFault]:
    values, found = measurement.values, measurement.comparison
    if not (values.wiped_blocks.total or values.faint_blocks) or (found and not found.mismatches.total):
        return  # the source shows that nothing was lost
    blocks = math.prod(matrix.weight.shape) // BLOCK
    if wiped := values.wiped_blocks.total:
        detail = f"has only zero codes in {values.wiped_blocks.describe('block')} of {blocks:,}, under live scales"
        yield TensorFault(ZEROED_CODES, matrix.name, detail, wiped, 0, wiped / blocks)
    elif values.faint_blocks >= max(MIN_FAINT_BLOCKS, blocks * SOME_FAINT_BLOCKS):
        share = values.faint_blocks / blocks
        detail = f"has no code of 3 or more in {values.faint_blocks:,} of its blocks ({share:.1%})"
        severity: Severity = "error" if share > MANY_FAINT_BLOCKS else "warning"
        yield TensorFault(ZEROED_CODES, matrix.name, detail, share, MANY_FAINT_BLOCKS, share, severity)


ZEROED_TENSOR = Rule(
    "zeroed-tensor",
    summary="A weight is zero throughout, and is no expert that is dead in the source as well.",
    why="The layer passes nothing on. A hole left by a broken copy, or a weight never loaded, looks like this.",
    hint="Copy or export it again.",
    repair="with --source",
)
DEAD_EXPERT = Rule(
    "dead-expert",
    severity="warning",
    summary="An expert's weight is zero throughout.",
    why="Healthy models have dead experts, but a broken export does too. All of a layer's are a zeroed-tensor.",
    hint="Give --source to see whether it was dead before quantisation. If it was, serve it as it is.",
)
ZEROED_ROWS = Rule(
    "zeroed-rows",
    severity="warning",
    summary="Rows of a matrix are zero.",
    why="Those outputs are always zero. Training and padding leave a few dead rows. It is an error where only their "
    "codes or only their scales were wiped, and for over a quarter of a matrix that is no expert's.",
    hint="Give --source to see whether the rows were dead before quantisation. If not, copy or export it again.",
    repair="with --source",
)
# Rows for padding and for unused tokens are zero in healthy vocabularies.
VOCABULARIES = ("embed", "lm_head", "wte", "wpe")
# Padding adds under a tenth of a matrix's rows, though more of a table that has only a few. Experts can die by halves.
MAX_ZERO_SHARE, FEW_ROWS = 0.25, 16


def _zeros(measured: Measurements, *, plain_norms: bool) -> Iterator[TensorFault]:
    zeroed = [(matrix, each) for matrix, each in measured if each.values.zero_rows.total and matrix.is_learnt_weight]
    if not zeroed:
        return
    vectors = [each.values.amax != 0 for matrix, each in measured if matrix.is_vector and matrix.is_learnt_weight]
    vectors_are_live = plain_norms or sum(vectors) > len(vectors) / 2
    with_live_experts = {matrix.role._replace(expert=None) for matrix, each in measured if each.values.amax}
    for matrix, measurement in zeroed:
        if matrix.role.expert is None:
            peers_are_live = vectors_are_live or not matrix.is_vector
        else:
            peers_are_live = matrix.role._replace(expert=None) in with_live_experts
        yield from _zero_rows(matrix, measurement, peers_are_live=peers_are_live)


def _zero_rows(matrix: Matrix, measurement: Measurement, *, peers_are_live: bool) -> Iterator[TensorFault]:
    """`peers_are_live`: the projection is live in some expert of its layer, or else tensors of its kind should be.

    Zero may be how a family starts all its norms, and it may be what became of a few experts, but not of them all.
    """
    name, values, found = matrix.name, measurement.values, measurement.comparison
    if values.zero_rows.total == matrix.weight.shape[0]:
        if found is not None and found.sqnr_db < math.inf:
            yield TensorFault(ZEROED_TENSOR, name, "is all zeros, and the source's is not")
        elif matrix.role.expert is not None and found is None and not peers_are_live:
            yield TensorFault(ZEROED_TENSOR, name, "is all zeros, as in every expert of its layer")
        elif matrix.role.expert is not None and found is None and values.wiped_rows.total:
            yield TensorFault(ZEROED_TENSOR, name, "is all zeros, and its codes and scales contradict each other")
        elif matrix.role.expert is not None:
            yield TensorFault(DEAD_EXPERT, name, "is all zeros" + ", as in the source" * bool(found))
        elif found is None and peers_are_live:
            yield TensorFault(ZEROED_TENSOR, name, "is all zeros")
    elif found is None:  # else the comparison says whether the rows were lost
        if wiped := values.wiped_rows.total:
            detail = f"has {values.wiped_rows.describe('zero row')} whose codes and scales contradict each other"
            yield TensorFault(ZEROED_ROWS, name, detail, wiped, 0, wiped, "error")
            return
        count, rows = values.zero_rows.total, matrix.weight.shape[0]
        is_error = matrix.role.expert is None and count > max(rows * MAX_ZERO_SHARE, FEW_ROWS)
        if is_error or not any(word in matrix.role.part for word in VOCABULARIES):
            detail = f"has {values.zero_rows.describe('zero row')} of {rows:,}"
            yield TensorFault(ZEROED_ROWS, name, detail, count, 0, count, "error" if is_error else "warning")
