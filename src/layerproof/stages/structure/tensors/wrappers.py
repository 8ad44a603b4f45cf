"""Are the tensors named as loaders expect, with nothing of training left around them?"""

import re
from collections import Counter
from itertools import pairwise, takewhile

from layerproof.checkpoint.description import ADAPTER_FILES, CONFIG
from layerproof.core.findings import Rule, Severity, Violation
from layerproof.formats.dialects import nested_text_config
from layerproof.models.names import TRAINING_WRAPPERS, WRAPPERS, Role, module_of
from layerproof.stages.structure.context import Findings, StructureContext, condensed_first, graded

LANGUAGE_MODELS = frozenset({"language_model", "text_model", "llm"})
TOWERS = frozenset({"visual", "vision_tower", "vision_model", "multi_modal_projector"})
_OUTER_PREFIXES = {"embed_tokens": "model.", "norm": "model.", "lm_head": ""}
_PEFT = re.compile(r"^base_model\.model\.|\.(base_layer|modules_to_save|original_module)(\.|$)")

TRAINING_WRAPPER = Rule(
    "training-wrapper",
    summary="The tensors' or the architecture's names are those of a wrapper: DDP, FSDP or torch.compile.",
    why="Loaders do not know these names. An engine refuses them, and transformers leaves the weights random.",
    hint="Unwrap the model before saving it, or take the wrapper out of the names.",
    repair="",
)


@condensed_first
def training_wrappers(context: StructureContext) -> Findings:
    cases = []
    for weight in context.weights:
        parts, within = weight.name.split("."), weight.name.removeprefix(module_of(weight.name)).split(".")
        # Deep inside, a family may have a part of its own called "module". Around a model or a layer it is DDP's.
        suspects = [*takewhile(WRAPPERS.__contains__, parts), *within[:2], *(part for part in parts if part[:1] == "_")]
        if wrappers := TRAINING_WRAPPERS.intersection(suspects):
            cases.append(Violation(weight.name, f"has {min(wrappers)} in its name"))
    match context.checkpoint.config.get("architectures"):
        case [str(name), *_] if name.startswith("FSDP"):
            cases.append(Violation(CONFIG, f"names the architecture {name}"))
    yield from TRAINING_WRAPPER.over(cases)


UNMERGED_ADAPTER = Rule(
    "unmerged-adapter",
    summary="The model was saved inside PEFT's wrappers, or an adapter's files lie in its folder.",
    why="Engines refuse PEFT's tensors, or serve the base model without what was trained. An adapter beside an "
    "index is a warning: engines pass it over, and transformers applies it, even if it was merged already.",
    hint="Call merge_and_unload() and save what it returns to an empty folder. To serve an adapter as such, check "
    "its base model.",
    repair="if only PEFT's prefix is left",
)


def adapters(context: StructureContext) -> Findings:
    if context.architecture.has_own_adapters:
        return
    checkpoint = context.checkpoint
    wrapped = [weight.name for weight in context.condensed.weights if _PEFT.search(weight.name)]
    if wrapped:
        wrapped = [weight.name for weight in context.weights if _PEFT.search(weight.name)]
    if cases := [Violation(name, "has the name that PEFT gives it") for name in (*wrapped, *context.adapter)]:
        yield from UNMERGED_ADAPTER.over(cases)
    elif files := [name for name in ADAPTER_FILES if name in checkpoint.files.sizes]:
        message = f"{files[0]} lies beside the model's weights, so transformers and engines load different models."
        yield UNMERGED_ADAPTER.at(message, files, severity="warning")


MISPLACED_PREFIX = Rule(
    "misplaced-prefix",
    summary="Tensors' names have a prefix twice, or another prefix than their architecture and their peers have.",
    why="Engines refuse the names or pass over them, and transformers leaves the weights random. It comes of "
    "renamings that are applied twice on saving. Names that only lack `model.` draw a warning: transformers loads "
    "them, and engines do so for embedding models.",
    hint="Rename the tensors as the source model has them, or save again with another version of transformers.",
    repair="",
)


@condensed_first
def prefixes(context: StructureContext) -> Findings:
    stems = Counter(name.rpartition(".")[0] for name in _decoder_layers(context))
    usual = next((stem for stem, _ in stems.most_common(1)), "")
    cases: list[tuple[Violation, Severity]] = []
    for weight in context.weights:
        name, role = weight.name, context.roles[weight.name]
        if _PEFT.search(name) or not TRAINING_WRAPPERS.isdisjoint(name.split(".")):  # those have their own rules
            continue
        if detail := _doubled(context, name):
            cases.append((Violation(name, detail), "error"))
        elif (prefix := _known_prefix(context, role)) is not None and _prefix(name) != prefix:
            if "self_attn" in name or _prefix(name) or stems.keys() != {"layers"}:  # else it may be a native layout
                family = context.architecture.model_type
                case = Violation(name, f"begins with {_prefix(name)!a}, where the family {family} has {prefix!a}")
                cases.append((case, "warning" if stems.keys() == {"layers"} and not _prefix(name) else "error"))
        elif context.in_decoder(role) and len(stems) > 1 and not name.startswith(f"{usual}."):
            cases.append((Violation(name, f"does not begin with {usual}, as the other layers do"), "error"))
    yield from graded(MISPLACED_PREFIX, cases)


def _decoder_layers(context: StructureContext) -> list[str]:
    names = (name for name, role in context.roles.items() if context.in_decoder(role) and not _PEFT.search(name))
    return [name for name in dict.fromkeys(map(module_of, names)) if TRAINING_WRAPPERS.isdisjoint(name.split("."))]


def _prefix(name: str) -> str:
    """What comes before a layer, or before a module outside the layers."""
    *parts, _ = module_of(f"{name}.weight").rstrip(".0123456789").split(".")
    return "".join(f"{part}." for part in parts)


def _doubled(context: StructureContext, name: str) -> str | None:
    """`model` may come twice, around a language model that is part of a larger one. A checkpoint's code may do more."""
    *parts, _ = name.split(".")
    leading, config = list(takewhile(WRAPPERS.__contains__, parts)), context.checkpoint.config
    prefix = ".".join(leading)
    if max(map(leading.count, LANGUAGE_MODELS)) > 1:
        return f"has the language model's prefix more than once: {prefix}"
    if "auto_map" in config:
        return None
    is_inner = leading == ["model", "model"] and bool(nested_text_config(config))
    if any(one == other for one, other in pairwise(leading)) and not is_inner:
        return f"has a prefix twice: {prefix}"
    if not LANGUAGE_MODELS.isdisjoint(leading) and not TOWERS.isdisjoint(parts[len(leading) :][:1]):
        return f"is of the vision tower, but lies inside {prefix}"
    return None


def _known_prefix(context: StructureContext, role: Role) -> str | None:
    """That of a text-only model of a known family. Loaders take several for the language model of a multimodal one."""
    architecture, config = context.architecture, context.checkpoint.config
    is_text_only = "ForCausalLM" in str(config.get("architectures")) and not nested_text_config(config)
    if not (is_text_only and architecture.family.known_shapes) or architecture.model_type.endswith("_text"):
        return None
    if architecture.is_draft or context.checkpoint.foreign_dialect:
        return None
    return "model." if context.in_decoder(role) else None if role.stack else _OUTER_PREFIXES.get(role.part)


CHECKS = [training_wrappers, adapters, prefixes]
