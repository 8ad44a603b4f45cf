"""Is there a tokenizer, does it load, and does it feed the model what the model expects?"""

import re

from layerproof.checkpoint.chat import ONE_QUESTION
from layerproof.checkpoint.description import CONFIG, GENERATION_CONFIG
from layerproof.checkpoint.opening import unreadable
from layerproof.checkpoint.tokenizer import PLAIN_TEXT, TOKENIZER, TOKENIZER_CONFIG, LoadFailure
from layerproof.core.findings import NotChecked, Rule, Severity
from layerproof.io.files import read_json
from layerproof.models.drafts import declares_draft
from layerproof.models.names import role_of
from layerproof.stages.structure.context import VISION, Findings, StructureContext
from layerproof.stages.structure.context.text_files import TextFiles, token_ids
from layerproof.stages.structure.files import damage_findings
from layerproof.stages.structure.text import source_tokenizer

MISSING_TOKENIZER = Rule(
    "missing-tokenizer",
    severity="warning",
    summary="The checkpoint has no tokenizer.",
    why="An engine does not start unless it is given one from elsewhere. A draft model uses its target's.",
    hint="Copy the tokenizer's files and the chat template from the source model.",
    repair="with --source",
)
TOKENIZER_DOES_NOT_LOAD = Rule(
    "tokenizer-does-not-load",
    summary="transformers cannot load the tokenizer, or encode a sentence with it.",
    why="Engines load it through transformers, and do not start.",
    hint="Copy the tokenizer's files from the source model. If a newer transformers wrote them, upgrade it.",
    repair="with --source",
)


def tokenizer_loads(context: StructureContext) -> Findings:
    text = context.text
    yield from damage_findings(text.damage)
    if not text.vocabulary_files:
        is_in_source = context.source_text and context.source_text.vocabulary_files  # then tokenizer-differs says so
        if _embedding_rows(context) and not declares_draft(context.checkpoint.config) and not is_in_source:
            message = f"There is no {TOKENIZER}, nor any other file with a vocabulary."
            yield MISSING_TOKENIZER.at(message, [TOKENIZER])
    elif isinstance(text.loaded, LoadFailure):
        yield from _load_failure(text, text.loaded)
    elif isinstance(text.loaded, str):
        yield NotChecked(what="the tokenizer", why=text.loaded)
    elif text.class_choice.has_own_code:
        why = f"it is the checkpoint's own code, which this stage never runs; {TOKENIZER} was checked in its place"
        yield NotChecked(what="the tokenizer's class", why=why)


def _load_failure(text: TextFiles, failure: LoadFailure) -> Findings:
    files = text.checkpoint.files
    try:
        if text.main_file == TOKENIZER:
            read_json(files, TOKENIZER)
    except (ValueError, OSError) as error:
        yield from damage_findings([unreadable(files, TOKENIZER, error)])
        return
    if text.class_choice.has_own_code:
        yield NotChecked(what="the tokenizer", why="it needs the checkpoint's own code, which this stage never runs")
    else:
        culprits = [text.main_file, *({TOKENIZER_CONFIG} & files.sizes.keys())]
        yield TOKENIZER_DOES_NOT_LOAD.at(f"transformers cannot use the tokenizer: {failure.reason}.", culprits)


def behaviour(context: StructureContext) -> Findings:
    yield from source_tokenizer.differences(context)
    yield from _round_trip(context.text)
    yield from _misreadings(context.text)
    yield from _bos_and_eos(context.text)


TOKENIZER_GARBLES = Rule(
    "tokenizer-garbles",
    severity="warning",
    summary="A plain sentence does not come back when it is encoded and decoded, or prompts are split as no model "
    "expects: at random, with BOS twice, or inside the chat template's markers.",
    why="The steps do not suit the vocabulary, as when a byte-level tokenizer is saved through a SentencePiece class. "
    "Prompts lose their spaces, or answers are full of stray letters.",
    hint="Copy the tokenizer's files from the source model, and check tokenizer_class.",
    repair="with --source",
)


def _round_trip(text: TextFiles) -> Findings:
    tokenizer = text.tokenizer
    if tokenizer and text.continues_text and tokenizer.round_trip.strip().lower() != PLAIN_TEXT.lower():
        message = f"With {text.main_file}, {PLAIN_TEXT!a} comes back as {tokenizer.round_trip[:100]!a}."
        yield TOKENIZER_GARBLES.at(message, [text.main_file])


