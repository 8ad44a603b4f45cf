"""A pass with some groups of projections read from the source, as if they had never been quantised."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from layerproof.io.reader import Loaded
from layerproof.stages.quality.advice.groups import ProjectionGroup
from layerproof.stages.quality.passes import Models
from layerproof.streaming.binding import Binding
from layerproof.streaming.divergence import Scores
from layerproof.streaming.emulation import Emulation, Emulator
from layerproof.streaming.model import StreamedModel
from layerproof.streaming.teacher_forcing import Pass


def restored_scores(models: Models, windows: torch.Tensor, way: Emulation, groups: Sequence[ProjectionGroup]) -> Scores:
    """Their inputs are not rounded either."""
    originals = {binding.target: original for group in groups for binding, original in group.originals.items()}
    restored = {piece for original in originals.values() for piece in (original, *original.experts)}

    def make_pass(window: int) -> Pass:
        plan = models.new_plan(models.shards)
        plan.bindings |= originals
        streamed = StreamedModel(plan, models.device, window=window, grouped=True)
        emulator = Emulator(streamed, models.quantisation)

        @contextmanager
        def serving() -> Iterator[None]:
            with emulator.applying(way):
                emulate = streamed.weight_hook

                def unless_restored(tensor: torch.Tensor, binding: Binding, loaded: Loaded) -> torch.Tensor:
                    return tensor if binding in restored or emulate is None else emulate(tensor, binding, loaded)

                streamed.weight_hook = unless_restored
                yield

        return Pass(streamed, windows, serving)

    return models.scores_of(windows, make_pass, "quality: restored")
