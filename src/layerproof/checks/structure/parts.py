"""Does each layer and expert have all its parts? Known forms say so for common names, and peers for any name."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from layerproof.checkpoint.names import SYNONYMS, Role, module_of
from layerproof.checks.structure.survey import Results, Survey, graded
from layerproof.report.findings import Case, Severity
from layerproof.report.rules.structure import MISSING_WEIGHT

# The matrices of a whole attention block or MLP. A block with only some of a form's, and no others, lacks the rest.
FORMS = [
    frozenset(form.split())
    for form in (
        "q_proj k_proj v_proj o_proj",
        "q_proj k_proj v_proj out_proj",
        "q_proj k_proj v_proj dense",
        "qkv_proj o_proj",
        "query_key_value dense",
        "q_proj kv_a_proj_with_mqa kv_b_proj o_proj",
        "q_a_proj q_b_proj kv_a_proj_with_mqa kv_b_proj o_proj",
        "q_a_proj q_b_proj kv_proj o_a_proj o_b_proj",
        "gate_proj up_proj down_proj",
        "gate_up_proj down_proj",
        "fc1 fc2",
        "dense_h_to_4h dense_4h_to_h",
    )
]
OUTPUT_GATES = frozenset({"gate_proj", "g_proj"})  # which an attention block may have besides
BLOCK_NAMES = frozenset({"self_attn", "attention", "mlp", "experts", "*", "shared_expert", "shared_experts"})

# No hybrid leaves out only some of these norms, or one of these blocks without its norm.
CORE_NORMS = frozenset({"input_layernorm", "post_attention_layernorm", "q_a_layernorm", "kv_a_layernorm", "q_norm"})
CORE_NORMS |= {"k_norm", "pre_feedforward_layernorm", "post_feedforward_layernorm"}
CORE_BLOCKS = frozenset({"self_attn", "mlp", "weight"})

# Families whose routers have a bias that balances the experts' load.
BIASED_ROUTERS = frozenset({"deepseek_v3", "deepseek_v32", "kimi_k2", "glm4_moe"})
# What some families leave out of their first layer, with nothing in the config to say so.
FIRST_LAYER_LACKS = {"modernbert-decoder": "input_layernorm", "zaya": "router_states_scale"}

# Quantisers' by-products, buffers that loaders rebuild, and extras that one layer alone has (RWKV, GPT-NeoX-Japanese).
_OPTIONAL = re.compile(
    r"[qkv]_(scale|bias|zero_point)$|\.weight_|put_(scale|zero_point|global|amax|min|max)|quantizer|inv_freq"
    r"|pre_ln|dense_bias"
)
_ROUTER = re.compile(r"gate$|gating|rout")


@dataclass(slots=True)
class Node:
    """A module within a layer, or the layer itself."""

    name: str
    role: Role  # of some weight below it
    children: set[str] = field(default_factory=set)  # all its experts count as one child, "*"
    matrices: set[str] = field(default_factory=set)


def absent_parts(survey: Survey) -> Results:
    if survey.has_blind_spot or survey.checkpoint.foreign_dialect:
        return
    cases: dict[str, tuple[Case, Severity]] = {}
    for (_, path), group in _nodes(survey).items():
        peers = [node for node in group if not _borrows_keys(survey, node)]
        for case, severity in _against_peers(survey, peers):
            cases[case.tensor] = case, severity
        cases |= {case.tensor: (case, "error") for case in _absent_norms(survey, peers)}
        if _usual(path.rpartition(".")[2]) in BLOCK_NAMES:
            spellings = {_usual(child): child for node in peers for child in node.children}
            for node in peers:
                for child in (
                    _against_forms(survey, node)
                    if node.role.stack == survey.decoder or survey.is_mtp(node.role)
                    else ()
                ):
                    name = f"{node.name}.{spellings.get(child) or _spelling(child, node)}"
                    cases[name] = Case(name, "is absent, though the rest of its block is there"), "error"
    yield from graded(MISSING_WEIGHT, cases.values())


def _nodes(survey: Survey) -> dict[tuple[str, str], list[Node]]:
    """By stack and path within the layer, so that each list holds peers."""
    nodes: dict[str, Node] = {}
    groups: dict[tuple[str, str], list[Node]] = {}
    for name, role in survey.roles.items():
        if role.layer is None or _OPTIONAL.search(name):
            continue
        weight = survey.checkpoint.weights.get(name)
        is_bias = name.endswith(".bias")
        parent, path = module_of(name), ""
        steps = name.removeprefix(parent).split(".")[1:]
        for depth, step in enumerate(steps if is_bias else [*steps, "weight"], start=1):
            if (node := nodes.get(parent)) is None:
                node = nodes[parent] = Node(parent, role)
                groups.setdefault((role.stack, path), []).append(node)
            child = "*" if step.isdecimal() and path.endswith("experts") else step
            node.children.add(child)
            if depth == len(steps) and (len(weight.shape) != 1 if weight else step.endswith("_proj")):
                node.matrices.add(_usual(child))
            parent, path = f"{parent}.{step}", f"{path}.{child}"
    return groups


def _against_peers(survey: Survey, peers: list[Node]) -> Iterator[tuple[Case, Severity]]:
    """A module whose children are only some of a peer's lacks the rest, unless the config sets the two apart."""
    variants: dict[frozenset[str], list[Node]] = {}
    for node in peers:
        variants.setdefault(frozenset(node.children), []).append(node)
    if len(variants) < 2:
        return
    kinds = {children: Counter(_kind(survey, node) for node in nodes) for children, nodes in variants.items()}
    layers = {children: {node.role.layer for node in nodes} for children, nodes in variants.items()}
    for children, nodes in variants.items():
        fuller = sorted((other for other in variants if children < other), key=lambda other: -len(variants[other]))
        for node in nodes if fuller else ():
            kind = _kind(survey, node)
            for other in fuller:
                absent = {_usual(child) for child in other - children}
                if _is_first_layer_quirk(survey, node, absent):
                    break
                is_certain = absent <= CORE_BLOCKS or node.role.layer in layers[other]
                if is_certain or kinds[other][kind] >= kinds[children][kind]:
                    severity: Severity = "error" if is_certain or kinds[children][kind] == 1 else "warning"
                    detail = f"is absent, though {variants[other][0].name} has its like"
                    yield from ((Case(f"{node.name}.{child}", detail), severity) for child in sorted(other - children))
                    break


