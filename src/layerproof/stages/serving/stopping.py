"""Does the server stop where the checkpoint says, and only there?

The model is led to write each token, by a prompt that repeats it. Forcing it would take `logit_bias`, which some
servers lack.
"""

from collections.abc import Iterator

from layerproof.checkpoint import chat
from layerproof.core.findings import Finding, NotChecked, Rule
from layerproof.stages.serving.clients.client import Client
from layerproof.stages.serving.tokenizing import encoded
from layerproof.stages.structure.context.text_files import TextFiles

MOST_TRIED = 8  # of the stop tokens, and of the template's other tokens
REPEATS = 8
NEW_TOKENS = 6
LEAD_IN = " Yes."

SERVER_STOPS_DIFFER = Rule(
    "server-stops-differ",
    blame="engine",
    summary="The server writes on past one of the checkpoint's stop tokens, or stops on another token.",
    why="Answers run on until the limit of tokens, or are cut short. To stop on one more special token is a warning.",
    hint="Start the server without --generation-config or --override-generation-config, from this very folder.",
)


def stopping(client: Client, text: TextFiles, context: int) -> Iterator[Finding | NotChecked]:
    """`context` is a length that the server is known to take."""
    stops = sorted(id for id in text.stop_ids if 0 <= id < text.checkpoint.text_config.get("vocab_size", id + 1))
    if not stops:
        yield NotChecked(what="where the server stops", why="the checkpoint names no stop token")
        return
    prompts = [prompt[NEW_TOKENS - context :] for prompt in _prompts(text, stops[:MOST_TRIED])]
    completions = [each for each in client.complete(prompts, NEW_TOKENS) if each.tokens]
    ended_on = {each.tokens[-1] for each in completions if each.stopped}
    passed = {token for each in completions for token in each.tokens[:-1]}
    if ignored := sorted(passed.intersection(stops)):
        yield SERVER_STOPS_DIFFER.at(f"The server wrote {text.token_named(ignored[0])}, a stop token, and went on.")
    elif others := sorted(ended_on.difference(*text.eos_ids.values())):  # SGLang takes config.json's too
        message = f"The server stops on {text.token_named(others[0])}, which is no stop token of the checkpoint's."
        yield SERVER_STOPS_DIFFER.at(
            message, severity=None if set(others) - {*text.added_tokens.values()} else "warning"
        )
    elif unseen := [id for id in stops if id not in ended_on]:
        what = f"whether the server stops on {' and '.join(map(text.token_named, unseen[:MOST_TRIED]))}"
        yield NotChecked(what=what, why="the model could not be led to write it")


def _prompts(text: TextFiles, stops: list[int]) -> Iterator[list[int]]:
    unfinished = "".join(text.prompts.get(chat.SEVERAL_TURNS, "").partition(chat.REPLY)[:2]) + "."
    lead_in, turn = encoded(text, [LEAD_IN, unfinished], add_special_tokens=False)
    start = text.tokenizer.prefix if text.tokenizer else []
    for token in dict.fromkeys([*stops, *map(text.added_tokens.__getitem__, text.tokens_in_prompts[:MOST_TRIED])]):
        yield [*start, *[*lead_in, token] * REPEATS, *lead_in]
    if text.prompts:  # a chat model may not copy its stop token, but it ends a turn with it
        for token in stops:
            yield [*[*turn, token] * 2, *turn]
