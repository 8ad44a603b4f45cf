"""Does what the quantisation config says of each linear layer match its tensors?"""

import math
import re
from collections.abc import Iterator

from layerproof.checkpoint.description import CONFIG, QUANT_CONFIG
from layerproof.checkpoint.lone_scales import is_table_part
from layerproof.core.findings import Finding, NotChecked, Rule, Severity, Violation
from layerproof.engines.modules import spellings
from layerproof.formats.declaration import PLAIN, Declaration, Scheme
from layerproof.formats.dialects.foreign import is_opaque
from layerproof.formats.dialects.modelopt import SCALING_ALGORITHMS
from layerproof.formats.nvfp4.format import BLOCK
from layerproof.formats.weight import Dialect, Format, Weight
from layerproof.stages.structure.context import VISION, Findings, StructureContext, condensed_first, graded
from layerproof.stages.structure.quantisation.exclusions import PLAIN_LAYER_DECLARED_QUANTISED, contradictions
from layerproof.stages.structure.tensors.expected_parts import FORMS

# Names that are a Linear in every family. DeepSeek-V4's o_a_proj is block-diagonal, and quantisers may pass it over.
# Mistral's wq and the like have the roles of q_proj and the like; another family's wk may be an indexer's.
LINEAR_NAMES = frozenset().union(*FORMS, {"lm_head"}) - {"o_a_proj", "wq", "wk", "wv", "wo"}

SENSITIVE = {
    re.compile(r"(^|\.)(gate|router|router\.\w+|gate\.wg|shared_expert_gate)$"): "a router",
    re.compile(r"(^|\.)(lm_head|head)$"): "the output head",
    re.compile(r"(^|\.)(embed_tokens|embed)$"): "the embedding",
    VISION: "part of the vision tower",
}


BAD_QUANTISATION_CONFIG = Rule(
    "bad-quantisation-config",
    summary="The quantisation config is malformed, or has a `re:` pattern that is invalid or too slow.",
    why="Engines fail or hang on it, and layerproof cannot hold it against the tensors.",
    hint="Correct the entry, or restore the config that the quantiser wrote.",
    repair="if an entry of the exclusion list is at fault",
)
UNDECLARED_QUANTISATION = Rule(
    "undeclared-quantisation",
    summary="Weights are quantised, but no config says so.",
    why="Engines build unquantised layers, and refuse the weights or load them without their scales.",
    hint="Restore quantization_config in config.json, or hf_quant_config.json.",
    repair="if all that is quantised is plain NVFP4",
)
FORMAT_MISMATCH = Rule(
    "format-mismatch",
    summary="A layer is quantised in another format, dialect or group size than the config declares.",
    why="The config chooses the engine's loader and kernel, which then misread the tensors.",
    hint="Restore the config that the quantiser wrote with these weights.",
    repair="if the config is at fault",
)
CONFIGS_DISAGREE = Rule(
    "configs-disagree",
    summary="config.json and hf_quant_config.json describe different quantisations.",
    why="vLLM reads hf_quant_config.json only when config.json has no quantization_config; other loaders read it "
    "first. It is a warning when one file is merely silent on the KV cache.",
    hint="Make the same edit in both files.",
    repair="",
)


@condensed_first
def declared_formats(context: StructureContext) -> Findings:
    foreign = context.checkpoint.foreign_dialect
    if is_opaque(foreign):
        return
    schemes, config_file = context.schemes, context.checkpoint.config_file
    linears = linear_layers(context)
    cases: dict[Rule, list[tuple[Violation, Severity]]] = {}
    if schemes.declarations:
        for rule, case, severity in contradictions(context, linears):
            cases.setdefault(rule, []).append((case, severity))
        cases[FORMAT_MISMATCH] = [(case, "error") for case in _other_formats(context, linears)]
    for case in _dequantised(context, linears):
        cases.setdefault(PLAIN_LAYER_DECLARED_QUANTISED, []).append((case, "error"))
    disagreements = list(_disagreements(context, linears))

    # Last, since a pattern may prove too slow only when it is used.
    for file, problem in schemes.problems.items():
        yield BAD_QUANTISATION_CONFIG.at(f"The quantisation config in {file} cannot be used. {problem}", [file])
    if schemes.problems or any(damage.file in (config_file, QUANT_CONFIG) for damage in context.checkpoint.damage):
        yield NotChecked(what="the tensors against every config", why="a config cannot be read; mend it and run again")
    elif not schemes.declarations and context.checkpoint.config:
        packed = filter(_needs_config, linears)
        detail = f"but {config_file} has no quantization_config and there is no {QUANT_CONFIG}"
        yield from UNDECLARED_QUANTISATION.over(Violation(w.name, f"is {w.format.upper()}, {detail}") for w in packed)
    yield from disagreements
    for rule, found in cases.items():
        yield from graded(rule, found)


