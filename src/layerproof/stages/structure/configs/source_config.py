"""A quantiser changes only weights. Does the config still make the model compute what the source's does?

Saving a config adds, drops, renames and moves keys, so both are compared as transformers resolves them. If it cannot
resolve both, they are compared as they are written.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from layerproof.checkpoint.config import TIE, ResolvedConfig, resolve_config
from layerproof.checkpoint.description import CONFIG, Checkpoint
from layerproof.core.findings import NotChecked, Severity
from layerproof.formats.dialects import nested_text_config
from layerproof.models import rope
from layerproof.models.architecture import Architecture
from layerproof.models.config_keys import ACTIVATION_KEYS, COMPUTED_WITH, EXPERT_COUNTS, flattened, mean_the_same
from layerproof.models.families import SAME_MODEL_TYPE
from layerproof.models.mistral import laid_over
from layerproof.stages.structure.configs.differences import LAYER_COUNT, ConfigDifference, differences_in
from layerproof.stages.structure.configs.rope import rope_differences
from layerproof.stages.structure.configs.values import impossible_keys, is_refused
from layerproof.stages.structure.context import Findings, StructureContext

# The tensors show these, and a release may change them with its tensors: experts are pruned, and MTP layers left out.
SHOWN_BY_TENSORS = re.compile("|".join(("vocab_size", *EXPERT_COUNTS, ".*(mtp|nextn).*")))
# Compared by themselves, or as part of the sliding window.
COMPARED_APART = re.compile(rf"(.*\.)?(model_type|architectures|{TIE})|use_sliding_window|rope_(scaling|parameters).*")
# Another value may be meant, for a longer or a shorter context.
CONTEXT_LENGTHS = ("max_position_embeddings", "model_max_length", "max_seq_len", "seq_length")
# A class may rename or derive these as it saves them, so without the class only one version's files are compared.
REWRITTEN = ("layer_types", "layers_block_type", "head_dim")
USUAL_ACTIVATION = "silu"


class ComparedConfig:
    """One side of the comparison. The language model's keys are lifted to the top, and other nested keys dotted."""

    def __init__(self, config: ResolvedConfig, *, resolved: bool) -> None:
        self.whole = whole = config.resolved if resolved and config.resolved else config.written
        nested = nested_text_config(whole)
        nest = next((key for key, value in whole.items() if value is nested), None)
        self.is_nested = nest is not None
        self.table = {key: value for key, value in whole.items() if key != nest} | nested
        self.values = dict(flattened(self.table))
        self.written = dict(flattened({**config.written, **nested_text_config(config.written)}))
        self.uses_window = bool(self.table.get("use_sliding_window", True))
        self.version = config.written.get("transformers_version")
        self._fields = {key.removeprefix(f"{nest}.") for key in config.fields} if resolved else set()

    def declares(self, key: str) -> bool:
        return key in self._fields or key.rpartition(".")[0] in self._fields or key.partition(".")[0] in self._fields

    def effective(self, key: str) -> Any:
        """None for a value that does nothing, or only says what would hold without it."""
        value, get = self.values.get(key), self.table.get
        if key == "sliding_window":
            kinds, positions = get("layer_types"), get("max_position_embeddings")
            is_unused = isinstance(kinds, list) and all(kind == "full_attention" for kind in kinds)
            is_whole_context = type(value) is type(positions) is int and value >= positions
            return None if is_unused or is_whole_context or not self.uses_window else value
        if key == "max_window_layers":
            return None if get("layer_types") or not self.effective("sliding_window") else value
        if key == "layer_types" and isinstance(value, list):
            kinds = value[:layers] if type(layers := get("num_hidden_layers")) is int else value  # without MTP's
            return None if all(kind == "full_attention" for kind in kinds) and not self.declares(key) else kinds
        if key == "head_dim" and type(value) is type(heads := get("num_attention_heads")) is int:
            return None if value * heads == get("hidden_size") else value
        return None if key == "num_key_value_heads" and value == get("num_attention_heads") else value


def against_source(context: StructureContext) -> Findings:
    config, source = context.config, context.source_config
    if not (context.source and source and config.written):
        return
    if not source.written:
        yield NotChecked(what=f"{CONFIG} against the source's", why="the source's has no keys")
        return
    if context.checkpoint.is_draft != context.source.is_draft:
        why = "only one of the two is a draft model"
        yield NotChecked(what="the config against the source's", why=why)
        return
    if is_refused(context):
        yield NotChecked(what=f"{CONFIG} against the source's", why="transformers refuses it; mend it and run again")
        return
    config = _beside(context.checkpoint, context.source) or config
    source = _beside(context.source, context.checkpoint) or source
    are_resolved = bool(config.resolved and source.resolved)
    ours, theirs = (ComparedConfig(each, resolved=are_resolved) for each in (config, source))
    differences = list(identity_differences(config, source))
    unjudged = []
    for key in _changed_keys(ours, theirs):
        if severity := _severity(key, ours, theirs, are_resolved):
            differences.append(_difference(key, ours, theirs, severity))
        elif key in theirs.values and ours.is_nested == theirs.is_nested:
            unjudged.append(key)
    differences += rope_differences(ours.table, theirs.table, are_resolved=are_resolved, is_nested=ours.is_nested)
    differences += _slight_differences(context, ours, theirs)
    if config.tying.top is True and source.tying.top is False:
        differences.append(ConfigDifference(TIE, True, False))
    impossible = set(map(_in_words, impossible_keys(context)))  # which have their own rule
    yield from differences_in(CONFIG, (each for each in differences if each.what not in impossible))
    if unjudged:
        what = (
            f"the change of {', '.join(key[:60] for key in unjudged[:5])}{', ...' * (len(unjudged) > 5)} from {CONFIG}"
        )
        yield NotChecked(
            what=what, why="no class of transformers says what these keys mean, or what holds without them"
        )


