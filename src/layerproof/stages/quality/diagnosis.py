"""Gives one finding for one fault. Damaged weights upset every scale after them, and a bad scale spoils predictions.

A finding stands in for others only if it fails the run under the config's `rules`, so ignoring one hides no other.
"""

from collections.abc import Mapping

from layerproof.core.findings import Finding, NotChecked
from layerproof.formats.weight import Format
from layerproof.stages.quality.context_length import LongestContext, sample_windows
from layerproof.stages.quality.long_context import LONG_CONTEXT_LOSS, beyond_the_context, long_context_loss
from layerproof.stages.quality.loss import Loss, baseline_loss, predicts_nothing, quality_loss, ruined_layers
from layerproof.stages.quality.nibble_order import swapped_nibbles
from layerproof.stages.quality.passes import Models
from layerproof.stages.quality.scales import scale_findings
from layerproof.stages.quality.sliding_window import harmful_window
from layerproof.stages.quality.ways import Way
from layerproof.streaming.divergence import Scores

LAYERS_NAMED = 3
SCALES_NOT_JUDGED = NotChecked(
    what="the input and KV scales", why="a damaged model's activations say nothing of them; mend it first"
)


def diagnose(
    models: Models, longest: LongestContext, scores: Mapping[Way, Scores], own_errors: Mapping[str, float]
) -> tuple[list[Finding], list[NotChecked]]:
    """`own_errors` are by layer, the worst first."""
    measured, limits, drift = longest.measured, models.settings.quality, longest.measured.drift
    not_judged = [SCALES_NOT_JUDGED] if measured.inputs or measured.cache else []

    def fail(findings: list[Finding]) -> bool:
        return any(each.severity == "error" for each in models.settings.graded(findings))

    nibbles = [] if _source_shows_nibbles(models, longest) else swapped_nibbles(models, sample_windows(models, longest))
    if fail(nibbles):
        return nibbles, not_judged

    if drift:
        loss = quality_loss(scores, list(own_errors)[:LAYERS_NAMED], limits)
        ruined = [] if drift.is_in_another_basis else ruined_layers(own_errors, limits.max_layer_error)
    else:
        loss, ruined = _guessing(models, longest, scores), []
    if ruined and not loss.in_weights:  # what the scales make of a ruined layer's output is that layer's fault
        loss = Loss([])
    of_weights = loss.findings if loss.in_weights else ruined

    # Under a strict limit healthy weights fail too, and their activations are still the source's.
    is_damaged = fail(of_weights) and not (drift and drift.stays_within(limits.max_layer_error))
    scales = [] if is_damaged else scale_findings(measured, scores)
    if fail(scales):
        cause = next(finding for finding in scales if fail([finding]))
        if loss.findings and not loss.in_weights:
            scales[scales.index(cause)] = _continued(cause, loss.findings[0].message)
        return [*nibbles, *scales, *of_weights], []

    of_context = (not drift and harmful_window(models, longest)) or long_context_loss(models, longest, scores)
    if of_context and fail(loss.findings):  # it breaks the limit on the mean too
        [effect], [cause] = loss.findings, of_context
        losses = [_continued(effect, cause.message, hint=cause.hint, tensors=cause.tensors + effect.tensors)]
    else:
        losses = of_context if fail(of_context) else [*(loss.findings or ruined), *of_context]
    unseen = [] if fail(losses) else beyond_the_context(models, longest.context)
    return [*nibbles, *scales, *losses], not_judged if is_damaged else unseen


def _source_shows_nibbles(models: Models, longest: LongestContext) -> bool:
    """The projections stage finds swapped ones, given a source that is in the same basis and cannot share the fault."""
    source, drift = models.source, longest.measured.drift
    if source is None or drift is None or drift.is_in_another_basis:
        return False
    return all(weight.format is not Format.NVFP4 for weight in source.weights.values())


def _guessing(models: Models, longest: LongestContext, scores: Mapping[Way, Scores]) -> Loss:
    """If the model does predict short windows of the built-in text, the fault is in the user's, or in the length."""
    vocabulary = models.plan.vocabulary
    loss = predicts_nothing(scores, baseline_loss(longest.windows, vocabulary), longest.context)
    if not loss.findings or loss.findings[0].measured is None:  # None is NaN
        return loss
    sample, [finding] = sample_windows(models, longest), loss.findings
    on_sample = dict(zip(scores, models.scores(sample, [way.emulation for way in scores]), strict=True))
    control = predicts_nothing(on_sample, baseline_loss(sample, vocabulary), sample.shape[1] - 1)
    if control.findings:
        return Loss([finding], loss.in_weights and control.in_weights)
    if models.settings.quality.text is None:
        finding = _continued(finding, "It does predict the text in short windows.", hint=LONG_CONTEXT_LOSS.hint)
    else:
        hint = "Give --source, since quality.text may be of a kind that the model never learnt."
        finding = _continued(finding, "It does predict the built-in text.", severity="warning", hint=hint)
    return Loss([finding], loss.in_weights)


def _continued(finding: Finding, sentence: str, **changes: object) -> Finding:
    return finding.model_copy(update={"message": f"{finding.message} {sentence}", **changes})
