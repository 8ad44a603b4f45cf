"""Does each quantised weight have the tensors that decode it and its inputs?"""

from layerproof.core.findings import Rule, Severity, Violation
from layerproof.formats.dialects.foreign import is_opaque
from layerproof.formats.dialects.modelopt import SCALING_ALGORITHMS
from layerproof.formats.nvfp4 import absent_global_suffix
from layerproof.formats.spec import Suffixes
from layerproof.formats.weight import Format, Weight
from layerproof.stages.structure.context import Findings, StructureContext, condensed_first, graded
from layerproof.stages.structure.tensors.parts import MISSING_WEIGHT

MISSING_SCALE = Rule(
    "missing-scale",
    summary="A quantised weight lacks its block scales, its global scale, or a scale that FP8 or AWQ needs.",
    why="The engine's placeholder stays in its place, and the layer's output is off by any factor.",
    hint="Export again. A script that merges or renames shards may have dropped the scales.",
    repair="with --source",
)
STRAY_SCALE = Rule(
    "stray-scale",
    summary="An unquantised weight has a quantised weight's scales.",
    why="Either the weight was cast up without its scales being applied, or it was never packed. Engines refuse the "
    "scales or ignore them.",
    hint="Export again in compressed form, or dequantise the weight and remove its scales.",
    repair="if the scales were applied, and else with --source",
)
SIBLING_MISMATCH = Rule(
    "sibling-mismatch",
    summary="A quantised weight's scales or other siblings have a shape, a dtype or a name that does not fit it.",
    why="The weight cannot be decoded. Padded or swizzled scales, another group size and a cast of the scales to "
    "another dtype all show this way, and so does a converter that renames only some of them.",
    hint="Export again with one E4M3 scale to 16 inputs, stored row by row without padding. If only a name or the "
    "header's metadata is wrong, restore what the quantiser wrote.",
    repair="if a name is at fault, and else with --source",
)


@condensed_first
def siblings(context: StructureContext) -> Findings:
    if is_opaque(context.checkpoint.foreign_dialect):
        return
    no_data, no_scale, misfits, strays = [], [], [], []
    # AWQ folds a projection's input factors into the tensor before it in every layer, or in none.
    unfolded = {context.roles[weight.name].part for weight in context.nvfp4 if weight.pre_quant_scale}
    scaled = {context.roles[weight.name].part for weight in context.weights if weight.scales}
    for weight in context.weights:
        if weight.data is None:
            no_data.append(Violation(weight.name, "has scales but no weight"))
        elif weight.format is Format.UNSUPPORTED:
            if weight.scales is None and context.roles[weight.name].part in scaled:
                no_scale.append(Violation(weight.name, "has no scales, though its peers have"))
        elif absent := _absent_scale(context, weight):
            no_scale.append(Violation(weight.name, f"is {weight.format.upper()} but has no {absent}"))
        elif context.roles[weight.name].part in unfolded and _lacks_awq_factors(context, weight):
            no_scale.append(Violation(weight.name, "has no pre_quant_scale, though its peers have"))
        elif defect := weight.defect or _misnamed(weight) or _misnamed_fp8(context, weight):
            misfits.append(Violation(weight.name, defect))
        elif weight.format is Format.PLAIN and (scale := weight.scales or weight.global_scale):
            strays.append(Violation(weight.name, f"is {weight.data.dtype} but has a {scale.name.rpartition('.')[2]}"))
    if not context.has_unread_shard:
        yield from MISSING_WEIGHT.over(no_data)
        yield from MISSING_SCALE.over(no_scale)
    yield from SIBLING_MISMATCH.over(misfits)
    yield from STRAY_SCALE.over(strays)


