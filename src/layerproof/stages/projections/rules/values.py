"""Can these stored values be a trained model's? These rules need no source.

NVFP4's magnitude is its global scale's, which the structure stage holds to the same limits as the other formats' here.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from layerproof.checkpoint.recipe import Recipe
from layerproof.core.findings import Rule, Severity
from layerproof.formats.nvfp4.format import BLOCK, MAX_SCALE, MIN_NORMAL_SCALE, MIN_SCALE
from layerproof.formats.weight import Format
from layerproof.io.tensors import WIDE_FLOATS
from layerproof.stages.projections.job import Matrix
from layerproof.stages.projections.limits import ABSURD_IN_MATRIX, ABSURD_IN_VECTOR
from layerproof.stages.projections.measurements import Measurement
from layerproof.stages.projections.rules import CheckResults, Evidence, Measurements, TensorFault
from layerproof.stages.structure.quantisation.scales import FAR, MIN_PEERS, TOO_FAR


def check(evidence: Evidence) -> CheckResults:
    plan, measured, settings, _ = evidence
    config = plan.checkpoint.text_config
    fp16 = "float16" in (config.get("dtype"), config.get("torch_dtype"))
    served_by_marlin = not settings.targets or any(not target.multiplies_fp4 for target in settings.targets)
    for matrix, measurement in measured:
        yield from _invalid_values(matrix, measurement)
        if served_by_marlin:
            yield from _marlin_flush(matrix, measurement, fp16=fp16)
    yield from _magnitude_outliers(measured, TOO_FAR if plan.recipe is Recipe.AWQ else FAR)  # its factors are large


NAN_BLOCK_SCALE = Rule(
    "nan-block-scale",
    summary="A block scale is NaN.",
    why="One NaN scale turns its row's output, and from there every logit, into NaN.",
    hint="Export again with a quantiser that clamps scales to 448 before the FP8 cast (ModelOpt 0.44 did not).",
    repair="with --source",
)
NEGATIVE_BLOCK_SCALE = Rule(
    "negative-block-scale",
    summary="A block scale is negative.",
    why="No quantiser writes one, and kernels disagree on its meaning: Marlin drops the sign, others apply it.",
    hint="Copy or export it again: the file is damaged, or the scales are not E4M3.",
    repair="with --source",
)
NON_FINITE_VALUES = Rule(
    "non-finite-values",
    summary="A plain, FP8 or MXFP4 tensor holds NaN or infinity.",
    why="It spreads to every output that touches it.",
    hint="See whether the source holds it too. If not, look for an overflow in a cast to FP16 or FP8.",
    repair="with --source",
)
ABSURD_MAGNITUDE = Rule(
    "absurd-magnitude",
    summary="A plain, FP8 or MXFP4 tensor holds a value far beyond any trained weight.",
    why="Activations overflow. A flipped exponent bit, or a scale stored as its reciprocal, looks like this.",
    hint="Compare the tensor with the source (--source), then copy or export it again.",
    repair="with --source",
)
BAD_AWQ_FACTOR = Rule(
    "bad-awq-factor",
    summary="A pre_quant_scale is zero or negative in some channels.",
    why="AWQ's factors are powers of magnitudes, and so positive. Those inputs are lost, or have the wrong sign.",
    hint="Copy or export it again: the file is damaged, or the factors underflowed in a cast.",
)
MASK = "masked_bias"  # GPT-J and GPT-NeoX store -1e9, which is -inf in FP16


def _invalid_values(matrix: Matrix, measurement: Measurement) -> Iterator[TensorFault]:
    name, values, nvfp4 = matrix.name, measurement.values, matrix.weight.format is Format.NVFP4
    data = matrix.weight.data
    if matrix.is_plain and (matrix.role.leaf == MASK or (data and data.dtype not in WIDE_FLOATS)):
        return  # tables of integers may hold any number
    if (bad := values.non_finite).total:
        rule = NAN_BLOCK_SCALE if nvfp4 else NON_FINITE_VALUES
        noun = "NaN block scale" if nvfp4 else "non-finite value"
        yield TensorFault(rule, name, f"has {bad.describe(noun)}", bad.total, 0, bad.total)
    if (bad := values.negative_scales).total:
        rule = BAD_AWQ_FACTOR if matrix.weight.is_awq_factors else NEGATIVE_BLOCK_SCALE
        noun = "zero or negative factor" if matrix.weight.is_awq_factors else "negative scale"
        yield TensorFault(rule, name, f"has {bad.describe(noun)}", bad.total, 0, bad.total)
    limit = ABSURD_IN_VECTOR if matrix.is_vector else ABSURD_IN_MATRIX
    if not nvfp4 and not values.non_finite.total and values.amax > limit:
        yield TensorFault(ABSURD_MAGNITUDE, name, f"reaches {values.amax:.3g}", values.amax, limit, values.amax)


MARLIN_FLUSHED_SCALES = Rule(
    "marlin-flushed-scales",
    severity="warning",
    summary="Block scales are so small that Marlin sets them to zero. It is an error for over a quarter of a weight.",
    why="Marlin serves NVFP4 before Blackwell, and has no encoding for scales below 2^-6: those blocks vanish.",
    hint="Quantise with a global scale that fits this tensor, or serve on Blackwell (--target ENGINE:b200).",
    repair="with --source",
)
# A few flushed blocks are 28,672 times under the largest and do no harm. This share of a weight is another matter.
MAX_FLUSHED_SHARE = 0.25


def _marlin_flush(matrix: Matrix, measurement: Measurement, *, fp16: bool) -> Iterator[TensorFault]:
    """Outside FP16, Marlin first lifts a weight's scales by a power of two towards 448."""
    values = measurement.values
    if not values.subnormal_scales or not values.is_valid:
        return
    lift = 1 if fp16 else 2 ** math.floor(math.log2(MAX_SCALE / values.largest_scale))
    counts = enumerate(values.subnormal_scales, start=1)
    flushed = sum(count for steps, count in counts if steps * MIN_SCALE * lift < MIN_NORMAL_SCALE)
    if flushed:
        share = flushed / (math.prod(matrix.weight.shape) / BLOCK)
        detail = f"loses {flushed:,} of its blocks ({share:.2%}) on Marlin, which sets scales under 2^-6 to zero"
        severity: Severity = "error" if share > MAX_FLUSHED_SHARE else "warning"
        yield TensorFault(MARLIN_FLUSHED_SCALES, matrix.name, detail, share, MAX_FLUSHED_SHARE, share, severity)