def _beside(checkpoint: Checkpoint, other: Checkpoint) -> ResolvedConfig | None:
    """Mistral's params.json says less than a config.json does, and is held against one only in what it says."""
    if checkpoint.params is None or other.params is not None:
        return None
    return resolve_config(replace(checkpoint, config=laid_over(checkpoint.config, other.config)))


def identity_differences(config: ResolvedConfig, source: ResolvedConfig) -> Iterator[ConfigDifference]:
    """A multimodal model's language model may be released alone, under its own names."""
    are_resolved = bool(config.resolved and source.resolved)
    ours, theirs = (ComparedConfig(each, resolved=are_resolved) for each in (config, source))
    is_alike = ours.is_nested == theirs.is_nested
    one, other = (str((side.whole if is_alike else side.table).get("model_type")) for side in (ours, theirs))
    if SAME_MODEL_TYPE.get(one, one) != SAME_MODEL_TYPE.get(other, other):
        is_certain = source.resolved and (config.resolved or not config.has_own_class)
        yield ConfigDifference("model_type", one, other, "error" if is_certain else "warning")
    elif is_alike and one == other:
        match config.written.get("architectures"), source.written.get("architectures"):
            case [str(name), *_], [str(wanted), *_] if not name.lower().endswith(wanted.lower()):  # FSDP has its rule
                is_other = source.resolved and not config.has_own_class and _are_other_families(name, wanted)
                yield ConfigDifference("architectures", name, wanted, "error" if is_other else "warning")
            case None | [], [str(wanted), *_]:
                yield ConfigDifference("architectures", None, wanted, "warning")


def _are_other_families(*architectures: str) -> bool:
    """Engines choose the model's code by this name, and not by model_type."""
    stems = [name.removesuffix("ForCausalLM").lower() for name in architectures if name.endswith("ForCausalLM")]
    return len({SAME_MODEL_TYPE.get(stem, stem) for stem in stems}) > 1


def _slight_differences(
    context: StructureContext, ours: ComparedConfig, theirs: ComparedConfig
) -> Iterator[ConfigDifference]:
    for key in () if context.architecture.family.approximate_gelu else ACTIVATION_KEYS:
        one, other = ours.values.get(key), theirs.values.get(key)
        if ours.declares(key) and one != other and "gelu" in (one, other) and mean_the_same(one, other):
            yield ConfigDifference(key, one, other, "warning")
    # Training aligns it with the tokenizer's, which mends it.
    one, other = (side.table.get("bos_token_id") for side in (ours, theirs))
    tokenizer = context.text.tokenizer
    if tokenizer and type(one) is type(other) is int and one not in (other, tokenizer.id_of("bos_token")):
        yield ConfigDifference("bos_token_id", one, other, "warning")


def _changed_keys(ours: ComparedConfig, theirs: ComparedConfig) -> Iterator[str]:
    for key in theirs.values | ours.values:
        is_in_rope_table = key in rope.OUTER_KEYS and not (ours.declares(key) and theirs.declares(key))
        if is_in_rope_table or SHOWN_BY_TENSORS.fullmatch(key) or COMPARED_APART.fullmatch(key):
            continue
        one, other = ours.values.get(key), theirs.values.get(key)
        is_switched = key == "sliding_window" and ours.uses_window != theirs.uses_window
        may_differ = is_switched or not mean_the_same(one, other)
        if may_differ and not mean_the_same(ours.effective(key), theirs.effective(key)):
            yield key


def _severity(key: str, ours: ComparedConfig, theirs: ComparedConfig, are_resolved: bool) -> Severity | None:
    """None if nothing shows that the change matters."""
    if key in CONTEXT_LENGTHS:
        return "warning" if key in theirs.values else None
    if ours.declares(key) and theirs.declares(key):
        return "error"
    if key in REWRITTEN and not are_resolved and ours.version != theirs.version:
        return None
    if key in ours.values and key in theirs.values:
        if theirs.values[key] is None and not are_resolved:  # a class may fill in what the source left open
            return "warning" if key in COMPUTED_WITH else None
        return "error" if key in COMPUTED_WITH or key in rope.OTHER_THETAS else "warning"
    if key not in COMPUTED_WITH:
        return None
    if key in ours.values:  # another version's default, unless it is a number that the class has no use for
        return "warning" if are_resolved and type(ours.values[key]) in (int, float) and ours.values[key] != 1 else None
    was = theirs.values[key]
    if was == USUAL_ACTIVATION or (key == "num_hidden_layers" and Architecture(ours.table).layers == was):
        return None
    if any(type(value) is type(was) and value == was for new, value in ours.values.items() if new not in theirs.values):
        return None  # perhaps renamed
    # A nested config is saved without its class's defaults.
    return "warning" if ours.is_nested and not are_resolved else "error"


def _difference(key: str, ours: ComparedConfig, theirs: ComparedConfig, severity: Severity) -> ConfigDifference:
    one, other = (side.values.get(key) for side in (ours, theirs))
    if key == "sliding_window" and mean_the_same(one, other):
        one, other = (value if side.effective(key) else "not in use" for value, side in ((one, ours), (other, theirs)))
    elif one is None and key in ours.written:
        one = "null"
    elif one is not None and key not in ours.written and not isinstance(one, list):
        one = f"absent, which means {one},"
    return ConfigDifference(_in_words(key), one, other, severity)


def _in_words(key: str) -> str:
    return LAYER_COUNT if key == "num_hidden_layers" else key


CHECKS = [against_source]
