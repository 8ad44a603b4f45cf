"""Gathers a checkpoint's tensors into weights, by their names."""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from layerproof.formats.weight import Dialect, Format, Weight
from layerproof.io.tensors import WIDE_FLOATS, StoredTensor

# The suffix of each kind of sibling, and the field of `Weight` that it fills.
_SUFFIXES = {"weight_scale_inv": "scales", "activation_scale": "input_scale", "qweight": "data"}
_SUFFIXES |= {"qscale_weight": "scales", "qscale_act": "input_scale"}  # Mistral's
# Of the dialects that spell only some parameters: an ending, the part of it after the weight's name, and the field.
_OF_PARAMETERS: dict[str, tuple[str, str]] = {}
for _spec in (dialect.spec for dialect in Dialect):
    _own = {suffix: field for field, suffix in _spec.suffixes._asdict().items() if suffix} | {**_spec.extra_suffixes}
    _SUFFIXES |= {} if _spec.parameters else _own
    for _suffix, _field in _own.items():
        _OF_PARAMETERS |= {name + _spec.joint + _suffix: (_spec.joint + _suffix, _field) for name in _spec.parameters}
# A stack of experts joins its suffixes with an underscore, and has some of its own.
_ENDINGS = {f"{joint}{suffix}": field for joint in (".", "_proj_") for suffix, field in _SUFFIXES.items()}
_ENDINGS |= {"_proj": "data", "_proj_blocks": "data", "_proj_scales": "scales", "_proj_scale_inv": "scales"}


def group_weights(tensors: Iterable[StoredTensor]) -> dict[str, Weight]:
    """Every tensor ends up in exactly one weight."""
    by_name = {tensor.name: tensor for tensor in tensors}
    siblings: dict[str, dict[str, StoredTensor]] = {}
    for tensor in by_name.values():
        module, field = _split(tensor.name, by_name)
        if field in siblings.get(module, ()):  # a second spelling of the same sibling stands alone
            module, field = tensor.name, "data"
        siblings.setdefault(module, {})[field] = tensor
    recognisers = [format.spec.recognise for format in Format]
    weights = {}
    for name, found in siblings.items():
        for recognise in recognisers:
            if weight := recognise(name, found):
                weights[name] = weight
                break
    # Signed bytes alone could be any format. Beside MXFP4 weights stored so, they are one that has lost its scales.
    if any(weight.format is Format.MXFP4 and weight.tensors[0].dtype == "I8" for weight in weights.values()):
        for name, weight in weights.items():
            if weight.format is Format.UNSUPPORTED and [tensor.dtype for tensor in weight.tensors] == ["I8"]:
                weights[name] = replace(weight, format=Format.MXFP4)
    return weights


def owner_of(tensor: str) -> str:
    """The name of the weight that a tensor belongs to, for a tensor that is known by its name alone."""
    return _split(tensor.removesuffix(".scale"), {})[0]


@lru_cache(maxsize=4096)
def _endings_for(leaf: str) -> list[str]:
    """The few that a name with this last part could have."""
    return [ending for ending in (*_ENDINGS, *_OF_PARAMETERS) if leaf.endswith(ending.rpartition(".")[2])]


def _split(name: str, tensors: dict[str, StoredTensor]) -> tuple[str, str]:
    """The name of the tensor's weight, and the field that it fills."""
    module, dot, leaf = name.rpartition(".")
    usual = dot + leaf
    if module.endswith("_fake_quantizer"):  # Mistral's scales for the KV cache, which belong to no weight
        return name, "data"
    if usual in _ENDINGS:
        return module, _ENDINGS[usual]
    for ending in _endings_for(leaf):
        if name.endswith(ending):
            if ending in _ENDINGS:
                return name.removesuffix(ending.removeprefix("_proj")), _ENDINGS[ending]
            rest, field = _OF_PARAMETERS[ending]
            return name.removesuffix(rest), field
    if leaf == "scales" and (f"{module}.qweight" in tensors or f"{module}.qzeros" in tensors):  # GPTQ and AutoAWQ
        return module, "scales"
    if leaf == "scale" and name in tensors:  # DeepSeek's own spelling; other families have parameters of that name
        weight, scale = tensors.get(f"{module}.weight"), tensors[name]
        if scale.dtype == "F8_E8M0" or (weight.dtype not in WIDE_FLOATS if weight else len(scale.shape) == 2):
            return module, "scales"
    return name, "data"
