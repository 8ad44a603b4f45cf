"""Does generation stop where a turn ends, and where the source's does?"""

import re
from collections.abc import Iterator

from layerproof.checkpoint import chat
from layerproof.checkpoint.description import CONFIG, GENERATION_CONFIG
from layerproof.checkpoint.tokenizer import SPECIAL_TOKENS_MAP, TOKENIZER_CONFIG
from layerproof.core.findings import Finding, NotChecked, Rule, Severity
from layerproof.stages.structure.context import Findings, StructureContext
from layerproof.stages.structure.context.text_files import TextFiles

STOP_FILES = (GENERATION_CONFIG, TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP, CONFIG)
MARKER = re.compile(r"<\|\w+\|>|<\w*(end|eo[st])\w*>")  # what is surely meant as one token


def stop_tokens(context: StructureContext) -> Findings:
    """One finding: the first error, or else the first warning."""
    text, source = context.text, context.source_text
    if not text.vocabulary_files or text.is_damaged(*STOP_FILES):
        return
    if text.continues_text and not text.tokenizer and not text.eos_ids[TOKENIZER_CONFIG]:
        yield NotChecked(what="the stop tokens", why="the tokenizer was not loaded")
        return
    vocabulary = context.architecture.size("vocab_size")
    if source and (damaged := next(filter(source.is_damaged, STOP_FILES), None)):
        yield NotChecked(what="the stop tokens against the source's", why=f"the source's {damaged} cannot be read")
        source = None
    found = list(_differences(text, source, vocabulary)) if source else []
    found += _faults(context) if text.continues_text else ()
    yield from sorted(found, key=lambda finding: finding.severity != "error")[:1]


def turn_ends(text: TextFiles) -> list[str]:
    """The tokens with which the model may end its turn, by its template. One stop token among them is enough."""
    last = _tokens_after_reply(text, chat.FINISHED)
    between = _tokens_after_reply(text, chat.SEVERAL_TURNS)
    # GLM ends a turn by opening the user's. Phi-3 adds an EOS after the last turn, which the model never writes.
    return [*last[:1], *(token for token in last[1:] if token in between)] or between


def _tokens_after_reply(text: TextFiles, conversation: str) -> list[str]:
    _, reply, rest = text.prompts.get(conversation, "").partition(chat.REPLY)
    rest = rest.partition(chat.FOLLOW_UP)[0] if reply else ""
    tokens = {token for token in text.added_tokens if token.strip() and token in rest}
    tokens |= {match[0] for match in MARKER.finditer(rest)}
    return sorted(tokens, key=lambda token: (rest.index(token), -len(token)))


NEVER_STOPS = Rule(
    "never-stops",
    severity="warning",
    summary="No file names a stop token, or the chat template ends a turn with a token on which nothing stops.",
    why="The model runs on past its answer until it reaches the limit of tokens. It is no error because base models "
    "often ship their chat model's template.",
    hint="Add the token's id to eos_token_id in generation_config.json.",
    repair="with --source",
)
STOP_TOKENS_DISAGREE = Rule(
    "stop-tokens-disagree",
    severity="warning",
    summary="The configs and the tokenizer name stop tokens that do not go together.",
    why="Engines stop on the tokenizer's eos_token and on generation_config.json's; transformers only on the latter. "
    "So one of them runs on, or ends an answer at an ordinary word.",
    hint="List every stop token, and no other, under eos_token_id in generation_config.json.",
    repair="with --source",
)


