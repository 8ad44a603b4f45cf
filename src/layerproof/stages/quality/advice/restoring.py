"""A pass with some groups of projections read from the source, as if they had never been quantised."""

from collections.abc import Sequence
from functools import partial

import torch

from layerproof.stages.quality.advice.groups import ProjectionGroup
from layerproof.stages.quality.passes import Models
from layerproof.streaming.divergence import Scores
from layerproof.streaming.emulation import Emulation, Emulator, Quantisation
from layerproof.streaming.model import StreamedModel
from layerproof.streaming.teacher_forcing import Pass


def restored_scores(models: Models, windows: torch.Tensor, way: Emulation, groups: Sequence[ProjectionGroup]) -> Scores:
    """Their inputs are not rounded either."""
    originals = {binding: original for group in groups for binding, original in group.originals.items()}
    quantisation = Quantisation(models.shards, {part.weight.name for binding in originals for part in binding.parts})

    def make_pass(read_ahead: int) -> Pass:
        plan = models.new_plan(models.shards)
        plan.bindings |= {binding.target: original for binding, original in originals.items()}
        streamed = StreamedModel(plan, models.device, read_ahead=read_ahead, grouped=True)
        return Pass(streamed, windows, partial(Emulator(streamed, quantisation).applying, way))

    return models.scores_of(windows, make_pass, "quality: restored")
