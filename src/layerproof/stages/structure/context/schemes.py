"""The scheme that the quantisation configs declare for each layer, as the quantiser and each engine read them."""

import re
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property

from layerproof.checkpoint.description import QUANT_CONFIG, Checkpoint
from layerproof.engines import ENGINES
from layerproof.engines.engine import DIVIDED, Engine, Module
from layerproof.engines.modules import Modules, spellings
from layerproof.formats.declaration import PLAIN, BadDeclarationError, Declaration, Scheme
from layerproof.formats.dialects import has_reader, quantization_config, read_declaration
from layerproof.formats.dialects.foreign import is_opaque
from layerproof.formats.patterns import BadPatternError
from layerproof.formats.weight import Dialect
from layerproof.models.names import Role, with_expert


class DeclaredSchemes:
    """`declarations` has the one that engines go by first. A config that cannot be used is in `problems` instead."""

    def __init__(self, checkpoint: Checkpoint, roles: Mapping[str, Role]) -> None:
        self.declarations: list[Declaration] = []
        self.problems: dict[str, str] = {}  # by file
        self._checkpoint, self._roles = checkpoint, roles
        self._schemes: dict[Hashable, Scheme | None] = {}
        self.tables = {
            checkpoint.config_file: quantization_config(checkpoint.config),
            QUANT_CONFIG: checkpoint.quant_config or {},
        }
        self.named_experts = {int(number) for number in re.findall(r"experts\W{1,2}(\d{1,9})", str(self.tables))}
        self._stand_in = min(set(range(len(self.named_experts) + 1)) - self.named_experts)
        for file, table in self.tables.items():
            if table and not is_opaque(checkpoint.foreign_dialect) and has_reader(table):
                try:
                    self.declarations.append(read_declaration(file, table))
                except (BadDeclarationError, BadPatternError) as error:
                    self.problems[file] = str(error)

    @cached_property
    def modules(self) -> Modules:
        return Modules(self._checkpoint.config, self._roles)

    @property
    def activation_scheme(self) -> str:
        return self.declarations[0].activation_scheme if self.declarations else ""

    def module_of(self, name: str) -> Module:
        return self.modules.holding(name, self._roles[name])

    def scheme_of(self, name: str, engine: Engine | None = None, file: int = 0) -> Scheme | None:
        """Of a linear layer, as the engine reads the config, or else as the quantiser meant it. None if none says."""
        role = self._roles[name]
        if role.expert is not None and role.expert not in self.named_experts:
            # One stands for the hundreds that the config cannot tell apart.
            name, role = with_expert(name, self._stand_in), Role(role.stack, role.layer, self._stand_in, role.part)
        meant = self._remembered(name, file, lambda declaration: _as_meant(declaration, name, role))
        if engine is None or meant is None:
            return meant
        module = self.modules.holding(name, role)
        read = self.as_read(module, engine, file)
        if module.is_known or read == PLAIN:
            return read or meant
        return meant if read in (None, DIVIDED) or meant == PLAIN else read

    def as_read(self, module: Module, engine: Engine, file: int = 0) -> Scheme | None:
        """Of one of the engine's own modules. None where that is not known."""
        return self._remembered((module, engine.name), file, lambda declaration: engine.scheme_of(declaration, module))

    def quantised_as(self, name: str) -> Scheme | None:
        """As `scheme_of`, but a layer that only an engine takes to be quantised has that engine's scheme."""
        if (meant := self.scheme_of(name)) != PLAIN:
            return meant
        read = (self.scheme_of(name, engine) for engine in ENGINES.values())
        return next((scheme for scheme in read if scheme not in (None, PLAIN, DIVIDED)), meant)

    def _remembered(self, key: Hashable, file: int, look_up: Callable[[Declaration], Scheme | None]) -> Scheme | None:
        if file >= len(self.declarations) or self.declarations[file].file in self.problems:
            return None
        if (key, file) not in self._schemes:
            try:
                self._schemes[key, file] = look_up(self.declarations[file])
            except BadPatternError as error:
                self.problems[self.declarations[file].file] = str(error)
                return None
        return self._schemes[key, file]


def _as_meant(declaration: Declaration, name: str, role: Role) -> Scheme | None:
    names = spellings(name, role)
    if (declaration.dialect or Dialect.MODELOPT).spec.excludes(declaration.excluded, names):
        return PLAIN
    return declaration.scheme_of(names, is_expert=role.is_routed and role.stack == "layers")
