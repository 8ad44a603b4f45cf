"""What the dry-load script answers."""

from typing import Literal

from pydantic import BaseModel


class LoadError(BaseModel):
    type: str
    text: str
    causes: list[str] = []  # the types that it was raised from
    file: str = ""  # the innermost of vLLM's own in the traceback
    raised_in: Literal["vllm", "torch", "library", "script"] = "vllm"
    on_purpose: bool = False  # by a `raise`, an `assert` or a validator


class Parameter(BaseModel):
    name: str
    shape: tuple[int, ...] = ()
    share: float | None  # of its bytes, that were written; None on a rank that was given one expert for all
    sources: list[str]  # the checkpoint's tensors that were written to it
    weight_only: bool = False  # it belongs to routed experts whose inputs vLLM leaves in 16 bits


class RankLoad(BaseModel):
    rank: int
    parameters: list[Parameter]
    otherwise_used: list[str] = []  # tensors that went into a buffer, or were read by value
    cut: dict[str, float] = {}  # tensors that were not read to their end, and how far
    casts: dict[str, tuple[str, str]] = {}  # each tensor's dtype, and its parameter's


class DryLoad(BaseModel):
    step: Literal["setup", "config", "build", "load", "done"]
    version: str = ""
    model: str = ""
    quantization: str | None = None  # the method that vLLM chose
    generates: bool = True
    ranks: list[RankLoad] = []  # in order, once all have loaded
    error: LoadError | None = None
    rank: int = 0  # that was being played at the error
    tensor: str | None = None  # that was being loaded at the error
