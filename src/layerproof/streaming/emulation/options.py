"""What an engine does to a model's numbers beyond decoding its weights."""

from dataclasses import dataclass
from enum import StrEnum


class Rounding(StrEnum):
    """The formats that activations and the KV cache are rounded to, as ModelOpt's configs spell them."""

    NVFP4 = "NVFP4"
    FP8 = "FP8"
    FP8_E5M2 = "FP8_E5M2"


@dataclass(frozen=True, kw_only=True)
class Emulation:
    """A way of serving. The default is the weights alone, each decoded under its own scales."""

    # Each of these two rounds the inputs of the layers that declare it, with a stored or a dynamic scale as declared.
    fp4_activations: bool = False
    fp8_activations: bool = False
    kv_cache: Rounding | None = None  # under the stored scales, or else 1.0; None leaves it in the model's dtype
    shared_scales: bool = False  # a fused group runs under the largest of its stored global and input scales
    shared_expert_scales: bool = False  # a routed expert's up_proj is decoded under its gate_proj's global scale

    def rounds(self, inputs: Rounding) -> bool:
        """Whether it rounds the inputs of layers that declare this format."""
        return self.fp4_activations if inputs is Rounding.NVFP4 else self.fp8_activations

    def __str__(self) -> str:
        """Reads on from "with"."""
        activations = " and ".join(["NVFP4"] * self.fp4_activations + ["FP8"] * self.fp8_activations)
        parts = (
            activations and f"{activations} activations",
            self.kv_cache and f"an {self.kv_cache} KV cache",
            (self.shared_scales or self.shared_expert_scales) and "one scale for each fused group",
        )
        return ", ".join(part for part in parts if part) or "weights only"


WEIGHTS_ONLY = Emulation()
