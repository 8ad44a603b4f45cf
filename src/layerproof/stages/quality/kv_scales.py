"""Do the KV cache's scales suit the keys and values that the text really gives each layer?"""

from layerproof.core.findings import Finding, Rule, Violation
from layerproof.stages.quality.input_scales import MAX_OVERSHOOT
from layerproof.stages.quality.ranges import RangeStats
from layerproof.streaming.emulation.options import Rounding
from layerproof.streaming.emulation.quantiser import LARGEST

# Relative L2 errors of a layer's keys or values. Rounding to FP8 itself costs 0.03.
NOTABLE_KV_ERROR = 0.1
MAX_KV_ERROR = 0.3
# Calibration puts the top of the range at the largest value seen, and another text's is within a few times of that.
MAX_HEADROOM = 25.0
DEFAULT_SCALE = 1.0  # engines use it where none is stored, and some exporters store nothing smaller

KV_SCALE_TOO_SMALL = Rule(
    "kv-scale-too-small",
    summary="Real keys or values far exceed the range that the KV cache's scale allows.",
    why="The engine clips them as it writes the cache, on every GPU, and attention goes to the wrong tokens.",
    hint="Calibrate the KV cache again, or serve it unquantised (vLLM: --kv-cache-dtype bfloat16).",
)


def kv_clipping(cache: list[RangeStats]) -> list[Finding]:
    def violation(stats: RangeStats, measured: float, limit: float) -> Violation:
        detail = (
            f"is given entries up to {stats.overshoot:.3g} times its range: "
            f"{stats.clipped:.2%} are clipped, an error of {stats.clip_error:.0%}"
        )
        return Violation(stats.name, detail, measured, limit, badness=stats.overshoot)

    errors, warnings = [], []
    for stats in cache:
        if stats.overshoot > MAX_OVERSHOOT:
            errors.append(violation(stats, stats.overshoot, MAX_OVERSHOOT))
        elif stats.clip_error > MAX_KV_ERROR:
            errors.append(violation(stats, stats.clip_error, MAX_KV_ERROR))
        elif stats.clip_error > NOTABLE_KV_ERROR:
            warnings.append(violation(stats, stats.clip_error, NOTABLE_KV_ERROR))
    return KV_SCALE_TOO_SMALL.over(errors) or KV_SCALE_TOO_SMALL.over(warnings, severity="warning")


KV_SCALE_TOO_LARGE = Rule(
    "kv-scale-too-large",
    summary="A KV cache's scale is far larger than calibration on real keys or values would make it.",
    why="Small entries lose their precision and then round to zero. A scale of 1.0, the engines' default, is at fault "
    "only where they do.",
    hint="Calibrate the KV cache again, and check that the scale was stored as amax / 448, not as amax or its inverse.",
)


def kv_flushing(cache: list[RangeStats]) -> list[Finding]:
    errors, warnings = [], []
    for stats in (stats for stats in cache if stats.overshoot > 0):
        # Exporters calibrate an NVFP4 cache for FP8's range too.
        headroom = LARGEST[Rounding.FP8] / (stats.overshoot * LARGEST[stats.quantiser.rounding])
        detail = f"is {headroom:,.0f} times the scale that calibration on this text would give"
        if stats.flush_error > NOTABLE_KV_ERROR:
            detail += f": {stats.flushed:.1%} of the entries are flushed to zero, an error of {stats.flush_error:.0%}"
        if headroom > MAX_HEADROOM and stats.quantiser.scale != DEFAULT_SCALE:
            errors.append(Violation(stats.name, detail, headroom, MAX_HEADROOM, badness=headroom))
        elif stats.flush_error > MAX_KV_ERROR:
            errors.append(Violation(stats.name, detail, stats.flush_error, MAX_KV_ERROR, badness=headroom))
        elif stats.flush_error > NOTABLE_KV_ERROR:
            warnings.append(Violation(stats.name, detail, stats.flush_error, NOTABLE_KV_ERROR, badness=headroom))
    return KV_SCALE_TOO_LARGE.over(errors) or KV_SCALE_TOO_LARGE.over(warnings, severity="warning")
