"""Finds how the server runs the model, by replaying hypotheses in our own pass until one answers as it does."""

import logging
from dataclasses import dataclass, field

from layerproof.core.errors import reason_for
from layerproof.core.findings import Rule
from layerproof.stages.serving.causes import Hypothesis
from layerproof.stages.serving.comparison import Agreement, compare, kl, mean_over, server_kl, share_of_change
from layerproof.stages.serving.metrics import Replayed
from layerproof.stages.serving.passes import Distributions, Passes, Setup

log = logging.getLogger(__name__)

# Of what lies above the floor, the share that a hypothesis must explain to be kept, so that two faults can be found.
WORTH_KEEPING = 0.25
# A change of which the server shows less than this share is unrelated, and costs no more passes.
ON_THE_TRACK = 0.15
# A fault that hardly moves the KL divergence is named if the server shows its change, by this many standard errors.
BEYOND_CHANCE = 4.0


@dataclass
class Explanation:
    setup: Setup
    comparison: Agreement  # under that setup
    healthy: Agreement  # under those of its parts that were found before any fault
    faults: dict[Rule, str] = field(default_factory=dict)  # in words that read on from "with"
    replayed: list[Replayed] = field(default_factory=list)


def explain(passes: Passes, setup: Setup, hypotheses: list[Hypothesis]) -> Explanation:
    """Replays until the server is within the limit, so a healthy one costs two passes, or four with activations."""
    comparison, left = compare(passes, setup), list(hypotheses)
    found = Explanation(setup, comparison, healthy=comparison)
    while found.comparison.over_limit:
        for hypothesis in left:
            if kept := _replay(passes, found, hypothesis):
                words, found.setup = kept
                found.comparison = compare(passes, found.setup)
                if hypothesis.rule:
                    found.faults[hypothesis.rule] = words
                elif not found.faults:
                    found.healthy = found.comparison
                left.remove(hypothesis)
                break
        else:
            break
    if not found.faults:
        _look_for_suspects(passes, found, [hypothesis for hypothesis in left if hypothesis.is_suspected])
    return found


def _look_for_suspects(passes: Passes, found: Explanation, suspects: list[Hypothesis]) -> None:
    """A fault that is small beside the floor still shows in the direction of the server's errors."""
    before, healthy = passes.in_fp32(found.setup.unrounded), passes.in_bf16(found.setup)
    for hypothesis in suspects:
        words, change = next(iter(hypothesis.variants.items()))
        if (after := _in_fp32(passes, (setup := change(found.setup)).unrounded, words)) is None:
            continue
        share = share_of_change(passes.server, before, after, beyond=healthy)
        is_shown = share.value > BEYOND_CHANCE * share.error
        if is_shown:  # rounding blurs a change, and our own bf16 pass tells how much of it is left to see
            expected = share_of_change(passes.in_bf16(setup), before, after, beyond=healthy).value
            is_shown = expected / 2 < share.value < 2 * expected
        found.replayed.append(Replayed(hypothesis=words, share_seen=round(share.value, 2), kept=is_shown))
        if is_shown and hypothesis.rule:
            found.faults[hypothesis.rule] = words
            found.setup, found.comparison = setup, compare(passes, setup)
            return


def _in_fp32(passes: Passes, setup: Setup, words: str) -> Distributions | None:
    """None for a fault that we cannot replay, such as another checkpoint that does not stream."""
    try:
        return passes.in_fp32(setup)
    except Exception as error:
        log.warning("The server could not be held against %s: %s", words, reason_for(error))
        return None


def _replay(passes: Passes, found: Explanation, hypothesis: Hypothesis) -> tuple[str, Setup] | None:
    """The best of its variants, if that is worth keeping."""
    band, before = found.comparison.telling, found.setup
    best, least = None, band.kl - WORTH_KEEPING * (band.kl - band.floor)
    for words, change in hypothesis.variants.items():
        if (setup := change(before)) == before:
            continue
        is_rounding = setup.unrounded == before.unrounded
        without, with_it = (before, setup) if is_rounding else (before.unrounded, setup.unrounded)
        # To go on without a healthy way of serving would raise a false alarm, so its failure ends the stage.
        changed = _in_fp32(passes, with_it, words) if hypothesis.rule else passes.in_fp32(with_it)
        if changed is None:
            break
        share = share_of_change(passes.server, passes.in_fp32(without), changed).value
        if is_rounding:
            kept = share > ON_THE_TRACK and _rounds_so(passes, found, setup)
        else:
            left = mean_over(band, passes, server_kl(passes, setup))
            kept, least = left < least, min(left, least)
        found.replayed.append(Replayed(hypothesis=words, share_seen=round(share, 2), kept=kept))
        best = (words, setup) if kept else best
        if (best is None and not share > ON_THE_TRACK) or (kept and least <= band.limit):
            break
    return best


def _rounds_so(passes: Passes, found: Explanation, setup: Setup) -> bool:
    """More rounding raises the floor, under which any small fault could hide. So the server must show its very errors.

    A healthy one shows only some of ours, since rounding flips. Our bf16 passes, with and without, tell how many.
    """
    band, (before, after) = found.comparison.telling, map(passes.in_fp32, (found.setup, setup))
    floor = mean_over(band, passes, kl(after, passes.in_fp32(setup.unrounded)))
    if floor - band.floor < WORTH_KEEPING * (band.kl - band.floor):
        return False
    without, with_it = (share_of_change(passes.in_bf16(each), before, after).value for each in (found.setup, setup))
    return share_of_change(passes.server, before, after).value > (without + with_it) / 2
