"""Does the checkpoint have the source's tensors, in the source's shapes? Is that model its source at all?"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from layerproof.checkpoint.description import Checkpoint
from layerproof.checkpoint.matching import Matching
from layerproof.checkpoint.recipe import rotation_endings
from layerproof.core.findings import Finding, NotChecked, Rule, Severity, Violation
from layerproof.formats.weight import Weight
from layerproof.models.architecture import Architecture
from layerproof.models.names import Role, role_of
from layerproof.stages.structure.context import Findings, StructureContext, graded

WRONG_SOURCE = Rule(
    "wrong-source",
    blame="environment",
    summary="The checkpoint was not made from the model given as its source.",
    why="Nothing can be learnt from comparing them, so the checks that need a source did not run.",
    hint="Give the model and revision that were quantised. A base model is not the source of its fine-tune.",
)


def wrong_source(source: Checkpoint, detail: str) -> Finding:
    return WRONG_SOURCE.at(f"{source.id} is not the source of this checkpoint: {detail}")


def by_headers(checkpoint: Checkpoint, source: Checkpoint, matching: Matching) -> Finding | None:
    """A wrong source that names and shapes give away. One of the same build shows only in the values."""
    pairs, misshapen, unmatched = matching.pairs, matching.misshapen, matching.unmatched
    shared = len(pairs) + len(misshapen)
    if not shared:
        return wrong_source(source, "the two have no tensor in common.") if unmatched else None
    embeddings = [name for name in (*pairs, *misshapen) if is_embedding(role_of(name))] if misshapen else []
    other_width = any(misshapen[name][0][1] != misshapen[name][1][1] for name in embeddings if name in misshapen)
    differing = misshapen.keys() | matching.resized.keys()
    if len(differing) > max(2, shared / (8 if other_width else 2)) and differing.issuperset(embeddings):
        detail = f"{len(differing):,} of the {shared:,} tensors that they share differ, unquantised ones among them."
        return wrong_source(source, detail)
    ours, theirs = (model.text_config.get("model_type") for model in (checkpoint, source))
    if ours and theirs and ours != theirs and min(len(unmatched), len(matching.missing)) > shared / 4:
        return wrong_source(source, f"it is a {theirs} model and this a {ours}, and each has tensors of its own.")
    return None


def is_embedding(role: Role) -> bool:
    return role.layer is None and role.leaf.startswith("embed")


SOURCE_SHAPE_MISMATCH = Rule(
    "source-shape-mismatch",
    summary="A tensor's shape is not that of the source's.",
    why="It was cut, padded or split on the way. An embedding and a head may gain or lose rows that no token has, if "
    "vocab_size goes with them.",
    hint="Export it again, without tensor parallelism or padding.",
    repair="with --source, if the config has the source's shape",
)
WEIGHT_TRANSPOSED = Rule(
    "weight-transposed",
    summary="A weight is the transpose of the source's.",
    why="Its inputs and outputs are exchanged.",
    hint="Quantise it as [outputs, inputs].",
    repair="with --source",
)


def shapes(context: StructureContext) -> Findings:
    cases: dict[Rule, list[Violation]] = {WEIGHT_TRANSPOSED: [], SOURCE_SHAPE_MISMATCH: []}
    for name, (ours, theirs) in context.matching.misshapen.items():
        rule = WEIGHT_TRANSPOSED if ours == theirs[::-1] else SOURCE_SHAPE_MISMATCH
        cases[rule].append(Violation(name, f"is {list(ours)} where the source's is {list(theirs)}"))
    for name, (rows, their_rows) in context.matching.resized.items():
        if detail := _tokens_concerned(context, rows, their_rows):
            cases[SOURCE_SHAPE_MISMATCH].append(
                Violation(name, f"has {rows:,} rows where the source's has {their_rows:,}, and {detail}")
            )
        elif rows > their_rows:
            what = f"the {rows - their_rows:,} rows that pad {name}, against the source"
            yield NotChecked(what=what, why="it has no such rows, and no prompt has their tokens")
    for rule, violations in cases.items():
        yield from rule.over(violations)


def _tokens_concerned(context: StructureContext, rows: int, their_rows: int) -> str | None:
    """Why the rows that only one of the two has are more than padding. A new pad token may be given one."""
    text, source = context.text, context.source_text
    assert source is not None
    between = range(min(rows, their_rows), max(rows, their_rows))
    if not text.tokenizer and rows < their_rows:
        return "no tokenizer shows that the others were unused"
    if text.tokenizer and text.tokenizer.last_piece[1] >= between.start:
        return f"the tokenizer's ordinary pieces go up to {text.tokenizer.last_piece[1]:,}"
    unused = {*source.added_tokens, text.named_tokens.get("pad_token")} - {*text.template_tokens}
    ids = (id for token, id in text.added_tokens.items() if rows < their_rows or token not in unused)
    return next((f"{text.token_named(id)} lies between" for id in ids if id in between), None)


EXPERTS_PRUNED = Rule(
    "experts-pruned",
    severity="warning",
    summary="The config and the routers have fewer experts than the source's.",
    why="Pruning trades quality for size. The experts that are left are compared with those that they were.",
    hint="If that is meant, see the quality stage for what it costs. If not, give the pruned model as --source.",
)


def pruned_experts(context: StructureContext) -> Findings:
    if context.source and (routers := context.matching.pruned_routers):
        ours, theirs = context.architecture.experts, Architecture(context.source.text_config).experts
        yield EXPERTS_PRUNED.at(f"{ours} of the source's {theirs} experts are left in each layer.", routers)


UNMATCHED_TENSORS = Rule(
    "unmatched-tensors",
    severity="warning",
    summary="The checkpoint has tensors that could not be compared with any of the source's.",
    why="Their values were scanned, but a wrong layout or scale in them would go unseen.",
    hint="Give as --source the very model that the quantiser loaded.",
)
CALIBRATED = (".k_scale", ".v_scale", ".q_scale", ".kv_scale", ".output_scale", ".k_bias", ".v_bias")


def unmatched(context: StructureContext) -> Findings:
    detail = "has no readable counterpart in the source"
    yield from UNMATCHED_TENSORS.over(Violation(weight.name, detail) for weight in _unexplained(context))


def _unexplained(context: StructureContext) -> list[Weight]:
    """Scales for the KV cache and the matrices of rotations are new by nature."""
    rotations = rotation_endings(context.checkpoint)
    return [weight for weight in context.matching.unmatched if not weight.name.endswith(CALIBRATED + rotations)]


MISSING_FROM_CHECKPOINT = Rule(
    "missing-from-checkpoint",
    summary="The source has a tensor that the checkpoint lacks. It is a warning if plain serving does not need it.",
    why="An engine refuses to load, or leaves that parameter at its random start.",
    hint="Export again. transformers drops MTP layers on loading; copy them from the source if you need them.",
    repair="with --source",
)
OUTER_MODULES = ("embed_tokens", "norm", "lm_head", "hc_head")
# Learnt, though not called a weight. Anything else may be a buffer that loaders rebuild, such as inv_freq.
PARAMETERS = re.compile(
    r"(_proj|norm|gate|router|lm_head)[._]bias$|\.(sinks|position_bias|tid2eid|A_log|dt_bias|D)$|hc[._]"
)


def missing(context: StructureContext) -> Findings:
    if context.matching.missing and not context.has_unread_shard:
        yield from graded(MISSING_FROM_CHECKPOINT, _missing(context))


def _missing(context: StructureContext) -> Iterator[tuple[Violation, Severity]]:
    layers = context.checkpoint.text_config.get("num_hidden_layers")
    lost = set(map(role_of, context.lost))  # reported with their file
    absent = {
        role: weight
        for weight in context.matching.missing
        if lost.isdisjoint((role := role_of(weight.name), role._replace(expert=None)))
        and (role.leaf != "lm_head" or context.config.may_use_a_head)
    }
    kept = {(role.stack, role.part) for role in map(role_of, context.matching.pairs)}
    renamed = _renamed_layers(_unexplained(context), absent.values())
    for role, weight in absent.items():
        in_decoder = role.stack == "layers" and not (isinstance(layers, int) and (role.layer or 0) >= layers)
        is_served = in_decoder or (not role.stack and role.part.startswith(OUTER_MODULES))
        is_weight = weight.data is not None and weight.data.name.endswith((".weight", "_proj"))
        # No exporter renames a part in some layers only, or a bias without its projection.
        owner = role.part.removesuffix(".bias") if role.part.endswith("_proj.bias") else role.part
        keeps_its_name = (role.stack, owner) in kept
        needed = keeps_its_name or ((is_weight or PARAMETERS.search(role.part)) and role[:2] not in renamed)
        violation = Violation(weight.name, "is in the source but not in the checkpoint")
        yield violation, "error" if needed and is_served else "warning"


def _renamed_layers(extra: Iterable[Weight], absent: Iterable[Weight]) -> set[tuple[str, int | None]]:
    """Those in which the checkpoint's own tensors hold as many values as the source's own, to within a hundredth."""

    def sizes(weights: Iterable[Weight]) -> Counter[tuple[str, int | None]]:
        found: Counter[tuple[str, int | None]] = Counter()
        for weight in weights:
            found[role_of(weight.name)[:2]] += math.prod(weight.shape)
        return found

    ours = sizes(extra)
    return {layer for layer, size in sizes(absent).items() if math.isclose(ours[layer], size, rel_tol=0.01)}


CHECKS = [shapes, pruned_experts, unmatched, missing]
