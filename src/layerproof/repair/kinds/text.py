"""The tokenizer, the chat template, the stop tokens, and the other small files that the source has too."""

from collections.abc import Iterable
from typing import Any

from layerproof.checkpoint.description import CONFIG, GENERATION_CONFIG
from layerproof.checkpoint.selection import template_files, tokenizer_files
from layerproof.checkpoint.tokenizer import TOKENIZER, TOKENIZER_CONFIG
from layerproof.io.files import read_json
from layerproof.repair.context import RepairContext
from layerproof.repair.copy.content import Content
from layerproof.repair.copy.edits import CannotMendError, Edits
from layerproof.repair.copy.originals import content_of_file
from layerproof.repair.protocol import Mend, Steps, mends
from layerproof.stages.structure.configs.processor import PREPROCESSOR, PROCESSOR, VIDEO_PREPROCESSOR

CALIBRATION_KEYS = {"tokenizer-truncates": "truncation", "tokenizer-pads": "padding"}
PROCESSOR_FILES = (PROCESSOR, PREPROCESSOR, VIDEO_PREPROCESSOR)
DAMAGE = ("unreadable-file", "lfs-pointer")
THE_SAME = "The source has the same fault."


@mends("tokenizer-truncates", "tokenizer-pads")
def calibration_settings(context: RepairContext, names: list[str]) -> Steps:
    table = context.draft.json(TOKENIZER)
    if keys := [key for rule, key in CALIBRATION_KEYS.items() if context.named_by(rule) and table.get(key)]:
        edits = Edits(files={TOKENIZER: context.draft.as_json(TOKENIZER, table | dict.fromkeys(keys))})
        yield Mend(f"Turned off calibration's {' and '.join(keys)}.", [TOKENIZER], edits)


@mends(
    "tokenizer-differs",
    "missing-tokenizer",
    "tokenizer-does-not-load",
    "tokenizer-garbles",
    "bos-lost",
    "eos-appended",
    "token-past-embedding",
    *DAMAGE,
    needs_measurements=True,
)
def tokenizer(context: RepairContext, names: list[str]) -> Steps:
    """Its files go together, and tokenizer_config.json may hold the chat template."""
    if tokenizer_files(names):
        source = context.trusted_source()
        if not (text := context.structure.source_text) or not text.vocabulary_files:
            raise CannotMendError("The source has no tokenizer.")
        files = {name for each in (context.checkpoint, source) for name in _tokenizer_files(each.files.sizes)}
        edits = _as_in_the_source(context, files)
        ours = _table(context, TOKENIZER_CONFIG).get("chat_template")
        if ours and not text.templates:  # the only template that there is
            table = {**text.tokenizer_config, "chat_template": ours}
            edits.files[TOKENIZER_CONFIG] = context.draft.as_json(TOKENIZER_CONFIG, table)
        yield _restored("Restored the source's tokenizer.", edits)


def _tokenizer_files(names: Iterable[str]) -> list[str]:
    """Asked one by one, so that those which tokenizer.json repeats are among them."""
    return [name for name in names if tokenizer_files([name])]


@mends("chat-template-differs", "chat-template-fails", needs_measurements=True)
def chat_template(context: RepairContext, names: list[str]) -> Steps:
    source, text = context.trusted_source(), context.structure.source_text
    if not (text and text.templates):
        raise CannotMendError("The source has no chat template.")
    edits = _as_in_the_source(context, {*template_files(context.draft.sizes), *template_files(source.files.sizes)})
    table, theirs = _table(context, TOKENIZER_CONFIG), text.tokenizer_config.get("chat_template")
    if table.get("chat_template") != theirs:
        edits.files[TOKENIZER_CONFIG] = context.draft.as_json(
            TOKENIZER_CONFIG, _with_key(table, "chat_template", theirs)
        )
    if not edits.files:  # the tokens that it names differ
        edits = _as_in_the_source(context, _tokenizer_files([*context.draft.sizes, *source.files.sizes]))
    yield _restored("Restored the source's chat template.", edits)


