"""Runs the source and the checkpoint over the text, within the cap on GPU memory. Each is read once."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch

from layerproof.checkpoint.description import Checkpoint
from layerproof.checkpoint.selection import has_tokenizer
from layerproof.core.errors import CannotRunError
from layerproof.core.units import GB
from layerproof.settings import Settings
from layerproof.stages.quality.drift import Drift, first_tokens, first_windows
from layerproof.stages.quality.fingerprints import fingerprint_of
from layerproof.stages.quality.ranges import Ranges, RangeStats
from layerproof.stages.quality.source_pass import SourcePass, kept_pass
from layerproof.stages.quality.text import SHORT_CONTEXT
from layerproof.store.cache import cache_key
from layerproof.store.digests import with_all_digests
from layerproof.streaming.divergence import Scores, score
from layerproof.streaming.emulation import WEIGHTS_ONLY, Emulation, Emulator, Observer, Quantisation
from layerproof.streaming.memory import Result, free_host_bytes, run_within_cap
from layerproof.streaming.model import StreamedModel
from layerproof.streaming.plan import LoadPlan, make_plan, runnable_plan
from layerproof.streaming.teacher_forcing import Pass, Predictions, teacher_forced
from layerproof.streaming.tokens import Tokens

SHARED_SHARE = 0.25  # of the memory that may be used: for one layer's experts, while the passes take turns at it
LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")

ModelChange = Callable[[StreamedModel], AbstractContextManager[object]]


class NoRoomError(CannotRunError):
    """The passes do not fit in the device's memory."""


@dataclass(frozen=True)
class Measured:
    """The checkpoint's passes."""

    scores: dict[Emulation, Scores]
    source: SourcePass | None
    drift: Drift | None
    inputs: list[RangeStats]
    cache: list[RangeStats]
    emulated_cache: bool  # in every layer that has one
    not_run: tuple[str, ...]  # weights that the text never reached


