"""The parts that a layer should have, by the form of its blocks and by its family. It sees what all layers lack."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from layerproof.core.findings import Violation
from layerproof.models.names import PEFT_LAYER, SYNONYMS, Role, module_of, usual_spelling
from layerproof.stages.structure.context import StructureContext

# Quantisers' by-products, buffers that loaders rebuild, and extras that one layer alone has (RWKV, GPT-NeoX-Japanese).
_OPTIONAL = re.compile(
    r"[qkv]_(scale|bias|zero_point)$|\.weight_|put_(scale|zero_point|global|amax|min|max)|quantizer|inv_freq"
    r"|pre_ln|dense_bias|\.(qzeros|g_idx|_weight_\w+)$"
    r"|_proj\.\w+_(input|output)$|_(q_attn|k_cache)$"  # a rotation that the layers share is stored once
)


@dataclass(slots=True)
class Node:
    """A module within a layer, or the layer itself."""

    name: str
    role: Role  # of some weight below it
    children: set[str] = field(default_factory=set)  # all its experts count as one child, "*"
    matrices: set[str] = field(default_factory=set)  # the children that are matrices, in their usual spelling


def peer_groups(context: StructureContext) -> dict[tuple[str, str], list[Node]]:
    """By stack and path within the layer, so that each list holds peers."""
    nodes: dict[str, Node] = {}
    groups: dict[tuple[str, str], list[Node]] = {}
    for name, role in context.roles.items():
        if role.layer is None or _OPTIONAL.search(name):
            continue
        weight = context.checkpoint.weights.get(name)
        is_bias = name.endswith(".bias")
        parent, path = module_of(name), ""
        steps = [step for step in name.removeprefix(parent).split(".")[1:] if step != PEFT_LAYER]
        for depth, step in enumerate(steps if is_bias else [*steps, "weight"], start=1):
            if (node := nodes.get(parent)) is None:
                node = nodes[parent] = Node(parent, role)
                groups.setdefault((role.stack, path), []).append(node)
            child = "*" if step.isdecimal() and path.endswith("experts") else step
            node.children.add(child)
            if depth == len(steps) and (len(weight.shape) != 1 if weight else step.endswith("_proj")):
                node.matrices.add(usual_spelling(child))
            parent, path = f"{parent}.{step}", f"{path}.{child}"
    return groups


# The matrices of a whole attention block or MLP. A block with only some of a form's, and no others, lacks the rest.
FORMS = [
    frozenset(form.split())
    for form in (
        "q_proj k_proj v_proj o_proj",
        "q_proj k_proj v_proj out_proj",
        "q_proj k_proj v_proj dense",
        "wq wk wv wo",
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
_ROUTER = re.compile(r"gate$|gating|rout")
_HAS_A_WEIGHT = frozenset().union(*FORMS, {"gate", "router", "input_layernorm", "post_attention_layernorm"})
_BESIDE_A_WEIGHT = frozenset({"bias", "e_score_correction_bias", "tid2eid"})


def left_with_a_bias(context: StructureContext, path: str, peers: list[Node]) -> Iterator[Violation]:
    """To the block around it, such a module seems to be there."""
    for node in peers if usual_spelling(path.rpartition(".")[2]) in _HAS_A_WEIGHT else ():
        if node.children <= _BESIDE_A_WEIGHT and context.is_language_model(node.role):
            yield Violation(f"{node.name}.weight", f"is absent, though its {min(node.children)} is there")


def against_forms(context: StructureContext, path: str, peers: list[Node]) -> Iterator[Violation]:
    if usual_spelling(path.rpartition(".")[2]) not in BLOCK_NAMES:
        return
    spellings = {usual_spelling(child): child for node in peers for child in node.children}
    for node in peers:
        if context.is_language_model(node.role):
            for child in _absent_children(context, node):
                name = f"{node.name}.{spellings.get(child) or _spelling(child, node)}"
                yield Violation(name, "is absent, though the rest of its block is there")


def _absent_children(context: StructureContext, node: Node) -> list[str]:
    children = {usual_spelling(child) for child in node.children}
    if "experts" in children or "gate" in node.matrices:
        return _absent_from_moe(context, node, children)
    matrices = node.matrices - OUTPUT_GATES if node.matrices & {"q_proj", "o_proj"} else node.matrices
    if not matrices or matrices in FORMS or _is_short_by_design(context, node):
        return []
    form = min((form for form in FORMS if matrices < form), key=len, default=frozenset())
    return sorted(form - children)


def _is_short_by_design(context: StructureContext, node: Node) -> bool:
    config = context.architecture.config
    if node.matrices == {"up_proj", "down_proj"}:  # an MLP without a gate, or with the gate inside up_proj
        weights = (context.checkpoint.weights.get(f"{node.name}.{child}") for child in node.children)
        is_gated = config.get("mlp_hidden_act", config.get("hidden_act")) in ("silu", "swiglu")
        return not is_gated or len({frozenset(weight.shape) for weight in weights if weight}) > 1
    return node.matrices == {"q_proj", "k_proj", "o_proj"} and bool(config.get("attention_k_eq_v"))


def _absent_from_moe(context: StructureContext, node: Node, children: set[str]) -> list[str]:
    if "experts" not in children:
        return ["experts"] if all(child == "gate" or "shared" in child for child in children) else []
    absent = [] if any(map(_ROUTER.search, children - {"shared_expert_gate"})) else ["gate"]
    for child, key in (("shared_experts", "n_shared_experts"), ("shared_expert", "shared_expert_intermediate_size")):
        if context.architecture.size(key) and not any("shared" in name for name in children - {"shared_expert_gate"}):
            absent.append(child)
    if "gate" in children and context.architecture.family.router_bias:
        spellings = (f"{node.name}.gate.{leaf}" for leaf in ("e_score_correction_bias", "bias"))
        absent += [] if any(name in context.roles for name in spellings) else ["gate.e_score_correction_bias"]
    return absent


def _spelling(usual: str, node: Node) -> str:
    """The native name if the module's other children have theirs."""
    is_native = any(child in SYNONYMS and usual_spelling(child) in node.matrices for child in node.children)
    return next((native for native, name in SYNONYMS.items() if name == usual and is_native), usual)


