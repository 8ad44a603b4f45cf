"""Compares each layer's output with the source's, on the first tokens of the text."""

import torch

from layerproof.report.details import LayerDrift
from layerproof.stages.quality.source_pass import SourcePass

TOKENS = 1024  # the source's hidden states are kept on disk for each of these, at every layer
# A quantised embedding is 0.1 from its source's, and one with a rotation folded in is 1.4.
SAME_BASIS_ERROR = 0.5


def first_tokens(hidden: torch.Tensor, windows: torch.Tensor) -> torch.Tensor:
    """A view of a hidden state. Some families have several streams for a token, before or after these two axes."""
    length = windows.shape[1] - 1
    axis = 1 if hidden.shape[1] == length else 2
    by_window = hidden.movedim((axis - 1, axis), (0, 1))
    return by_window[: len(first_windows(windows)), :TOKENS]


def first_windows(windows: torch.Tensor) -> torch.Tensor:
    return windows[: -(-TOKENS // (windows.shape[1] - 1))]


class Drift:
    """The hooks of two passes: an ordinary one, and one in which every layer is given the source's input."""

    def __init__(self, source: SourcePass, windows: torch.Tensor) -> None:
        self._source, self._windows = source, windows
        self._own: list[float] = []
        self._accumulated: list[float] = []
        self._embedding_error = 0.0  # of the first layer's input

    @property
    def is_in_another_basis(self) -> bool:
        """As when a rotation is folded into the weights. The layers' errors then mean nothing."""
        return self._embedding_error > SAME_BASIS_ERROR

    def stays_within(self, limit: float) -> bool:
        return all(error <= limit for error in (*self._own, *self._accumulated))

    def from_source(self, layer: int, hidden: torch.Tensor) -> torch.Tensor:
        """Later tokens stay, since some kinds of RoPE depend on the length. The first cannot see them."""
        if layer == 0:
            self._embedding_error = self._error(0, hidden)
        hidden = hidden.clone()
        first_tokens(hidden, self._windows).copy_(self._source.load(f"hidden.{layer}"))
        return hidden

    def own(self, layer: int, hidden: torch.Tensor) -> None:
        self._own.append(self._error(layer + 1, hidden))

    def accumulated(self, layer: int, hidden: torch.Tensor) -> None:
        self._accumulated.append(self._error(layer + 1, hidden))

    def layers(self) -> list[LayerDrift]:
        errors = enumerate(zip(self._own, self._accumulated, strict=True))
        return [LayerDrift(layer=layer, own_error=own, drift=accumulated) for layer, (own, accumulated) in errors]

    def _error(self, layer: int, hidden: torch.Tensor) -> float:
        """Relative L2, token by token and then averaged: a text's first token can outweigh all the others together."""
        wanted = self._source.load(f"hidden.{layer}").to(hidden.device).float()
        sizes = wanted.norm(dim=-1).clamp(min=torch.finfo(torch.float32).tiny)
        return float(((first_tokens(hidden, self._windows).float() - wanted).norm(dim=-1) / sizes).mean())
