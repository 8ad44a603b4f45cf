"""Does each layer and expert have all its parts? Known forms say so for common names, and peers for any name."""

from collections import Counter
from collections.abc import Hashable, Iterator

from layerproof.core.findings import Rule, Severity, Violation
from layerproof.formats.dialects.foreign import is_opaque
from layerproof.models.names import Role, role_of, usual_spelling
from layerproof.stages.structure.context import Findings, StructureContext, condensed_first, graded
from layerproof.stages.structure.tensors.expected_parts import (
    Node,
    against_family,
    against_forms,
    left_with_a_bias,
    peer_groups,
)

# No hybrid leaves out only some of these norms, or one of these blocks without its norm.
CORE_NORMS = frozenset({"input_layernorm", "post_attention_layernorm", "q_a_layernorm", "kv_a_layernorm", "q_norm"})
CORE_NORMS |= {"k_norm", "pre_feedforward_layernorm", "post_feedforward_layernorm"}
CORE_BLOCKS = frozenset({"self_attn", "mlp", "weight"})
MISSING_WEIGHT = Rule(
    "missing-weight",
    summary="A projection, norm, router, bias, embedding or head is absent.",
    why="Engines skip their check for unloaded weights on quantised models, and serve whatever was in memory. When "
    "several layers lack a part that layerproof does not know, it may be by design, and the finding is a warning. "
    "So it is for a whole vision tower, which text-only serving does not need.",
    hint="Export again, or copy the tensor from the source model if it is not quantised.",
    repair="with --source",
)


@condensed_first
def absent_parts(context: StructureContext) -> Findings:
    if context.has_unread_shard or is_opaque(context.checkpoint.foreign_dialect):
        return
    cases: dict[str, tuple[Violation, Severity]] = {}  # several witnesses may miss one tensor
    for (stack, path), group in peer_groups(context).items():
        if any(map(str.isdecimal, stack.split("."))):  # one stage of a codec, whose first block changes the width
            continue
        peers = [node for node in group if not _borrows_keys(context, node)]
        cases |= {case.tensor: (case, severity) for case, severity in _against_peers(context, peers)}
        expected = (*against_forms(context, path, peers), *left_with_a_bias(context, path, peers))
        for case in (*_absent_norms(context, peers), *expected):
            cases[case.tensor] = case, "error"
    witnessed = {role_of(name) for name, (_, severity) in cases.items() if severity == "error"}
    cases |= {case.tensor: (case, "error") for case in against_family(context) if not _is_reported(case, witnessed)}
    yield from graded(MISSING_WEIGHT, cases.values())


def _is_reported(case: Violation, witnessed: set[Role]) -> bool:
    """Under another spelling, or with the module that should hold it."""
    role = role_of(case.tensor)
    return not witnessed.isdisjoint((role, role._replace(part=role.part.rpartition(".")[0])))


def _against_peers(context: StructureContext, peers: list[Node]) -> Iterator[tuple[Violation, Severity]]:
    """A module whose children are only some of a peer's lacks the rest, unless the config sets the two apart."""
    variants: dict[frozenset[str], list[Node]] = {}
    for node in peers:
        variants.setdefault(frozenset(node.children), []).append(node)
    if len(variants) < 2:
        return
    kinds = {children: Counter(_kind(context, node) for node in nodes) for children, nodes in variants.items()}
    layers = {children: {node.role.layer for node in nodes} for children, nodes in variants.items()}
    for children, nodes in variants.items():
        fuller = sorted((other for other in variants if children < other), key=lambda other: -len(variants[other]))
        for node in nodes if fuller else ():
            kind = _kind(context, node)
            for other in fuller:
                absent = {usual_spelling(child) for child in other - children}
                if _is_first_layer_quirk(context, node, absent):
                    break
                is_certain = absent <= CORE_BLOCKS or node.role.layer in layers[other]
                having, lacking = kinds[other][kind], kinds[children][kind]
                alternates = having == lacking > 1 and not context.is_language_model(node.role)
                is_one_off = (having == 1 or lacking > 1) and context.is_mtp(node.role)  # some MTP layers have more
                if is_certain or (having >= lacking and not alternates and not is_one_off):
                    severity: Severity = "error" if is_certain or lacking == 1 else "warning"
                    detail = f"is absent, though {variants[other][0].name} has its like"
                    yield from (
                        (Violation(f"{node.name}.{child}", detail), severity) for child in sorted(other - children)
                    )
                    break


def _absent_norms(context: StructureContext, peers: list[Node]) -> Iterator[Violation]:
    """Layers of different kinds still have the same norms, if they have as many blocks to put them around."""
    variants = {frozenset(node.children): node for node in peers}
    norms = {children: {child for child in children if "norm" in child.lower()} for children in variants}
    for node in peers if len(variants) > 1 else ():
        ours = frozenset(node.children)
        for theirs in (theirs for theirs in variants if norms[ours] < norms[theirs]):
            our_blocks, their_blocks = ours - norms[ours], theirs - norms[theirs]
            is_alike = len(our_blocks) >= len(their_blocks) and not our_blocks.isdisjoint(their_blocks)
            absent = {usual_spelling(norm): norm for norm in sorted(norms[theirs] - ours)}
            if is_alike and absent.keys() <= CORE_NORMS and not _is_first_layer_quirk(context, node, set(absent)):
                detail = f"is absent, though {variants[theirs].name} has its like"
                yield from (Violation(f"{node.name}.{norm}", detail) for norm in absent.values())


def _is_first_layer_quirk(context: StructureContext, node: Node, absent: set[str]) -> bool:
    return node.role.layer == 0 and absent == {context.architecture.family.first_layer_lacks}


def _borrows_keys(context: StructureContext, node: Node) -> bool:
    """An attention block that uses an earlier layer's keys and values has no weights for them."""
    return "q_proj" in node.matrices and context.architecture.borrows_keys(node.role.layer or 0)


def _kind(context: StructureContext, node: Node) -> Hashable:
    if context.is_mtp(node.role):
        return "mtp"
    return context.architecture.kind_of(node.role.layer or 0) if node.role.stack == context.decoder else None


CHECKS = [absent_parts]