@mends("stop-tokens-differ", "never-stops", "stop-tokens-disagree", needs_measurements=True)
def stop_tokens(context: RepairContext, names: list[str]) -> Steps:
    source, draft = context.trusted_source(), context.draft
    ours, theirs = context.structure.text, context.structure.source_text
    assert theirs is not None
    edits = Edits()
    if ours.generation_config is None:
        edits = _as_in_the_source(context, [GENERATION_CONFIG])
    elif (wanted := theirs.eos_ids[theirs.generation_file]) and ours.eos_ids[GENERATION_CONFIG] != wanted:
        given = (theirs.generation_config or {}).get("eos_token_id", sorted(wanted))
        edits.files[GENERATION_CONFIG] = draft.as_json(
            GENERATION_CONFIG, ours.generation_config | {"eos_token_id": given}
        )
    if ours.eos_ids[CONFIG] != theirs.eos_ids[CONFIG] and "eos_token_id" in source.config and CONFIG in draft.sizes:
        edits.files[CONFIG] = draft.as_json(
            CONFIG, draft.json(CONFIG) | {"eos_token_id": source.config["eos_token_id"]}
        )
    if ours.eos_ids[TOKENIZER_CONFIG] != theirs.eos_ids[TOKENIZER_CONFIG] and theirs.vocabulary_files:
        edits.add(_as_in_the_source(context, _tokenizer_files([*draft.sizes, *source.files.sizes])))
    yield _restored("Restored the source's stop tokens.", edits)


@mends("impossible-config", "config-refused", "token-past-embedding", *DAMAGE, needs_measurements=True)
def generation_config(context: RepairContext, names: list[str]) -> Steps:
    if GENERATION_CONFIG in names:
        if GENERATION_CONFIG not in context.trusted_source().files.sizes:
            raise CannotMendError(f"The source has no {GENERATION_CONFIG}.")
        yield _restored(f"Restored the source's {GENERATION_CONFIG}.", _as_in_the_source(context, [GENERATION_CONFIG]))


@mends("missing-processor", "config-differs", *DAMAGE, needs_measurements=True)
def processor(context: RepairContext, names: list[str]) -> Steps:
    """A difference that is only a warning may be meant."""
    at_fault = {*context.named_by("missing-processor", *DAMAGE), *context.named_by("config-differs", errors_only=True)}
    if not at_fault.isdisjoint(PROCESSOR_FILES):
        if context.trusted_source().files.sizes.keys().isdisjoint(PROCESSOR_FILES):
            raise CannotMendError(THE_SAME)
        yield _restored("Restored the source's processor.", _as_in_the_source(context, PROCESSOR_FILES))


@mends("missing-code", needs_measurements=True)
def code(context: RepairContext, names: list[str]) -> Steps:
    """The files are copied, and never run."""
    theirs = context.trusted_source().files.sizes
    yield _restored("Copied the source's code.", _as_in_the_source(context, filter(theirs.__contains__, names)))


def _with_key(table: dict[str, Any], key: str, value: object) -> dict[str, Any]:
    """Without the key, if the value is None."""
    return {name: each for name, each in (table | {key: value}).items() if name != key or value is not None}


def _table(context: RepairContext, name: str) -> dict[str, Any]:
    try:
        return read_json(context.draft, name) if name in context.draft.sizes else {}
    except ValueError:
        return {}


def _as_in_the_source(context: RepairContext, names: Iterable[str]) -> Edits:
    """Each of these files as the source has it, or lacks it."""
    theirs, edits = context.trusted_source().files, Edits()
    for name in sorted(names):
        ours = context.draft.contents.get(name)
        wanted: Content | None = content_of_file(theirs, name) if name in theirs.sizes else None
        if not (ours.equals(wanted) if ours and wanted else ours is wanted):
            edits.files[name] = wanted
    return edits


def _restored(what: str, edits: Edits) -> Mend:
    if not edits.files:
        raise CannotMendError(THE_SAME)
    return Mend(what, list(edits.files), edits, "from the source")
