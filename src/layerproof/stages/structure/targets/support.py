"""Does each target's engine load the checkpoint, and does config.json have the keys that it goes by?"""

from collections.abc import Iterator
from itertools import islice

from layerproof.checkpoint.description import CONFIG
from layerproof.core.findings import NotChecked, Rule
from layerproof.engines.engine import Engine, ModuleKind
from layerproof.formats.weight import Format, Weight
from layerproof.models.names import Role
from layerproof.stages.structure.configs.differences import value_due
from layerproof.stages.structure.context import Findings, StructureContext, condensed_first

NEVER_QUANTISED = {
    ModuleKind.ROUTER: "router",
    ModuleKind.HEAD: "head",
    ModuleKind.EMBEDDING: "embedding",
    ModuleKind.COMPRESSOR: "compressor",
    ModuleKind.LINEAR: "vision tower",
}

ENGINE_REFUSES = Rule(
    "engine-refuses",
    summary="An engine does not load this algorithm, this form of the config, or this layer when it is quantised.",
    why="It stops at start-up with an error. As that is not silent, it is a warning when no target is given.",
    hint="Serve it with an engine that loads it, or export it again in a form that yours does.",
    repair="if the config's form is at fault, and a quantised layer with --source",
)


@condensed_first
def engine_support(context: StructureContext) -> Findings:
    dialects = sorted({weight.dialect for weight in context.nvfp4 if weight.dialect})
    for engine in context.engines:
        for what, tensors in _refusals(context, engine):
            message = f"{engine.title} {engine.version} does not load {what}."
            is_of_a_config = all(name.endswith(".json") for name in tensors)
            yield ENGINE_REFUSES.at(message, tensors, severity=context.engine_severity, repairable=is_of_a_config)
        # Quantisers' own recipes do some of these, and sensitive-layer-quantised warns of the rest.
        for what, layers in _unquantisable(context, engine).items() if context.targets else ():
            message = f"{engine.title} {engine.version} does not load a quantised {what} in this family."
            yield ENGINE_REFUSES.at(message, layers, hint=f"Exclude the {what}, and quantise again.")
        for dialect in dialects if context.targets else ():
            if dialect not in engine.loads_nvfp4:
                what = f"whether {engine.title} loads the NVFP4 of {dialect}"
                yield NotChecked(what=what, why="layerproof has no rules for that dialect in that engine")


def absent_architectures(context: StructureContext) -> Findings:
    """transformers goes by model_type, and engines by this key."""
    checkpoint = context.checkpoint
    if checkpoint.params is not None or checkpoint.is_draft or "model_type" not in checkpoint.config:
        return
    model_type = str(checkpoint.config["model_type"])
    needing = (each for each in context.engines if model_type not in each.needs_no_architectures)
    engines = [engine for engine in needing if engine.without_architectures]
    if engines and not checkpoint.config.get("architectures"):
        effects = ", and ".join(f"{each.title} {each.version} {each.without_architectures}" for each in engines)
        hint = 'Add "architectures", as the source model has it.'
        message = f"{CONFIG} has no architectures, so {effects}."
        yield ENGINE_REFUSES.at(message, [CONFIG], severity=context.engine_severity, hint=hint)


@condensed_first
def expert_formats(context: StructureContext) -> Findings:
    """One kernel runs all three projections of a layer's experts. Members of a fused group have their own rule."""
    peers: dict[Role, list[Weight]] = {}
    for weight in context.valid:
        role = context.roles[weight.name]
        if role.is_routed and context.in_decoder(role) and len(weight.shape) > 1:
            peers.setdefault(role._replace(expert=None), []).append(weight)
    odd, detail = [], ""
    for role, downs in peers.items():
        if role.leaf == "down_proj":
            ups = [up for leaf in ("gate_proj", "up_proj", "gate_up_proj") for up in peers.get(role.sibling(leaf), ())]
            match list({down.format for down in downs}), list({up.format for up in ups}):
                case [down], [up] if down is not up:
                    odd += [weight.name for weight in downs]
                    detail = f"experts whose down_proj is {down} while the rest is {up}"
    if odd and (engines := [engine for engine in context.engines if not engine.mixes_expert_formats]):
        titles = " and ".join(f"{engine.title} {engine.version}" for engine in engines)
        message = f"{titles} {'do' if engines[1:] else 'does'} not load {detail}."
        hint = "Quantise all of an expert's projections in one format, or none of them."
        yield ENGINE_REFUSES.at(message, odd, severity=context.engine_severity, hint=hint, repairable=False)


def _refusals(context: StructureContext, engine: Engine) -> Iterator[tuple[str, list[str]]]:
    refused: dict[str, list[str]] = {}
    for weight in context.nvfp4:
        if (scheme := context.schemes.scheme_of(weight.name)) and scheme.algorithm in engine.refused_algorithms:
            refused.setdefault(scheme.algorithm, []).append(weight.name)
    yield from ((f"the algorithm {algorithm}", names) for algorithm, names in refused.items())
    for dialect, loads in engine.loads_nvfp4.items():
        if not loads and (names := [weight.name for weight in context.nvfp4 if weight.dialect is dialect]):
            yield f"the NVFP4 of {dialect}", names
    schemes = context.schemes
    for declaration in schemes.declarations[:1] if context.checkpoint.config and not schemes.problems else ():
        refusals = engine.config_refusals(declaration, schemes.tables[declaration.file], schemes.modules.model_type)
        yield from ((what, [declaration.file]) for what in islice(refusals, 1))


def _unquantisable(context: StructureContext, engine: Engine) -> dict[str, list[str]]:
    """The quantised weights that the engine loads only if they are plain, by what they are."""
    schemes = context.schemes
    found: dict[str, list[str]] = {}
    if not schemes.declarations or schemes.declarations[0].dialect not in engine.readers:
        return found
    for weight in context.valid:
        role = context.roles[weight.name]
        if weight.format is Format.PLAIN or role.is_routed or context.is_mtp(role):
            continue
        module, meant = schemes.module_of(weight.name), schemes.scheme_of(weight.name)
        if meant and meant.format is not Format.PLAIN and engine.never_quantises(module, meant):
            found.setdefault(NEVER_QUANTISED[module.kind], []).append(weight.name)
        elif weight.format is Format.NVFP4 and role.leaf in engine.refused_in_nvfp4:
            found.setdefault(role.leaf, []).append(weight.name)
    return found


ROUTING_NOT_DECLARED = Rule(
    "routing-not-declared",
    summary="A target takes the routing from keys that config.json lacks, such as DeepSeek-V3's `topk_method`.",
    why="transformers has that routing built in, so a config that it made has no such keys. Without `topk_method` vLLM "
    "has no parameter for the router's bias and stops. Without `scoring_func` it silently scores by softmax.",
    hint="Add the keys to config.json, as the published model has them.",
    repair="with a --source that has them",
)


def routing_keys(context: StructureContext) -> Findings:
    """Only with a target: the checkpoint is as transformers saves it."""
    config, roles = context.checkpoint.text_config, context.condensed.roles.values()
    if not context.targets or not any(role.is_router_bias for role in roles) or context.checkpoint.params is not None:
        return
    for engine in context.engines:
        if needed := engine.routing_keys_lacking(config):
            keys = " and ".join(f'"{key}": "{value}"' for key, value in needed.items())
            message = f"The routers have a bias, so {engine.title} {engine.version} needs {keys} in {CONFIG}."
            yield ROUTING_NOT_DECLARED.at(message, [CONFIG], subjects=(value_due(*each) for each in needed.items()))


CHECKS = [engine_support, absent_architectures, expert_formats, routing_keys]