def _faults(context: StructureContext) -> Iterator[Finding]:
    text = context.text
    file, ends = text.generation_file, turn_ends(text)
    listed, own = text.eos_ids[file], text.eos_ids[TOKENIZER_CONFIG]
    end_ids = {text.added_tokens[token] for token in ends if token in text.added_tokens}
    if not text.stop_ids:
        yield NEVER_STOPS.at(f"Neither {file} has an eos_token_id nor {TOKENIZER_CONFIG} an eos_token.", [file])
    elif ends and not end_ids & text.stop_ids:
        message = f"The chat template ends a turn with {ends[0]!a}, "
        if ends[0] in text.added_tokens:
            message += f"and the eos_token_id of {file} and the tokenizer give only {_listed(text, text.stop_ids)}."
            yield NEVER_STOPS.at(message, [file])
        else:
            hint = "Copy the tokenizer's files and the chat template from the source model."
            yield NEVER_STOPS.at(message + "which is not a token of the tokenizer.", [text.main_file], hint=hint)
    elif (wanted := end_ids & text.stop_ids or own) and not wanted & listed:
        message = (
            f"The tokenizer's eos_token is {_listed(text, wanted)}, "
            f"but the eos_token_id of {file} is {_listed(text, listed)}."
        )
        if file != CONFIG or max(listed, default=0) < context.architecture.size("vocab_size"):  # else impossible-config
            yield STOP_TOKENS_DISAGREE.at(message, [file, TOKENIZER_CONFIG])
    elif text.tokenizer:
        if ends and not own <= listed | end_ids and own == {text.tokenizer.id_of("bos_token")}:
            message = (
                f"The tokenizer's eos_token is its bos_token, {_listed(text, own)}, "
                f"though the chat template ends a turn with {ends[0]!a}."
            )
            hint = f"Set eos_token in {TOKENIZER_CONFIG} to the token that ends a turn."
            yield STOP_TOKENS_DISAGREE.at(message, [TOKENIZER_CONFIG], hint=hint)
        for name in (GENERATION_CONFIG, CONFIG):
            if words := _ordinary(text, text.eos_ids[name]):
                message = f"The eos_token_id of {name} has {_listed(text, words)}, which is ordinary text."
                yield STOP_TOKENS_DISAGREE.at(message, [name])


def _ordinary(text: TextFiles, ids: set[int]) -> set[int]:
    last = text.tokenizer.last_piece[1] if text.tokenizer else -1
    return {id for id in ids if 0 <= id <= last} - set(text.added_tokens.values())


def _listed(text: TextFiles, ids: set[int]) -> str:
    return " and ".join(map(text.token_named, sorted(ids)[:5])) or "absent"


STOP_TOKENS_DIFFER = Rule(
    "stop-tokens-differ",
    summary="Generation stops on other tokens than the source's does.",
    why="The model runs on past its answer, or is cut short. It is a warning if a turn still ends where it did.",
    hint="Copy generation_config.json and the tokenizer's files from the source model.",
    repair="with --source",
)


def _differences(text: TextFiles, source: TextFiles, vocabulary: int) -> Iterator[Finding]:
    if not source.stop_ids or (source.vocabulary_files and bool(text.tokenizer) != bool(source.tokenizer)):
        return
    if any(text.added_tokens.get(token, id) != id for token, id in source.added_tokens.items()):
        return  # the ids mean other tokens, which tokenizer-differs reports
    file, listed, their_listed = text.generation_file, *(each.eos_ids[each.generation_file] for each in (text, source))
    our_ends, their_ends = ({each.added_tokens.get(token) for token in turn_ends(each)} for each in (text, source))
    files = [GENERATION_CONFIG if listed != their_listed else TOKENIZER_CONFIG]
    severity: Severity
    if lost := source.stop_ids - text.stop_ids:
        needed = their_ends & source.stop_ids or source.stop_ids
        severity = "warning" if needed & text.stop_ids else "error"
        message = f"The source stops on {_listed(source, lost)}, and no eos_token_id or eos_token here does."
        yield STOP_TOKENS_DIFFER.at(message, files, severity=severity)
    # To stop where a turn ends is to mend the source.
    mended = our_ends if not their_ends & source.stop_ids else set()
    if new := text.stop_ids - source.stop_ids - source.eos_ids[CONFIG] - mended:
        message = f"eos_token_id or eos_token adds {_listed(text, new)} to the source's stop tokens."
        if source.tokenizer or _ordinary(text, new):  # else the source's own eos_token is not known
            yield STOP_TOKENS_DIFFER.at(message, files, severity="error" if _ordinary(text, new) else "warning")
    if lost := their_listed - listed:
        message = f"The eos_token_id of {file} lacks the source's {_listed(source, lost)}, so transformers runs on."
        yield STOP_TOKENS_DIFFER.at(message, [file], severity="warning")
    new = text.eos_ids[CONFIG] - source.eos_ids[CONFIG] - source.stop_ids - text.stop_ids
    if source.eos_ids[CONFIG] and any(id < vocabulary for id in new):  # else impossible-config
        message = f"The eos_token_id of {CONFIG} has {_listed(text, new)}, unlike the source's, and SGLang stops there."
        yield STOP_TOKENS_DIFFER.at(message, [CONFIG], severity="warning")


CHECKS = [stop_tokens]