SENSITIVE_LAYER_QUANTISED = Rule(
    "sensitive-layer-quantised",
    severity="warning",
    summary="A router, the output head, an embedding or a vision tower is in NVFP4.",
    why="Quantisers leave these alone by default: they cost accuracy, and engines build many of them unquantised "
    "whatever the config says. Some healthy releases do quantise them.",
    hint="Unless it is meant, and your engine loads it, exclude the layer and quantise again.",
)


def sensitive_layers(context: StructureContext) -> Findings:
    cases = []
    for weight in context.nvfp4:
        if context.roles[weight.name].expert is None:
            what = next((what for pattern, what in SENSITIVE.items() if pattern.search(weight.name)), None)
            if what:
                cases.append(Violation(weight.name, f"is {what}, and is quantised to NVFP4"))
    yield from SENSITIVE_LAYER_QUANTISED.over(cases)


def linear_layers(context: StructureContext) -> list[Weight]:
    """Whatever is quantised, and the plain matrices that are known to be Linears by their name or by their peers."""
    matrices = [weight for weight in context.weights if len(weight.shape) == 2 or weight.is_stack]
    quantised_parts = {context.roles[weight.name].part for weight in matrices if weight.format is not Format.PLAIN}
    is_tied = not context.config.may_use_a_head

    def is_linear(weight: Weight) -> bool:
        role = context.roles[weight.name]
        if weight.format is not Format.PLAIN:
            return not is_table_part(weight)
        if weight.scales or weight.global_scale or (role.leaf == "lm_head" and is_tied):  # stray scales have their rule
            return False
        return role.leaf in LINEAR_NAMES or (role.part in quantised_parts and not role.part.endswith("embed_tokens"))

    return list(filter(is_linear, matrices))


def _needs_config(weight: Weight) -> bool:
    if weight.format in (Format.PLAIN, Format.UNSUPPORTED):
        return False
    specs = (dialect.spec for dialect in Dialect if not dialect.spec.needs_config)
    endings = tuple(name + spec.joint + spec.suffixes.scales for spec in specs for name in spec.parameters)
    return not (weight.scales and weight.scales.name.endswith(endings))


def _dequantised(context: StructureContext, linears: list[Weight]) -> Iterator[Violation]:
    """A config such as FP8's or GPTQ's does not list what it covers, and families leave some projections out unsaid.

    So a plain layer is at fault only if nothing is quantised, or if FP8's list leaves it in and its peers are.
    """
    declaration = next(iter(context.schemes.declarations), None)
    quantised = {context.roles[weight.name].part for weight in linears if weight.format is not Format.PLAIN}
    if declaration is None:
        declared = None if quantised or context.schemes.problems else context.checkpoint.foreign_dialect
    else:
        declared = declaration.method_format and declaration.method_format.upper()
    for weight in linears if declared else ():
        role = context.roles[weight.name]
        if weight.format is Format.PLAIN and context.in_decoder(role) and (role.part in quantised or not quantised):
            if declaration is not None:
                names, listed = spellings(weight.name, role), declaration.excluded
                is_judged = context.schemes.scheme_of(weight.name) != PLAIN  # by ModelOpt's keys
                if is_judged or listed.matches_parent(names) or listed.matches_substring(names):
                    continue
            assert weight.data is not None
            file = declaration.file if declaration else context.checkpoint.config_file
            yield Violation(weight.name, f"is {weight.data.dtype}, but {file} declares it {declared}")


def _other_formats(context: StructureContext, linears: list[Weight]) -> Iterator[Violation]:
    declaration = context.schemes.declarations[0]
    for weight in linears:
        scheme = context.schemes.quantised_as(weight.name) if weight.format is not Format.PLAIN else None
        if scheme is None:
            continue
        is_projection = any(context.roles[weight.name].leaf in form for form in FORMS)
        detail = _other_tiles(weight, scheme, declaration) if is_projection else ""
        if not detail and scheme != PLAIN and not context.checkpoint.foreign_dialect:
            detail = _other_format(weight, scheme, declaration)
        if detail:
            yield Violation(weight.name, detail)


def _other_tiles(weight: Weight, scheme: Scheme, declaration: Declaration) -> str:
    """Any grid of FP8 scales decodes to something. Engines take the grid from the config."""
    tile = declaration.tile_of(scheme)
    if weight.format is not Format.FP8 or weight.defect or weight.scales is None or tile is None:
        return ""
    grid = tuple(math.ceil(size / side) for size, side in zip(weight.shape[-2:], tile, strict=True))
    found = weight.scales.shape[len(weight.shape) - 2 :]
    if (*found, 1, 1)[:2] == (len(weight.row_tiles) or grid[0], grid[1]):
        return ""
    return f"has scales of {list(weight.scales.shape)}, but {declaration.file} makes them {list(grid)}"


