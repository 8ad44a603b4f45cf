"""Does each quantised weight have the tensors that decode it and its inputs?"""

from layerproof.checkpoint.dialects import SCALING_ALGORITHMS
from layerproof.checkpoint.grouping import NVFP4_SUFFIXES
from layerproof.checkpoint.weights import Format, Weight
from layerproof.checks.structure.survey import Results, Survey, graded
from layerproof.report.findings import Case, Severity
from layerproof.report.rules.config import W4A4_WITHOUT_INPUT_SCALES
from layerproof.report.rules.files import UNSUPPORTED_FORMAT
from layerproof.report.rules.scales import MISSING_INPUT_SCALE, MISSING_KV_SCALE
from layerproof.report.rules.structure import MISSING_SCALE, MISSING_WEIGHT, SIBLING_MISMATCH, STRAY_SCALE


def unsupported(survey: Survey) -> Results:
    unread = [weight for weight in survey.weights if weight.format is Format.UNSUPPORTED]
    names = [weight.name for weight in unread]
    if dialect := survey.checkpoint.foreign_dialect:
        yield UNSUPPORTED_FORMAT.at(f"The checkpoint's dialect is {dialect}, which layerproof does not read.", names)
    elif unread:
        stored = " with ".join(f"{tensor.dtype} {tensor.name.rpartition('.')[2]}" for tensor in unread[0].tensors)
        yield UNSUPPORTED_FORMAT.at(f"{names[0]} is stored as {stored}, which layerproof does not read.", names)


def siblings(survey: Survey) -> Results:
    if survey.checkpoint.foreign_dialect:
        return
    no_data, no_scale, misfits, strays = [], [], [], []
    # AWQ folds a projection's input factors into the tensor before it in every layer, or in none.
    unfolded = {survey.roles[weight.name].part for weight in survey.nvfp4 if weight.pre_quant_scale}
    for weight in survey.weights:
        if weight.format is Format.UNSUPPORTED:
            continue
        if weight.data is None:
            no_data.append(Case(weight.name, "has scales but no weight"))
        elif absent := _absent_scale(survey, weight):
            no_scale.append(Case(weight.name, f"is {weight.format.upper()} but has no {absent}"))
        elif survey.roles[weight.name].part in unfolded and _lacks_awq_factors(survey, weight):
            no_scale.append(Case(weight.name, "has no pre_quant_scale, though its peers have"))
        elif defect := weight.defect or _misnamed(weight):
            misfits.append(Case(weight.name, defect))
        elif weight.format is Format.PLAIN and (scale := weight.scales or weight.global_scale):
            strays.append(Case(weight.name, f"is {weight.data.dtype} but has a {scale.name.rpartition('.')[2]}"))
    if not survey.has_blind_spot:
        yield from MISSING_WEIGHT.over(no_data)
        yield from MISSING_SCALE.over(no_scale)
    yield from SIBLING_MISMATCH.over(misfits)
    yield from STRAY_SCALE.over(strays)


def input_scales(survey: Survey) -> Results:
    """Without a config to say so, a layer is W4A4 if its peers are."""
    if survey.has_blind_spot:
        return
    calibrated = {survey.roles[weight.name].part for weight in survey.nvfp4 if weight.input_scale}

    def is_w4a4(weight: Weight) -> bool:
        scheme = survey.claims.scheme_of(weight.name)
        if scheme is None:
            return survey.roles[weight.name].part in calibrated
        return scheme.format is Format.NVFP4 and scheme.static_inputs and "embed" not in weight.name

    lacking = [weight for weight in survey.nvfp4 if weight.input_scale is None and is_w4a4(weight)]
    severity = survey.input_scale_severity
    if lacking and not calibrated:
        message = f"The config declares 4-bit activations, but none of the {len(lacking):,} layers has an input scale."
        yield W4A4_WITHOUT_INPUT_SCALES.at(message, [weight.name for weight in lacking], severity=severity)
    else:
        cases = (Case(weight.name, f"has no {_spelled(weight, 'input')}") for weight in lacking)
        yield from MISSING_INPUT_SCALE.over(cases, severity=severity)


def kv_scales(survey: Survey) -> Results:
    """Whichever of k_scale and v_scale one attention layer has, the others should have too."""
    if survey.has_blind_spot:
        return
    layers = survey.layers.get(survey.decoder, {})
    found: dict[str, set[int]] = {}  # the layers that have it, by its name within a layer
    attending = set()
    for name, role in survey.roles.items():
        if role.layer is not None and survey.in_decoder(role):
            if role.leaf in ("k_scale", "v_scale"):
                found.setdefault(name.removeprefix(layers[role.layer]), set()).add(role.layer)
            elif role.part in ("self_attn.v_proj", "self_attn.qkv_proj", "self_attn.kv_b_proj"):
                attending.add(role.layer)
    if len(found) == 1 and any(role.part == "self_attn.v_proj" for role in survey.roles.values()):
        [ending] = found
        found[ending.replace(".k_", ".v_") if ending.endswith("k_scale") else ending.replace(".v_", ".k_")] = set()
    with_any = set().union(*found.values())
    cases: list[tuple[Case, Severity]] = []
    for ending, having in found.items():
        for layer in sorted((attending | with_any) - having):
            witness = "other layers have it" if having else "its partner is there"
            case = Case(layers[layer] + ending, f"is absent, though {witness}")
            cases.append((case, "error" if layer in with_any else "warning"))
    yield from graded(MISSING_KV_SCALE, cases)


def _absent_scale(survey: Survey, weight: Weight) -> str | None:
    if weight.format is Format.PLAIN:
        return None
    if weight.scales is None:
        return "weight_scale" if weight.format is Format.NVFP4 else "weight_scale, weight_scale_inv or scale"
    if weight.format is Format.NVFP4 and weight.global_scale is None:
        return _spelled(weight, "weight")
    if weight.format is Format.FP8 and weight.input_scale is None:
        scheme = survey.claims.scheme_of(weight.name)
        return "input_scale" if scheme and scheme.format is Format.FP8 and scheme.static_inputs else None
    return None


def _misnamed(weight: Weight) -> str | None:
    """A loader passes over a sibling that has the other dialect's name."""
    if weight.dialect is None:
        return None
    tensors = (weight.data, weight.scales, weight.global_scale, weight.input_scale)
    for tensor, suffix in zip(tensors, NVFP4_SUFFIXES[weight.dialect], strict=True):
        if tensor and tensor.name != weight.name and (found := tensor.name[len(weight.name) + 1 :]) != suffix:
            return f"has a {found} among the tensors of {weight.dialect}, whose loaders look for {suffix}"
    return None


def _lacks_awq_factors(survey: Survey, weight: Weight) -> bool:
    if weight.format is not Format.NVFP4 or weight.pre_quant_scale:
        return False
    scheme = survey.claims.scheme_of(weight.name)
    return scheme is not None and scheme.algorithm in SCALING_ALGORITHMS


def _spelled(weight: Weight, of: str) -> str:
    """The name of the global scale of the "weight" or the "input"."""
    assert weight.dialect is not None
    *_, global_scale, input_scale = NVFP4_SUFFIXES[weight.dialect]
    return input_scale if of == "input" else global_scale
