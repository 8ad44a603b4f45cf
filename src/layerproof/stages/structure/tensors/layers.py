"""Is every layer and every expert there, and what a model has outside its layers?"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from layerproof.checkpoint.lone_scales import TABLE_PART, is_table_part
from layerproof.core.findings import NotChecked, Rule, Violation
from layerproof.models.architecture import MAX_COUNT, Architecture
from layerproof.models.config_keys import GENERATES_TEXT
from layerproof.models.names import Role, with_expert
from layerproof.stages.structure.configs.differences import LAYER_COUNT, value_due
from layerproof.stages.structure.context import VISION, Findings, StructureContext
from layerproof.stages.structure.tensors.expected_parts import MTP_PARTS
from layerproof.stages.structure.tensors.parts import MISSING_WEIGHT

# A model whose layers have one of these norms ends with a norm too.
PRE_NORMS = frozenset({"input_layernorm", "post_attention_layernorm", "ln_1", "norm"})

_EMBEDDING = re.compile(r"emb|wte|\.shared$|\.w$")
_HEAD = re.compile(r"head|embed_out|output|unembed|ff_out|predictions|\bout\b")
_NORM = re.compile(r"norm|ln_", re.IGNORECASE)
_NOT_MAIN = re.compile(r"\.bias$|_scale$|hc_head|position|token_type|per_layer")
MISSING_LAYER = Rule(
    "missing-layer",
    summary="A layer that the config declares, or that lies between two others, has no tensors.",
    why="A loader that does not insist on every weight serves the layer uninitialised.",
    hint="Export again. If the layer was pruned on purpose, renumber the rest and correct num_hidden_layers.",
    repair="with --source",
)
UNEXPECTED_LAYER = Rule(
    "unexpected-layer",
    summary="There are more decoder layers, or more experts in one, than the config declares.",
    why="transformers drops them and runs a shortened model; engines refuse the unknown names.",
    hint="Correct the count in config.json, or take the config from the model that these weights belong to.",
    repair="with --source, if the config is at fault",
)
MISSING_MTP = Rule(
    "missing-mtp",
    severity="warning",
    summary="The config declares multi-token prediction layers that the checkpoint lacks.",
    why="transformers drops them on loading, so quantisers often lose them. Plain decoding is unharmed; speculative "
    "decoding with MTP fails or accepts no tokens.",
    hint="Copy the MTP tensors from the source and exclude them from quantisation, or set their count to 0.",
    repair="with --source",
)


def layer_count(context: StructureContext) -> Findings:
    if context.has_unread_shard:
        return
    declared = context.architecture.layers
    if context.decoder not in context.layers and any(map(_is_numbered_text_weight, context.roles)):
        yield NotChecked(what="whether any layer is absent", why="it is not plain from their names which are layers")
        return
    yield from MISSING_LAYER.over(_absent_layers(context))
    if not declared:
        yield NotChecked(what="whether the last layers are absent", why="config.json gives no num_hidden_layers")
        return

    present = context.layers.get(context.decoder, {})
    with_mtp = {
        role.layer for role in context.roles.values() if role.part in MTP_PARTS and role.stack == context.decoder
    }
    extra = [n for n in present if n >= declared + context.architecture.possible_mtp_layers and n not in with_mtp]
    detail = f"lies past the {declared} layers that config.json declares"
    due = value_due(LAYER_COUNT, 1 + max(extra, default=0))
    yield from UNEXPECTED_LAYER.over(Violation(present[n], detail, subject=due) for n in extra)

    if context.architecture.mtp_layers and not any(map(context.is_mtp, context.roles.values())):
        name = f"{_stem(context, context.decoder)}.{declared}"
        count = context.architecture.mtp_layers
        message = f"config.json declares MTP layers ({count}), but there is neither {name} nor any mtp.* tensor."
        yield MISSING_MTP.at(message, [name])


MISSING_EXPERT = Rule(
    "missing-expert",
    summary="An expert that the router can choose has no tensors.",
    why="Engines allocate all of a layer's experts at once and do not notice one that is never filled. Only the "
    "tokens routed to it go wrong.",
    hint="Export again, and check that experts which calibration never reached are written too.",
    repair="with --source, unless input scales are lost too",
)


def expert_count(context: StructureContext) -> Findings:
    if context.has_unread_shard:
        return
    groups: dict[Role, dict[int, str]] = {}  # a weight of each expert, by the module that holds the experts
    by_part: defaultdict[tuple[str, int | None, str], dict[int, str]] = defaultdict(dict)
    for name, (stack, layer, expert, part) in context.roles.items():
        if expert is not None:
            by_part[stack, layer, part][expert] = name
    for (stack, layer, part), having in by_part.items():
        experts = groups.setdefault(Role(stack, layer, None, part.partition("experts")[0]), {})
        experts |= having | experts
    counts: dict[tuple[str, str], set[int]] = {}  # among peers
    for holder, experts in groups.items():
        counts.setdefault((holder.stack, holder.part), set()).add(1 + max(experts))
    cases, extra = [], []
    for holder, experts in groups.items():
        first, theirs = next(iter(experts.values())), counts[holder.stack, holder.part]
        is_routed = context.is_language_model(holder) and not holder.part.endswith("_")
        rows, count = _router_rows(context, first), context.architecture.experts if is_routed else 0
        if context.is_mtp(holder) and rows in context.architecture.sizes_named("_experts"):
            count = rows  # MTP layers may have a count of their own
        count = count or rows or (max(theirs) if len(theirs) < 3 or is_routed else 1 + max(experts))
        sample = re.sub(r"(experts\.\d+).*", r"\1", first)
        detail = f"is absent; its layer has {len(experts):,} of {count:,} experts"
        cases += [Violation(with_expert(sample, n), detail) for n in range(min(count, MAX_COUNT)) if n not in experts]
        if is_routed and not _are_several_sets(context, experts, count):
            detail = f"lies past the {count:,} experts that its layer can choose from"
            extra += [Violation(with_expert(sample, n), detail) for n in experts if n >= max(count, rows)]
    yield from MISSING_EXPERT.over(cases)
    yield from UNEXPECTED_LAYER.over(extra)


def _are_several_sets(context: StructureContext, experts: dict[int, str], count: int) -> bool:
    """Whole sets of differently built experts that are numbered on, such as one for text and one for images."""
    if len(experts) == count or len(experts) % count or context.architecture.family.known_shapes:
        return False
    weights = (context.checkpoint.weights.get(name) for name in experts.values())
    return len({weight.shape for weight in weights if weight}) == len(experts) // count


def outer_modules(context: StructureContext) -> Findings:
    """The embedding, the final norm and the head."""
    if context.has_unread_shard or not context.architecture.size("vocab_size") or context.decoder not in context.layers:
        return
    if context.checkpoint.is_draft:  # it may borrow from its target
        return
    outside = [
        name
        for name, role in context.condensed.roles.items()
        if role.layer is None and not (context.is_mtp(role) or VISION.search(name) or _NOT_MAIN.search(name))
    ]
    norms = [name for name in outside if _NORM.search(name)]
    heads = [name for name in outside if _HEAD.search(name) and name not in norms]
    embeddings = [name for name in outside if _EMBEDDING.search(name) and name not in norms + heads]
    if context.has_llamas_names:  # so a value head, say, cannot stand in
        heads = [name for name in heads if context.roles[name].leaf == "lm_head"]
        embeddings = [name for name in embeddings if context.roles[name].leaf == "embed_tokens"]
    is_untied = context.config.needs_head
    generates = GENERATES_TEXT.search(str(context.checkpoint.config.get("architectures")))
    is_pre_norm = any(role.part in PRE_NORMS and context.in_decoder(role) for role in context.roles.values())
    prefix = re.sub(r"[^.]+$", "", _stem(context, context.decoder))
    cases = []
    if not embeddings and (is_untied or not heads):  # of a tied pair, either may be the one that is stored
        cases.append(Violation(f"{prefix}embed_tokens", "is absent"))
    if is_pre_norm and not norms and context.architecture.family.final_norm:
        cases.append(Violation(f"{prefix}norm", "is absent"))
    held = {role.part for role in context.condensed.roles.values() if not context.is_mtp(role)}
    for part, inner in context.architecture.family.outer_parts:
        if inner in held and part not in held:
            cases.append(Violation(prefix + part, "is absent"))
    if is_untied and generates and not heads:
        cases.append(Violation("lm_head", "is absent, and config.json does not tie it to the embedding"))
    elif generates and not heads and context.config.tying.top is None:
        yield NotChecked(what="whether lm_head is absent", why="nothing says whether it is tied to the embedding")
    yield from MISSING_WEIGHT.over(cases)


def split_tables(context: StructureContext) -> Findings:
    tables: dict[str, set[int]] = {}
    for weight in filter(is_table_part, context.condensed.weights):
        if part := TABLE_PART.fullmatch(weight.name):
            tables.setdefault(f"{part[1]}.{part[2]}", set()).add(int(part[3]))
    cases = []
    for stem, numbers in tables.items() if not context.has_unread_shard else ():
        declared = (count for count in context.architecture.sizes_named("_parts") if max(numbers) < count <= MAX_COUNT)
        names = (f"{stem}{number}" for number in range(min(declared, default=1 + max(numbers))))
        cases += [Violation(name, "is absent from its table") for name in names if name not in context.roles]
    yield from MISSING_WEIGHT.over(cases)


def vision_tower(context: StructureContext) -> Findings:
    """A multimodal model that was loaded as a language model loses its tower, and may keep its config."""
    is_declared = _vision_depth(context) and "Conditional" in str(context.checkpoint.config.get("architectures"))
    if not is_declared or context.has_unread_shard:
        return
    depths = {len(layers) for stack, layers in context.layers.items() if stack != context.decoder}
    outside_projector = (name for name in context.roles if "projector" not in name)
    if _vision_depth(context) not in depths and not any(map(VISION.search, outside_projector)):
        message = "config.json describes a vision tower, but the checkpoint has none."
        yield MISSING_WEIGHT.at(message, severity="warning")


def _absent_layers(context: StructureContext) -> Iterator[Violation]:
    parts: dict[str, dict[int, set[str]]] = {}  # of each layer, by stack
    for role in context.condensed.roles.values():
        if role.layer is not None:
            parts.setdefault(role.stack, {}).setdefault(role.layer, set()).add(role.part)
    stacks = {stack for stack, layers in parts.items() if not _is_sequential(stack, list(layers.values()))}
    towers = [stack for stack in stacks if VISION.search(stack)]
    for stack in sorted(stacks | {context.decoder}):
        present = context.layers.get(stack, {})
        count = (
            context.architecture.layers if stack == context.decoder else _vision_depth(context) * (towers == [stack])
        )
        count = count or 1 + max(present, default=-1)
        first = min(present) if "mtp" in stack else 0  # some number them on from the decoder's last
        for number in range(first, min(count, MAX_COUNT)):
            if number not in present:
                yield Violation(
                    f"{_stem(context, stack)}.{number}", f"is absent; there should be {count:,} such layers"
                )


def _is_sequential(stack: str, members: list[set[str]]) -> bool:
    """In a Sequential, activations take up numbers too. Its members have no parts, or are mostly unlike each other."""
    if not any("." in part for parts in members for part in parts):
        return True
    [(_, commonest)] = Counter(part for parts in members for part in parts).most_common(1)
    return "mtp" not in stack and commonest <= len(members) * 2 / 3


def _is_numbered_text_weight(name: str) -> bool:
    return any(part.isdecimal() for part in name.split(".")) and not VISION.search(name)


def _vision_depth(context: StructureContext) -> int:
    table = context.checkpoint.config.get("vision_config")
    return Architecture(table).count("depth", "num_hidden_layers") if isinstance(table, dict) else 0


def _stem(context: StructureContext, stack: str) -> str:
    """The name of the stack's layers, without the number."""
    return next(iter(context.layers.get(stack, {}).values()), "model.layers.0").rpartition(".")[0]


def _router_rows(context: StructureContext, expert: str) -> int:
    holder = expert.rpartition(".experts.")[0]
    routers = (context.checkpoint.weights.get(f"{holder}.{leaf}") for leaf in ("gate", "router"))
    return next((min(router.shape) for router in routers if router and len(router.shape) == 2), 0)


CHECKS = [layer_count, expert_count, outer_modules, split_tables, vision_tower]
