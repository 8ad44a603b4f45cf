"""Teacher-forced passes over a text. Several take turns at each layer, so that one load of it serves them all."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from greenlet import GreenletExit, getcurrent, greenlet
from torch.nn.attention import sdpa_kernel
from transformers.modeling_outputs import BaseModelOutputWithPast

from layerproof.core import progress
from layerproof.streaming.greedy import ATTENTION
from layerproof.streaming.model import StreamedModel
from layerproof.streaming.shared_loads import SharedLoads
from layerproof.streaming.skeleton import hidden_state

LOGITS_AT_ONCE = 2**24  # 64 MB in fp32, of which comparing two models takes a few


@dataclass(frozen=True)
class Pass:
    streamed: StreamedModel
    windows: torch.Tensor  # token ids, [windows, length]. Each but the last of a window predicts the next.
    # Entered whenever it is this pass's turn: an `Emulator`'s `applying`, say.
    context: Callable[[], AbstractContextManager[object]] = nullcontext
    # Given each layer's number with its input, which it may replace, and with its output.
    before: Callable[[int, torch.Tensor], torch.Tensor] = lambda _, hidden: hidden
    after: Callable[[int, torch.Tensor], None] = lambda *_: None


@dataclass(frozen=True)
class Predictions:
    """What a pass gives the head. Logits are tens of times larger, so they are made a few rows at a time."""

    streamed: StreamedModel  # which must still be open
    hidden: torch.Tensor  # [tokens, width], on the host
    context: Callable[[], AbstractContextManager[object]] = nullcontext

    def chunks(self) -> Iterator[slice]:
        rows = max(1, LOGITS_AT_ONCE // self.streamed.plan.vocabulary)
        return (slice(start, min(start + rows, len(self.hidden))) for start in range(0, len(self.hidden), rows))

    def logits(self, rows: slice) -> torch.Tensor:
        """[rows, vocabulary], on the device. The model's own code runs, since families scale, cap or mask them."""
        device, self.streamed.loops = self.streamed.loader.device, False
        output = _DecoderOutput(last_hidden_state=self.hidden[None, rows].to(device))
        without_layers = patch.object(_decoder(self.streamed), "forward", lambda *_, **__: output)
        with torch.no_grad(), self.context(), without_layers:
            any_token = torch.zeros(1, 1, dtype=torch.long, device=device)
            logits: torch.Tensor = self.streamed(input_ids=any_token, use_cache=False).logits
        return logits[0]


def teacher_forced(
    passes: Sequence[Pass], label: str, *, together: bool = True, shared_bytes: int = 0
) -> list[Predictions]:
    """Together, each pass keeps its hidden state on the device. Otherwise each reads the weights for itself.

    `shared_bytes` is the room for what one pass loads during a layer and the next may want: its routed experts.
    """
    if not together:
        return [teacher_forced([each], label)[0] for each in passes]
    runners = [_Runner(each) for each in passes]
    loads = SharedLoads(passes[0].streamed.plan, shared_bytes if passes[1:] else 0)
    with ExitStack() as stack, closing(loads), torch.no_grad(), sdpa_kernel(ATTENTION):
        advance = stack.enter_context(progress.track(label, sum(len(each.streamed.plan.layers) for each in passes)))
        for streamed in dict.fromkeys(each.streamed for each in passes):
            stack.enter_context(_taking_turns(streamed, loads))
        try:
            while running := [runner for runner in runners if not runner.dead]:
                for runner in running:
                    with runner.job.context():
                        runner.switch()
                    advance(not runner.dead)
                loads.next_layer()
        finally:
            for runner in runners:
                runner.throw()  # if another has failed, this one lets go of its tensors
    return [Predictions(runner.job.streamed, runner.hidden, runner.job.context) for runner in runners]


class _Runner(greenlet):
    """The model's own forward, paused after each layer. So whatever a family hands from layer to layer is kept."""

    hidden: torch.Tensor

    def __init__(self, job: Pass) -> None:
        super().__init__(self._forward)
        self.job = job

    def _forward(self) -> None:
        self.job.streamed(input_ids=self.job.windows[:, :-1].to(self.job.streamed.loader.device), use_cache=False)


@contextmanager
def _taking_turns(streamed: StreamedModel, loads: SharedLoads) -> Iterator[None]:
    streamed.loops = False
    with ExitStack() as stack:
        stack.enter_context(patch.object(streamed.loader, "start", partial(loads.start, streamed.loader.start)))
        for number, path in enumerate(streamed.plan.layers):
            layer = streamed.model.get_submodule(path)
            stack.enter_context(layer.register_forward_pre_hook(partial(_enter, number), with_kwargs=True))
            # Ahead of the hook that drops the layer's weights.
            stack.enter_context(layer.register_forward_hook(partial(_leave, number), prepend=True))
        stack.enter_context(_decoder(streamed).register_forward_hook(_stop_before_the_head))
        yield


def _current() -> Any:
    return getcurrent()


def _enter(number: int, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    before = _current().job.before
    if args:
        return (before(number, args[0]), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": before(number, kwargs["hidden_states"])}


def _leave(number: int, layer: Any, args: Any, output: Any) -> None:
    _current().job.after(number, hidden_state(output))
    _current().parent.switch()


def _stop_before_the_head(decoder: Any, args: Any, output: Any) -> None:
    _current().hidden = output[0].flatten(0, 1).cpu()
    raise GreenletExit


def _decoder(streamed: StreamedModel) -> Any:
    """The module that holds the list of layers."""
    return streamed.model.get_submodule(streamed.plan.layers[0].rsplit(".", 2)[0])


class _DecoderOutput(BaseModelOutputWithPast):
    def __getattr__(self, name: str) -> None:
        """Whatever else a family's decoder returns, such as router logits, is not there."""
