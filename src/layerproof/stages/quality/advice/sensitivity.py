"""Each quantised tensor's share of the KL divergence, from one forward and one backward pass.

A small error d in a product's output costs d'Fd / 2 nats, where F is the Fisher information of the predictions with
respect to that output. Random gradients whose covariance is the logits' Fisher information, sent back through the
model, reach every product as a g with covariance F. So (g . d)^2 / 2 estimates the cost, for all products at once.

It is the source that runs. In the checkpoint, a ruined projection can saturate what follows it, and so look harmless.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from layerproof.core import progress
from layerproof.io.reader import Loaded
from layerproof.streaming.binding import Binding
from layerproof.streaming.hooked_weight import HookedWeight, Multiply
from layerproof.streaming.model import StreamedModel
from layerproof.streaming.prefetch import TensorGroup

_ROWS_AT_ONCE = 128  # of fp32 probabilities over a vocabulary of up to 260,000


@dataclass(frozen=True)
class _Probe:
    """What going back through a weight's product takes. It holds no weight, since autograd keeps it."""

    read: Callable[[Binding], torch.Tensor]
    original: Binding
    quantised: Binding | None  # None for a weight that is not ranked
    costs: dict[Binding, torch.Tensor]  # summed over the tokens, by `quantised`

    def product(self, x: torch.Tensor, weight: HookedWeight, multiply: Multiply) -> torch.Tensor:
        view = weight.same_view
        output: torch.Tensor = _Product.apply(x, weight, multiply, replace(self, read=lambda one: view(self.read(one))))
        return output


def kl_shares(
    source: StreamedModel, windows: torch.Tensor, originals: Mapping[Binding, Binding]
) -> dict[Binding, float]:
    """In nats a token, for each quantised tensor. `originals` gives the one of `source` that it stands for.

    The model's weight hook, which may round the inputs, is applied to the quantised tensors alone.
    The device holds one layer's activations and no weight for longer than its product; the host, each layer's input.
    """
    serve, costs = source.weight_hook, dict[Binding, torch.Tensor]()
    quantised = {
        theirs: ours
        for binding, original in originals.items()
        for ours, theirs in [(binding, original), *zip(binding.experts, original.experts, strict=False)]
    }
    served = set(quantised.values())

    def read(binding: Binding) -> torch.Tensor:
        loaded = source.loader.start(TensorGroup(binding.tensors)).result()
        tensor = binding.make(loaded)
        return serve(tensor, binding, loaded) if serve and binding in served else tensor

    def probe(tensor: torch.Tensor, binding: Binding, _: Loaded) -> torch.Tensor:
        if tensor.ndim < 2 or not torch.is_grad_enabled():
            return tensor
        return HookedWeight.of(tensor, _Probe(read, binding, quantised.get(binding), costs).product)

    source.weight_hook, source.loops = probe, False
    with (
        progress.track("quality: ranking", 2 * len(source.plan.layers)) as advance,
        torch.enable_grad(),
        torch.autograd.set_multithreading_enabled(False),  # the readers and the progress belong to this thread
    ):
        for path in source.plan.layers:
            layer = source.model.get_submodule(path)
            layer.forward = partial(_run_again_going_back, layer.forward, advance)
        logits = source.model(input_ids=windows[:, :-1].to(source.loader.device), use_cache=False).logits
        logits.backward(_fisher_noise(logits.detach()))
    totals = {binding: sum(costs.get(piece, 0.0) for piece in (binding, *binding.experts)) for binding in originals}
    return {binding: float(total) / 2 / windows[:, 1:].numel() for binding, total in totals.items()}


def _run_again_going_back(
    forward: Callable[..., Any], advance: progress.Advance, hidden_states: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Activation checkpointing. Gradients pass from layer to layer by the hidden state alone."""

    def detached(value: Any) -> Any:
        return value.detach() if isinstance(value, torch.Tensor) else value

    def run(hidden: torch.Tensor) -> Any:
        advance(1)
        return forward(hidden.clone(), *others, **named)  # a layer may add to its input in place

    others, named = list(map(detached, args)), {key: detached(value) for key, value in kwargs.items()}
    with torch.autograd.graph.save_on_cpu():
        return checkpoint(run, hidden_states.requires_grad_(), use_reentrant=True, preserve_rng_state=False)


def _fisher_noise(logits: torch.Tensor) -> torch.Tensor:
    """With the covariance diag(p) - pp'. The gradient of a sampled token's loss has it too, but is much noisier."""
    generator = torch.Generator(logits.device).manual_seed(0)
    noise = torch.empty_like(logits).flatten(0, -2)
    for rows, into in zip(logits.flatten(0, -2).split(_ROWS_AT_ONCE), noise.split(_ROWS_AT_ONCE), strict=True):
        p = rows.float().softmax(-1)
        signed = torch.empty_like(p).bernoulli_(0.5, generator=generator).mul_(2).sub_(1).mul_(p.sqrt())
        into.copy_(signed - p * signed.sum(-1, keepdim=True))
    return noise.view_as(logits)


class _Product(torch.autograd.Function):
    """Reads its weight again to go back, and then also the quantised one, to see what error that would have made."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, multiply: Multiply, probe: _Probe) -> torch.Tensor:
        ctx.probe, ctx.multiply = probe, multiply
        ctx.save_for_backward(x)
        return multiply(x, weight).clone()  # the model may change it in place, which autograd forbids of a view

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        probe, x = ctx.probe, ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            exact = ctx.multiply(x, probe.read(probe.original))
        (onward,) = torch.autograd.grad(exact, x, gradient)
        if (quantised := probe.quantised) is not None:
            error = ctx.multiply(x, probe.read(quantised)).float() - exact.float()
            probe.costs[quantised] = probe.costs.get(quantised, 0) + _squared_sum(gradient.float() * error)
        return onward, None, None, None


def _squared_sum(effects: torch.Tensor) -> torch.Tensor:
    """Of [..., tokens, outputs], with only those cross terms that share a token or an output.

    A wrong gain moves all of a token's outputs alike, and a wrong row moves every token's. The other terms are mostly
    noise, which would drown the rest.
    """
    return effects.sum(-1).square().sum() + effects.sum(-2).square().sum() - effects.square().sum()
