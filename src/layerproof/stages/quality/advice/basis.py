"""Whether the source's weights would fit among the checkpoint's. AWQ, smoothing and rotations change the basis."""

import torch

from layerproof.checkpoint.description import Checkpoint
from layerproof.checkpoint.recipe import Recipe, declared_recipes
from layerproof.formats.weight import Format
from layerproof.models.names import role_of
from layerproof.streaming.binding import Binding
from layerproof.streaming.plan import LoadPlan
from layerproof.streaming.prefetch import TensorGroup, WeightLoader

SAME_WITHIN = 2**-7  # relative L2: twice what rounding to bf16 can do

_DECLARED = {Recipe.AWQ: "AWQ or smoothing rescaled its channels", Recipe.ROTATED: "its weights were rotated"}


def changed_basis(checkpoint: Checkpoint, plan: LoadPlan, source: LoadPlan, device: torch.device) -> str | None:
    """The first sign of it. Each of these recipes folds something into the norms, whether or not a file says so."""
    declared = declared_recipes(checkpoint)
    if any(weight.pre_quant_scale for weight in checkpoint.weights.values()):
        declared.add(Recipe.AWQ)
    for recipe, said in _DECLARED.items():
        if recipe in declared:
            return said
    in_source = {role_of(target): binding for target, binding in source.bindings.items()}
    norms = {
        binding: original
        for binding in plan.bindings.values()
        if _is_norm(binding) and (original := in_source.get(role_of(binding.target)))
    }
    tensors = (tensor for pair in norms.items() for binding in pair for tensor in binding.tensors)
    loaded = WeightLoader(device).start(TensorGroup(tensors)).result()
    for binding, original in norms.items():
        if not _is_same(binding.make(loaded).float(), original.make(loaded).float()):
            return f"{binding.parts[0].weight.name} is not the source's, as after smoothing, a rotation or training"
    return None


def _is_same(norm: torch.Tensor, original: torch.Tensor) -> bool:
    """llmcompressor stores a norm that multiplies by 1 + w as bf16(1 + w) - 1."""
    forms = (original, (1 + original).bfloat16().float() - 1)
    return norm.shape == original.shape and any((norm - form).norm() <= SAME_WITHIN * form.norm() for form in forms)


def _is_norm(binding: Binding) -> bool:
    is_plain = all(part.weight.format is Format.PLAIN for part in binding.parts)
    return is_plain and binding.like.ndim == 1 and binding.target.endswith(".weight")
