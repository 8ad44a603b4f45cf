"""What is asked of a server, and the part of asking that vLLM and SGLang share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import BaseModel, TypeAdapter

from layerproof.core.errors import CannotRunError
from layerproof.stages.serving.connection import Connection, ReplyError, quoted

TopLogprobs = dict[int, float]  # by token id

# Each is given, or the server would take its own from generation_config.json.
PLAIN_SAMPLING = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
MAX_TOTAL_PROBABILITY = 1.05  # log-probabilities that were rounded to bf16 may add up to a little over 1
MINUS_INFINITY = -9999.0  # as OpenAI's API writes it


class NotFiniteError(Exception):
    """The server's log-probabilities hold NaN, or are minus infinity for every token."""


class ModelCard(BaseModel):
    """An entry of /v1/models."""

    id: str
    owned_by: str | None = None
    root: str | None = None  # the folder or hub repo that it was loaded from
    parent: str | None = None  # of a LoRA adapter
    max_model_len: int | None = None


@dataclass(frozen=True)
class Completion:
    tokens: list[int]  # those that were generated
    stopped: bool  # by itself, and not at the limit of tokens
    logprobs: list[TopLogprobs]  # for each token but the prompt's first, if they were asked for


@dataclass(frozen=True)
class ScoredText:
    """The server's likeliest tokens at each position of some sequences, whose ends it wrote itself."""

    sequences: np.ndarray  # [rows, length]
    prompt_length: int
    ids: np.ndarray  # [rows, length - 1, top]; position i predicts token i + 1
    logprobs: np.ndarray  # the same shape

    @property
    def highest_id(self) -> int:
        return int(max(self.ids.max(), self.sequences.max()))


class Client(ABC):
    title: str
    own_kv_caches: tuple[str, ...] = ()  # quantised ones that it chooses by itself, by their --kv-cache-dtype
    longrope_by_max_model_len = False  # whether that chooses LongRoPE's factors, and not the text's length

    def __init__(self, connection: Connection, card: ModelCard) -> None:
        self.connection, self.card = connection, card

    @abstractmethod
    def complete(self, prompts: list[list[int]], new_tokens: int, *, top: int = 0, seed: int = 0) -> list[Completion]:
        """One batch. It is greedy and may stop; with `top`, it samples every one of `new_tokens` and is scored."""

    @abstractmethod
    def version(self) -> str | None: ...

    @abstractmethod
    def kv_cache_dtype(self) -> str | None:
        """As the server itself tells it, if it does."""

    def tokenize(self, **request: Any) -> list[int]:
        """Takes a `prompt` or `messages`."""
        with self.reading("/tokenize"):
            reply = self.connection.json("/tokenize", {"model": self.card.id, **request})
            return TypeAdapter(list[int]).validate_python(reply["tokens"])

    def score(self, prompts: list[list[int]], new_tokens: int, top: int, seed: int) -> ScoredText:
        """The prompts have one length. The rest is sampled, since greedy text soon loops and then shows nothing."""
        completions = self.complete(prompts, new_tokens, top=top, seed=seed)
        length = len(prompts[0]) + new_tokens
        counts = [(len(each.tokens), len(each.logprobs)) for each in completions]
        if counts != [(new_tokens, length - 1)] * len(prompts):
            raise CannotRunError(f"{self.title} did not score all {length:,} tokens of a text; lower serving.tokens")
        positions = [position for completion in completions for position in completion.logprobs]
        if any(np.isnan(logprob) for position in positions for logprob in position.values()):
            raise NotFiniteError
        if (fewest := min(map(len, positions))) < top:
            raise too_few_logprobs(f"it gave {fewest} where {top} were asked for")
        likeliest = [sorted(position.items(), key=lambda entry: -entry[1])[:top] for position in positions]
        ids, logprobs = np.moveaxis(np.reshape(likeliest, (len(prompts), length - 1, top, 2)), -1, 0)
        if logprobs[..., 0].min() <= MINUS_INFINITY:
            raise NotFiniteError
        if np.exp(logprobs.clip(max=1)).sum(-1).max() > MAX_TOTAL_PROBABILITY:
            raise CannotRunError("the server answers logits, not log-probabilities; start it without --logprobs-mode")
        sequences = [prompt + completion.tokens for prompt, completion in zip(prompts, completions, strict=True)]
        if (lowest := min(ids.min(), *map(min, sequences))) < 0:
            raise CannotRunError(f"the server answers with {lowest:.0f}, which is no token id")
        return ScoredText(np.array(sequences), len(prompts[0]), ids.astype(np.int64), logprobs)

    @contextmanager
    def reading(self, path: str) -> Iterator[None]:
        """For code that takes a reply apart."""
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError):
            raise ReplyError(f"{self.connection.url}{path} does not answer as {self.title} does") from None


def too_few_logprobs(words: str) -> CannotRunError:
    cure = "raise its --max-logprobs, or lower serving.top_logprobs"
    return CannotRunError(f"the server limits `logprobs` ({words}); {cure}")


def served_model(connection: Connection, name: str | None) -> ModelCard:
    """The model called `name`, or else the server's only one. Aliases and LoRA adapters are no others."""
    try:
        cards = TypeAdapter(list[ModelCard]).validate_python(connection.json("/v1/models")["data"])
    except (LookupError, TypeError, ValueError):
        raise CannotRunError(f"{connection.url}/v1/models does not list models, as vLLM and SGLang do") from None
    chosen = [card for card in cards if card.id == name] if name else [card for card in cards if not card.parent]
    if len({card.root or card.id for card in chosen}) != 1:
        offered = quoted(", ".join(card.id for card in cards)) or "no model"
        raise CannotRunError(f"the server offers {offered}; set serving.model to the name of the one to check")
    return chosen[0]
