"""Maps a checkpoint's weights to the model's tensors, by transformers' own conversion mapping."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.pytorch_utils import Conv1D

from layerproof.checkpoint.description import CONFIG, Checkpoint
from layerproof.core.errors import CannotRunError
from layerproof.formats.declaration import BadDeclarationError
from layerproof.formats.dialects import quantization_config, read_declaration
from layerproof.formats.patterns import BadPatternError
from layerproof.formats.weight import Format, Weight
from layerproof.models.mistral import ordered_as
from layerproof.models.names import SYNONYMS, module_of, role_of, with_expert
from layerproof.streaming.binding import Binding, Conversion, Part, Stacking
from layerproof.streaming.skeleton import (
    CannotStreamError,
    HFConfig,
    HFModel,
    Rope,
    build_skeleton,
    decoder_layers,
    first_line,
    path_of,
)

MISSING = "is not in the checkpoint"
_ONE_OF_A_STACK = "*"  # a part's pattern where no converter of transformers' takes it
_order_of_word = lru_cache(maxsize=4096)(dot_natural_key)


@dataclass
class LoadPlan:
    """A model on the meta device, and the stored weights that make each of its tensors."""

    model: HFModel
    layers: list[str]  # paths in the model, as are all names here but the weights' own
    bindings: dict[str, Binding] = field(default_factory=dict)
    unused: list[Weight] = field(default_factory=list)
    faults: dict[str, str] = field(default_factory=dict)  # by tensor: why it cannot be made, as "lacks expert 1"
    is_text_only: bool = False  # any vision tower that the checkpoint has was left out of the model

    @cached_property
    def embedding(self) -> str | None:
        return path_of(self.model, self.model.get_input_embeddings())

    @cached_property
    def head(self) -> str | None:
        return path_of(self.model, self.model.get_output_embeddings())

    @property
    def traced_modules(self) -> list[str]:
        """The modules whose outputs two runs are compared at: the layers, and those beside them that have weights."""
        owners = dict.fromkeys(target.rpartition(".")[0] for target in self.bindings)
        home = self.layers[0].rsplit(".", 2)[0]
        beside = [path for path in owners if path.rpartition(".")[0] == home or path in (self.embedding, self.head)]
        return [*self.layers, *beside]

    @property
    def text_config(self) -> HFConfig:
        return self.model.config.get_text_config()

    @property
    def positions(self) -> int | None:
        """The longest context that the config gives the model, if it gives one."""
        positions = getattr(self.text_config, "max_position_embeddings", None)
        return positions if positions and positions > 0 else None

    @property
    def vocabulary(self) -> int:
        return int(self.model.get_input_embeddings().num_embeddings)

    def bindings_under(self, path: str) -> list[Binding]:
        return [binding for target, binding in self.bindings.items() if target.startswith(f"{path}.")]

    def stored_name(self, path: str) -> str:
        """What the checkpoint calls a module of the model. One that is tied to another is not stored."""
        own = (binding for binding in self.bindings_under(path) if binding.target.startswith(f"{path}."))
        return next((module_of(binding.tensors[0].name) for binding in own), path)


def make_plan(
    checkpoint: Checkpoint, trust_remote_code: bool, dtype: torch.dtype | None = None, rope: Rope | None = None
) -> LoadPlan:
    """Reads no weights. Raises CannotStreamError if there is no model to put them in."""
    if _rotates_at_run_time(checkpoint):
        raise CannotStreamError("its transform_config rotates activations at run time, which layerproof does not do")
    model = build_skeleton(checkpoint, trust_remote_code, dtype, rope)
    plan, names = LoadPlan(model, decoder_layers(model), is_text_only=checkpoint.params is not None), _NameMapper(model)
    parts: dict[str, list[Part]] = {}
    for weight in checkpoint.weights.values():
        if placed := names.place(ordered_as("", weight, checkpoint.config)):
            parts.setdefault(placed[0], []).append(placed[1])
        else:
            plan.unused.append(weight)
    for target, its_parts in parts.items():
        for binding in names.bindings(target, sorted(its_parts, key=_loading_order)):
            plan.bindings[binding.target] = binding
            if fault := _fault(binding):
                plan.faults[binding.parts[0].weight.name if len(binding.parts) == 1 else binding.target] = fault
    for pair in [*model.all_tied_weights_keys.items()] * 2:  # twice, for three tied tensors of which the last is stored
        if stored := next((plan.bindings[name] for name in pair if name in plan.bindings), None):
            plan.bindings = dict.fromkeys(pair, stored) | plan.bindings
    optional = model._keys_to_ignore_on_load_missing or ()
    for name in names.wanted:
        if name not in plan.bindings and not any(re.search(pattern, name) for pattern in optional):
            plan.faults[name.removesuffix(".weight")] = MISSING
    return plan


def runnable_plan(
    side: str, checkpoint: Checkpoint, trust_remote_code: bool, dtype: torch.dtype | None, rope: Rope | None = None
) -> LoadPlan:
    """A plan with no faults. Otherwise raises CannotRunError, which names the `side`: "checkpoint" or "source"."""
    try:
        plan = make_plan(checkpoint, trust_remote_code, dtype, rope)
    except CannotStreamError as error:
        raise CannotRunError(f"the {side} cannot stream: {error}") from None
    for name, fault in plan.faults.items():
        raise CannotRunError(f"the {side} cannot be run: {name} {fault}")
    return plan


def _loading_order(part: Part) -> list[object]:
    """The order in which transformers takes a tensor's parts. Unlike `natural_order`, shard_2 precedes shard_11."""
    return list(map(_order_of_word, part.key.split(".")))


