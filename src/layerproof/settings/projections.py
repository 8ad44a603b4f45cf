"""Settings of the projections stage."""

from typing import Annotated, Literal

from pydantic import NonNegativeInt

from layerproof.settings.fields import AnyCase, Section


class ProjectionSettings(Section):
    kernel_experts: Annotated[NonNegativeInt | Literal["all"], AnyCase] = 16
    """How many of a layer's experts go through the linear kernel. Dense projections always do."""
    seed: int = 0
    """Chooses those experts and the kernel's inputs."""
    recipe: Annotated[Literal["auto", "nearest", "gptq", "awq"], AnyCase] = "auto"
    """How the weights were quantised, which sets how far from the source they may be. `auto` reads the checkpoint."""