# Some templates write markers that never were tokens, but none has a token for only one of a pair.
OPENING_MARKER = re.compile(r"<[\w|]*start[\w|]*>")


def _misreadings(text: TextFiles) -> Findings:
    tokenizer, file = text.tokenizer, text.main_file
    if not tokenizer or not text.continues_text or text.class_choice.has_own_code:
        return
    if tokenizer.dropout:
        yield TOKENIZER_GARBLES.at(f"{file} skips merges at random: its dropout is {tokenizer.dropout:.2g}.", [file])
    elif len(tokenizer.prefix) > len(set(tokenizer.prefix)):
        repeated = max(tokenizer.prefix, key=tokenizer.prefix.count)
        yield TOKENIZER_GARBLES.at(f"{file} puts {text.token_named(repeated)} more than once before a text.", [file])
    markers = [token for token in text.template_tokens if token in tokenizer.special]
    if markers and text.tokenizer_config.get("split_special_tokens") is True:
        message = f"{TOKENIZER_CONFIG} sets split_special_tokens, so the chat template's {markers[0]!a} is spelled out."
        yield TOKENIZER_GARBLES.at(message, [TOKENIZER_CONFIG])
    for opening in OPENING_MARKER.findall(text.prompts.get(ONE_QUESTION, "")):
        if opening not in tokenizer.added and (closing := opening.replace("start", "end")) in tokenizer.added:
            message = f"{file} has a token for the chat template's {closing!a}, but none for its {opening!a}."
            yield TOKENIZER_GARBLES.at(message, [file])
            return


BOS_LOST = Rule(
    "bos-lost",
    severity="warning",
    summary="Prompts do not start with the BOS token, though the checkpoint shows that they should.",
    why="A model that was trained with it answers worse without. transformers 5 ignores add_bos_token where there is a "
    "tokenizer.json, and follows that file's post_processor.",
    hint="Copy the tokenizer's files from the source model, or give tokenizer.json a post_processor that adds BOS.",
    repair="with --source",
)
EOS_APPENDED = Rule(
    "eos-appended",
    severity="warning",
    summary="The tokenizer ends every prompt with a stop token.",
    why="Training leaves this behind. The model takes the prompt as finished, and starts on something else.",
    hint="Set add_eos_token to false, and take the token out of tokenizer.json's post_processor.",
    repair="with --source",
)

# Every model with one of these (Gemma's and Llama 3's) was trained with it. Many others name a BOS and never use it.
ALWAYS_USED_BOS = ("<bos>", "<|begin_of_text|>")
WRITES_BOS = re.compile(r"\{\{-?\s*bos_token\s*-?\}\}")


def _bos_and_eos(text: TextFiles) -> Findings:
    tokenizer, config, file = text.tokenizer, text.tokenizer_config, text.main_file
    if not tokenizer or not text.continues_text or text.class_choice.has_own_code:
        return
    bos = tokenizer.named.get("bos_token")
    if bos and not tokenizer.prefix:
        if config.get("add_bos_token") is True:
            message = f"{TOKENIZER_CONFIG} sets add_bos_token, but {file} does not put {bos!a} before a text."
            yield BOS_LOST.at(message, [file, TOKENIZER_CONFIG])
        elif bos in ALWAYS_USED_BOS and bos not in text.template_tokens:
            yield BOS_LOST.at(f"Neither {file} nor a chat template puts {bos!a} before a text.", [file])
    elif not bos and text.prompts and any(WRITES_BOS.search(str(each.text)) for each in text.templates.values()):
        message = f"The chat template writes bos_token, which {TOKENIZER_CONFIG} does not name."
        yield BOS_LOST.at(message, [TOKENIZER_CONFIG], hint="Restore bos_token from the source model.")
    if stops := [id for id in tokenizer.suffix if id in text.stop_ids]:
        yield EOS_APPENDED.at(f"{file} puts {text.token_named(stops[0])} after every text.", [file])
    elif config.get("add_eos_token") is True:
        message = f"{TOKENIZER_CONFIG} sets add_eos_token, which transformers 4 obeys and transformers 5 ignores."
        yield EOS_APPENDED.at(message, [TOKENIZER_CONFIG])


