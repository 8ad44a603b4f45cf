"""The quantisation config in each file that has one, as tables that a repair may change."""

from typing import Any

from layerproof.checkpoint.description import QUANT_CONFIG
from layerproof.formats.dialects import quantization_config
from layerproof.repair.context import RepairContext
from layerproof.repair.copy.edits import CannotMendError, Edits
from layerproof.repair.protocol import Mend, Steps


class QuantisationTables:
    def __init__(self, context: RepairContext) -> None:
        checkpoint, self._draft = context.checkpoint, context.draft
        names = (checkpoint.config_file, QUANT_CONFIG)
        if any(damage.file in names for damage in checkpoint.damage):
            raise CannotMendError("A config cannot be read, and must be mended first.")
        self.files: dict[str, dict[str, Any]] = {name: self._draft.json(name) for name in names}
        self.config, self.quant_config = self.files.values()

    def written(self, file: str) -> dict[str, Any]:
        return self.quant_config if file == QUANT_CONFIG else quantization_config(self.config)

    def table(self, file: str) -> dict[str, Any]:
        """The one with the keys, which may lie under `quantization`. Empty if the file has none."""
        nested = self.written(file).get("quantization")
        return nested if nested and isinstance(nested, dict) else self.written(file)

    @property
    def tables(self) -> dict[str, dict[str, Any]]:
        return {file: table for file in self.files if (table := self.table(file))}

    def steps(self, what: str) -> Steps:
        """The files that have changed, if any has. One that was emptied is removed."""
        changed = {name: table for name, table in self.files.items() if table != self._draft.json(name)}
        if changed:
            files = {name: self._draft.as_json(name, table) if table else None for name, table in changed.items()}
            yield Mend(what, list(changed), Edits(files=files))


def groups_in(table: dict[str, Any]) -> list[dict[str, Any]]:
    groups = table.get("config_groups")
    return [group for group in groups.values() if isinstance(group, dict)] if isinstance(groups, dict) else []
