"""Writes the config's lists so that the quantiser's own loader and every engine read them as the tensors are stored.

An entry stays unless one of them takes it to cover a quantised layer. What is then not covered is listed by name.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from layerproof.engines import ENGINES
from layerproof.engines.engine import DIVIDED, Module
from layerproof.engines.modules import spellings
from layerproof.formats.declaration import EXCLUSION_KEYS, PLAIN, Declaration, config_groups
from layerproof.formats.patterns import BadPatternError, NameList
from layerproof.formats.weight import Dialect, Format, Weight
from layerproof.models.names import role_of
from layerproof.repair.context import RepairContext
from layerproof.repair.copy.edits import CannotMendError
from layerproof.repair.dialects import WRITERS
from layerproof.repair.kinds.strays import holds_codes
from layerproof.repair.protocol import Left, Steps, mends
from layerproof.repair.quantisation_tables import QuantisationTables
from layerproof.stages.structure.quantisation.declarations import linear_layers

LIST_KEYS = (*EXCLUSION_KEYS, "exclude")


@mends("bad-quantisation-config")
def bad_patterns(context: RepairContext, names: list[str]) -> Steps:
    """What such a pattern was meant to exclude is then listed by name."""
    tables = QuantisationTables(context)
    for table in tables.tables.values():
        for key in (key for key in LIST_KEYS if key in table):
            entries = [table[key]] if isinstance(table[key], str) else table[key]
            if isinstance(entries, list):
                table[key] = list(filter(_compiles, entries))
    yield Left("What it was meant to say is not known. Restore the config that the quantiser wrote.")
    yield from tables.steps("Removed what is no valid entry from the exclusion list.")


def _compiles(entry: object) -> bool:
    try:
        return isinstance(entry, str) and bool(NameList([entry]).entries)
    except BadPatternError:
        return False


@mends("plain-layer-declared-quantised", "packed-layer-excluded", "exclusion-misread", "configs-disagree")
def lists(context: RepairContext, names: list[str]) -> Steps:
    structure, tables = context.structure, QuantisationTables(context)
    if context.settings.targets:  # a warning is then about some other engine, unless a repair has brought it about
        errors = set(context.named_by(*lists.rules, errors_only=True))
        names = [name for name in names if name in errors or name in context.mended]
    if not names:
        raise CannotMendError("It does no harm on the targets.")
    linears = {weight.name: weight for weight in linear_layers(structure)}
    quantised = [weight for weight in linears.values() if weight.format is not Format.PLAIN]
    if not quantised or structure.schemes.problems or context.checkpoint.foreign_dialect:
        return
    weights = context.checkpoint.weights
    plain = [name for name in names if name in weights and weights[name].format is Format.PLAIN]
    if casts := {name for name in plain if name in linears and holds_codes(context, weights[name])}:
        yield Left("Its values look like codes that were cast up without their scales. Give --source.", sorted(casts))
    plain = [name for name in plain if name not in casts]
    if "lm_head" in names and "lm_head" not in weights:  # it is tied
        plain.append("lm_head")
    matrices = [each.name for each in structure.weights if each.format is Format.PLAIN and len(each.shape) > 1]
    for declaration in structure.schemes.declarations:
        if declaration.dialect not in WRITERS:
            raise CannotMendError(f"layerproof does not write the lists of {declaration.dialect}.")
        table, reader = tables.table(declaration.file), ListReader(context, declaration)
        usual = "exclude_modules" if declaration.is_nested else WRITERS[declaration.dialect].exclusion_key
        keys = [key for key in LIST_KEYS if key in table or (key == usual and declaration.dialect)] or [usual]
        old = list(dict.fromkeys(entry for key in keys for entry in table.get(key) or ()))
        try:
            harmed = reader.covered_by_any(old, [weight.name for weight in quantised])
            kept = [entry for entry in old if not reader.covered_by_any([entry], _a_few(harmed))]
            uncovered = reader.covered_by_any([entry for entry in old if entry not in kept], [*matrices, "lm_head"])
            wanted = [name for name in dict.fromkeys((*plain, *uncovered)) if name not in casts]
            added = [entry for name in reader.missed_by_any(kept, wanted) for entry in reader.entries_for(name)]
            table |= {key: list(dict.fromkeys((*kept, *added))) for key in keys}
            _target(reader, table, quantised, plain)
        except BadPatternError as error:
            raise CannotMendError(str(error)) from None
    yield from tables.steps("Wrote the lists of layers so that every engine reads them as the tensors are stored.")


def _a_few(names: list[str]) -> list[str]:
    """An entry that covers many experts covers one of the first few, unless it names them one by one."""
    return names if len(names) < 4096 else [name for name in names if (role_of(name).expert or 0) < 4]


@dataclass(frozen=True)
class ListReader:
    context: RepairContext
    declaration: Declaration

    def covered_by_any(self, entries: Iterable[str], names: Iterable[str]) -> list[str]:
        """Those that some reader excludes, or refuses as half excluded, because of these entries."""
        listed, empty = self.with_list(entries), self.with_list(())
        by_engines: dict[Module, bool] = {}

        def is_covered(name: str) -> bool:
            if (module := self._module(name)) not in by_engines:
                read = ((each.scheme_of(listed, module), each.scheme_of(empty, module)) for each in ENGINES.values())
                by_engines[module] = any(now in (PLAIN, DIVIDED) and now != before for now, before in read)
            return by_engines[module] or self._is_meant(listed, name)

        return list(filter(is_covered, names))

    def missed_by_any(self, entries: Iterable[str], names: Iterable[str]) -> list[str]:
        listed = self.with_list(entries)
        return [
            name
            for name in names
            if not self._is_meant(listed, name)
            or any(each.scheme_of(listed, self._module(name)) not in (PLAIN, None) for each in ENGINES.values())
        ]

    def entries_for(self, name: str) -> list[str]:
        """A layer's routed experts are one module to an engine, and many to a quantiser."""
        holder, is_routed, _ = name.partition(".experts.")
        if not is_routed or self.context.named_by("fused-precision-mismatch") or self._has_quantised_experts(holder):
            return [name]
        return WRITERS[self.declaration.dialect].entries_below(f"{holder}.experts")

    def _has_quantised_experts(self, holder: str) -> bool:
        module = self.context.checkpoint.modules.get(holder.rpartition(".")[0], ())
        return any(each.format is not Format.PLAIN and each.name.startswith(f"{holder}.experts.") for each in module)

    def with_list(self, entries: Iterable[str]) -> Declaration:
        listed = NameList(entries)
        return replace(self.declaration, excluded=listed, lists=dict.fromkeys(EXCLUSION_KEYS, listed))

    def _module(self, name: str) -> Module:
        schemes = self.context.structure.schemes
        is_tied = role_of(name).part == "lm_head" and name not in self.context.checkpoint.weights
        return schemes.modules.tied_head() if is_tied else schemes.module_of(name)

    def _is_meant(self, declaration: Declaration, name: str) -> bool:
        dialect = declaration.dialect or Dialect.MODELOPT
        return dialect.spec.excludes(declaration.excluded, spellings(name, role_of(name)))


