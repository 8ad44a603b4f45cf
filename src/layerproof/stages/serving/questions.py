"""Puts every question to the server in one go, so that it can be stopped before our own passes need the GPU."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from layerproof.checkpoint.description import CONFIG, Checkpoint
from layerproof.checkpoint.loader import LoaderError
from layerproof.core import progress
from layerproof.core.errors import CannotRunError, TransientError
from layerproof.core.findings import Finding, NotChecked, Rule
from layerproof.settings.sections import ServingSettings
from layerproof.stages.serving.clients import client_for
from layerproof.stages.serving.clients.client import Client, ModelCard, NotFiniteError, ScoredText
from layerproof.stages.serving.connection import Connection
from layerproof.stages.serving.prompts import SPARE_POSITIONS, Corpus
from layerproof.stages.serving.stopping import stopping
from layerproof.stages.serving.tokenizing import templating, tokenizing
from layerproof.stages.structure.context.text_files import TextFiles

SERVER_ANSWERS_NAN = Rule(
    "server-answers-nan",
    blame="engine",
    summary="The server's log-probabilities are NaN, or minus infinity for every token.",
    why="It then writes one token over and over, or fails the request.",
    hint="Try the server with --dtype bfloat16, a 16-bit KV cache and another kernel backend. If generation passed, "
    "the files are not at fault.",
)


@dataclass
class Answers:
    engine: type[Client]
    version: str | None
    card: ModelCard
    kv_cache_dtype: str | None
    scores: ScoredText | None = None
    results: list[Finding | NotChecked] = field(default_factory=list)
    unfinished: str | None = None
    other_folder: Path | None = None  # that it says it has loaded, if that is on this machine and not the checkpoint's

    @property
    def server(self) -> str:
        return f"{self.engine.title} {self.version or ''}".strip()

    @property
    def has_finding(self) -> bool:
        return any(isinstance(each, Finding) for each in self.results)


def ask(url: str, checkpoint: Checkpoint, corpus: Corpus, settings: ServingSettings) -> Answers:
    """What was found before a question failed is kept."""
    with Connection(url, settings.timeout_seconds) as connection, progress.track("serving: asking", 4) as advance:
        client = client_for(connection, settings.model)
        card = client.card
        answers = Answers(type(client), client.version(), card, client.kv_cache_dtype())
        answers.other_folder = _other_folder(card.root, checkpoint)
        prompts, new_tokens = corpus.prompts(settings.seed, card.max_model_len)
        text = TextFiles(checkpoint)

        def put(question: Callable[[], Iterable[Finding | NotChecked]]) -> None:
            try:
                answers.results += question()
            except LoaderError as error:  # the scores need no tokenizer
                answers.unfinished = f"the checkpoint's tokenizer or template could not be run: {error}"
            advance(1)

        try:
            if why := _without_tokenizer(text):
                answers.results.append(NotChecked(what="the server's tokenizer, template and stop tokens", why=why))
            else:
                put(partial(tokenizing, client, text))
            ids_agree = not (why or answers.has_finding)
            if answers.has_finding:
                why = "its tokenizer is not the checkpoint's"
                answers.results.append(NotChecked(what="the server's template and stop tokens", why=why))
            elif not answers.results:
                put(partial(templating, client, text))
            answers.scores = client.score(prompts, new_tokens, settings.top_logprobs, settings.seed)
            answers.results += _beyond(len(prompts[0]) + new_tokens, corpus.positions, card.max_model_len)
            advance(1)
            if ids_agree:
                put(partial(stopping, client, text, len(prompts[0])))
        except NotFiniteError:
            message = "Asked to score a text, the server answers NaN, or gives no token any probability."
            answers.results.append(SERVER_ANSWERS_NAN.at(message))
        except CannotRunError as error:
            if isinstance(error, TransientError) and not answers.has_finding:
                raise
            answers.unfinished = str(error)
    return answers


def _other_folder(root: str | None, checkpoint: Checkpoint) -> Path | None:
    with suppress(OSError, ValueError):
        if root and Path(root, CONFIG).is_file() and not checkpoint.folder.samefile(root):
            return Path(root).absolute()
    return None


def _beyond(context: int, positions: int | None, served_length: int | None) -> list[NotChecked]:
    """A pass over a short context says nothing of a long one."""
    longest = {who: length for who, length in (("the model", positions), ("the server", served_length)) if length}
    if max(longest.values(), default=0) <= context + SPARE_POSITIONS:
        return []
    takes = " and ".join(f"{who} takes {length:,}" for who, length in longest.items())
    why = f"{takes}; the shortest of that and serving.tokens is compared"
    return [NotChecked(what=f"the server's answers past {context:,} tokens of context", why=why)]


def _without_tokenizer(text: TextFiles) -> str | None:
    if text.class_choice.has_own_code:
        return "the tokenizer is the checkpoint's own code"
    if text.tokenizer is None:
        return text.loaded if isinstance(text.loaded, str) else "the checkpoint's tokenizer cannot be loaded"
    return None
