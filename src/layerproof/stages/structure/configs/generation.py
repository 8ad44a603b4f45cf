"""Does transformers load generation_config.json, and are the sampling defaults that engines take from it valid?"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from layerproof.checkpoint.config_classes import generation_config_refusal
from layerproof.checkpoint.description import GENERATION_CONFIG, Checkpoint
from layerproof.checkpoint.loader import LoaderError, ask_loader, small_files
from layerproof.core.findings import NotChecked
from layerproof.io.files import read_json
from layerproof.models.config_keys import mean_the_same
from layerproof.stages.structure.configs.differences import ConfigDifference, differences_in
from layerproof.stages.structure.configs.values import CONFIG_REFUSED, IMPOSSIBLE_CONFIG
from layerproof.stages.structure.context import Findings, StructureContext


class SamplingSetting(NamedTuple):
    default: float | None  # which transformers 4 leaves out when it saves the file
    is_valid: Callable[[float], bool]


# A request that does not set one of these gets the file's value.
SAMPLING = {
    "temperature": SamplingSetting(1, lambda value: 0 <= value < math.inf),
    "top_p": SamplingSetting(1, lambda value: 0 < value <= 1),
    "top_k": SamplingSetting(50, lambda value: -1 <= value < math.inf),
    "min_p": SamplingSetting(None, lambda value: 0 <= value <= 1),
    "repetition_penalty": SamplingSetting(1, lambda value: 0 < value < math.inf),
    "max_new_tokens": SamplingSetting(None, lambda value: value > 0),
}
# These are only compared with the source's. Engines ignore most of them, and transformers' generate() obeys all.
OTHER_DEFAULTS = {"num_beams": 1, "typical_p": 1, "max_length": 20} | dict.fromkeys(
    """presence_penalty frequency_penalty no_repeat_ngram_size min_length min_new_tokens stop_strings bad_words_ids
    suppress_tokens begin_suppress_tokens forced_bos_token_id forced_eos_token_id""".split()  # noqa: SIM905
)


def generation_config(context: StructureContext) -> Findings:
    ours = _given(context.checkpoint)
    if ours is None:
        return
    invalid = [
        f"{key} is {str(value)[:40]!r}" if isinstance(value, str) else f"{key} is {str(value)[:40]}"
        for key, value in ours.items()
        if key in SAMPLING and (type(value) not in (int, float) or not SAMPLING[key].is_valid(value))
    ]
    if invalid:
        message = f"In {GENERATION_CONFIG}, {'; '.join(invalid)}. A request that sets no value of its own fails."
        yield IMPOSSIBLE_CONFIG.at(message, [GENERATION_CONFIG], count=len(invalid))
        return
    yield from _refusal(context.checkpoint)
    if context.source and (theirs := _given(context.source)) is not None:
        defaults = {key: setting.default for key, setting in SAMPLING.items()} | OTHER_DEFAULTS
        differences = (
            ConfigDifference(key, ours.get(key), theirs.get(key), "warning")
            for key, default in defaults.items()
            if not mean_the_same(ours.get(key, default), theirs.get(key, default))
        )
        # Exporters turn do_sample on to get the file saved, so only its loss counts.
        is_greedy = theirs.get("do_sample") is True and not ours.get("do_sample")
        greedy = [ConfigDifference("do_sample", ours.get("do_sample"), True, "warning")] * is_greedy
        yield from differences_in(GENERATION_CONFIG, [*differences, *greedy])
    elif context.source:
        why = f"the source's {GENERATION_CONFIG} cannot be read"
        yield NotChecked(what="the sampling defaults against the source's", why=why)


def _refusal(checkpoint: Checkpoint) -> Findings:
    if GENERATION_CONFIG not in checkpoint.files.sizes:
        return
    try:
        reason = ask_loader(generation_config_refusal, small_files(checkpoint.files, [GENERATION_CONFIG]))
    except LoaderError as error:
        yield NotChecked(what=f"whether transformers loads {GENERATION_CONFIG}", why=str(error))
        return
    if reason:
        yield CONFIG_REFUSED.at(f"transformers refuses {GENERATION_CONFIG}: {reason}.", [GENERATION_CONFIG])


def _given(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """The sampling settings in the file. None if it cannot be read, which the file rules report."""
    try:
        table = read_json(checkpoint.files, GENERATION_CONFIG) if GENERATION_CONFIG in checkpoint.files.sizes else {}
    except (ValueError, OSError):
        return None
    return {key: table[key] for key in (*SAMPLING, *OTHER_DEFAULTS, "do_sample") if table.get(key) is not None}


CHECKS = [generation_config]
