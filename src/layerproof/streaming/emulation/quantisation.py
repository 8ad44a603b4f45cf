"""What a checkpoint declares and stores for an engine to round with, and so how each target serves it."""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property

from layerproof.checkpoint.description import CONFIG, QUANT_CONFIG, Checkpoint
from layerproof.engines import ENGINES
from layerproof.engines.engine import FUSED_GROUPS, LayerTraits
from layerproof.engines.gpus import GPUS
from layerproof.formats.declaration import BadDeclarationError, Declaration, Scheme
from layerproof.formats.dialects import quantization_config, read_declaration
from layerproof.formats.fp8 import tile_of
from layerproof.formats.patterns import BadPatternError
from layerproof.formats.weight import Dialect, Format, Weight
from layerproof.io.scalars import read_scalars
from layerproof.io.tensors import StoredTensor
from layerproof.models.names import module_of, role_of
from layerproof.streaming.emulation.options import Emulation, Rounding
from layerproof.streaming.emulation.quantiser import Quantiser

_KEY_SCALES = (".k_scale", ".kv_scale", ".k_proj.output_scale")
_VALUE_SCALES = (".v_scale", ".v_proj.output_scale")
_FLOATS = ("F16", "BF16", "F32", "F64")


class Quantisation:
    """Reads the checkpoint's scalar scales once, when they are first needed, and none of its weights."""

    def __init__(self, checkpoint: Checkpoint, restored: Collection[str] = ()) -> None:
        """`restored` names weights to take for unquantised."""
        self._checkpoint = checkpoint
        self._declaration = _declaration_of(checkpoint)
        quantised = (weight for weight in checkpoint.weights.values() if weight.format in (Format.NVFP4, Format.FP8))
        self._matrices = [
            matrix
            for weight in quantised
            if not weight.defect and weight.name not in restored
            for matrix in weight.unstacked()
        ]

    @property
    def declared_kv_cache(self) -> str | None:
        return self._declaration.kv_cache if self._declaration else None

    def as_declared(self) -> Emulation:
        """Everything rounded that the checkpoint says can be."""
        roundings = {quantiser.rounding for quantiser in self.inputs.values()}
        return Emulation(
            fp4_activations=Rounding.NVFP4 in roundings,
            fp8_activations=Rounding.FP8 in roundings,
            kv_cache=next((rounding for rounding in Rounding if rounding == self.declared_kv_cache), None),
        )

    def served_by(self, engine: str, gpu: str) -> Emulation:
        """As a `Target` names them. What would change nothing is left off, so that ways which are alike are equal."""
        declared, card = self.as_declared(), GPUS[gpu]
        fp4 = declared.fp4_activations and card.multiplies_fp4
        unshared = [*self.shared_global_scales, *(self.shared_inputs if fp4 else ())]
        are_routed = {role_of(name).is_routed for name in unshared}
        dialect = next((matrix.dialect for matrix in self._matrices if matrix.dialect), None)
        experts = LayerTraits(dialect, declared.fp4_activations, is_experts=True)
        return replace(
            declared,
            fp4_activations=fp4,
            fp8_activations=declared.fp8_activations and card.multiplies_fp8,
            shared_scales=False in are_routed,
            shared_expert_scales=True in are_routed and ENGINES[engine].unequal_scales(card, experts) != "kept",
        )

    @cached_property
    def inputs(self) -> dict[str, Quantiser]:
        """By the name of each matrix whose input an engine can round."""
        return {matrix.name: found for matrix in self._matrices if (found := self._input_quantiser(matrix))}

    @cached_property
    def shared_global_scales(self) -> dict[str, float]:
        """For a matrix that an engine decodes under another's global scale, that scale as it is stored."""
        shared: dict[str, float] = {}
        for members in self._fused_groups():
            stored = {each.name: self._scalar(each.global_scale) for each in members if not each.global_divisor}
            if values := [value for value in stored.values() if value is not None]:
                kept = values[0] if role_of(members[0].name).is_routed else max(values)
                shared |= {name: kept for name, value in stored.items() if value not in (kept, None)}
        return shared

    @cached_property
    def shared_inputs(self) -> dict[str, Quantiser]:
        """For a dense matrix whose input an engine rounds with another's scale, that other's quantiser."""
        shared: dict[str, Quantiser] = {}
        for members in self._fused_groups():
            scaled = [each for each in members if each.name in self.inputs and self._scalar(each.input_scale)]
            if scaled and not role_of(members[0].name).is_routed:
                kept = self.inputs[max(scaled, key=lambda each: self._scalar(each.input_scale) or 0).name]
                shared |= {each.name: kept for each in scaled if self.inputs[each.name].scale != kept.scale}
        return shared

    def kv_quantisers(self, layer: str, rounding: Rounding) -> tuple[Quantiser, Quantiser]:
        """For the keys and the values of a layer, as the checkpoint names it. Where one scale is stored, it is both."""
        tensors = self._kv_scales.get(layer, [])
        if not tensors:
            return Quantiser(f"{layer}.k_scale", rounding, 1.0), Quantiser(f"{layer}.v_scale", rounding, 1.0)

        def quantiser(endings: tuple[str, ...]) -> Quantiser:
            tensor = next((each for each in tensors if each.name.endswith(endings)), tensors[0])
            scales = self._scalars[tensor]
            return Quantiser(tensor.name, rounding, scales[0] if len(scales) == 1 else tuple(scales))

        return quantiser(_KEY_SCALES), quantiser(_VALUE_SCALES)

    def _input_quantiser(self, matrix: Weight) -> Quantiser | None:
        """An engine drops a stray input scale under a config that does not call for one."""
        scheme, stored = self._scheme(matrix), self._scalar(matrix.input_scale)
        rounding = Rounding.NVFP4 if matrix.format is Format.NVFP4 else Rounding.FP8
        if stored is not None and (scheme is None or scheme.static_inputs):
            return Quantiser(matrix.name, rounding, matrix.input_multiplier(stored))
        if matrix.format is Format.NVFP4:
            if scheme and scheme.dynamic_inputs:
                return Quantiser(matrix.name, rounding, None if scheme.global_scale else 1.0)
            return None
        # Only some dialects can declare FP8 for the weights alone.
        always = self._declaration is not None and self._declaration.dialect in (None, Dialect.MODELOPT)
        if (always or (scheme and scheme.dynamic_inputs)) and matrix.scales and (tile := tile_of(matrix)):
            return Quantiser(matrix.name, rounding, None, tile[1], matrix.scales.dtype in ("U8", "F8_E8M0"))
        return None

    def _scheme(self, matrix: Weight) -> Scheme | None:
        """None if the config does not declare the format that the matrix is in."""
        if self._declaration is None:
            return None
        with contextlib.suppress(BadPatternError):
            name = matrix.name.partition("[")[0]
            scheme = self._declaration.scheme_of([name], is_expert=role_of(name).is_routed)
            return scheme if scheme and scheme.format is matrix.format else None
        return None

    def _fused_groups(self) -> Iterator[list[Weight]]:
        by_role = {role_of(matrix.name): matrix for matrix in self._matrices if matrix.format is Format.NVFP4}
        for role in by_role:
            for leaves in (leaves for leaves in FUSED_GROUPS if leaves[0] == role.leaf):
                yield [member for leaf in leaves if (member := by_role.get(role.sibling(leaf)))]

    @cached_property
    def _kv_scales(self) -> dict[str, list[StoredTensor]]:
        by_layer: dict[str, list[StoredTensor]] = {}
        for name, tensor in self._checkpoint.tensors.items():
            if name.endswith(_KEY_SCALES + _VALUE_SCALES) and tensor.dtype in _FLOATS and tensor.numel:
                by_layer.setdefault(module_of(name), []).append(tensor)
        return by_layer

    @cached_property
    def _scalars(self) -> dict[StoredTensor, list[float]]:
        scales = (scale for matrix in self._matrices for scale in (matrix.global_scale, matrix.input_scale))
        wanted = [scale for scale in scales if scale and scale.numel == 1 and scale.dtype in _FLOATS]
        wanted += [tensor for tensors in self._kv_scales.values() for tensor in tensors]
        return read_scalars(self._checkpoint.files.read, wanted)

    def _scalar(self, tensor: StoredTensor | None) -> float | None:
        return self._scalars[tensor][0] if tensor and tensor in self._scalars else None


def _declaration_of(checkpoint: Checkpoint) -> Declaration | None:
    """Engines take config.json's where there are two. One that cannot be read is the structure stage's to report."""
    for file, table in ((CONFIG, quantization_config(checkpoint.config)), (QUANT_CONFIG, checkpoint.quant_config)):
        with contextlib.suppress(BadDeclarationError, BadPatternError):
            if table:
                return read_declaration(file, table)
    return None
