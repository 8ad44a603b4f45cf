"""What the structure checks share. Each part is worked out once, when it is first needed."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, wraps

from layerproof.checkpoint.config import ResolvedConfig, resolve_config
from layerproof.checkpoint.description import Checkpoint, DamageKind
from layerproof.checkpoint.matching import Matching, match
from layerproof.core.findings import Finding, NotChecked, Rule, Severity, Violation
from layerproof.engines import ENGINES
from layerproof.engines.engine import Engine, LayerTraits
from layerproof.formats.grouping import owner_of
from layerproof.formats.weight import Format, Weight
from layerproof.models.architecture import Architecture
from layerproof.models.config_keys import EXPERT_COUNTS, SIZES
from layerproof.models.names import Role, module_of, role_of
from layerproof.settings.targets import Target
from layerproof.stages.structure.context.experts import repeated_experts
from layerproof.stages.structure.context.scale_values import ScalarScale, read_scales
from layerproof.stages.structure.context.schemes import DeclaredSchemes
from layerproof.stages.structure.context.text_files import TextFiles

Findings = Iterator[Finding | NotChecked]

VISION = re.compile(r"vision|visual|\bvit\b|image_|multi_modal_projector|mm_projector")
LORA_FACTOR = re.compile(r"\.lora_(A|B|embedding_[AB]|magnitude_vector)(\.|$)")
MLP_MATRICES = frozenset({"gate_proj", "up_proj", "gate_up_proj", "down_proj"})


@dataclass(eq=False)
class StructureContext:
    """A checkpoint as the structure checks see it."""

    checkpoint: Checkpoint
    targets: Sequence[Target]
    source: Checkpoint | None = None  # its weights may not be here: read only its headers and small files
    matched: Matching | None = None  # with the source, if that has been done already

    @cached_property
    def architecture(self) -> Architecture:
        """A size that the config leaves out is its class's default, where the family's shapes are known."""
        written = Architecture(self.checkpoint.text_config, is_draft=self.checkpoint.is_draft)
        if not written.family.known_shapes or self.config.has_own_class:
            return written
        keys = SIZES if written.experts else SIZES.union(EXPERT_COUNTS)
        defaults = {key: value for key, value in self.config.resolved_text.items() if key in keys}
        return Architecture({**defaults, **written.config}, is_draft=self.checkpoint.is_draft)

    @cached_property
    def config(self) -> ResolvedConfig:
        return resolve_config(self.checkpoint)

    @cached_property
    def source_config(self) -> ResolvedConfig | None:
        return resolve_config(self.source) if self.source else None

    @cached_property
    def text(self) -> TextFiles:
        return TextFiles(self.checkpoint)

    @cached_property
    def source_text(self) -> TextFiles | None:
        return TextFiles(self.source) if self.source else None

    @cached_property
    def schemes(self) -> DeclaredSchemes:
        return DeclaredSchemes(self.checkpoint, self.roles)

    @cached_property
    def matching(self) -> Matching:
        """Empty without a source."""
        return self.matched or (match(self.checkpoint, self.source) if self.source else Matching())

    @cached_property
    def lost(self) -> set[str]:
        """Weights with a tensor whose loss the file rules report. Other rules take them as present and valid."""
        checkpoint = self.checkpoint
        named = (*(checkpoint.index or ()), *(name for damage in checkpoint.damage for name in damage.lost))
        return {owner_of(name) for name in named if name not in checkpoint.tensors}

    @cached_property
    def has_unread_shard(self) -> bool:
        """A shard is gone and nothing says what it held, so what is absent may just have been in it."""
        checkpoint = self.checkpoint
        return any(
            damage.file.endswith(".safetensors") and not damage.lost and damage.kind is not DamageKind.OUTSIDE
            for damage in checkpoint.damage
        )

    @cached_property
    def weights(self) -> list[Weight]:
        """In the model's order, and without the lost ones and an adapter's."""
        modules, apart = self.checkpoint.modules.values(), self.lost | set(self.adapter)
        return [weight for module in modules for weight in module if weight.name not in apart]

    @cached_property
    def adapter(self) -> list[str]:
        """The weights that PEFT adds to a model, unless its config makes them part of it."""
        if self.architecture.has_own_adapters:
            return []
        return [name for name in self.checkpoint.weights if ".lora_" in name and LORA_FACTOR.search(name)]

    @cached_property
    def valid(self) -> list[Weight]:
        """Those that can be decoded, and whose shape can therefore be believed."""
        if not any(weight.defect for weight in self.condensed.weights):
            return self.weights
        return [weight for weight in self.weights if weight.defect is None]

    @cached_property
    def nvfp4(self) -> list[Weight]:
        return [weight for weight in self.valid if weight.format is Format.NVFP4]

    @cached_property
    def scalar_scales(self) -> list[ScalarScale]:
        return read_scales(self.checkpoint.files, self.valid)

    @cached_property
    def roles(self) -> dict[str, Role]:
        """Of every weight, lost or not."""
        return {weight.name: _role(weight) for weight in self.weights} | {n: role_of(n) for n in sorted(self.lost)}

    @cached_property
    def layers(self) -> dict[str, dict[int, str]]:
        """The name of each layer, by stack and number."""
        layers: dict[str, dict[int, str]] = {}
        for name, role in self.roles.items():
            if role.layer is not None and role.layer not in layers.setdefault(role.stack, {}):
                layers[role.stack][role.layer] = module_of(name)
        return layers

    @cached_property
    def decoder(self) -> str:
        """The stack that the config's layer count speaks of."""
        stacks = [stack for stack in self.layers if not VISION.search(stack) and "mtp" not in stack]
        return stacks[0] if len(stacks) == 1 else "layers"

    @cached_property
    def has_llamas_names(self) -> bool:
        """For the parts that a Llama has. Layers with no prefix may be in a family's native layout."""
        family, layers = self.architecture.family, self.layers.get(self.decoder, {}).values()
        is_native = family.own_names or any(name.startswith("layers.") for name in layers)
        return family.known_shapes and not (is_native or self.config.has_own_class or self.checkpoint.is_draft)

    @property
    def condensed(self) -> "StructureContext":
        """The same checkpoint with only a few of each layer's experts, where they are all alike."""
        return self._condensed or self

    @cached_property
    def _condensed(self) -> "StructureContext | None":
        repeated = repeated_experts(self.weights, self.roles, self.schemes.named_experts)
        condensed = replace(self)
        weights = [weight for weight in self.weights if weight.name not in repeated]
        vars(condensed).update(weights=weights, lost=self.lost, adapter=self.adapter, schemes=self.schemes)
        vars(condensed).update(_condensed=None)  # it has nothing more to leave out
        return condensed

    def outer(self, part: str) -> Weight | None:
        """The weight outside the layers that has this role, such as "lm_head"."""
        modules = (module for module in self.checkpoint.modules.values() if role_of(module[0].name).layer is None)
        return next((weight for module in modules for weight in module if role_of(weight.name).part == part), None)

    def is_mtp(self, role: Role) -> bool:
        if role.stack == self.decoder and role.layer is not None:
            return role.layer >= (self.architecture.layers or role.layer + 1)
        return "mtp" in (role.stack or role.part)

    def in_decoder(self, role: Role) -> bool:
        return role.stack == self.decoder and not self.is_mtp(role)

    def is_language_model(self, role: Role) -> bool:
        """In the decoder or an MTP layer. Towers and codecs are built less evenly."""
        return role.stack == self.decoder or self.is_mtp(role)

    def layer_of(self, weight: Weight) -> LayerTraits:
        """What engines choose its kernel by."""
        role, scheme = self.roles[weight.name], self.schemes.quantised_as(weight.name)
        is_w4a4 = scheme.static_inputs or scheme.dynamic_inputs if scheme else weight.input_scale is not None
        dialect = weight.dialect if weight.format is Format.NVFP4 else None
        return LayerTraits(dialect, is_w4a4, role.is_routed, not role.is_routed or self._experts_are_gated)

    @cached_property
    def _experts_are_gated(self) -> bool:
        return any(role.leaf in ("gate_proj", "gate_up_proj") for role in self.roles.values() if role.is_routed)

    @property
    def engines(self) -> list[Engine]:
        """The targets' engines; with no target, all of them."""
        targeted = {target.engine for target in self.targets}
        return [engine for engine in ENGINES.values() if engine.name in targeted or not targeted]

    @property
    def engine_severity(self) -> Severity:
        """Of what one of `engines` gets wrong."""
        return "error" if self.targets else "warning"

    @property
    def input_scale_severity(self) -> Severity:
        """Only Blackwell's kernels quantise activations to 4 bits. Elsewhere Marlin runs, and ignores the scale."""
        return "error" if not self.targets or any(target.multiplies_fp4 for target in self.targets) else "warning"


def _role(weight: Weight) -> Role:
    """A stack of MLP matrices is a layer's experts, even if its name does not say so."""
    role = role_of(weight.name)
    if weight.data and len(weight.data.shape) == 3 and role.leaf in MLP_MATRICES and "expert" not in role.part:
        return role.sibling(f"experts.{role.leaf}")
    return role


Check = Callable[[StructureContext], Findings]


def condensed_first(check: Check) -> Check:
    """For a check that judges an expert by its names, dtypes and shapes alone, and not by its number or its values.

    What a few experts pass, all that are like them pass. Only if there is something to report does it see them all.
    """

    @wraps(check)
    def shortened(context: StructureContext) -> Findings:
        if len(context.condensed.weights) == len(context.weights) or any(True for _ in check(context.condensed)):
            yield from check(context)

    return shortened


def graded(rule: Rule, cases: Iterable[tuple[Violation, Severity]]) -> Iterator[Finding]:
    """One finding for the errors among `cases`, and one for the warnings."""
    by_severity: dict[Severity, list[Violation]] = {}
    for case, severity in cases:
        by_severity.setdefault(severity, []).append(case)
    for severity, alike in by_severity.items():
        yield from rule.over(alike, severity=severity)