def _rotates_at_run_time(checkpoint: Checkpoint) -> bool:
    table = quantization_config(checkpoint.config)
    with contextlib.suppress(BadDeclarationError, BadPatternError):
        return bool(table.get("transform_config") and read_declaration(CONFIG, table).rotations)
    return True  # it has a transform_config, which cannot be read


class _NameMapper:
    def __init__(self, model: HFModel) -> None:
        self.model = model
        self.wanted: dict[str, torch.Tensor] = model.state_dict()
        self._owner = cache(lambda target: model.get_submodule(target.rpartition(".")[0]))
        self._by_role = {role_of(name): name for name in self.wanted}
        transforms = get_model_conversion_mapping(model)
        self._renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        self._converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        self._shared_target = cache(self._target_of_all_experts)

    def place(self, weight: Weight) -> tuple[str, Part] | None:
        """The model's tensor that a weight goes into."""
        for key in self._candidate_names(weight):
            target, pattern = self._shared_target(with_expert(key, 0)) or self._target(key)
            if target not in self.wanted and key in self.wanted:
                target, pattern = key, None
            if target in self.wanted:
                owner = self._owner(target)
                wants_flip = isinstance(owner, Conv1D) or (weight.is_stack and getattr(owner, "is_transposed", False))
                is_packed = weight.format is not Format.PLAIN  # and so decodes to [N, K], whatever the model holds
                return target, Part(key, weight, pattern, weight.transposed or (is_packed and wants_flip))
        stack = self._stack_of(weight)
        return (stack, Part(weight.name, weight, _ONE_OF_A_STACK)) if stack else None

    def bindings(self, target: str, parts: list[Part]) -> Iterator[Binding]:
        """A conversion may split what it is given among several tensors."""
        binding = Binding(target, self.wanted[target], tuple(parts))
        if all(part.pattern == _ONE_OF_A_STACK for part in parts):
            owner = self._owner(target)
            interleaved = not getattr(owner, "is_concatenated", True)
            yield replace(binding, conversion=Stacking(target, interleaved, owner.is_transposed))
            return
        converter = next((c for c in self._converters if parts[0].pattern in c.source_patterns), None)
        if converter is None:
            yield binding
            return
        first, *others = converter.target_patterns
        names = (target.replace(first, pattern) for pattern in converter.target_patterns)
        made = {name: self.wanted[name] for name in names if name in self.wanted}
        conversion = Conversion(converter, target, self.model.config, made if others else {})
        yield from (replace(binding, target=name, like=like, conversion=conversion) for name, like in made.items())

    def _target(self, key: str) -> tuple[str, str | None]:
        """With the pattern of the converter that takes it."""
        return rename_source_key(key, self._renamings, self._converters, self.model.base_model_prefix, self.wanted)

    def _target_of_all_experts(self, first: str) -> tuple[str, str | None] | None:
        """If expert 1 goes where expert 0 does, that is a stack, and the others need not be asked about."""
        target = self._target(first)
        return target if target == self._target(with_expert(first, 1)) else None

    def _stack_of(self, weight: Weight) -> str | None:
        """For one expert's matrix or bias, the stack that has its place, if the model says how that is laid out."""
        role = role_of(weight.name)
        part = re.sub(r"\.(gate|up)_proj", ".gate_up_proj", role.part).replace(".bias", "_bias")
        stack = None if role.expert is None else self._by_role.get(role._replace(expert=None, part=part))
        return stack if stack and hasattr(self._owner(stack), "is_transposed") else None

    def _candidate_names(self, weight: Weight) -> Iterator[str]:
        """Its name before it was quantised; then what it may have been called, since exporters rename things."""
        key = weight.data.name if weight.format is Format.PLAIN and weight.data else f"{weight.name}.weight"
        yield key
        yield weight.name  # a stack of experts is a parameter, not a module with a `weight`
        role = role_of(weight.name)
        if role.expert is not None:
            leaves = [role.leaf, *(native for native, usual in SYNONYMS.items() if usual == role.leaf)]
            yield from (f"{weight.name.rpartition('.')[0]}.{leaf}.weight" for leaf in leaves)
        elif same := self._by_role.get(role_of(key)):
            yield same


def _fault(binding: Binding) -> str | None:
    for part in binding.parts:
        if part.weight.format is Format.UNSUPPORTED:
            raise CannotStreamError(f"{part.weight.name} {part.weight.defect}")
        if defect := part.weight.defect:
            return defect if len(binding.parts) == 1 else f"takes {part.weight.name}, which {defect}"
    if binding.conversion is None and len(binding.parts) > 1:
        return f"is stored twice, as {' and '.join(part.weight.name for part in binding.parts)}"
    numbers = {role_of(part.weight.name).expert for part in binding.parts} - {None}
    if len(numbers) > 1 and (lacking := [n for n in range(len(numbers)) if n not in numbers]):
        return f"lacks expert {lacking[0]}"
    try:
        shape = binding.made_shape()
    except (RuntimeError, ValueError, KeyError) as error:
        return f"cannot be put together from its {len(binding.parts)} stored parts ({first_line(error)})"
    if shape != binding.like.shape:
        return f"is {list(shape)} where the config calls for {list(binding.like.shape)}"
    return None
