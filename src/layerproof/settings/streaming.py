"""Settings of the generation and quality stages."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from layerproof.settings.fields import AnyCase, Section


class GenerationSettings(Section):
    prompts: list[str] = Field(default=["The capital of France is", "def fibonacci(n):"], min_length=1)
    """Run as one batch."""
    max_new_tokens: PositiveInt = 12
    compression: Annotated[Literal["4bit", "8bit"] | None, AnyCase] = None
    """AirLLM's own lossy compression of a BF16 model."""


class QualitySettings(Section):
    pass
