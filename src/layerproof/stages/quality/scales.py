"""Do the stored input and KV scales suit the activations, keys and values that the text really gives them?"""

from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import NamedTuple

from layerproof.core.findings import Finding, Rule, Violation
from layerproof.stages.quality.passes import Measured
from layerproof.stages.quality.ranges import RangeStats
from layerproof.stages.quality.ways import Way
from layerproof.streaming.emulation.options import Rounding
from layerproof.streaming.emulation.quantiser import LARGEST

INPUT_SCALE_TOO_SMALL = Rule(
    "input-scale-too-small",
    summary="Real activations far exceed the range that a projection's input scale allows.",
    why="Blackwell's W4A4 kernels clip them. Hopper ignores the scale, so the checkpoint can look healthy there.",
    hint="Calibrate again, on more varied text and with every expert reached.",
)
INPUT_SCALE_TOO_LARGE = Rule(
    "input-scale-too-large",
    summary="A projection's input scale is so large that real activations round to zero.",
    why="On Blackwell a block whose FP8 scale underflows vanishes whole. Hopper ignores the scale.",
    hint="Calibrate again, and check that the scale was not stored as its reciprocal.",
)
KV_SCALE_TOO_SMALL = Rule(
    "kv-scale-too-small",
    summary="Real keys or values far exceed the range that the KV cache's scale allows.",
    why="The engine clips them as it writes the cache, on every GPU, and attention goes to the wrong tokens.",
    hint="Calibrate the KV cache again, or serve it unquantised (vLLM: --kv-cache-dtype bfloat16).",
)
KV_SCALE_TOO_LARGE = Rule(
    "kv-scale-too-large",
    summary="A KV cache's scale is far larger than calibration on real keys or values would make it.",
    why="Small entries lose their precision and then round to zero. A scale of 1.0, the engines' default, is at fault "
    "only where they do.",
    hint="Calibrate the KV cache again, and check that the scale was stored as amax / 448, not as amax or its inverse.",
)

# On healthy checkpoints the largest input is 0.2 to 2.3 times the calibrated range, so a scale 100 times too small
# gives 20 and more. Few elements need be clipped for that to matter, so the share clipped is no criterion.
MAX_OVERSHOOT = 10.0
# Relative L2 errors of a projection's input. Rounding to NVFP4 itself costs 0.1, and 0.7 is half of its energy.
NOTABLE_INPUT_ERROR, MAX_INPUT_ERROR = 0.3, 0.7
# Those of a layer's keys or values. Rounding to FP8 itself costs 0.03.
NOTABLE_KV_ERROR, MAX_KV_ERROR = 0.1, 0.3
# Calibration puts the top of the range at the largest value seen, and another text's is within a few times of that.
MAX_HEADROOM = 25.0
DEFAULT_KV_SCALE = 1.0  # engines use it where none is stored, and some exporters store nothing smaller


class _Limit(NamedTuple):
    figure: Callable[[RangeStats], float]
    most: float


class _Check(NamedTuple):
    rule: Rule
    detail: Callable[[RangeStats], str]  # reads on from the scale's name
    errors: list[_Limit]
    warning: _Limit


def scale_findings(measured: Measured, ways: Iterable[Way]) -> list[Finding]:
    """At most one for each rule. An input scale that no target uses is at most a warning."""
    judged = [way.emulation for way in ways if way.judged]
    used = [stats for stats in measured.inputs if any(each.rounds(stats.quantiser.rounding) for each in judged)]
    return [
        *(finding for check in _INPUT_CHECKS for finding in _worst(check, measured.inputs, used)),
        *(finding for check in _KV_CHECKS for finding in _worst(check, measured.cache, measured.cache)),
    ]


def _worst(check: _Check, scales: list[RangeStats], used: list[RangeStats]) -> list[Finding]:
    def violations(among: list[RangeStats], limits: list[_Limit]) -> Iterable[Violation]:
        for stats in among:
            if limit := next((limit for limit in limits if limit.figure(stats) > limit.most), None):
                measured = limit.figure(stats)
                yield Violation(stats.name, check.detail(stats), measured, limit.most, badness=measured)

    errors = check.rule.over(violations(used, check.errors))
    return errors or check.rule.over(violations(scales, [*check.errors, check.warning]), severity="warning")


def _clipped(stats: RangeStats) -> str:
    return (
        f"is given inputs up to {stats.overshoot:.3g} times the scale's range: "
        f"{stats.clipped:.2%} are clipped, an error of {stats.clip_error:.0%}"
    )


def _flushed(stats: RangeStats) -> str:
    return f"has {stats.flushed:.1%} of its inputs flushed to zero, an error of {stats.flush_error:.0%}"


def _headroom(stats: RangeStats) -> float:
    """The scale over the one that calibration would give. Exporters calibrate an NVFP4 cache for FP8's range too."""
    return LARGEST[Rounding.FP8] / (stats.overshoot * LARGEST[stats.quantiser.rounding]) if stats.overshoot else 0.0


def _headroom_unless_default(stats: RangeStats) -> float:
    return 0.0 if stats.quantiser.scale == DEFAULT_KV_SCALE else _headroom(stats)


def _oversized(stats: RangeStats) -> str:
    detail = f"is {_headroom(stats):,.0f} times the scale that calibration on this text would give"
    return f"{detail}, and {_flushed(stats)}" if stats.flush_error > NOTABLE_KV_ERROR else detail


_overshoot, _clip_error, _flush_error = map(attrgetter, ("overshoot", "clip_error", "flush_error"))
_INPUT_CHECKS = (
    _Check(
        INPUT_SCALE_TOO_SMALL,
        _clipped,
        errors=[_Limit(_overshoot, MAX_OVERSHOOT)],
        warning=_Limit(_clip_error, NOTABLE_INPUT_ERROR),
    ),
    _Check(
        INPUT_SCALE_TOO_LARGE,
        _flushed,
        errors=[_Limit(_flush_error, MAX_INPUT_ERROR)],
        warning=_Limit(_flush_error, NOTABLE_INPUT_ERROR),
    ),
)
_KV_CHECKS = (
    _Check(
        KV_SCALE_TOO_SMALL,
        _clipped,
        errors=[_Limit(_overshoot, MAX_OVERSHOOT), _Limit(_clip_error, MAX_KV_ERROR)],
        warning=_Limit(_clip_error, NOTABLE_KV_ERROR),
    ),
    _Check(
        KV_SCALE_TOO_LARGE,
        _oversized,
        errors=[_Limit(_headroom_unless_default, MAX_HEADROOM), _Limit(_flush_error, MAX_KV_ERROR)],
        warning=_Limit(_flush_error, NOTABLE_KV_ERROR),
    ),
)