NATIVE = {usual: native for native, usual in SYNONYMS.items()}

# What makes a layer past the declared count an MTP layer, whether or not the config declares one.
MTP_PARTS = ("eh_proj", "enorm", "hnorm")
MTP_IN_HALVES = ("e_proj", "h_proj", "enorm", "hnorm")
# Parts of which a layer, or the model outside its layers, has all or none.
TOGETHER = [
    ("mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"),
    ("mtp.fc_embedding", "mtp.fc_hidden"),
    *(
        (f"self_attn.{module}.kv_proj", f"self_attn.{module}.gate_proj")
        for module in ("compressor", "compressor.indexer")
    ),
]


def against_family(context: StructureContext) -> Iterator[Violation]:
    yield from _absent_from_layers(context)
    yield from _absent_from_sets(context)


def _absent_from_sets(context: StructureContext) -> Iterator[Violation]:
    names = {role: name for name, role in context.roles.items() if role.expert is None}
    for role, name in names.items():
        in_halves = any(role.sibling(half) in names for half in MTP_IN_HALVES[:2])
        for parts in (MTP_IN_HALVES if in_halves else MTP_PARTS, *TOGETHER):
            for absent in (role._replace(part=part) for part in parts if role.part in parts):
                if absent not in names and (role.layer is not None or parts in TOGETHER):
                    if _is_not_needed(context, absent, parts, names):
                        continue
                    module, _, leaf = name.rpartition(".")
                    spelled = absent.leaf if leaf == role.leaf else NATIVE.get(absent.leaf, absent.leaf)
                    yield Violation(f"{module}.{spelled}", f"is absent, though {name} is there")


def _is_not_needed(context: StructureContext, absent: Role, parts: tuple[str, ...], present: Iterable[Role]) -> bool:
    """A projection that joins an MTP module to the model may have any name: another one beside it does its work."""
    if absent.leaf == "gate_proj":
        return not context.architecture.pools_keys(absent.layer or 0)
    others = (role for role in present if role.part not in parts and role.sibling(absent.leaf) == absent)
    return absent.leaf in ("fc", "eh_proj") and any(re.search(r"proj|fc(?!_norm)", role.leaf) for role in others)


def _absent_from_layers(context: StructureContext) -> Iterator[Violation]:
    architecture, layers = context.architecture, context.layers.get(context.decoder, {})
    held: dict[int, dict[str, str]] = {}  # each layer's parts, and how the checkpoint spells them
    for name, role in context.roles.items():
        if role.layer is not None and context.in_decoder(role):
            held.setdefault(role.layer, {})[role.part] = name.removeprefix(layers[role.layer])
    endings = {part: ending for parts in held.values() for part, ending in parts.items()}
    wanted = [*architecture.family.layer_parts, *(part for part in architecture.family.all_or_none if part in endings)]
    if not any(part.startswith("self_attn.") and part.endswith("_proj") for part in endings):  # spelled otherwise
        wanted = [part for part in wanted if not part.startswith("self_attn.")]
    for layer, parts in held.items():
        for part in wanted:
            if part == "hidden_norm" and layer:  # only a draft's first layer reads the target's state
                continue
            if not any(f"{each}.".startswith(f"{part}.") for each in parts):
                name = layers[layer] + endings.get(part, f".{part}")
                yield Violation(name, f"is absent, though every layer of a {architecture.model_type} model has one")
