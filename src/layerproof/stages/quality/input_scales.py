"""Do the stored input scales suit the inputs that the text really gives each projection?"""

from layerproof.core.findings import Finding, Rule, Violation
from layerproof.stages.quality.ranges import RangeStats

# On healthy checkpoints the largest input is 0.2 to 2.3 times the calibrated range, so a scale 100 times too small
# gives 20 and more. Few elements need be clipped for that to matter, so the share clipped is no criterion.
MAX_OVERSHOOT = 10.0
# Relative L2 errors of a projection's input. Rounding to NVFP4 itself costs 0.1.
NOTABLE_ERROR = 0.3
MAX_FLUSH_ERROR = 0.7  # half of the input's energy


INPUT_SCALE_TOO_SMALL = Rule(
    "input-scale-too-small",
    summary="Real activations far exceed the range that a projection's input scale allows.",
    why="Blackwell's W4A4 kernels clip them. Hopper ignores the scale, so the checkpoint can look healthy there.",
    hint="Calibrate again, on more varied text and with every expert reached.",
)


def clipping(inputs: list[RangeStats]) -> list[Finding]:
    def violation(stats: RangeStats, measured: float, limit: float) -> Violation:
        detail = (
            f"is given inputs up to {stats.overshoot:.3g} times its input scale's range: "
            f"{stats.clipped:.2%} are clipped, an error of {stats.clip_error:.0%}"
        )
        return Violation(stats.name, detail, measured, limit, badness=measured)

    far = (stats for stats in inputs if stats.overshoot > MAX_OVERSHOOT)
    near = (stats for stats in inputs if stats.overshoot <= MAX_OVERSHOOT and stats.clip_error > NOTABLE_ERROR)
    errors = (violation(stats, stats.overshoot, MAX_OVERSHOOT) for stats in far)
    warnings = (violation(stats, stats.clip_error, NOTABLE_ERROR) for stats in near)
    return INPUT_SCALE_TOO_SMALL.over(errors) + INPUT_SCALE_TOO_SMALL.over(warnings, severity="warning")


INPUT_SCALE_TOO_LARGE = Rule(
    "input-scale-too-large",
    summary="A projection's input scale is so large that real activations round to zero.",
    why="On Blackwell a block whose FP8 scale underflows vanishes whole. Hopper ignores the scale.",
    hint="Calibrate again, and check that the scale was not stored as its reciprocal.",
)


def flushing(inputs: list[RangeStats]) -> list[Finding]:
    def violation(stats: RangeStats, limit: float) -> Violation:
        detail = f"has {stats.flushed:.1%} of its inputs flushed to zero, an error of {stats.flush_error:.0%}"
        return Violation(stats.name, detail, stats.flush_error, limit, badness=stats.flush_error)

    errors = (violation(stats, MAX_FLUSH_ERROR) for stats in inputs if stats.flush_error > MAX_FLUSH_ERROR)
    notable = (stats for stats in inputs if NOTABLE_ERROR < stats.flush_error <= MAX_FLUSH_ERROR)
    warnings = (violation(stats, NOTABLE_ERROR) for stats in notable)
    return INPUT_SCALE_TOO_LARGE.over(errors) + INPUT_SCALE_TOO_LARGE.over(warnings, severity="warning")