def header_metadata(context: StructureContext) -> Findings:
    """Some loaders build each quantised weight as the headers' metadata describes it."""
    for declaration in context.schemes.declarations[:1]:
        if declaration.dialect and (fault_of := declaration.dialect.spec.metadata_fault):
            headers = context.checkpoint.headers.values()
            metadata = {key: text for header in headers for key, text in header.metadata.items()}
            quantised = (weight for weight in context.valid if weight.format is not Format.PLAIN)
            faults = ((each.name, fault_of(each, metadata)) for each in quantised if not _absent_scale(context, each))
            yield from SIBLING_MISMATCH.over(Violation(name, fault) for name, fault in faults if fault)


MISSING_INPUT_SCALE = Rule(
    "missing-input-scale",
    summary="Some W4A4 layers, often rarely chosen experts, have no input scale.",
    why="On a B200 the kernel quantises their activations with an uninitialised scale. It is a warning when no "
    "target is a Blackwell card, since elsewhere activations stay in 16 bits.",
    hint="Calibrate again with every expert active, or give these the largest input scale of their layer's experts.",
)
W4A4_WITHOUT_INPUT_SCALES = Rule(
    "w4a4-without-input-scales",
    summary="The config declares 4-bit activations, but the tensors are those of a weight-only export.",
    why="On a B200 every activation is quantised with an uninitialised scale. It is a warning when no target is "
    "a Blackwell card, since elsewhere activations stay in 16 bits.",
    hint="Declare it weight-only (quant_algo W4A16_NVFP4, or no input_activations), or calibrate the activations.",
    repair="by declaring it weight-only",
)


@condensed_first
def input_scales(context: StructureContext) -> Findings:
    """Without a config to say so, a layer is W4A4 if its peers are."""
    if context.has_unread_shard:
        return
    calibrated = {context.roles[weight.name].part for weight in context.nvfp4 if weight.input_scale}

    def is_w4a4(weight: Weight) -> bool:
        scheme = context.schemes.quantised_as(weight.name)
        if scheme is None:
            return context.roles[weight.name].part in calibrated
        return scheme.format is Format.NVFP4 and scheme.static_inputs and "embed" not in weight.name

    lacking = [weight for weight in context.nvfp4 if weight.input_scale is None and is_w4a4(weight)]
    severity = context.input_scale_severity
    if lacking and not calibrated:
        message = f"The config declares 4-bit activations, but none of the {len(lacking):,} layers has an input scale."
        yield W4A4_WITHOUT_INPUT_SCALES.at(message, [weight.name for weight in lacking], severity=severity)
    else:
        cases = (Violation(weight.name, f"has no {_suffixes(weight).input_scale}") for weight in lacking)
        yield from MISSING_INPUT_SCALE.over(cases, severity=severity)


@condensed_first
def assumed_input_scales(context: StructureContext) -> Findings:
    """An engine may take for W4A4 what the config declares to be weight-only, with input scales of 1.0.

    That clips a dense layer's massive activations. Routed experts are published and served in this way.
    """
    schemes = context.schemes
    dense = (weight for weight in context.nvfp4 if not context.roles[weight.name].is_routed)
    bare = [weight.name for weight in dense if weight.input_scale is None and not context.layer_of(weight).is_w4a4]
    for engine in context.engines:
        targets = [target for target in context.targets if target.engine == engine.name]
        if targets and not any(target.multiplies_fp4 for target in targets):
            continue
        if names := [name for name in bare if (read := schemes.scheme_of(name, engine)) and read.static_inputs]:
            message = (
                f"{engine.title} {engine.version} reads the config as W4A4, and on Blackwell quantises the inputs of "
                f"{len(names):,} layers that have no input scale."
            )
            hint = "Declare it weight-only with the quant_algo W4A16_NVFP4."
            yield W4A4_WITHOUT_INPUT_SCALES.at(message, names, severity=context.engine_severity, hint=hint)


MISSING_KV_SCALE = Rule(
    "missing-kv-scale",
    summary="A layer lacks a KV-cache scale that other layers have.",
    why="vLLM silently uses the key's scale for the values. A layer with neither scale gets 1.0, which draws a "
    "warning. A checkpoint with no KV-cache scales at all is healthy.",
    hint="Export again with the KV cache calibrated in every attention layer.",
)