def _target(reader: ListReader, table: dict[str, Any], quantised: list[Weight], plain: list[str]) -> None:
    """Where the config lists what is quantised, adds what it leaves out, beside layers of the same format."""
    declaration, schemes = reader.with_list(()), reader.context.structure.schemes

    def is_targeted(name: str) -> bool:
        role = role_of(name)
        meant = declaration.scheme_of(spellings(name, role), is_expert=role.is_routed)
        module = schemes.module_of(name)
        engines = (each for each in ENGINES.values() if meant and not each.never_quantises(module, meant))
        return PLAIN not in (meant, *(engine.scheme_of(declaration, module) for engine in engines))

    for weight in (weight for weight in quantised if not is_targeted(weight.name)):
        if declaration.layers:
            alike = {
                scheme.algorithm: name for name, scheme in declaration.layers.items() if scheme.format is weight.format
            }
            if len(alike) == 1:
                table["quantized_layers"][weight.name] = table["quantized_layers"][alike.popitem()[1]]
        elif WRITERS[declaration.dialect].targets_by_group:
            groups = zip(table.get("config_groups", {}).values(), config_groups(table), strict=True)
            stored = weight.format, weight.input_scale is not None
            fitting = [group for group, (_, scheme) in groups if (scheme.format, scheme.static_inputs) == stored]
            if len(fitting) == 1 and isinstance(fitting[0], dict):
                fitting[0]["targets"] = [*(fitting[0].get("targets") or ()), weight.name]
    for name in plain if declaration.layers else ():
        table["quantized_layers"].pop(name, None)
