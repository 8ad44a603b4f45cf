"""Is the rotary embedding still the source's?"""

from collections.abc import Iterator, Mapping
from typing import Any

from layerproof.core.findings import Severity
from layerproof.models.config_keys import mean_the_same
from layerproof.models.rope import TABLES, USUAL_THETA, rope_tables, thetas
from layerproof.stages.structure.configs.differences import ConfigDifference

RopeConfig = Mapping[str, Any]

KEYS = " or ".join(TABLES)
SHARE = "partial_rotary_factor"
UNSCALED = ("mrope_section", "mrope_interleaved")  # all else that counts in a table with no scaling
COMPARED_APART = ("rope_type", "rope_theta", "factor", SHARE)


def rope_differences(
    ours: RopeConfig, theirs: RopeConfig, *, are_resolved: bool, is_nested: bool
) -> list[ConfigDifference]:
    # A nested config is saved without its class's defaults, so as written, what it lacks may not be lost.
    if_lost: Severity = "warning" if is_nested and not are_resolved else "error"
    tables, their_tables = rope_tables(ours), rope_tables(theirs)
    if tables.keys() == their_tables.keys():
        pairs = [(kind, tables[kind], their_tables[kind]) for kind in tables]
        usual = None if are_resolved and ours.get("rope_parameters") else USUAL_THETA  # a class leaves a null as it is
        differences = [each for pair in pairs for each in _between_values("rope_theta", usual, *pair, if_lost)]
    else:  # one has a table for each kind of layer, and only the family's class could say which is which
        one, other = _most_scaled(tables), _most_scaled(their_tables)
        pairs, differences = [("", {**one, "attention_factor": other.get("attention_factor")}, other)], []
    bases, their_bases = thetas(ours), thetas(theirs)
    implied = {USUAL_THETA} if len(bases) < len(their_bases) else set()
    if not differences and not their_bases <= bases | implied:
        severity = if_lost if bases < their_bases else "error"
        differences.append(ConfigDifference("rope_theta", _listed(bases), _listed(their_bases), severity))
    for kind, one, other in pairs:
        resolved_other = {**other, SHARE: other[SHARE] or 1} if are_resolved else other
        differences += _between_values(SHARE, 1, kind, one, resolved_other, if_lost)
        differences += _between_scalings(kind, one, other)
    return differences


def _between_values(
    key: str, usual: float | None, kind: str, ours: RopeConfig, theirs: RopeConfig, if_lost: Severity
) -> Iterator[ConfigDifference]:
    """What the source leaves out is its class's default, which the export may have written out."""
    one, other = ours[key], theirs[key]
    if other is not None and not mean_the_same(usual if one is None else one, other):
        yield ConfigDifference(_of(kind, key), one, other, if_lost if one is None else "error")


def _between_scalings(kind: str, ours: RopeConfig, theirs: RopeConfig) -> Iterator[ConfigDifference]:
    scaling, their_scaling = (None if each["rope_type"] == "default" else each["rope_type"] for each in (ours, theirs))
    factor, their_factor = scaling and ours.get("factor"), their_scaling and theirs.get("factor")
    if their_scaling and scaling != their_scaling:
        yield ConfigDifference(_of(kind, "the rotary scaling"), scaling, their_scaling, keys=KEYS)
    elif not mean_the_same(factor or 1, their_factor or 1) and their_scaling != "longrope":
        # Perhaps for a longer context, on purpose.
        yield ConfigDifference(_of(kind, "the rotary scaling factor"), factor, their_factor, "warning", keys=KEYS)
    elif scaling != their_scaling and factor is None:
        yield ConfigDifference(_of(kind, "the rotary scaling"), scaling, None, "warning", keys=KEYS)
    for key in {**theirs, **ours} if scaling and scaling == their_scaling else UNSCALED:
        if key not in COMPARED_APART and not mean_the_same(ours.get(key), theirs.get(key)):
            yield ConfigDifference(_of(kind, key), ours.get(key), theirs.get(key))


def _most_scaled(tables: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    return max(tables.values(), key=lambda table: table["rope_type"] != "default")


def _of(kind: str, what: str) -> str:
    return f"{what} of {kind}" if kind else what


def _listed(values: set[float]) -> str | None:
    return " and ".join(str(value).removesuffix(".0") for value in sorted(values)) or None
