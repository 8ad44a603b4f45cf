"""What vLLM and SGLang have in common in reading a quantisation config."""

from collections.abc import Callable, Sequence

from layerproof.engines.engine import DIVIDED, Module, ModuleKind
from layerproof.formats.declaration import PLAIN, Declaration, Scheme

# What the target `Linear` reaches. The head's class is ParallelLMHead.
LINEAR_BY_CLASS = (ModuleKind.LINEAR, ModuleKind.ROUTER, ModuleKind.COMPRESSOR)


def all_or_none(module: Module, is_listed: Callable[[Sequence[str]], bool]) -> bool | None:
    """Whether a list has a module's own name, or all members of a fused group. None if it has only some of them."""
    if is_listed(module.names):
        return True
    members = {is_listed(member) for member in module.members if module.kind is ModuleKind.LINEAR}
    return None if len(members) > 1 else True in members


def read_compressed_tensors(
    declaration: Declaration, module: Module, is_ignored: Callable[[Sequence[str]], bool]
) -> Scheme | None:
    """A target may be a module's name, its members' names or a part of its class's."""

    def named(names: Sequence[str]) -> list[Scheme | None]:
        """The scheme of each group whose targets have one of these names. The first one counts."""
        return [scheme for targets, scheme in declaration.groups if targets.matches_regex(names)]

    if module.kind is ModuleKind.EXPERTS:  # the first expert speaks for them all
        schemes = {PLAIN if is_ignored(each) else [*named(each), declaration.default][0] for each in module.members}
        return None if None in schemes else DIVIDED if len(schemes) > 1 else schemes.pop()
    if (ignored := all_or_none(module, is_ignored)) is not False:
        return PLAIN if ignored else DIVIDED
    members = [named(member) for member in module.members]
    by_members = members[0] if members and all(members) else []
    by_class = declaration.default if module.kind in LINEAR_BY_CLASS else PLAIN
    return [*named(module.names), *by_members, by_class][0]
