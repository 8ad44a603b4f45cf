"""Where a checkpoint is meant to be served."""

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, PositiveInt, model_validator

from layerproof.engines import ENGINES
from layerproof.engines.gpus import GPUS, gpu_of
from layerproof.settings.fields import AnyCase, Section

if TYPE_CHECKING:
    EngineName = str
    GpuName = str
else:  # so that a mistake is refused with the choices, and the Prefect UI's form lists them
    EngineName, GpuName = Literal[*ENGINES], Literal[*GPUS]


def _row_of(card: object) -> object:
    return gpu.name if isinstance(card, str) and (gpu := gpu_of(card)) else card


class Target(Section):
    engine: Annotated[EngineName, AnyCase]
    gpu: Annotated[GpuName, BeforeValidator(_row_of), AnyCase]
    tp: PositiveInt = 1
    """The tensor-parallel size."""
    ep: bool = False
    """Whether routed experts are dealt out whole over those ranks (expert parallelism), and not split."""

    @model_validator(mode="before")
    @classmethod
    def _parse(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if match := re.fullmatch(r"(\w+):([\w -]+)(?::tp(\d+))?(:ep)?", value.strip(), re.IGNORECASE):
            return {"engine": match[1], "gpu": match[2], "tp": match[3] or 1, "ep": bool(match[4])}
        raise ValueError(f"'{value}' is not ENGINE:GPU[:tpN][:ep], such as vllm:h100 or sglang:b200:tp8:ep")

    @property
    def multiplies_fp4(self) -> bool:
        return GPUS[self.gpu].multiplies_fp4

    def __str__(self) -> str:
        return f"{self.engine}:{self.gpu}:tp{self.tp}" + ":ep" * self.ep
