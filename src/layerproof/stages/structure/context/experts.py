"""Finds the experts that are stored just as their neighbours are. They make up nearly all of a large model's names."""

from collections.abc import Container, Hashable, Iterable, Mapping

from layerproof.formats.weight import Weight
from layerproof.models.names import Role

KEPT = 3  # of a layer's experts: enough that one which is odd elsewhere is still outvoted


def repeated_experts(weights: Iterable[Weight], roles: Mapping[str, Role], named: Container[int]) -> set[str]:
    """The weights of all but a few experts, in each layer whose experts all have the same names, dtypes and shapes.

    The experts in `named`, which a config may treat differently, are never among them.
    """
    layers: dict[Hashable, dict[int, list[Weight]]] = {}
    for weight in weights:
        role = roles[weight.name]
        if role.expert is not None:
            layers.setdefault((role.stack, role.layer), {}).setdefault(role.expert, []).append(weight)
    repeated: set[str] = set()
    for experts in layers.values():
        spare = [number for number in experts if number not in named][KEPT:]
        if spare and len({_layout(number, own) for number, own in experts.items()}) == 1:
            repeated.update(weight.name for number in spare for weight in experts[number])
    return repeated


def _layout(expert: int, weights: list[Weight]) -> Hashable:
    tag = f"experts.{expert}."
    return tuple(
        [(each.name.replace(tag, "", 1), each.dtype, each.shape) for weight in weights for each in weight.tensors]
    )
