"""The base class and field types of the settings: unknown keys are refused, and values read as people type them."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    TypeAdapter,
    model_validator,
)

from layerproof.core.errors import suggest
from layerproof.core.paths import expanded
from layerproof.core.units import GB


class Section(BaseModel):
    """A field's docstring becomes its description in the Prefect UI's form and in the docs."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if data is None:  # a YAML heading with nothing under it
            return {}
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'. {suggest(str(key), cls.model_fields)}")
        if isinstance(data, dict):  # the same, for the heading of a table or a list, such as `rules:`
            return {k: v for k, v in data.items() if v is not None or cls.model_fields[k].default not in ({}, [])}
        return data


def _lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _split_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _gigabytes(value: Any) -> Any:
    if isinstance(value, str) and re.search(r"b\s*$", value, re.IGNORECASE):
        return TypeAdapter(ByteSize).validate_python(value) / GB
    return value


AnyCase = BeforeValidator(_lower_case)
PathAsText = BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)
CommaSeparated = BeforeValidator(_split_commas)
Gigabytes = Annotated[float, Field(ge=0), BeforeValidator(_gigabytes)]  # 4, "4GB" or "512 MiB"
# Absolute, because a deployed run starts in a temporary folder.
LocalPath = Annotated[Path, AfterValidator(lambda path: expanded(path).absolute())]
