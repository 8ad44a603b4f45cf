"""The modules that engines build from a checkpoint's weights. It is their names that a config's lists are tried on."""

from collections.abc import Mapping
from typing import Any

from layerproof.engines.engine import FUSED_GROUPS, Module, ModuleKind, Spellings
from layerproof.formats.dialects import nested_text_config
from layerproof.models.families import family_of
from layerproof.models.names import Role

# Configs name layers as transformers holds them, which is not always as it saves them. Engines map between the two.
PREFIXES = ("", "model.", "language_model.", "model.language_model.", "language_model.model.")
HEAD = Role("", None, None, "lm_head")


class Modules:
    """Those of one checkpoint, given its config.json and the role of each weight."""

    def __init__(self, config: Mapping[str, Any], roles: Mapping[str, Role]) -> None:
        nested = nested_text_config(config)
        self._names = {role: name for name, role in roles.items() if not role.expert}
        self._sparse = {(role.stack, role.layer) for role in self._names if role.is_routed}
        self.model_type = str({**config, **nested}.get("model_type"))
        self._is_known = family_of({**config, **nested}).known_shapes
        # A language model that was taken out of a multimodal one is often still listed by its names there.
        is_extracted = self.model_type.endswith("_text") and self.model_type != "gemma3_text"
        self.is_bare = self._is_known and not (nested or is_extracted)  # its modules have their tensors' own names
        self._experts: dict[tuple[str, int | None], Module] = {}

    def holding(self, name: str, role: Role) -> Module:
        """The module that this weight is loaded into."""
        if role.is_routed:
            if (role.stack, role.layer) not in self._experts:
                self._experts[role.stack, role.layer] = self._of_experts(name, role)
            return self._experts[role.stack, role.layer]
        kind = self._kind(role)
        may_be_fused = kind is ModuleKind.LINEAR and "cross_attn" not in role.part
        for leaves, fused in FUSED_GROUPS.items():
            if may_be_fused and role.leaf in leaves and len(members := self._siblings(role, leaves)) > 1:
                names = tuple(dict.fromkeys(f"{each.rpartition('.')[0]}.{fused}" for each in members[0]))
                return self._module(kind, name, role, names, members)
        return self._module(kind, name, role, self._spellings(name, role))

    def tied_head(self) -> Module:
        """Engines may build it though it has no tensor."""
        name = self._names.get(HEAD, HEAD.part)
        return self._module(ModuleKind.TIED_HEAD, name, HEAD, self._spellings(name, HEAD))

    def _kind(self, role: Role) -> ModuleKind:
        if role.is_router and (role.stack, role.layer) in self._sparse and "attn" not in role.part:
            return ModuleKind.ROUTER
        if self.model_type == "deepseek_v4" and "compressor" in role.part and role.leaf in ("kv_proj", "gate_proj"):
            return ModuleKind.COMPRESSOR
        outer = {"lm_head": ModuleKind.HEAD, "embed_tokens": ModuleKind.EMBEDDING} if role.layer is None else {}
        return outer.get(role.part, ModuleKind.LINEAR)

    def _of_experts(self, name: str, role: Role) -> Module:
        leaves = ("gate_proj", "up_proj", "down_proj")
        holders = (each.rpartition(".")[0].partition(".experts")[0] for each in self._spellings(name, role))
        names = tuple(dict.fromkeys(f"{holder}.experts" for holder in holders))
        of_a_stack = tuple(tuple(f"{each}.0.{leaf}" for each in names) for leaf in leaves)
        members = self._siblings(role._replace(expert=0), leaves) or of_a_stack
        return self._module(ModuleKind.EXPERTS, name, role, names, members)

    def _siblings(self, role: Role, leaves: tuple[str, ...]) -> tuple[Spellings, ...]:
        present = (sibling for sibling in map(role.sibling, leaves) if sibling in self._names)
        return tuple(self._spellings(self._names[sibling], sibling) for sibling in present)

    def _spellings(self, name: str, role: Role) -> Spellings:
        usual = _usual(role) if role.part == "lm_head" else f"model.{_usual(role)}"
        return (name,) if self.is_bare and name == usual else tuple(spellings(name, role))

    def _module(
        self, kind: ModuleKind, name: str, role: Role, names: Spellings, members: tuple[Spellings, ...] = ()
    ) -> Module:
        is_renamed = kind is not ModuleKind.EXPERTS and not name.endswith(role.part)
        is_known = self._is_known and role.stack in ("", "layers") and not is_renamed
        return Module(kind, names, members, self.model_type, is_known)


def spellings(name: str, role: Role) -> list[str]:
    """The names by which a config may list a weight."""
    names = [name, name.removeprefix("model."), f"model.{name}"]
    if role.stack in ("", "layers"):
        native = name[name.find("layers.") :] if role.layer is not None else _usual(role)
        names += [prefix + ending for ending in (_usual(role), native) for prefix in PREFIXES]
    if role.part == "embed_tokens":
        names.append("Embedding")  # its class
    return list(dict.fromkeys(names))


def _usual(role: Role) -> str:
    """The name as transformers has it, without `model.`."""
    part = role.part if role.expert is None else role.part.replace("experts", f"experts.{role.expert}", 1)
    return part if role.layer is None else f"layers.{role.layer}.{part}"
