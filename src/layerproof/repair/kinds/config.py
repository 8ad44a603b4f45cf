"""Keys of config.json, restored from the source's. Only those that some finding is owed to are touched."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from layerproof.checkpoint.description import CONFIG
from layerproof.formats.dialects import nested_text_config
from layerproof.models import rope
from layerproof.repair.context import RepairContext
from layerproof.repair.copy.edits import CannotMendError, Edits, edited
from layerproof.repair.protocol import Left, Mend, Steps, mends

Key = tuple[str, ...]  # the way to it through nested tables

QUANTISATION = ("quantization_config", "compression_config")
# Versions of transformers move one value among the keys of each of these, so they are restored together.
TOGETHER = ((*rope.TABLES, *rope.OUTER_KEYS, *rope.OTHER_THETAS), ("dtype", "torch_dtype"))
# Of these a warning is worth a change. One of config-differs is about what may be meant, such as a longer context.
SURE_WARNINGS = ("wrong-dtype", "impossible-config", "config-refused", "tying-mismatch", "token-past-embedding")
# These are of the tensors as often as of the config.
EITHER = ("unexpected-layer", "shape-mismatch", "missing-weight", "missing-layer", "missing-expert", "tying-mismatch")
ABSENT = ("missing-weight", "missing-from-checkpoint")
MAX_KEYS = 64  # each is tried by itself


@mends(
    "config-differs",
    "wrong-architecture",
    "engine-refuses",
    "routing-not-declared",
    *dict.fromkeys((*SURE_WARNINGS, *EITHER)),
    needs_measurements=True,
)
def keys(context: RepairContext, names: list[str]) -> Steps:
    """Takes every key that differs, then gives back each that the checks can do without."""
    if context.source is None and CONFIG not in names and not context.named_by("unexpected-layer", "tying-mismatch"):
        return
    theirs, ours = context.trusted_source().config, context.checkpoint.config
    if context.checkpoint.params is not None or not (ours and theirs):
        return
    if bool(nested_text_config(ours)) != bool(nested_text_config(theirs)):
        raise CannotMendError("Only one of the two configs nests its language model's, so their keys do not pair up.")
    needed = list(_differences(ours, theirs))[:MAX_KEYS]

    def restored(groups: list[list[Key]]) -> Edits:
        config = _with(ours, theirs, [key for group in groups for key in group])
        return Edits(files={CONFIG: context.draft.as_json(CONFIG, config)})

    def faults(groups: list[list[Key]]) -> tuple[int, int]:
        return _faults(replace(context, draft=edited(context.draft, restored(groups))) if groups else context)

    least, is_named = faults(needed), CONFIG in context.named_by(*keys.rules, errors_only=True)
    for group in list(needed) if is_named or least < faults([]) else ():  # each trial checks all the headers
        fewer = [other for other in needed if other != group]
        if (without := faults(fewer)) <= least:
            needed, least = fewer, without
    if needed and least < faults([]):
        listed = ", ".join(".".join(key) for group in needed for key in group)
        yield Mend(f"Restored the source's {listed}.", [CONFIG], restored(needed), "from the source")
    else:
        yield Left("It may be meant, or the source's value would not fit these tensors.", [CONFIG])


def _faults(context: RepairContext) -> tuple[int, int]:
    """A config that is refused hides what else is wrong, and one that is read hides nothing."""
    # A head that is absent once it is untied can be restored.
    findings = [each for each in context.structure_findings if each.rule not in ABSENT or each.tensors != ["lm_head"]]
    is_refused = any(each.rule == "config-refused" and each.severity == "error" for each in findings)
    counted = (each for each in context.graded(findings) if each.severity == "error" or each.rule in SURE_WARNINGS)
    return is_refused, sum(each.count for each in counted)


def _differences(ours: Mapping[str, Any], theirs: Mapping[str, Any], within: Key = ()) -> Iterator[list[Key]]:
    groups: dict[tuple[str, ...], list[Key]] = {}
    for key in {**ours, **theirs}:
        one, other = ours.get(key, ...), theirs.get(key, ...)
        if key in QUANTISATION or (one == other and type(one) is type(other)):
            continue
        if isinstance(one, dict) and isinstance(other, dict) and key.endswith("config"):
            yield from _differences(one, other, (*within, key))
        elif key != "transformers_version":
            groups.setdefault(next((group for group in TOGETHER if key in group), (key,)), []).append((*within, key))
    yield from groups.values()


def _with(ours: Mapping[str, Any], theirs: Mapping[str, Any], keys: list[Key]) -> dict[str, Any]:
    config = copy.deepcopy(dict(ours))
    for *tables, key in keys:
        table, their_table = config, theirs
        for name in tables:
            table, their_table = table[name], their_table[name]
        if key in their_table:
            table[key] = their_table[key]
        else:
            del table[key]
    return config


@mends("unreadable-file", "missing-file", "lfs-pointer", needs_measurements=True)
def whole_file(context: RepairContext, names: list[str]) -> Steps:
    """How the weights are quantised is declared again afterwards."""
    if CONFIG in names:
        table = {key: value for key, value in context.trusted_source().config.items() if key not in QUANTISATION}
        edits = Edits(files={CONFIG: context.draft.as_json(CONFIG, table)})
        yield Mend(f"Restored the source's {CONFIG}.", [CONFIG], edits, "from the source")
