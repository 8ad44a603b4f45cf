"""Is each weight named as its family names it? The other checks go by roles, to which `w2` is `down_proj`."""

from collections import Counter
from collections.abc import Hashable

from layerproof.core.findings import Rule, Violation
from layerproof.models.architecture import declared_shapes
from layerproof.models.names import PEFT_LAYER, WRAPPERS, Role, module_of
from layerproof.stages.structure.context import Findings, StructureContext, condensed_first

MISNAMED_WEIGHT = Rule(
    "misnamed-weight",
    summary="A weight has the name that another family gives it, or another name than it has in the other layers.",
    why="Loaders go by the name. Engines refuse the weight or pass over it, and transformers leaves the layer random.",
    hint="Rename it as the source model has it.",
)


@condensed_first
def spellings(context: StructureContext) -> Findings:
    parts, architecture = declared_shapes(context.architecture), context.architecture
    peers: dict[Hashable, dict[str, str]] = {}
    for weight in context.weights:
        role = context.roles[weight.name]
        is_served = role.layer is None or context.in_decoder(role)
        if is_served and role.part in parts and not (weight.is_stack or role.is_router_bias):
            kind = None if role.layer is None else architecture.kind_of(role.layer)
            peers.setdefault((role.part, kind), {})[weight.name] = _spelling(weight.name, role)
    cases = []
    for spelled in peers.values():
        part, counts = context.roles[next(iter(spelled))].part, Counter(spelled.values())
        usual = part if context.has_llamas_names else max(counts, key=lambda each: (counts[each], each == part))
        held = {context.roles[name] for name, spelling in spelled.items() if spelling == usual}  # so it is a stray
        others = (name for name in spelled if context.roles[name] not in held)
        cases += [Violation(name, f"is named {spelled[name]}, where this model has {usual}") for name in others]
    yield from MISNAMED_WEIGHT.over(cases)


def _spelling(name: str, role: Role) -> str:
    """Within its layer, with no expert's number and no wrapper, since those have their own rules."""
    words = (name if role.layer is None else name.removeprefix(f"{module_of(name)}.")).split(".")
    return ".".join(word for word in words if not (word.isdecimal() or word == PEFT_LAYER or word in WRAPPERS))


CHECKS = [spellings]
