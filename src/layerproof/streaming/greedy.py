"""Greedy generation, traced so that two runs can be compared."""

import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import GenerationConfig

from layerproof.core import progress
from layerproof.streaming.skeleton import HFModel, hidden_state

# Not cuDNN's, which builds a plan for every new length and so for every token.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Trace(NamedTuple):
    """One module's output at one step, reduced to two sums that any changed element moves."""

    step: int
    module: str
    sums: torch.Tensor  # fp64 [2]


@dataclass(frozen=True)
class Generation:
    """The output of `generate`, with enough detail to say where two runs first differ."""

    tokens: torch.Tensor  # [prompts, steps]
    logits: torch.Tensor  # fp32 [prompts, steps, vocabulary], on the host
    traces: list[Trace]  # in the order in which the modules ran
    seconds: float


def generate(
    model: HFModel, device: torch.device, prompts: list[list[int]], steps: int, traced: list[str], label: str
) -> Generation:
    """All prompts in one batch, for exactly `steps` tokens, whatever the checkpoint's generation config says."""
    width = max(map(len, prompts))
    ids = torch.tensor([prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
    model.generation_config = GenerationConfig(max_new_tokens=steps, do_sample=False, use_cache=True)
    # Streamed weights need no gradient. For one that does, torch may choose another product, which rounds otherwise.
    model.requires_grad_(False)
    logits: list[torch.Tensor] = []
    traces: list[Trace] = []

    def keep_logits(module: Any, args: Any, output: Any) -> None:
        logits.append(output.logits[:, -1].float().cpu())

    def trace(name: str, module: Any, args: Any, output: Any) -> None:
        hidden = hidden_state(output)
        sums = [hidden.sum(dtype=torch.float64), torch.linalg.vector_norm(hidden, dtype=torch.float64)]
        traces.append(Trace(len(logits), name, torch.stack(sums)))
        advance(1)

    with ExitStack() as stack, torch.no_grad(), sdpa_kernel(ATTENTION):
        advance = stack.enter_context(progress.track(label, steps * len(traced)))
        stack.enter_context(model.register_forward_hook(keep_logits))
        for name in traced:
            stack.enter_context(model.get_submodule(name).register_forward_hook(partial(trace, name)))
        started = time.perf_counter()
        tokens = model.generate(input_ids=ids, attention_mask=mask)[:, width:].cpu()
        seconds = time.perf_counter() - started
    sums = torch.stack([trace.sums for trace in traces]).cpu()
    traces = [trace._replace(sums=on_host) for trace, on_host in zip(traces, sums, strict=True)]
    return Generation(tokens, torch.stack(logits, dim=1), traces, seconds)