def _absent_norms(survey: Survey, peers: list[Node]) -> Iterator[Case]:
    """Layers of different kinds still have the same norms, if they have as many blocks to put them around."""
    variants = {frozenset(node.children): node for node in peers}
    norms = {children: {child for child in children if "norm" in child.lower()} for children in variants}
    for node in peers if len(variants) > 1 else ():
        ours = frozenset(node.children)
        for theirs, peer in variants.items():
            absent = norms[theirs] - ours
            usual = set(map(_usual, absent))
            is_alike = len(ours - norms[ours]) >= len(theirs - norms[theirs])
            if (
                norms[ours] < norms[theirs]
                and usual <= CORE_NORMS
                and is_alike
                and not _is_first_layer_quirk(survey, node, usual)
            ):
                yield from (
                    Case(f"{node.name}.{norm}", f"is absent, though {peer.name} has its like")
                    for norm in sorted(absent)
                )


def _is_first_layer_quirk(survey: Survey, node: Node, absent: set[str]) -> bool:
    return node.role.layer == 0 and absent == {FIRST_LAYER_LACKS.get(survey.architecture.family)}


def _borrows_keys(survey: Survey, node: Node) -> bool:
    """An attention block that uses an earlier layer's keys and values has no weights for them."""
    return "q_proj" in node.matrices and survey.architecture.borrows_keys(node.role.layer or 0)


def _kind(survey: Survey, node: Node) -> Hashable:
    if survey.is_mtp(node.role):
        return node.role.layer
    return survey.architecture.kind_of(node.role.layer or 0) if node.role.stack == survey.decoder else None


def _against_forms(survey: Survey, node: Node) -> list[str]:
    children = {_usual(child) for child in node.children}
    if "experts" in children or "gate" in node.matrices:
        return _absent_from_moe(survey, node, children)
    matrices = node.matrices - OUTPUT_GATES if node.matrices & {"q_proj", "o_proj"} else node.matrices
    if not matrices or matrices in FORMS or _is_short_by_design(survey, node):
        return []
    form = min((form for form in FORMS if matrices < form), key=len, default=frozenset())
    return sorted(form - children)


def _is_short_by_design(survey: Survey, node: Node) -> bool:
    config = survey.architecture.config
    if node.matrices == {"up_proj", "down_proj"}:  # an MLP without a gate, or with the gate inside up_proj
        weights = (survey.checkpoint.weights.get(f"{node.name}.{child}") for child in node.children)
        is_gated = config.get("mlp_hidden_act", config.get("hidden_act")) in ("silu", "swiglu")
        return not is_gated or len({frozenset(weight.shape) for weight in weights if weight}) > 1
    return node.matrices == {"q_proj", "k_proj", "o_proj"} and bool(config.get("attention_k_eq_v"))


def _absent_from_moe(survey: Survey, node: Node, children: set[str]) -> list[str]:
    if "experts" not in children:
        return ["experts"] if all(child == "gate" or "shared" in child for child in children) else []
    absent = [] if any(map(_ROUTER.search, children - {"shared_expert_gate"})) else ["gate"]
    for child, key in (("shared_experts", "n_shared_experts"), ("shared_expert", "shared_expert_intermediate_size")):
        if survey.architecture.size(key) and not any("shared" in name for name in children - {"shared_expert_gate"}):
            absent.append(child)
    if "gate" in children and survey.architecture.family in BIASED_ROUTERS:
        spellings = (f"{node.name}.gate.{leaf}" for leaf in ("e_score_correction_bias", "bias"))
        absent += [] if any(name in survey.roles for name in spellings) else ["gate.e_score_correction_bias"]
    return absent


def _usual(child: str) -> str:
    return SYNONYMS.get(child, child)


def _spelling(usual: str, node: Node) -> str:
    """The native name if the module's other children have theirs."""
    is_native = any(child in SYNONYMS and _usual(child) in node.matrices for child in node.children)
    return next((native for native, name in SYNONYMS.items() if name == usual and is_native), usual)
