"""Reads settings from a profile or a YAML file, with flags on top."""

import os
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from layerproof.core.errors import UsageError, suggest
from layerproof.core.paths import expanded
from layerproof.settings.tree import Settings

ModelT = TypeVar("ModelT", bound=BaseModel)

_BAD_YAML = (yaml.YAMLError, RecursionError, ValueError)  # the last for a date such as 2024-13-01

PROFILES = Path(__file__).parent.parent / "configs"
PROFILE_NAMES = ("quick", "standard", "nightly")
WORKER_CONFIG = "LAYERPROOF_CONFIG"


def load_settings(config: str | Path | None = None, overrides: Mapping[str, Any] | None = None) -> Settings:
    """`config` is a profile's name or a file; `overrides` has the shape of the file."""
    stored = {} if config is None else read_yaml(_locate(str(config)))
    if config is not None:
        parse(Settings, stored, origin=str(config))  # so that a mistake in the file is blamed on the file
    return parse(Settings, merged(stored, overrides or {}), origin="the options")


def worker_settings(overrides: Mapping[str, Any] | None = None) -> Settings:
    """Loads the file that LAYERPROOF_CONFIG names, or else the defaults."""
    return load_settings(os.environ.get(WORKER_CONFIG) or None, overrides)


def parse(kind: type[ModelT], data: Mapping[str, Any], *, origin: str) -> ModelT:
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            where = ".".join(_keys(data, problem["loc"]))
            what = problem["msg"].removeprefix("Value error, ")
            if problem["type"] != "value_error" and not isinstance(problem["input"], dict | list):
                what += f", not {problem['input']!r}"
            problems.append(f"{where}: {what}" if where else what)
        raise UsageError(f"Bad setting in {origin}: {'; '.join(problems)}") from None


def _keys(data: Any, location: tuple[int | str, ...]) -> Iterator[str]:
    """The keys that lead to a value, without the names that pydantic gives the members of a union."""
    for part in location:
        is_key = isinstance(data, Mapping) and part in data
        data = data[part] if is_key else None
        if isinstance(part, str) and (is_key or part.isidentifier()):
            yield part


def merged(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in top.items():
        below = result.get(key)
        result[key] = merged(below, value) if isinstance(below, Mapping) and isinstance(value, Mapping) else value
    return result


def parse_assignment(text: str) -> tuple[str, Any]:
    """`KEY=VALUE`. The value stays text, for its setting to read, unless it is `null` or a YAML list or table."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals):
        raise UsageError(f"--set takes KEY=VALUE, such as quality.max_kl=0.2, not '{text}'.")
    try:
        return key, yaml.load(value, _NoRepeatedKeys) if value == "null" or value.startswith(("[", "{")) else value
    except _BAD_YAML as error:
        raise UsageError(f"The value of --set {key} is not valid YAML: {' '.join(str(error).split())}") from None


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:  # as bytes, so that PyYAML honours a byte-order mark
            data = yaml.load(file, _NoRepeatedKeys)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except _BAD_YAML as error:
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(data, dict | None):
        raise UsageError(f"{path} must hold `key: value` lines, not a {type(data).__name__}.")
    return data or {}


class _NoRepeatedKeys(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _locate(config: str) -> Path:
    path = expanded(config)
    if path.is_file():
        return path
    if config.lower() in PROFILE_NAMES:
        return PROFILES / f"{config.lower()}.yaml"
    raise UsageError(f"The config '{config}' is neither a file nor a profile. {suggest(config, PROFILE_NAMES)}")
