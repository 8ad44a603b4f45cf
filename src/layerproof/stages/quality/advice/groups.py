"""The groups of projections that an engine lets one leave unquantised, and what each is called."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from layerproof.engines.engine import FUSED_GROUPS
from layerproof.formats.weight import Format
from layerproof.models.names import Role, natural_order, role_of
from layerproof.streaming.binding import Binding
from layerproof.streaming.plan import LoadPlan

BF16_BYTES = 2

_WITHIN_EXPERTS = re.compile(r"(?<=\.experts)\..*")


@dataclass(frozen=True, eq=False)
class ProjectionGroup:
    """A projection, a fused group of them, or all the routed experts of a layer."""

    originals: dict[Binding, Binding]  # each of the checkpoint's tensors, and the source's in its place

    @property
    def added_bytes(self) -> int:
        stored = {tensor for binding in self.originals for tensor in binding.tensors}
        restored = sum(binding.like.numel() * BF16_BYTES for binding in self.originals)
        return restored - sum(tensor.length for tensor in stored)

    @property
    def modules(self) -> list[str]:
        """As the checkpoint names them."""
        return _modules(part.weight.name for binding in self.originals for part in binding.parts)

    @property
    def source_modules(self) -> list[str]:
        """As transformers names them once it has loaded the source, which is what a quantiser sees."""
        return _modules(original.target.removesuffix(".weight") for original in self.originals.values())


def projection_groups(plan: LoadPlan, source: LoadPlan) -> list[ProjectionGroup]:
    """Those that are quantised, and that the source has all of."""
    in_source = {role_of(target): binding for target, binding in source.bindings.items()} | source.bindings
    quantised = {
        binding: role_of(binding.parts[0].weight.name)
        for binding in plan.bindings.values()
        if any(part.weight.format is not Format.PLAIN for part in binding.parts)
    }
    present = set(quantised.values())
    members: dict[Role, list[Binding]] = defaultdict(list)
    for binding, role in quantised.items():
        members[_leader(role, present)].append(binding)
    groups = []
    for bindings in members.values():
        found = {each: in_source.get(each.target) or in_source.get(role_of(each.target)) for each in bindings}
        originals = {each: theirs for each, theirs in found.items() if theirs and theirs.like.shape == each.like.shape}
        if len(originals) == len(bindings):
            groups.append(ProjectionGroup(originals))
    return groups


def _leader(role: Role, present: set[Role]) -> Role:
    """What all the members of a group share."""
    if role.is_routed:
        return role._replace(expert=None, part=f".{role.part}".partition(".experts.")[0] + ".experts")
    fused = (role.sibling(leaf) for leaves in FUSED_GROUPS if role.leaf in leaves for leaf in leaves)
    return next((member for member in fused if member in present), role)


def _modules(names: Iterator[str]) -> list[str]:
    return sorted({_WITHIN_EXPERTS.sub("", name) for name in names}, key=natural_order)


def for_modelopt(module: str) -> str:
    """Its quantizers lie inside it, and are matched by wildcards."""
    return f"{module}.*"


def for_llmcompressor(module: str) -> str:
    """It quantises each expert's matrices as modules of their own, so only a pattern reaches them."""
    return rf"re:{re.escape(module)}\..*" if module.endswith(".experts") else module