@condensed_first
def kv_scales(context: StructureContext) -> Findings:
    """Whichever of k_scale and v_scale one attention layer has, the others should have too."""
    if context.has_unread_shard:
        return
    layers = context.layers.get(context.decoder, {})
    found: dict[str, set[int]] = {}  # the layers that have it, by its name within a layer
    attending = set()
    for name, role in context.roles.items():
        if role.layer is not None and context.in_decoder(role):
            if role.leaf in ("k_scale", "v_scale"):
                found.setdefault(name.removeprefix(layers[role.layer]), set()).add(role.layer)
            elif role.part in ("self_attn.v_proj", "self_attn.qkv_proj", "self_attn.kv_b_proj"):
                attending.add(role.layer)
    if len(found) == 1 and any(role.part == "self_attn.v_proj" for role in context.roles.values()):
        [ending] = found
        found[ending.replace(".k_", ".v_") if ending.endswith("k_scale") else ending.replace(".v_", ".k_")] = set()
    with_any = set().union(*found.values())
    cases: list[tuple[Violation, Severity]] = []
    for ending, having in found.items():
        for layer in sorted((attending | with_any) - having):
            witness = "other layers have it" if having else "its partner is there"
            case = Violation(layers[layer] + ending, f"is absent, though {witness}")
            cases.append((case, "error" if layer in with_any else "warning"))
    yield from graded(MISSING_KV_SCALE, cases)


def _absent_scale(context: StructureContext, weight: Weight) -> str | None:
    if weight.format is Format.PLAIN:
        return None
    if weight.scales is None:
        return _suffixes(weight).scales if weight.dialect else "weight_scale, weight_scale_inv or scale"
    if weight.format is Format.NVFP4 and (suffix := absent_global_suffix(weight)):
        return suffix
    if weight.format is Format.NVFP4 and weight.global_scale is None:  # which this dialect allows, if it is declared
        scheme = context.schemes.scheme_of(weight.name)
        return _suffixes(weight).global_scale if scheme and scheme.global_scale else None
    if weight.format is Format.FP8 and weight.input_scale is None and "embed" not in weight.name:
        scheme = context.schemes.scheme_of(weight.name)
        is_static = context.schemes.activation_scheme == "static" and not weight.is_stack
        return "input_scale" if is_static or (scheme and scheme.format is Format.FP8 and scheme.static_inputs) else None
    return None


def _misnamed(weight: Weight) -> str | None:
    """A loader passes over a sibling that has the other dialect's name."""
    if weight.dialect is None:
        return None
    tensors = (weight.data, weight.scales, weight.global_scale, weight.input_scale)
    for tensor, suffix in zip(tensors, weight.dialect.spec.suffixes, strict=True):
        if tensor and tensor.name != weight.name and (found := tensor.name[len(weight.name) + 1 :]) != suffix:
            return f"has a {found} among the tensors of {weight.dialect}, whose loaders look for {suffix}"
    return None


def _misnamed_fp8(context: StructureContext, weight: Weight) -> str | None:
    """A family that quantises an embedding loads it in its own way."""
    if weight.format is not Format.FP8 or weight.scales is None or "embed" in weight.name:
        return None
    found = weight.scales.name.rpartition(".")[2]
    for declaration in context.schemes.declarations[:1]:
        if found in ("weight_scale", "weight_scale_inv") and declaration.fp8_suffix not in (None, found):
            return f"has a {found}, but the loaders that {declaration.file} chooses look for {declaration.fp8_suffix}"
    return None


def _lacks_awq_factors(context: StructureContext, weight: Weight) -> bool:
    if weight.format is not Format.NVFP4 or weight.pre_quant_scale:
        return False
    scheme = context.schemes.scheme_of(weight.name)
    return scheme is not None and scheme.algorithm in SCALING_ALGORITHMS


def _suffixes(weight: Weight) -> Suffixes:
    assert weight.dialect is not None
    return weight.dialect.spec.suffixes


CHECKS = [siblings, header_metadata, input_scales, assumed_input_scales, kv_scales]
