"""The catalogue reads the rules from the source. It must find what Python finds."""

import pkgutil
from importlib import import_module

from layerproof import stages
from layerproof.core.catalogue import STAGES, catalogue, rules_in
from layerproof.core.findings import Rule


def test_the_catalogue_has_exactly_the_rules_that_importing_the_stages_gives():
    imported = set()
    for module in pkgutil.walk_packages(stages.__path__, f"{stages.__name__}."):
        if ".dry_load." in module.name:  # it runs in vLLM's interpreter
            continue
        try:
            imported |= {value for value in vars(import_module(module.name)).values() if isinstance(value, Rule)}
        except ModuleNotFoundError as error:
            assert error.name == "triton"  # a CPU build of torch comes without it

    assert imported
    assert set(catalogue().values()) == imported


def test_no_two_rules_share_a_name():
    assert sorted(rule.name for file in STAGES.rglob("*.py") for rule in rules_in(file)) == sorted(catalogue())