MAGNITUDE_OUTLIER = Rule(
    "magnitude-outlier",
    summary="A plain, FP8 or MXFP4 projection is far larger or smaller than its peers, and not just in a few rows.",
    why="Its output drowns the rest of the layer, or vanishes. A scale applied twice, or left out, looks like this.",
    hint="Compare it with the source (--source). If SmoothQuant made it and no file says so, set projections.recipe.",
    repair="with --source",
)
LARGE_WEIGHT = 1.0  # a projection that stays under this is not too large, but has peers that are dead


def _magnitude_outliers(measured: Measurements, too_large: float) -> Iterator[TensorFault]:
    """Peers are the same projection in other layers and experts, or all projections if those are too few."""
    projections = [
        (matrix, measurement)
        for matrix, measurement in measured
        if matrix.role.stack == "layers" and matrix.role.part.endswith("_proj") and measurement.values.is_valid
    ]
    judged = [(matrix, each) for matrix, each in projections if matrix.weight.format is not Format.NVFP4]
    if not judged:
        return
    peers: dict[str, list[float]] = defaultdict(list)
    for matrix, measurement in projections:
        peers[matrix.role.part].append(measurement.values.amax)
    overall = median(measurement.values.amax for _, measurement in projections)
    usual = {part: median(group) if len(group) >= MIN_PEERS else overall for part, group in peers.items()}
    for matrix, measurement in judged:
        if measurement.comparison is not None:
            continue  # the source is better evidence
        values, theirs = measurement.values, usual[matrix.role.part]
        ratio = values.amax / theirs
        # A super weight raises the largest value, and leaves most rows alone.
        if ratio > too_large and values.quiet_row > theirs and values.amax > LARGE_WEIGHT:
            detail = f"is {ratio:,.0f}x larger than its peers, and most of its rows exceed their largest value"
            yield TensorFault(MAGNITUDE_OUTLIER, matrix.name, detail, ratio, too_large, ratio)
        elif ratio < 1 / TOO_FAR and "experts" not in matrix.role.part:
            detail = f"is {1 / ratio:,.0f}x smaller than its peers"
            yield TensorFault(MAGNITUDE_OUTLIER, matrix.name, detail, ratio, 1 / TOO_FAR, 1 / ratio)
