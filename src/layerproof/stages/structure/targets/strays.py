"""Is there a tensor for which an engine has no parameter?"""

import re
from collections.abc import Iterator

from layerproof.checkpoint.recipe import rotation_endings
from layerproof.core.findings import Rule, Violation
from layerproof.engines import ENGINES
from layerproof.engines.engine import ModuleKind
from layerproof.formats.dialects.foreign import is_opaque
from layerproof.formats.weight import Dialect, Format, Weight
from layerproof.models.families import NO_OTHER_NORMS
from layerproof.stages.structure.context import Findings, StructureContext, condensed_first
from layerproof.stages.structure.quantisation.declarations import linear_layers

# What quantisers keep while they calibrate, and should take out when they export.
QUANTISER_STATE = re.compile(r"(?<!_fake)_(quantizer|observer)\.|[._]amax$")
# All that the well-known families have outside their layers.
OUTER_PARTS = re.compile(r"(embed_tokens|\w*norm|lm_head|hc_head)\b")

STRAY_TENSOR = Rule(
    "stray-tensor",
    summary="An engine has no parameter for a tensor, such as a quantiser's `_amax` or an input scale that the config "
    "does not declare.",
    why="vLLM stops at start-up. It lets only biases, `g_idx`, KV-cache scales and rotary caches through. It is a "
    "warning when no target is given.",
    hint="Remove the tensor. If it is an input scale and the activations are meant to be quantised, declare them.",
    repair="",
)


@condensed_first
def stray_tensors(context: StructureContext) -> Findings:
    checkpoint = context.checkpoint
    if is_opaque(checkpoint.foreign_dialect) or checkpoint.params is not None or checkpoint.is_draft:
        return
    strays, model_type = dict(_strays(context)), context.schemes.modules.model_type
    for engine in context.engines:
        refused = (name for name in strays if engine.refuses_stray(name, model_type))
        effect = f"so {engine.title} {engine.version} has no parameter for it and does not load"
        cases = (Violation(name, f"{strays[name]}, {effect}") for name in refused)
        yield from STRAY_TENSOR.over(cases, severity=context.engine_severity)


def _strays(context: StructureContext) -> Iterator[tuple[str, str]]:
    """Each tensor's name, and what it is."""
    family, dialects = context.architecture.family, [each.dialect for each in context.schemes.declarations[:1]]
    has_readers = all(dialect in engine.readers for dialect in dialects for engine in ENGINES.values())
    is_read = has_readers and not context.checkpoint.foreign_dialect
    linears = {weight.name: weight for weight in linear_layers(context) if weight.defect is None}
    rotations = rotation_endings(context.checkpoint)
    # With no target, the comparison with the source has said as much of these.
    told = {*(weight.name for weight in context.matching.unmatched), *context.matching.misshapen}
    outer = (name for name, role in context.roles.items() if role.layer is None and _is_bare_decoder(context))
    foreign = {name for name in outer if not OUTER_PARTS.match(context.roles[name].part)}
    foreign |= _norms_of_another_family(context)
    for weight in context.weights:
        role = context.roles[weight.name]
        if weight.data is None or not (context.in_decoder(role) or role.layer is None) or context.is_mtp(role):
            continue
        name, parent = weight.data.name, weight.name.rpartition(".")[0]
        if QUANTISER_STATE.search(name):
            yield name, "is a quantiser's own state"
        elif is_read and weight.input_scale and weight.defect is None:
            if what := _unused_input_scale(context, weight):
                yield weight.input_scale.name, what
        elif not is_read or not family.known_shapes:
            continue
        elif parent in linears and context.schemes.module_of(parent).kind is not ModuleKind.ROUTER:
            if not linears[parent].is_stack and not weight.name.endswith(rotations):
                yield name, "is no part of a linear layer in this format"
        elif weight.name in foreign and (context.targets or weight.name not in told):
            yield name, "is no part of this model"


def _norms_of_another_family(context: StructureContext) -> set[str]:
    """As when a Qwen3 is declared a Llama. One that only some layers have is left to the comparison of layers."""
    if not (_is_bare_decoder(context) and context.schemes.modules.model_type in NO_OTHER_NORMS):
        return set()
    if not context.checkpoint.config["architectures"][0].lower().startswith(NO_OTHER_NORMS):
        return set()  # it only borrows the model_type
    own, by_part = context.architecture.family.layer_parts, dict[str, list[str]]()
    for name, role in context.roles.items():
        if role.part.endswith("norm") and role.part not in own and context.in_decoder(role):
            by_part.setdefault(role.part, []).append(name)
    return {name for names in by_part.values() if len(names) == context.architecture.layers for name in names}


def _unused_input_scale(context: StructureContext, weight: Weight) -> str:
    """Quantised experts always have a place for one, and so has ModelOpt's weights-only NVFP4."""
    scheme = context.schemes.quantised_as(weight.name)
    if scheme is None or scheme.format is not weight.format or scheme.static_inputs:
        return ""  # it is used, or the layer is declared wrongly
    if weight.format is Format.PLAIN:
        return "" if weight.scales or weight.global_scale else "is the input scale of an unquantised layer"
    has_a_place = context.roles[weight.name].is_routed or weight.dialect is Dialect.MODELOPT
    return "" if has_a_place else "is an input scale that the config does not declare"


def _is_bare_decoder(context: StructureContext) -> bool:
    """Of a well-known family, with no tower, no other head and no class of the checkpoint's own."""
    match context.checkpoint.config:
        case {"architectures": [str(name)]} as config if "auto_map" not in config:
            return (
                "model.embed_tokens" in context.roles
                and name.endswith("ForCausalLM")
                and context.schemes.modules.is_bare
            )
    return False


CHECKS = [stray_tensors]
