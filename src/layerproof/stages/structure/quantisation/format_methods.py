"""Does a config that only names a number format, as `quant_method: fp8` does, fit the tensors?

It does not list what it covers, so only its exclusions can be held against each layer.
"""

from layerproof.core.findings import Violation
from layerproof.engines.engine import ModuleKind
from layerproof.engines.modules import spellings
from layerproof.engines.reading import all_or_none
from layerproof.formats.declaration import Declaration
from layerproof.formats.weight import Format, Weight
from layerproof.stages.structure.context import Findings, StructureContext, condensed_first
from layerproof.stages.structure.quantisation.declarations import FORMAT_MISMATCH, linear_layers
from layerproof.stages.structure.quantisation.exclusions import EXCLUSION_MISREAD, PACKED_LAYER_EXCLUDED
from layerproof.stages.structure.targets.strays import STRAY_TENSOR

OWN_LISTS = ("ignored_layers", "modules_to_not_convert")  # ModelOpt's keys beside them speak of NVFP4 alone


@condensed_first
def against_the_method(context: StructureContext) -> Findings:
    declaration = next(iter(context.schemes.declarations), None)
    if declaration is None or declaration.method_format is None or context.schemes.problems:
        return
    linears = [weight for weight in linear_layers(context) if context.in_decoder(context.roles[weight.name])]
    quantised = [weight for weight in linears if weight.format in (Format.FP8, Format.MXFP4)]
    if own := [weight for weight in quantised if weight.format is declaration.method_format]:
        yield from _excluded(context, declaration, own)
        yield from _undeclared_tiles(declaration, own)
        yield from _unused_scales(context, declaration, own)
        yield from _listed_loosely(context, declaration, linears)
    else:
        declares = f"but {declaration.file} declares {declaration.method_format.upper()}"
        others = (Violation(each.name, f"is stored as {each.format.upper()}, {declares}") for each in quantised)
        yield from FORMAT_MISMATCH.over(others)


def _excluded(context: StructureContext, declaration: Declaration, quantised: list[Weight]) -> Findings:
    listed, detail = declaration.list_under(OWN_LISTS), f"but {declaration.file} leaves it unquantised"
    excluded = (weight for weight in quantised if listed.has(spellings(weight.name, context.roles[weight.name])))
    yield from PACKED_LAYER_EXCLUDED.over(Violation(w.name, f"is {w.format.upper()}, {detail}") for w in excluded)


def _undeclared_tiles(declaration: Declaration, quantised: list[Weight]) -> Findings:
    cases = []
    for weight in quantised if declaration.is_fp8_by_tensor else ():
        if weight.scales and weight.scales.numel > 1 and not (weight.is_stack or weight.defect):
            detail = (
                f"has scales of {list(weight.scales.shape)}, but {declaration.file} has no usable weight_block_size"
            )
            cases.append(Violation(weight.name, detail))
    yield from FORMAT_MISMATCH.over(cases)


def _unused_scales(context: StructureContext, declaration: Declaration, quantised: list[Weight]) -> Findings:
    inputs = [weight.input_scale.name for weight in quantised if weight.input_scale]
    single = (weight.scales.name for weight in quantised if weight.scales and weight.scales.numel == 1)
    misnamed = [name for name in single if name.endswith("_inv")]
    outer_type = str(context.checkpoint.config.get("model_type"))
    for engine in context.engines:
        unused: dict[str, str] = {}
        if declaration.activation_scheme == "dynamic":
            unused |= dict.fromkeys(inputs, "is an input scale under a dynamic activation_scheme")
        if declaration.is_fp8_by_tensor and outer_type not in engine.renames_fp8_scales:
            unused |= dict.fromkeys(misnamed, "is a whole tensor's scale with the name of a tile's")
        refused = (name for name in unused if engine.refuses_stray(name, context.schemes.modules.model_type))
        cases = (Violation(name, f"{unused[name]}, so {engine.title} does not load") for name in refused)
        yield from STRAY_TENSOR.over(cases, severity=context.engine_severity)


def _listed_loosely(context: StructureContext, declaration: Declaration, linears: list[Weight]) -> Findings:
    """Plain layers that the list has only by a parent or by a part of their name."""
    listed = declaration.list_under(OWN_LISTS)

    def is_loose(name: str) -> bool:
        module, names = context.schemes.module_of(name), spellings(name, context.roles[name])
        is_meant = listed.matches_parent(names) or listed.matches_substring(names)
        return is_meant and module.is_known and module.kind is ModuleKind.LINEAR and not all_or_none(module, listed.has)

    plain = [weight.name for weight in linears if weight.format is Format.PLAIN]
    for engine in (engine for engine in context.engines if declaration.method in engine.exact_lists):
        detail = f"is plain, but is not excluded as {engine.title} would read the list"
        cases = (Violation(name, detail) for name in plain if is_loose(name))
        yield from EXCLUSION_MISREAD.over(cases, severity=context.engine_severity)


CHECKS = [against_the_method]
