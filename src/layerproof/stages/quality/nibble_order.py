"""Are the nibbles swapped? No stored value says so, but the model then predicts better with them swapped back."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

import torch

from layerproof.core.findings import NAMED_TENSORS, Finding
from layerproof.formats.weight import Format
from layerproof.io.reader import Loaded
from layerproof.io.tensors import StoredTensor
from layerproof.models.names import role_of
from layerproof.stages.projections.measure.diagnosis import NIBBLES_SWAPPED
from layerproof.stages.quality.loss import CLEAR_BY, baseline_loss, perplexity_of, shown_perplexity
from layerproof.stages.quality.passes import Models
from layerproof.streaming.binding import Binding
from layerproof.streaming.divergence import mean_of
from layerproof.streaming.model import StreamedModel
from layerproof.streaming.plan import LoadPlan

LEAST_GAIN = 0.05  # nats a token. Experts that hardly matter give a tenth of this, in either direction.


def swapped_nibbles(models: Models, sample: torch.Tensor) -> list[Finding]:
    """The other order must beat a guess too: where a model is sure and wrong, ruining it lowers its loss."""
    if not (suspects := _suspects(models.plan)):
        return []
    changes = [partial(_swapping, frozenset(names)) for names in ([], *suspects.values())]
    stored, *others = (scores.loss for scores in models.scores_under(sample, changes))
    which, loss = min(zip(suspects, others, strict=True), key=lambda pair: pair[1].mean())
    gain = mean_of(stored - loss)
    is_clear = gain.value > max(CLEAR_BY * gain.error, LEAST_GAIN)
    if not (is_clear and loss.mean() < baseline_loss(sample, models.plan.vocabulary)):
        return []
    own, swapped, names = perplexity_of(stored), perplexity_of(loss), suspects[which]
    message = (
        f"The perplexity on a sample of the built-in text is {shown_perplexity(own)}, but {swapped:,.1f} with the "
        f"nibbles swapped in {which}."
    )
    return [NIBBLES_SWAPPED.at(message, names[:NAMED_TENSORS], count=len(names), measured=own, limit=swapped)]


def _suspects(plan: LoadPlan) -> dict[str, list[str]]:
    """Sets of matrices, by what a message calls them. Exporters often pack routed experts with code of their own."""
    weights = (part.weight for binding in plan.bindings.values() for part in binding.parts)
    names = sorted({each.name for weight in weights if weight.format is Format.NVFP4 for each in weight.unstacked()})
    routed = [name for name in names if role_of(name).is_routed]
    others = [name for name in names if not role_of(name).is_routed]
    suspects = {"every NVFP4 matrix": names} if names else {}
    if routed and others:
        suspects |= {"the routed experts": routed, "every NVFP4 matrix but the routed experts": others}
    return suspects


def _swapping(names: Collection[str], streamed: StreamedModel) -> AbstractContextManager[object]:
    def decode_again(tensor: torch.Tensor, binding: Binding, loaded: Loaded) -> torch.Tensor:
        matrices = (matrix for part in binding.parts for matrix in part.weight.unstacked())
        if codes := [matrix.data for matrix in matrices if matrix.data and matrix.name in names]:
            return binding.make(_Swapped(loaded.buffer, loaded.places, loaded.scalars, loaded, codes))
        return tensor

    return patch.object(streamed, "weight_hook", decode_again if names else None)


@dataclass(frozen=True)
class _Swapped(Loaded):
    """Reads as `stored` does, which other passes share, but for the order of the nibbles in `codes`."""

    stored: Loaded
    codes: Collection[StoredTensor]

    def raw(self, tensor: StoredTensor) -> torch.Tensor:
        raw = self.stored.raw(tensor)
        return raw >> 4 | raw << 4 if tensor in self.codes else raw
