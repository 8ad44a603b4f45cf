"""Our own passes over the text that the server scored. Of their logits, only those of its top few are kept."""

from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from layerproof.checkpoint.description import Checkpoint
from layerproof.core.errors import CannotRunError
from layerproof.formats.weight import Format
from layerproof.settings import Settings
from layerproof.stages.serving.clients.client import ScoredText
from layerproof.streaming.emulation import WEIGHTS_ONLY, Emulation, Emulator, Quantisation, Quantiser, Rounding
from layerproof.streaming.long_attention import bounded_attention
from layerproof.streaming.memory import run_within_cap
from layerproof.streaming.model import StreamedModel
from layerproof.streaming.plan import runnable_plan
from layerproof.streaming.skeleton import Rope
from layerproof.streaming.teacher_forcing import Pass, Predictions, teacher_forced

# For each token, the probabilities of the server's likeliest and then of all the rest: [tokens, top + 1].
Distributions = np.ndarray

# The server's rest is 1 less a sum of fp32 figures, and so is known no better than this.
LEAST_PROBABILITY = 1e-6
_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)


@dataclass(frozen=True)
class Setup:
    """What a server may be running, and how."""

    checkpoint: Checkpoint
    trust_remote_code: bool = False
    emulation: Emulation = WEIGHTS_ONLY
    rope: Rope = field(default_factory=dict)
    rounds_all: bool = False  # NVFP4 weights that have no input scale get one of 1.0

    @property
    def unrounded(self) -> "Setup":
        exact = replace(self.emulation, fp4_activations=False, fp8_activations=False, kv_cache=None)
        return replace(self, emulation=exact, rounds_all=False)


class _Kept(NamedTuple):
    distributions: Distributions
    likeliest_of_rest: np.ndarray  # the largest probability among the tokens that the server does not list: [tokens]


class Passes:
    """Makes each pass once. Each reads all of the weights."""

    def __init__(self, device: torch.device, scores: ScoredText, settings: Settings) -> None:
        self.scores, self._device, self._settings = scores, device, settings
        top = np.exp(scores.logprobs).reshape(-1, scores.logprobs.shape[-1])
        self.server = _smoothed(np.concatenate([top, (1 - top.sum(1, keepdims=True)).clip(min=0)], axis=1))
        self.made: list[tuple[Setup, torch.dtype, _Kept]] = []
        self.emulates_the_cache = False  # whether a pass has rounded one

    def in_fp32(self, setup: Setup) -> Distributions:
        return self._once(setup, torch.float32).distributions

    def in_bf16(self, setup: Setup) -> Distributions:
        """Stands for a healthy server: a second right implementation, which rounds as engines do."""
        return self._once(setup, torch.bfloat16).distributions

    def likeliest_of_rest(self, setup: Setup) -> np.ndarray:
        return self._once(setup, torch.float32).likeliest_of_rest

    def _once(self, setup: Setup, dtype: torch.dtype) -> _Kept:
        for its_setup, its_dtype, kept in self.made:
            if (its_setup, its_dtype) == (setup, dtype):
                return kept
        done = run_within_cap(self._device, self._settings.max_vram_gb, partial(self._run, setup, dtype))
        if done is None:
            cure = (
                "raise --max-vram-gb" if self._settings.max_vram_gb else "give --device one that the server leaves free"
            )
            raise CannotRunError(f"our own pass ran out of memory on {self._device}; lower serving.tokens, or {cure}")
        if np.isnan(done.result.distributions).any():
            raise CannotRunError(
                "our own pass gives NaN, so the server cannot be held against it; see the other stages"
            )
        self.made.append((setup, dtype, done.result))
        return done.result

    def _run(self, setup: Setup, dtype: torch.dtype, read_ahead: int) -> _Kept:
        plan = runnable_plan("checkpoint", setup.checkpoint, setup.trust_remote_code, dtype, setup.rope)
        if self.scores.highest_id >= plan.vocabulary:
            raise CannotRunError(f"{setup.checkpoint.id} has only {plan.vocabulary:,} token ids")
        is_slow = self._device.type == "cpu" and dtype == torch.bfloat16
        with (
            StreamedModel(plan, self._device, read_ahead=read_ahead) as streamed,
            _Fp32Products() if is_slow else nullcontext(),
        ):
            emulator = Emulator(
                streamed, _with_unit_scales(setup) if setup.rounds_all else quantisation_of(setup.checkpoint)
            )
            job = Pass(streamed, torch.from_numpy(self.scores.sequences), partial(emulator.applying, setup.emulation))
            with bounded_attention(streamed.model):
                (predictions,) = teacher_forced([job], f"serving: pass {len(self.made) + 1}")
            self.emulates_the_cache |= bool(emulator.cached_layers)
            return self._kept(predictions, plan.vocabulary)

    def _kept(self, predictions: Predictions, vocabulary: int) -> _Kept:
        ids, kept = torch.from_numpy(self.scores.ids).flatten(0, 1).to(self._device), []
        for rows in predictions.chunks():
            every = predictions.logits(rows).float().softmax(-1)
            every = F.pad(every, (0, max(0, vocabulary - every.shape[1])))  # a head may lack the last few ids
            top = every.gather(1, ids[rows])
            rest = every.scatter_(1, ids[rows], 0)
            kept.append(torch.column_stack([top, rest.sum(1), rest.amax(1)]).cpu())
        columns = torch.cat(kept).double().numpy()
        return _Kept(_smoothed(columns[:, :-1]), columns[:, -1])


def _smoothed(probabilities: np.ndarray) -> Distributions:
    return (probabilities + LEAST_PROBABILITY) / (probabilities + LEAST_PROBABILITY).sum(1, keepdims=True)


@lru_cache(maxsize=3)  # ours, the source and the server's
def quantisation_of(checkpoint: Checkpoint) -> Quantisation:
    return Quantisation(checkpoint)


def _with_unit_scales(setup: Setup) -> Quantisation:
    """SGLang serves a weights-only ModelOpt export so on Blackwell."""
    quantisation = Quantisation(setup.checkpoint)
    weights = (weight for weight in setup.checkpoint.weights.values() if weight.format is Format.NVFP4)
    names = (matrix.name for weight in weights for matrix in weight.unstacked())
    quantisation.inputs = {name: Quantiser(name, Rounding.NVFP4, 1.0) for name in names} | quantisation.inputs
    return quantisation


class _Fp32Products(TorchDispatchMode):
    """Sums a bf16 product in fp32 and rounds it once, as a GPU does. Most CPUs do that many times faster."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _PRODUCTS and args[0].dtype == torch.bfloat16:
            return function(*(operand.float() for operand in args), **kwargs or {}).bfloat16()
        return function(*args, **kwargs or {})
