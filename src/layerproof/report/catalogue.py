"""The rules by name: the one source of `explain`, docs/rules.md and the config's `rules` table."""

import functools
import importlib
import pkgutil

from layerproof.report import rules
from layerproof.report.findings import Rule


@functools.cache
def catalogue() -> dict[str, Rule]:
    modules = (
        importlib.import_module(f"{rules.__name__}.{info.name}") for info in pkgutil.iter_modules(rules.__path__)
    )
    return {rule.name: rule for module in modules for rule in vars(module).values() if isinstance(rule, Rule)}
