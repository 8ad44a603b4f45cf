"""Measures on as long a context as was asked for, or as the model, the text and the memory allow."""

from dataclasses import dataclass

import torch

from layerproof.core.errors import CannotRunError
from layerproof.core.findings import NotChecked
from layerproof.settings.sections import QualitySettings
from layerproof.stages.quality.passes import Measured, Models, NoRoomError
from layerproof.stages.quality.text import CPU_CONTEXT, GPU_CONTEXT, MIN_TOKENS, SHORT_CONTEXT, cut_windows, read_text
from layerproof.streaming.emulation import Emulation
from layerproof.streaming.memory import free_host_bytes

BYTES_PER_SCORE = 16  # eager attention holds about four fp32 copies of its scores
SAMPLE_TOKENS, SAMPLE_CONTEXT = 768, 64


@dataclass(frozen=True)
class LongestContext:
    windows: torch.Tensor
    start: list[int]  # what the tokenizer puts before each
    measured: Measured
    lacked_memory: bool
    not_checked: list[NotChecked]

    @property
    def context(self) -> int:
        return self.windows.shape[1] - 1


def measure_longest(models: Models, text: str, ways: list[Emulation]) -> LongestContext:
    """Halves the context until it fits."""
    settings, (ids, start) = models.settings.quality, _encode(models, text)
    by_default = GPU_CONTEXT if models.device.type == "cuda" else CPU_CONTEXT
    own = [plan.positions for plan in (models.plan, models.source_plan) if plan and plan.positions]
    context = wanted = min([settings.context or by_default, *own])
    lacked_memory = False
    while True:
        windows = torch.tensor(cut_windows(ids, start, settings.tokens, context))
        context = windows.shape[1] - 1
        try:
            _require_host_memory(models, windows)
            measured = models.measure(windows, ways)
            break
        except NoRoomError:
            if context <= SHORT_CONTEXT:
                raise
            context, lacked_memory = max(context // 2, SHORT_CONTEXT), True
    not_checked = []
    if lacked_memory or (context < wanted and settings.context):
        cause = "quality.tokens allows no more" if context == settings.tokens else "the text is no longer"
        why = f"there is no room for more on {models.device} (see --max-vram-gb)" if lacked_memory else cause
        not_checked.append(NotChecked(what=f"quality past {context:,} tokens of context", why=why))
    return LongestContext(windows, start, measured, lacked_memory, not_checked)


def sample_windows(models: Models, longest: LongestContext) -> torch.Tensor:
    """A few short windows of the built-in text, which any trained model can predict whatever `quality.text` is."""
    ids, start = _encode(models, read_text(QualitySettings(tokens=SAMPLE_TOKENS)))
    return torch.tensor(cut_windows(ids[:SAMPLE_TOKENS], start, None, min(longest.context, SAMPLE_CONTEXT)))


def _encode(models: Models, text: str) -> tuple[list[int], list[int]]:
    ids = models.tokens.encode(text)
    if len(ids) < MIN_TOKENS:
        raise CannotRunError(f"the text is {len(ids)} tokens long, and quality needs at least {MIN_TOKENS}")
    return ids, models.tokens.start()


def _require_host_memory(models: Models, windows: torch.Tensor) -> None:
    """A GPU says when it is full. A host kills the process."""
    config = models.plan.text_config
    if models.device.type == "cpu" and config._attn_implementation == "eager" and windows.shape[1] > CPU_CONTEXT + 1:
        scores = getattr(config, "num_attention_heads", 0) * windows.numel() * windows.shape[1]
        if scores * BYTES_PER_SCORE > free_host_bytes():
            raise NoRoomError("the host has too little free memory for this context")
