"""What transformers' own classes make of a checkpoint's configs. These functions run in the loader's child process."""

import dataclasses
import json
import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

MAX_REASON = 300  # characters; a refusal may quote a whole list
# These speak of this installation, and not of the file.
_NOT_REFUSALS = (ImportError, MemoryError, OSError)


class ClassAnswer(NamedTuple):
    values: dict[str, Any] | None = None  # None if transformers has no class for the config, or refuses it
    fields: frozenset[str] = frozenset()  # the dotted keys that the class declares, where it only carries others along
    refusal: str | None = None


def load_config(folder: Path) -> ClassAnswer:
    from transformers import CONFIG_MAPPING, AutoConfig

    model_type = json.loads((folder / "config.json").read_bytes()).get("model_type")
    if not isinstance(model_type, str):
        return ClassAnswer(refusal="it names no model_type")
    if model_type not in CONFIG_MAPPING:
        return ClassAnswer()
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        return ClassAnswer(json.loads(json.dumps(config.to_dict(), default=str)), frozenset(_fields(config)))
    except ImportError:  # the class needs torch, timm or the like
        return ClassAnswer()
    except _NOT_REFUSALS:
        raise
    except Exception as error:
        return ClassAnswer(refusal=_reason(error, folder))


def generation_config_refusal(folder: Path) -> str | None:
    from transformers import GenerationConfig

    try:
        GenerationConfig.from_pretrained(folder)
    except _NOT_REFUSALS:
        raise
    except Exception as error:
        return _reason(error, folder)
    return None


def model_types_of(architecture: str) -> list[str]:
    """Those whose code has this class. Empty if transformers does not know it."""
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES, model_type_to_module_name

    modeling_auto = import_module("transformers.models.auto.modeling_auto")  # without torch, `from` gives a placeholder
    tables = (table for name, table in vars(modeling_auto).items() if re.fullmatch(r"MODEL_\w*MAPPING_NAMES", name))
    rows = (row for table in tables for row in table.items())
    modules = {model_type_to_module_name(key) for key, names in rows if architecture in _listed(names)}
    return [key for key in CONFIG_MAPPING_NAMES if model_type_to_module_name(key) in modules]


def _listed(names: str | tuple[str, ...]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names


def _fields(config: Any) -> Iterator[str]:
    yield "per_layer_config"
    for field in dataclasses.fields(config):
        if dataclasses.is_dataclass(nested := vars(config).get(field.name)):
            yield from (f"{field.name}.{key}" for key in _fields(nested))
        else:
            yield from {field.name, config.attribute_map.get(field.name, field.name)}  # it is saved under the latter


def _reason(error: Exception, folder: Path) -> str:
    """A failed validation wraps the error that names the key and its value."""
    cause = error.__cause__ or error
    text = " ".join(f"{type(cause).__name__}: {cause}".replace(str(folder), ".").split()).removesuffix(".")
    return text if len(text) <= MAX_REASON else f"{text[:MAX_REASON]}..."
