"""Names with a wrapper around them, or with the wrong prefix or suffix."""

from collections.abc import Callable
from itertools import takewhile

from layerproof.checkpoint.description import CONFIG
from layerproof.formats.dialects import nested_text_config
from layerproof.formats.weight import Format
from layerproof.models.names import PEFT_LAYER, TRAINING_WRAPPERS, WRAPPERS, module_of, role_of
from layerproof.repair.context import RepairContext
from layerproof.repair.copy.edits import CannotMendError, Edits
from layerproof.repair.protocol import Mend, Steps, mends
from layerproof.stages.structure.tensors.wrappers import LANGUAGE_MODELS, TOWERS

PEFT_PREFIX = "base_model.model."


@mends("training-wrapper")
def training_wrappers(context: RepairContext, names: list[str]) -> Steps:
    yield from _renamed(context, names, _unwrapped, "Took the training wrapper out of the name.")
    if CONFIG in names:
        config = context.draft.json(CONFIG)
        config["architectures"] = [str(name).removeprefix("FSDP") for name in config["architectures"]]
        edits = Edits(files={CONFIG: context.draft.as_json(CONFIG, config)})
        yield Mend("Took FSDP out of the architecture's name.", [CONFIG], edits)


def _unwrapped(name: str) -> str:
    """Deep inside, a family may have a part of its own called "module"."""
    parts = [part for part in name.split(".") if part == "module" or part not in TRAINING_WRAPPERS]
    leading = list(takewhile(WRAPPERS.__contains__, parts))
    name = ".".join([part for part in leading if part != "module"] + parts[len(leading) :])
    layer = module_of(name)
    return name.replace(f"{layer}.module.", f"{layer}.", 1) if role_of(name).layer is not None else name


@mends("unmerged-adapter")
def merged_adapter(context: RepairContext, names: list[str]) -> Steps:
    """Only PEFT's prefix, around a model in which no layer has an adapter."""
    weights = context.checkpoint.weights
    if context.structure.adapter or not all(name.startswith(PEFT_PREFIX) and PEFT_LAYER not in name for name in names):
        raise CannotMendError("Whether the adapter is in the weights already, or is still to be merged, is not known.")
    return _renamed(context, list(weights), lambda name: name.removeprefix(PEFT_PREFIX), "Took PEFT's prefix off.")


@mends("misplaced-prefix")
def prefixes(context: RepairContext, names: list[str]) -> Steps:
    structure, misplaced = context.structure, set(names)
    usual = {role.stack: _split(name)[0] for name, role in structure.roles.items() if name not in misplaced}
    is_text_only = not nested_text_config(context.checkpoint.config) and structure.architecture.family.known_shapes

    def in_place(name: str) -> str:
        (leading, rest), role = _split(name), role_of(name)
        if role.stack and role.stack in usual:
            leading = usual[role.stack]
        elif is_text_only:
            leading = [] if role.part.startswith("lm_head") else ["model"]
        else:
            leading = [part for part in dict.fromkeys(leading) if rest[0] not in TOWERS or part not in LANGUAGE_MODELS]
        return ".".join(leading + rest)

    return _renamed(context, names, in_place, "Gave the name the prefix that loaders expect.")


def _split(name: str) -> tuple[list[str], list[str]]:
    parts = name.split(".")
    leading = list(takewhile(WRAPPERS.__contains__, parts[:-1]))
    return leading, parts[len(leading) :]


@mends("sibling-mismatch")
def siblings(context: RepairContext, names: list[str]) -> Steps:
    """Codes or FP8 scales that decode as they are, under a name that this config's loaders do not look for."""
    declarations = context.structure.schemes.declarations
    for weight in (context.checkpoint.weights[name] for name in names if declarations):
        if weight.format is Format.FP8:
            tensor, suffix = weight.scales, declarations[0].fp8_suffix
        else:
            is_declared = weight.dialect is not None and weight.dialect is declarations[0].dialect
            tensor, suffix = weight.data, weight.dialect.spec.suffixes.data if weight.dialect and is_declared else None
        new = f"{weight.name}.{suffix}"
        if tensor and suffix and not (weight.defect or weight.is_stack) and new not in context.checkpoint.tensors:
            yield Mend("Gave a tensor the name that its dialect has.", [weight.name], Edits(renamed={tensor.name: new}))


def _renamed(context: RepairContext, names: list[str], rename: Callable[[str], str], what: str) -> Steps:
    checkpoint = context.checkpoint
    weights = (checkpoint.weights[name] for name in names if name in checkpoint.weights)
    renames = {
        weight.name: {tensor.name: new + tensor.name.removeprefix(weight.name) for tensor in weight.tensors}
        for weight in weights
        if (new := rename(weight.name)) != weight.name
    }
    new_names = {old: new for tensors in renames.values() for old, new in tensors.items()}
    if len({new_names.get(name, name) for name in checkpoint.tensors}) < len(checkpoint.tensors):
        raise CannotMendError("Two tensors would have the same name, and which is the right one is not known.")
    if renames:
        yield Mend(what, list(renames), Edits(renamed=new_names))
