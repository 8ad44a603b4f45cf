"""What a matrix's own values say against it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from layerproof.checkpoint.tensors import WIDE_FLOATS
from layerproof.checkpoint.weights import Format
from layerproof.checks.projections.limits import ABSURD_IN_MATRIX, ABSURD_IN_VECTOR
from layerproof.checks.projections.plan import Item
from layerproof.checks.projections.readings import Reading
from layerproof.nvfp4.format import BLOCK, MAX_SCALE, MIN_NORMAL_SCALE, MIN_SCALE
from layerproof.report.findings import Case, Rule, Severity
from layerproof.report.rules import projections as rules

# A few flushed blocks are 28,672 times under the largest and do no harm. This share of a weight is another matter.
RUINOUS_FLUSH = 0.25
MASK = "masked_bias"  # GPT-J and GPT-NeoX store -1e9, which is -inf in FP16
# Rows for padding and for unused tokens are zero in healthy vocabularies.
VOCABULARIES = ("embed", "lm_head", "wte", "wpe")
# Padding adds under a tenth of a matrix's rows, though more of a table that has only a few. Experts can die by halves.
RUINOUS_ZERO_ROWS, FEW_ROWS = 0.25, 16


class Fault(NamedTuple):
    rule: Rule
    case: Case
    severity: Severity | None = None  # the rule's own, unless given


def unsound_values(item: Item, reading: Reading) -> Iterator[Fault]:
    name, values, nvfp4 = item.weight.name, reading.values, item.weight.format is Format.NVFP4
    if item.is_plain and (item.role.leaf == MASK or (item.weight.data and item.weight.data.dtype not in WIDE_FLOATS)):
        return  # tables of integers may hold any number
    if (bad := values.non_finite).total:
        rule = rules.NAN_BLOCK_SCALE if nvfp4 else rules.NON_FINITE_VALUES
        noun = "NaN block scale" if nvfp4 else "non-finite value"
        yield Fault(rule, Case(name, f"has {bad.told(noun)}", bad.total, 0, bad.total))
    if (bad := values.negative_scales).total:
        rule = rules.BAD_AWQ_FACTOR if item.weight.is_awq_factors else rules.NEGATIVE_BLOCK_SCALE
        noun = "zero or negative factor" if item.weight.is_awq_factors else "negative scale"
        yield Fault(rule, Case(name, f"has {bad.told(noun)}", bad.total, 0, bad.total))
    # NVFP4's magnitude is its global scale's, which the structure stage judges.
    limit = ABSURD_IN_VECTOR if item.is_vector else ABSURD_IN_MATRIX
    if not nvfp4 and not values.non_finite.total and values.amax > limit:
        yield Fault(rules.ABSURD_MAGNITUDE, Case(name, f"reaches {values.amax:.3g}", values.amax, limit, values.amax))


def zeros(item: Item, reading: Reading, *, peers_are_live: bool) -> Iterator[Fault]:
    """`peers_are_live`: its like is not zero in some expert of its layer, or else in most tensors of its kind.

    Zero may be how a family starts all its norms, and it may be what became of a few experts, but not of them all.
    """
    name, values, found = item.weight.name, reading.values, reading.agreement
    if not values.zero_rows.total or not item.is_learnt_weight:
        return
    if values.zero_rows.total == item.weight.shape[0]:
        lost = found is not None and found.sqnr_db < math.inf
        if lost:
            yield Fault(rules.ZEROED_TENSOR, Case(name, "is all zeros, and the source's is not"))
        elif item.role.expert is not None and found is None and not peers_are_live:
            yield Fault(rules.ZEROED_TENSOR, Case(name, "is all zeros, as in every expert of its layer"))
        elif item.role.expert is not None:
            yield Fault(rules.DEAD_EXPERT, Case(name, "is all zeros" + ", as in the source" * bool(found)))
        elif found is None and (peers_are_live or not item.is_plain):
            yield Fault(rules.ZEROED_TENSOR, Case(name, "is all zeros"))
    elif found is None:  # else the comparison says whether the rows were lost
        if wiped := values.wiped_rows.total:
            detail = f"has {values.wiped_rows.told('zero row')} whose codes and scales contradict each other"
            yield Fault(rules.ZEROED_ROWS, Case(name, detail, wiped, 0, wiped), "error")
            return
        count, rows = values.zero_rows.total, item.weight.shape[0]
        case = Case(name, f"has {values.zero_rows.told('zero row')} of {rows:,}", count, 0, count)
        if item.role.expert is None and count > max(rows * RUINOUS_ZERO_ROWS, FEW_ROWS):
            yield Fault(rules.ZEROED_ROWS, case, "error")
        elif not any(word in item.role.part for word in VOCABULARIES):
            yield Fault(rules.ZEROED_ROWS, case)


def marlin_flush(item: Item, reading: Reading, *, fp16: bool) -> Iterator[Fault]:
    """Outside FP16, Marlin first lifts a weight's scales by a power of two towards 448."""
    values = reading.values
    if not values.subnormal_scales or not values.is_sound:
        return
    lift = 1 if fp16 else 2 ** math.floor(math.log2(MAX_SCALE / values.largest_scale))
    counts = enumerate(values.subnormal_scales, start=1)
    flushed = sum(count for steps, count in counts if steps * MIN_SCALE * lift < MIN_NORMAL_SCALE)
    if flushed:
        share = flushed / (math.prod(item.weight.shape) / BLOCK)
        detail = f"loses {flushed:,} of its blocks ({share:.2%}) on Marlin, which sets scales under 2^-6 to zero"
        severity: Severity = "error" if share > RUINOUS_FLUSH else "warning"
        yield Fault(rules.MARLIN_FLUSHED_SCALES, Case(item.weight.name, detail, share, RUINOUS_FLUSH, share), severity)
