"""Lists the public interface of whichever layerproof is imported, one fact a line."""

import inspect
from importlib import import_module
from pathlib import Path

import yaml

import layerproof
from layerproof import api
from layerproof.cli.app import app
from layerproof.selftest.checkpoints import AREAS

DEPLOYMENTS = Path(layerproof.__file__).parent / "deployments" / "prefect.yaml"
KINDS = {bool: "is a switch", bool | None: "is a switch", list[str]: "repeats", list[str] | None: "repeats"}


def interface():
    return sorted(
        {
            *commands(),
            *(f"command selftest: --only {area}" for area in AREAS),
            *python_names(),
            *deployments(),
            *schema_lines("setting ", api.Settings.model_json_schema()),
            *schema_lines("report ", api.Report.model_json_schema(mode="serialization")),
        }
    )


def commands():
    for command in (name for name in app if not name.startswith("-")):
        for argument in app[command].assemble_argument_collection(default_parameter=app.default_parameter):
            if argument.children:  # a group of flags
                continue
            if argument.index is not None:
                yield f"command {command}: argument {argument.index}"
            kind = KINDS.get(argument.hint, "takes a value")
            yield from (f"command {command}: {name} {kind}" for name in argument.names if name.startswith("-"))


def python_names():
    for name in api.__all__:
        value = getattr(api, name)
        yield f"python {name}"
        if inspect.isfunction(value):
            yield from parameters(f"python {name}", value)
        elif issubclass(value, Exception):
            yield from (f"python {name}: is a {base.__name__}" for base in value.__mro__[1:-2])
        else:
            yield from (f"python {name}.{own}" for own in (*value.model_fields, *vars(value)) if is_public(own))


def is_public(name):
    return not name.startswith(("_", "model_"))


def parameters(label, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        yield f"{label}: parameter {place} is {parameter.name}"
        if parameter.default is not parameter.empty:
            yield f"{label}: {parameter.name} is optional"


def deployments():
    for deployment in yaml.safe_load(DEPLOYMENTS.read_text())["deployments"]:
        module, _, name = deployment["entrypoint"].rpartition(".")
        flow = getattr(import_module(module), name)
        label = f"deployment {flow.name}/{deployment['name']}"
        yield f"{label}: runs {deployment['entrypoint']} in {deployment['work_pool']['name']}"
        yield from parameters(label, flow.fn)
        for trigger in deployment.get("triggers", ()):
            yield from (f"{label}: starts on {event}" for event in trigger["expect"])


def schema_lines(path, node, definitions=None):
    """Each key of a JSON Schema, with each type and each choice that it may have."""
    definitions = definitions or node["$defs"]
    if "$ref" in node:
        node = definitions[node["$ref"].rpartition("/")[2]]
    for option in node.get("anyOf", ()):
        yield from schema_lines(path, option, definitions)
    for key, value in node.get("properties", {}).items():
        yield from schema_lines(path + key if path.endswith(" ") else f"{path}.{key}", value, definitions)
    for inner in (node.get("items"), node.get("additionalProperties")):
        if isinstance(inner, dict):
            yield from schema_lines(f"{path}[]", inner, definitions)
    if choices := node.get("enum") or ("const" in node and [node["const"]]):
        yield from (f"{path}: {choice!r}" for choice in choices)
    elif node.get("type") not in (None, "object", "array"):
        yield f"{path}: {node['type']}"
