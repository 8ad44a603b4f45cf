"""The ways of quantising, and what a checkpoint's files say of its own. That is a hint: the weights decide."""

import contextlib
import json
import re
from enum import StrEnum
from itertools import pairwise

import yaml

from layerproof.checkpoint.description import Checkpoint
from layerproof.formats.dialects import quantization_config

RECIPE = "recipe.yaml"
MAX_RECIPE_BYTES = 2**18


class Recipe(StrEnum):
    NEAREST = "nearest"  # each value rounded by itself, however the scales were chosen
    GPTQ = "gptq"  # values moved on purpose, to cancel each other's errors in the output
    AWQ = "awq"  # rows and columns rescaled, with the inverse folded into neighbouring tensors
    ROTATED = "rotated"  # multiplied by orthogonal matrices: nothing is like the source any more
    TRAINED = "trained"  # the quantised weights were trained on, and have drifted a little


# llmcompressor's, in recipe.yaml.
MODIFIERS = {
    Recipe.ROTATED: {"SpinQuantModifier", "QuIPModifier"},
    Recipe.AWQ: {"AWQModifier", "SmoothQuantModifier", "LogarithmicEqualizationModifier"},
    Recipe.GPTQ: {"GPTQModifier", "AutoRoundModifier"},
    Recipe.TRAINED: {"QADModifier"},
}
# A key and its value, at any depth of a quantisation config.
ENTRIES = {
    Recipe.AWQ: re.compile(r'"quant_algo": "\w*_(AWQ|SVD)'),
    Recipe.GPTQ: re.compile(r'"actorder": "|"(quant_method|provider)": "auto-round"'),
}


def declared_recipes(checkpoint: Checkpoint) -> set[Recipe]:
    keys = _recipe_keys(checkpoint)
    configs = json.dumps([quantization_config(checkpoint.config), checkpoint.quant_config])
    found = {recipe for recipe, modifiers in MODIFIERS.items() if modifiers & keys}
    found |= {recipe for recipe, entry in ENTRIES.items() if entry.search(configs)}
    return found | {Recipe.ROTATED} if declared_transforms(checkpoint) else found


def _recipe_keys(checkpoint: Checkpoint) -> set[str]:
    """As far as the file is valid. Nothing is built: recipes hold Python's tags, and aliases can explode."""
    keys = set()
    if RECIPE in checkpoint.files.sizes:
        with contextlib.suppress(yaml.YAMLError):
            text = checkpoint.files.read(RECIPE, 0, MAX_RECIPE_BYTES).decode(errors="replace")
            for before, token in pairwise(yaml.scan(text, yaml.SafeLoader)):
                if isinstance(before, yaml.KeyToken) and isinstance(token, yaml.ScalarToken):
                    keys.add(token.value)
    return keys


def rotation_endings(checkpoint: Checkpoint) -> tuple[str, ...]:
    """How the names of the weights end that hold its rotations' matrices."""
    return tuple(f".{group}_{location}" for group, location in declared_transforms(checkpoint))


def declared_transforms(checkpoint: Checkpoint) -> set[tuple[str, str]]:
    """The group and the location of each rotation in compressed-tensors' transform_config."""
    match quantization_config(checkpoint.config):
        case {"transform_config": {"config_groups": dict(groups)}}:
            steps = {name: group.get("apply") for name, group in groups.items() if isinstance(group, dict)}
            listed = ((name, step) for name, some in steps.items() if isinstance(some, list) for step in some)
            return {(name, str(step.get("location"))) for name, step in listed if isinstance(step, dict)}
    return set()