TOKENIZER_TRUNCATES = Rule(
    "tokenizer-truncates",
    summary="tokenizer.json still has the truncation that calibration set.",
    why="Whatever uses the file as it is cuts prompts to the calibration length, without a word. Engines turn that off "
    "for text, but a multimodal model's processor does not. So it is a warning for a text-only model, and if that "
    "length is no less than the model's context.",
    hint='Set "truncation" to null in tokenizer.json, or copy the file from the source model.',
    repair="",
)
TOKENIZER_PADS = Rule(
    "tokenizer-pads",
    severity="warning",
    summary="tokenizer.json still has the padding that calibration set.",
    why="Whatever uses the file as it is feeds the model pad tokens as if they were part of the prompt.",
    hint='Set "padding" to null in tokenizer.json, or copy the file from the source model.',
    repair="",
)

OTHER_MODALITY = re.compile(rf"({VISION.pattern}|audio|speech)\w*config$")


def calibration_settings(context: StructureContext) -> Findings:
    if not (tokenizer := context.text.tokenizer):
        return
    if tokenizer.truncation:
        length = tokenizer.truncation["max_length"]
        positions = context.architecture.size("max_position_embeddings", "n_positions")
        message = f"{TOKENIZER} cuts every text to {length:,} tokens"
        message += f"; the model takes {positions:,}." if positions else "."
        severity: Severity = "error" if _is_multimodal(context) and not length >= positions > 0 else "warning"
        yield TOKENIZER_TRUNCATES.at(message, [TOKENIZER], severity=severity)
    if tokenizer.padding:
        length = tokenizer.padding["length"]
        target = f"{length:,} tokens" if length else "the longest of its batch"
        yield TOKENIZER_PADS.at(f"{TOKENIZER} pads every text to {target}.", [TOKENIZER])


def _is_multimodal(context: StructureContext) -> bool:
    checkpoint = context.checkpoint
    return (
        any(OTHER_MODALITY.search(key) and value for key, value in checkpoint.config.items())
        or any(name.endswith("processor_config.json") for name in checkpoint.files.sizes)
        or any(VISION.search(stack) for stack in context.layers)
    )


TOKEN_PAST_EMBEDDING = Rule(
    "token-past-embedding",
    summary="A token that is in use has no row in the embedding.",
    why="A prompt with it is refused, or crashes the GPU's lookup. It is a warning where ordinary prompts do not hold "
    "the token, as with a pad token. A special token that nothing uses may lie there: Gemma's image token does.",
    hint="Copy the tokenizer's files from the source model, or resize the embedding before quantising.",
    repair="with --source",
)
IN_PROMPTS = "is written by the chat template"


def tokens_fit(context: StructureContext) -> Findings:
    text, rows = context.text, _embedding_rows(context)
    if not (tokenizer := text.tokenizer) or not rows:
        return
    added, file, generation = tokenizer.added, text.main_file, text.generation_config or {}
    uses: list[tuple[object, str, str, Severity]] = [
        (tokenizer.last_piece[1], "is an ordinary piece", file, "error"),
        ([*tokenizer.prefix, *tokenizer.suffix], "is added to every text", file, "error"),
        ([added[token] for token in text.template_tokens], IN_PROMPTS, file, "error"),
        (tokenizer.id_of("pad_token"), "is the pad token", TOKENIZER_CONFIG, "warning"),
        (tokenizer.id_of("eos_token"), "is the EOS token", TOKENIZER_CONFIG, "warning"),
        (generation.get("eos_token_id"), "is an eos_token_id", GENERATION_CONFIG, "warning"),
        (generation.get("pad_token_id"), "is the pad token", GENERATION_CONFIG, "warning"),
        (context.checkpoint.text_config.get("pad_token_id"), "is the pad_token_id", CONFIG, "warning"),
        ([added[token] for token in added.keys() - tokenizer.special], "is an added word", file, "warning"),
    ]
    for ids, use, culprit, severity in uses:
        if past := sorted(id for id in token_ids(ids) if id >= rows):
            message = f"In {culprit}, {text.token_named(past[0])} {use}, and the embedding has {rows:,} rows."
            subjects = (token for token in text.template_tokens if added[token] >= rows) if use == IN_PROMPTS else ()
            yield TOKEN_PAST_EMBEDDING.at(message, [culprit], count=len(past), severity=severity, subjects=subjects)
            return


def _embedding_rows(context: StructureContext) -> int:
    """The more of what the config and the tensor say: the check of shapes reports it if they disagree."""
    outside = (
        weight for name, module in context.checkpoint.modules.items() for weight in module[:1] if "embed" in name
    )
    rows = [weight.shape[0] for weight in outside if role_of(weight.name).part == "embed_tokens" and weight.shape]
    return max([context.architecture.size("vocab_size"), *rows])


CHECKS = [tokenizer_loads, behaviour, calibration_settings, tokens_fit]
