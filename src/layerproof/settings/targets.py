"""Where a checkpoint is meant to be served."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PositiveInt, model_validator

from layerproof.settings.fields import AnyCase, Section

Engine = Literal["vllm", "sglang"]
Gpu = Literal["a100", "h100", "b200"]

BLACKWELL: Gpu = "b200"  # multiplies in FP4. On the others Marlin decodes the weights, and inputs stay as they are.
# Engines choose kernels by a card's architecture, so these have the rules of the card that they are like.
LIKE: dict[str, Gpu] = {
    "a800": "a100",
    **dict.fromkeys(("h200", "gh200", "h800", "h20"), "h100"),
    **dict.fromkeys(("gb200", "b300", "gb300"), "b200"),
}


class Target(Section):
    engine: Annotated[Engine, AnyCase]
    gpu: Annotated[Gpu, BeforeValidator(lambda card: LIKE.get(str(card), card)), AnyCase]
    tp: PositiveInt = 1
    """The tensor-parallel size."""

    @model_validator(mode="before")
    @classmethod
    def _parse(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if match := re.fullmatch(r"(\w+):(\w+)(?::tp(\d+))?", value.strip(), re.IGNORECASE):
            return {"engine": match[1], "gpu": match[2], "tp": match[3] or 1}
        raise ValueError(f"'{value}' is not ENGINE:GPU[:tpN], such as vllm:h100 or sglang:b200:tp8")

    def __str__(self) -> str:
        return f"{self.engine}:{self.gpu}:tp{self.tp}"
