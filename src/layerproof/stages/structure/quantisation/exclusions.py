"""Does the config leave unquantised just those layers that are, as its quantiser means it and as engines read it?"""

from collections.abc import Iterator

from layerproof.checkpoint.config import TIE
from layerproof.core.findings import Rule, Severity, Violation
from layerproof.engines import ENGINES
from layerproof.engines.engine import DIVIDED, Engine, Module, ModuleKind
from layerproof.formats.declaration import PLAIN, Scheme
from layerproof.formats.weight import Dialect, Format, Weight
from layerproof.stages.structure.configs.differences import value_due
from layerproof.stages.structure.context import StructureContext

Contradiction = tuple[Rule, Violation, Severity]

EXCLUSION_MISREAD = Rule(
    "exclusion-misread",
    summary="An engine reads the config's lists of layers in a way that contradicts the tensors.",
    why="Engines try an entry on their own modules: `qkv_proj`, `gate_up_proj`, and `mlp.experts` for all experts. So "
    "`*.q_proj` excludes nothing. vLLM also takes an entry of ModelOpt's as a substring, so `mlp.gate` excludes "
    "`mlp.gate_up_proj` there. It is a warning when every target is another engine.",
    hint="List the layers by their full names, and a layer's experts as `model.layers.N.mlp.experts`. In "
    "compressed-tensors, a quantised head must be named among the `targets`.",
    repair="",
)
PLAIN_LAYER_DECLARED_QUANTISED = Rule(
    "plain-layer-declared-quantised",
    summary="The config declares a linear layer quantised whose weight is not.",
    why="The engine builds a quantised layer and never fills its scales. Outside the decoder (MTP layers, vision "
    "towers) it is a warning, as engines may not build those at all. It is one too for stacked experts, if no "
    "expert is quantised and no target is given. vLLM also quantises a tied head, and Qwen3-MoE's routers.",
    hint="Add the layer to the exclusion list: `ignore` in config.json, `exclude_modules` in hf_quant_config.json.",
    repair="",
)
PACKED_LAYER_EXCLUDED = Rule(
    "packed-layer-excluded",
    summary="The config excludes, or does not target, a layer whose weight is quantised.",
    why="The engine builds an unquantised layer, and refuses the weight or loads its codes as values.",
    hint="Take the layer off the exclusion list, or narrow the pattern that matches it.",
    repair="",
)


def contradictions(context: StructureContext, linears: list[Weight]) -> Iterator[Contradiction]:
    by_module: dict[Module, list[Weight]] = {}
    for weight in linears:
        by_module.setdefault(context.schemes.module_of(weight.name), []).append(weight)
    for module, weights in by_module.items():
        is_mixed = len({weight.format is Format.PLAIN for weight in weights}) > 1  # which has its own rule
        cases = [case for weight in weights if (case := _judged(context, weight, module, is_mixed=is_mixed))]
        # A member that is listed wrongly takes its whole module with it. The others are not at fault.
        yield from [case for case in cases if case[0] is not EXCLUSION_MISREAD] or cases
    yield from _passed_over(context, {weight.name for weight in linears})


def _judged(context: StructureContext, weight: Weight, module: Module, *, is_mixed: bool) -> Contradiction | None:
    schemes, role = context.schemes, context.roles[weight.name]
    declaration, meant, is_plain = (
        schemes.declarations[0],
        schemes.scheme_of(weight.name),
        weight.format is Format.PLAIN,
    )
    if meant is None or (declaration.dialect is None and weight.format is not Format.NVFP4 and meant == PLAIN):
        return None  # as in the source, FP8 or MXFP4, on which such a config is silent
    is_served = context.in_decoder(role) or role.part == "lm_head"
    is_listed_wrongly = (meant.format is Format.PLAIN) != is_plain

    def is_misled(engine: Engine) -> bool:
        if is_mixed or engine.never_quantises(module, meant):
            return is_listed_wrongly and (is_mixed or not is_plain or not is_served)
        read = schemes.scheme_of(weight.name, engine) or meant
        return read == DIVIDED or (read.format is Format.PLAIN) != is_plain

    misled = [engine for engine in ENGINES.values() if is_misled(engine)]
    is_targeted = not context.targets or any(engine in misled for engine in context.engines)
    # transformers loads the other dialects by their own rules. ModelOpt's list is whatever the engines make of it.
    is_followed = declaration.dialect is not None and declaration.dialect.spec.engines_follow_it
    if is_listed_wrongly and is_plain and (is_followed or len(misled) == len(ENGINES)):
        assert weight.data is not None
        detail = f"is {weight.data.dtype}, but {declaration.file} declares it {_format_name(meant)}"
        # A stack of experts is no Linear to a quantiser that does not know its family, so is passed over.
        is_passed_over = weight.is_stack and not any(context.roles[each.name].is_routed for each in context.nvfp4)
        is_error = is_served and is_targeted and not (is_passed_over and not (context.targets and module.is_known))
        return PLAIN_LAYER_DECLARED_QUANTISED, Violation(weight.name, detail), _severity(is_error=is_error)
    if is_listed_wrongly and not is_plain:
        if weight.format is Format.UNSUPPORTED and not context.checkpoint.foreign_dialect:
            return None
        detail = f"is {_format_name(weight)}, but {declaration.file} leaves it unquantised"
        return PACKED_LAYER_EXCLUDED, Violation(weight.name, detail), _severity(is_error=is_targeted)
    if not misled:
        return None
    detail = "is plain, but is not excluded" if is_plain else f"is {weight.format.upper()}, but is excluded"
    detail += f" as {' and '.join(engine.title for engine in misled)} would read the list"
    # With no target, a list that says what its quantiser did, and that an engine merely does not heed, is a warning.
    is_unheeded = declaration.dialect is Dialect.COMPRESSED_TENSORS or (is_plain and not is_listed_wrongly)
    is_error = is_served and is_targeted and (bool(context.targets) or not is_unheeded)
    return EXCLUSION_MISREAD, Violation(weight.name, detail), _severity(is_error=is_error)


def _passed_over(context: StructureContext, judged: set[str]) -> Iterator[Contradiction]:
    """To a quantiser a router and a tied head are no linear layers. An engine may build them as ones all the same."""
    schemes = context.schemes
    routers = (weight.name for weight in context.weights if context.roles[weight.name].is_router and weight.shape[1:])
    modules = {name: schemes.module_of(name) for name in routers if context.in_decoder(context.roles[name])}
    details = {name: "is a plain router" for name, module in modules.items() if module.kind is ModuleKind.ROUTER}
    head, subjects = context.outer("lm_head"), {}
    if context.config.tying.top and not context.checkpoint.is_draft and (head is None or head.format is Format.PLAIN):
        name = head.name if head else "lm_head"
        modules[name], details[name] = schemes.modules.tied_head(), "is tied to the embedding"
        subjects[name] = value_due(TIE, False)
    for engine in context.engines:
        for name in (name for name in details if name not in judged):
            if (read := schemes.as_read(modules[name], engine)) and read.format is not Format.PLAIN:
                built = f"{schemes.declarations[0].file} has {engine.title} build it as {_format_name(read)}"
                case = Violation(name, f"{details[name]}, but {built}", subject=subjects.get(name))
                yield PLAIN_LAYER_DECLARED_QUANTISED, case, context.engine_severity


def _severity(*, is_error: bool) -> Severity:
    return "error" if is_error else "warning"


def _format_name(of: Weight | Scheme) -> str:
    return "quantised" if of.format is Format.UNSUPPORTED else of.format.upper()