class Models:
    """The checkpoint and its source, if there is one. Raises CannotRunError if they cannot be run or compared.

    `windows` are token ids, [windows, length].
    """

    def __init__(
        self, device: torch.device, shards: Checkpoint, source: Checkpoint | None, cache: Path, settings: Settings
    ) -> None:
        self.device, self.shards, self.settings, self._cache = device, shards, settings, cache
        # Most CPUs multiply bf16 matrices many times slower than fp32 ones.
        dtype = None if device.type == "cuda" else torch.float32
        self.plan = runnable_plan("checkpoint", shards, settings.trust_remote_code, dtype)
        self.dtype: torch.dtype = self.plan.model.config.dtype
        self.source_plan = runnable_plan("source", source, settings.trust_remote_code, self.dtype) if source else None
        if self.source_plan and (ours := _dimensions(self.plan)) != (theirs := _dimensions(self.source_plan)):
            raise CannotRunError(f"the checkpoint has {ours}, but --source has {theirs}")
        self.source = source and with_all_digests(source)
        self.quantisation = Quantisation(shards)
        self.peak_bytes = 0
        self._unused_plans = {shards: self.plan, self.source: self.source_plan}
        self._streams: dict[tuple[Checkpoint, int], StreamedModel] = {}

    @cached_property
    def tokens(self) -> Tokens:
        tokenised = next((each for each in (self.shards, self.source) if each and has_tokenizer(each)), None)
        if tokenised is None:
            raise CannotRunError("neither the checkpoint nor the source has a tokenizer")
        return Tokens(tokenised, self.plan.vocabulary, self.settings.trust_remote_code)

    def measure(self, windows: torch.Tensor, ways: Sequence[Emulation]) -> Measured:
        """The weights alone and each of `ways`, with the layers' errors and what the stored scales are given."""
        source = self._source_pass(windows)
        return self.within_cap("checkpoint", partial(self._measure, windows, ways, source))

    def scores(
        self, windows: torch.Tensor, ways: Sequence[Emulation], checkpoint: Checkpoint | None = None
    ) -> list[Scores]:
        """Only the predictions. `checkpoint` is a variant of the one under test, such as with another config."""
        source = self._source_pass(windows)
        quantisation = Quantisation(checkpoint) if checkpoint else self.quantisation

        def run(read_ahead: int) -> list[Scores]:
            with self.stream(checkpoint or self.shards, read_ahead) as streamed:
                emulator = Emulator(streamed, quantisation)
                passes = [Pass(streamed, windows, partial(emulator.applying, way)) for way in ways]
                return self._score(self._run(passes, "quality: control", read_ahead), windows, source, read_ahead)

        return self.within_cap("checkpoint", run)

    def scores_under(self, windows: torch.Tensor, changes: Sequence[ModelChange]) -> list[Scores]:
        """Of a pass under each change to the checkpoint's model, and not compared with the source."""

        def run(read_ahead: int) -> list[Scores]:
            with self.stream(self.shards, read_ahead) as streamed:
                passes = [Pass(streamed, windows, partial(change, streamed)) for change in changes]
                return self._score(self._run(passes, "quality: control", read_ahead), windows, None, read_ahead)

        return self.within_cap("checkpoint", run)

    def scores_of(self, windows: torch.Tensor, make_pass: Callable[[int], Pass], label: str) -> Scores:
        """Of a pass with a model of its own, which `make_pass` builds given the bytes to read ahead."""
        source = self._source_pass(windows)

        def run(read_ahead: int) -> Scores:
            job = make_pass(read_ahead)
            with job.streamed:
                return self._score(self._run([job], label, read_ahead), windows, source, read_ahead)[0]

        return self.within_cap("checkpoint", run)

    def new_plan(self, checkpoint: Checkpoint) -> LoadPlan:
        return runnable_plan("checkpoint", checkpoint, self.settings.trust_remote_code, self.dtype)

    def stream(self, checkpoint: Checkpoint, read_ahead: int) -> StreamedModel:
        """A plan takes seconds to make for a large model, so a model is made once and opened again."""
        if (checkpoint, read_ahead) not in self._streams:
            plan = self._unused_plans.pop(checkpoint, None) or self.new_plan(checkpoint)
            self._streams[checkpoint, read_ahead] = StreamedModel(
                plan, self.device, read_ahead=read_ahead, grouped=True
            )
        return self._streams[checkpoint, read_ahead]

    def within_cap(self, side: str, run: Callable[[int], Result]) -> Result:
        cap = self.settings.max_vram_gb
        if done := run_within_cap(self.device, cap, run):
            self.peak_bytes = max(self.peak_bytes, done.peak_bytes)
            return done.result
        if cap is None:
            raise NoRoomError(f"{self.device} has too little free memory for this text; lower quality.tokens")
        raise NoRoomError(
            f"the {side} ran out of memory on {self.device} under --max-vram-gb {cap:g}, even one weight at a time; "
            "raise --max-vram-gb or lower quality.tokens"
        )

    def _measure(
        self, windows: torch.Tensor, ways: Sequence[Emulation], source: SourcePass | None, read_ahead: int
    ) -> Measured:
        inputs, cache, ways = Ranges(), Ranges(), list(dict.fromkeys([WEIGHTS_ONLY, *ways]))
        drift = Drift(source, windows) if source else None
        with self.stream(self.shards, read_ahead) as streamed:
            emulator = Emulator(streamed, self.quantisation)
            # Ranges are measured on unrounded values, so that one bad scale does not implicate the next.
            plain = Pass(
                streamed,
                windows,
                partial(emulator.applying, WEIGHTS_ONLY, Observer(inputs.add, cache.add, inputs.add_each)),
            )
            passes = [plain, *(Pass(streamed, windows, partial(emulator.applying, way)) for way in ways[1:])]
            if drift:
                passes[0] = replace(plain, after=drift.accumulated)
                passes.append(Pass(streamed, first_windows(windows), before=drift.from_source, after=drift.own))
            predictions = self._run(passes, "quality: checkpoint", read_ahead)[: len(ways)]
            scores = self._score(predictions, windows, source, read_ahead)
        ranges = inputs.stats(), cache.stats()
        by_way = dict(zip(ways, scores, strict=True))
        return Measured(by_way, source, drift, *ranges, emulator.emulated_whole_cache, streamed.weights_not_run())

    def _score(
        self, predictions: list[Predictions], windows: torch.Tensor, source: SourcePass | None, read_ahead: int
    ) -> list[Scores]:
        truth = windows[:, 1:].flatten()
        if self.source is None or source is None:
            return score(None, predictions, truth)
        with self.stream(self.source, read_ahead) as streamed:
            return score(Predictions(streamed, source.load("final")), predictions, truth)

    def _source_pass(self, windows: torch.Tensor) -> SourcePass | None:
        if (source := self.source) is None:
            return None
        kind = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "cpu"
        key = partial(cache_key, fingerprint_of(source), windows.tolist(), kind, str(self.dtype))

        def run(read_ahead: int) -> SourcePass:
            return kept_pass(
                self._cache, source, key(read_ahead > 0), partial(self._record, source, windows, read_ahead)
            )

        return self.within_cap("source", run)

    def _record(self, source: Checkpoint, windows: torch.Tensor, read_ahead: int, into: SourcePass) -> None:
        def save(layer: int, hidden: torch.Tensor) -> None:
            into.save(f"hidden.{layer + 1}", first_tokens(hidden, windows))

        def save_first(layer: int, hidden: torch.Tensor) -> torch.Tensor:
            if layer == 0:
                save(-1, hidden)
            return hidden

        # The noise floor takes a second model, for which there is no room where even prefetching has none.
        short = windows[:1, : SHORT_CONTEXT + 1]
        other_dtype = torch.bfloat16 if self.dtype == torch.float32 else torch.float32
        with self.stream(source, read_ahead) as streamed, ExitStack() as stack:
            passes = [Pass(streamed, windows, before=save_first, after=save)]
            if read_ahead:
                if has_length_dependent_rope(streamed.plan):  # the long pass's first tokens are then no match
                    passes.append(Pass(streamed, short))
                plan = make_plan(source, self.settings.trust_remote_code, other_dtype)
                other = stack.enter_context(StreamedModel(plan, self.device, read_ahead=read_ahead, grouped=True))
                passes.append(Pass(other, short))
            predictions = self._run(passes, "quality: source", read_ahead)
            into.save("final", predictions[0].hidden)
            if read_ahead:
                [floor] = score(predictions[-2], predictions[-1:], short[0, 1:])
                into.save("floor", torch.from_numpy(floor.kl))

    def _run(self, passes: list[Pass], label: str, read_ahead: int) -> list[Predictions]:
        free = torch.cuda.mem_get_info(self.device)[0] if self.device.type == "cuda" else free_host_bytes()
        room = min(free, (self.settings.max_vram_gb or free) * GB)
        return teacher_forced(passes, label, together=read_ahead > 0, shared_bytes=int(SHARED_SHARE * room))


def has_length_dependent_rope(plan: LoadPlan) -> bool:
    """Whether a token's rotation depends on how long the whole context is."""
    rope = str(getattr(plan.text_config, "rope_parameters", ""))
    return any(kind in rope for kind in LENGTH_DEPENDENT_ROPE)


def _dimensions(plan: LoadPlan) -> str:
    return f"{len(plan.layers)} layers of width {plan.model.get_input_embeddings().embedding_dim}"