def _other_format(weight: Weight, scheme: Scheme, declaration: Declaration) -> str:
    declares = f"but {declaration.file} declares"
    misfit = scheme.misfit and f"is stored as {weight.format.upper()}, {declares} {scheme.misfit}"
    if scheme.format not in (weight.format, Format.PLAIN):
        return f"is stored as {weight.format.upper()}, {declares} {scheme.algorithm or scheme.format.upper()}"
    if weight.format is not Format.NVFP4 or weight.defect:
        return misfit
    assert weight.dialect is not None
    if (dialect := declaration.dialect or Dialect.MODELOPT) not in (weight.dialect, weight.dialect.spec.declared_as):
        return f"has the tensor names of {weight.dialect}, {declares} {dialect}"
    if scheme.group_size not in (None, BLOCK):
        return f"has a scale for every {BLOCK} inputs, {declares} a group_size of {scheme.group_size}"
    if weight.lora_a and scheme.algorithm != "NVFP4_SVD":
        return f"has SVDQuant's low-rank factors, {declares} {scheme.algorithm or 'plain NVFP4'}, which ignores them"
    if weight.pre_quant_scale and scheme.algorithm not in SCALING_ALGORITHMS:
        return f"has AWQ's pre_quant_scale, {declares} {scheme.algorithm or 'plain NVFP4'}, which ignores it"
    if weight.lora_a is None and scheme.algorithm == "NVFP4_SVD":
        return f"has no low-rank factors, {declares} NVFP4_SVD"
    return misfit


def _disagreements(context: StructureContext, linears: list[Weight]) -> Iterator[Finding]:
    """Lists that are spelled differently are no fault as long as they mean the same layers."""
    schemes = context.schemes
    if len(schemes.declarations) < 2:
        return
    first, second = schemes.declarations
    differing: dict[str, str] = {}
    for weight in linears:
        one, other = schemes.scheme_of(weight.name), schemes.scheme_of(weight.name, file=1)
        if one and other and _in_words(one, other) != _in_words(other, one):
            differing[weight.name] = (
                f"{_in_words(one, other)} by {first.file} and {_in_words(other, one)} by {second.file}"
            )
    if differing:
        name, detail = next(iter(differing.items()))
        message = f"{name} is {detail}. Layers on which they differ: {len(differing):,}."
        yield CONFIGS_DISAGREE.at(message, list(differing))
    if first.kv_cache != second.kv_cache and first.dialect is Dialect.MODELOPT:
        said = [f"{each.kv_cache or 'not quantised'} by {each.file}" for each in (first, second)]
        severity: Severity = "error" if first.kv_cache else "warning"
        yield CONFIGS_DISAGREE.at(f"The KV cache is {' and '.join(said)}.", [CONFIG, QUANT_CONFIG], severity=severity)


def _in_words(scheme: Scheme, other: Scheme) -> str:
    """`scheme` in words, leaving out what `other` is silent on."""
    if scheme.format is Format.PLAIN:
        return "unquantised"
    words = scheme.algorithm if scheme.algorithm and other.algorithm else scheme.format.upper()
    if scheme.static_inputs != other.static_inputs and other.format is scheme.format:
        words += " with quantised inputs" if scheme.static_inputs else " in its weights only"
    return f"{words} in groups of {scheme.group_size}" if scheme.group_size and other.group_size else words


WRONG_QUANTISATION_STATUS = Rule(
    "wrong-quantisation-status",
    severity="warning",
    summary="The weights are compressed, but compressed-tensors' quantization_status says that they are not.",
    why="Engines do not read it. transformers builds uncompressed layers, and leaves them random or unscaled.",
    hint='Set quantization_status to "compressed".',
    repair="",
)


def quantisation_status(context: StructureContext) -> Findings:
    for declaration in context.schemes.declarations[:1]:
        is_compressed = (weight.format is not Format.PLAIN for weight in context.weights)
        if declaration.status is not None and declaration.status.lower() != "compressed" and any(is_compressed):
            status = f"{declaration.status!a:.60}" if declaration.status else "absent"
            message = f"The weights are compressed, but quantization_status in {declaration.file} is {status}."
            yield WRONG_QUANTISATION_STATUS.at(message, [declaration.file])


CHECKS = [declared_formats, sensitive_layers, quantisation_status]
