"""Does the server turn text and conversations into the tokens that the checkpoint's own files give?"""

import itertools
from collections.abc import Iterator
from datetime import datetime

from layerproof.checkpoint import chat
from layerproof.checkpoint.encoding import chat_prompts, decode_ids, encode_texts
from layerproof.checkpoint.loader import ask_loader
from layerproof.checkpoint.tokenizer import PLAIN_TEXT
from layerproof.checkpoint.tokenizer_probes import HARD_TEXTS, around_tokens
from layerproof.core.findings import Finding, NotChecked, Rule
from layerproof.stages.serving.clients.client import Client
from layerproof.stages.serving.connection import ReplyError, quoted
from layerproof.stages.structure.context.text_files import TextFiles

ADDED_TOKENS_TRIED = 16
TOKENS_SHOWN = 6
# Engines rewrite tools and reasoning before a template sees them, so conversations with those would differ anyway.
CONVERSATIONS = (chat.ONE_QUESTION, chat.WITH_SYSTEM, chat.SEVERAL_TURNS)

SERVER_TOKENIZER_DIFFERS = Rule(
    "server-tokenizer-differs",
    blame="engine",
    summary="The server splits a text into other tokens than the checkpoint's tokenizer does.",
    why="The model is then given sequences that it was not trained on, in every request that sends text.",
    hint="Start the server without --tokenizer or --tokenizer-mode, and check its version of transformers.",
)


def tokenizing(client: Client, text: TextFiles) -> Iterator[Finding | NotChecked]:
    added = list(dict.fromkeys([*text.tokens_in_prompts, *text.added_tokens]))[:ADDED_TOKENS_TRIED]
    probes = [PLAIN_TEXT, *HARD_TEXTS, " ".join(around_tokens(added)) or "a"]
    for probe, ours in zip(probes, encoded(text, probes), strict=True):
        try:
            theirs = client.tokenize(prompt=probe, add_special_tokens=True)
        except ReplyError as error:
            yield NotChecked(what="the server's tokenizer and chat template", why=str(error))
            return
        if theirs != ours:
            yield SERVER_TOKENIZER_DIFFERS.at(f"Of {probe[:40]!a}, {_difference(text, theirs, ours)}.")
            return


SERVER_TEMPLATE_DIFFERS = Rule(
    "server-template-differs",
    blame="engine",
    summary="The server makes another prompt of a conversation than the checkpoint's chat template does.",
    why="Every chat request then reaches the model in a form that it was not tuned on. It is a warning if the "
    "template is the checkpoint's, with thinking switched on or off.",
    hint="Start the server without --chat-template, or put that template into the checkpoint.",
)


def templating(client: Client, text: TextFiles) -> Iterator[Finding | NotChecked]:
    what = "the server's chat template"
    if not (conversations := [name for name in CONVERSATIONS if name in text.prompts]):
        yield NotChecked(what=what, why="the checkpoint has none that works")
        return
    own = chat.DEFAULT if chat.DEFAULT in text.templates else chat.PROCESSOR
    switches = sorted(name for name in text.renderings[own].variables if "think" in name)[: chat.MAX_OPTIONS]
    options = [{}, *({name: value} for name in switches for value in (True, False))]
    for name in conversations:
        messages = chat.CONVERSATIONS[name]["messages"]
        try:
            theirs = client.tokenize(messages=messages)
        except ReplyError as error:
            if "template" in error.words.lower():
                yield SERVER_TEMPLATE_DIFFERS.at(f"The server refuses {name}: {error.words}")
            else:
                yield NotChecked(what=what, why=str(error))
            return
        given = text.tokenizer_files, text.class_choice, text.templates[own].text, messages, options, datetime.now()
        plain, *switched = ask_loader(chat_prompts, *given)
        if theirs in plain:
            continue
        if option := next((each for each, ids in zip(options[1:], switched, strict=True) if theirs in ids), None):
            message = (
                f"The server applies the checkpoint's chat template with {option!a:.80}, which is not its default."
            )
            hint = "If that is not meant, start the server without --default-chat-template-kwargs."
            yield SERVER_TEMPLATE_DIFFERS.at(message, severity="warning", hint=hint)
        else:
            yield SERVER_TEMPLATE_DIFFERS.at(f"Of {name}, {_difference(text, theirs, plain[0])}.")
        return


def encoded(text: TextFiles, probes: list[str], *, add_special_tokens: bool = True) -> list[list[int]]:
    return ask_loader(encode_texts, text.tokenizer_files, text.class_choice, probes, add_special_tokens)


def _difference(text: TextFiles, theirs: list[int], ours: list[int]) -> str:
    at = next(at for at, (one, other) in enumerate(itertools.zip_longest(theirs, ours)) if one != other)
    ends = [ids[at : at + TOKENS_SHOWN] for ids in (theirs, ours)]
    words = ask_loader(decode_ids, text.tokenizer_files, text.class_choice, ends)
    got, wanted = (
        f"{ids} ({quoted(ascii(word), 80)})" if ids else "nothing" for ids, word in zip(ends, words, strict=True)
    )
    return f"the server makes {got} from token {at} on, where the checkpoint makes {wanted}"
