"""A quantiser changes only weights. Does the tokenizer still behave as the source's does?"""

from collections.abc import Iterator
from contextlib import suppress

from layerproof.checkpoint.loader import LoaderError, ask_loader
from layerproof.checkpoint.tokenizer import TOKENIZER, TOKENIZER_CONFIG, TokenizerDescription
from layerproof.checkpoint.tokenizer_comparison import compare_tokenizers
from layerproof.core.findings import NotChecked, Rule, Severity
from layerproof.models.drafts import declares_draft
from layerproof.stages.structure.context import Findings, StructureContext
from layerproof.stages.structure.context.text_files import TextFiles

TOKENIZER_DIFFERS = Rule(
    "tokenizer-differs",
    summary="The tokenizer encodes or decodes otherwise than the source's does.",
    why="The embedding's rows are the source's, so the model reads and writes other text than it should. It is a "
    "warning if the difference does not show in what transformers makes of a prompt.",
    hint="Copy the tokenizer's files from the source model.",
    repair="with --source",
)

COMPARISON_SECONDS = 120.0  # of CPU time; trying every piece takes about 1 s for each 10,000
# Any other name, such as image_token, is there because a processor asks for it.
USUAL_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "cls_token", "mask_token")
WHAT = "the tokenizer against the source's"


def differences(context: StructureContext) -> Findings:
    ours, theirs = context.text, context.source_text
    if theirs is None or not (ours.vocabulary_files or theirs.vocabulary_files):
        return
    if not ours.vocabulary_files:
        if not declares_draft(context.checkpoint.config):
            yield TOKENIZER_DIFFERS.at(f"{theirs.main_file} is absent, and the source has one.", [theirs.main_file])
        return
    if not ours.tokenizer or not theirs.tokenizer:
        side, loaded = ("source", theirs.loaded) if ours.tokenizer else ("checkpoint", ours.loaded)
        why = loaded if isinstance(loaded, str) else "the tokenizer does not load"
        yield NotChecked(what=WHAT, why=f"in the {side}, {why}")
        yield from _changed_vocabulary(ours, theirs)
        return
    difference = None
    if (ours.tokenizer_files, ours.class_choice) != (theirs.tokenizer_files, theirs.class_choice):
        stops = [token for token, id in theirs.added_tokens.items() if id in theirs.stop_ids]
        in_use = sorted({*theirs.tokens_in_prompts, *theirs.named_tokens.values(), *stops})
        sides = (ours.tokenizer_files, ours.class_choice, theirs.tokenizer_files, theirs.class_choice)
        try:
            difference = ask_loader(compare_tokenizers, *sides, in_use, timeout=COMPARISON_SECONDS)
        except LoaderError as error:
            yield NotChecked(what=WHAT, why=str(error))
    settings = list(_changed_settings(context, ours.tokenizer, theirs.tokenizer, theirs))
    is_grave = any(severity == "error" for _, severity in settings)
    if difference and (difference.changes_answers or not is_grave):
        severity: Severity = "error" if difference.changes_answers else "warning"
        message = f"{ours.main_file} {difference.detail}"
        yield TOKENIZER_DIFFERS.at(message, _changed_files(ours, theirs), count=difference.count, severity=severity)
    elif settings:
        message = f"In {TOKENIZER_CONFIG}, {'; '.join(change for change, _ in settings)}."
        severity = "error" if is_grave else "warning"
        yield TOKENIZER_DIFFERS.at(message, [TOKENIZER_CONFIG], count=len(settings), severity=severity)


def _changed_vocabulary(ours: TextFiles, theirs: TextFiles) -> Findings:
    """Only the checkpoint's own code can read such a file, and saving copies it byte for byte."""
    file = ours.main_file
    if ours.class_choice.has_own_code and file != TOKENIZER and file in theirs.vocabulary_files:
        with suppress(LoaderError):  # the comparison is already listed as not checked
            if ours.tokenizer_files.contents[file] != theirs.tokenizer_files.contents[file]:
                yield TOKENIZER_DIFFERS.at(f"{file} is not the source's.", [file], severity="warning")


def _changed_files(ours: TextFiles, theirs: TextFiles) -> list[str]:
    one, other = ours.tokenizer_files.contents, theirs.tokenizer_files.contents
    changed = [name for name in one if one[name] != other.get(name)]
    return sorted(changed, key=lambda name: name != ours.main_file) or [ours.main_file]


def _changed_settings(
    context: StructureContext, ours: TokenizerDescription, theirs: TokenizerDescription, source: TextFiles
) -> Iterator[tuple[str, Severity]]:
    """What encoding does not show. Calibration sets the pad token, and another eos_token is another stop token."""
    for name, token in theirs.named.items():
        now = ours.named.get(name)
        if now != token and name != "pad_token" and not (now and name == "eos_token"):
            change = f"{name} is {ascii(now) if now else 'absent'} where the source's is {token!a}"
            yield change, "warning" if name in USUAL_TOKENS else "error"
    config, their_config = context.text.tokenizer_config, source.tokenizer_config
    # transformers 5 ignores these, or does so for some tokenizers, and drops them on saving. Older loaders obey them.
    for key, implied in (
        ("add_bos_token", bool(theirs.prefix)),
        ("add_eos_token", bool(theirs.suffix)),
        ("clean_up_tokenization_spaces", False),
    ):
        value, wanted = config.get(key), their_config.get(key, implied)
        if isinstance(value, bool) and value not in (wanted, implied):
            yield f"{key} is {value} where the source's is {wanted}", "warning"
    positions = context.architecture.size("max_position_embeddings", "n_positions")
    length, their_length = (each.get("model_max_length") for each in (config, their_config))
    limits = [limit for limit in (positions, their_length) if isinstance(limit, int | float) and limit > 0]
    if isinstance(length, int | float) and length < min(limits, default=0):
        yield f"model_max_length is {length:,} where the source takes {min(limits):,}", "warning"
