"""Does config.json call for a model that can be built, and for the one whose tensors these are?

It is asked only of a well-known family's own class. Where a source differs, the comparison with it says more.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from layerproof.checkpoint.description import CONFIG
from layerproof.core.findings import Violation
from layerproof.formats.dialects.foreign import is_opaque
from layerproof.models.config_keys import ACTIVATION_KEYS, ACTIVATIONS
from layerproof.models.names import Role, role_of
from layerproof.models.rope import ROPE_TYPES, rope_tables
from layerproof.stages.structure.configs.values import IMPOSSIBLE_CONFIG
from layerproof.stages.structure.context import Findings, StructureContext
from layerproof.stages.structure.tensors.parts import MISSING_WEIGHT


def _declared(context: StructureContext) -> dict[str, Any]:
    """The language model's values that its class has a use for. Empty where the question is not asked."""
    config, source = context.config, context.source_config
    if config.has_own_class or not context.architecture.family.known_shapes:
        return {}
    theirs = (source or config).resolved_text
    return {key: value for key, value in config.declared_text.items() if value == theirs.get(key)}


def unknown_functions(context: StructureContext) -> Findings:
    """A warning, since a later engine may know more."""
    declared = _declared(context)
    unknown = [(key, name) for key in ACTIVATION_KEYS if (name := declared.get(key)) and str(name) not in ACTIVATIONS]
    kinds = (table["rope_type"] for table in rope_tables(declared).values())
    unknown += [("rope_type", kind) for kind in kinds if kind not in ROPE_TYPES]
    for key, name in unknown[:1]:
        message = f"In {CONFIG}, {key} is {str(name)[:40]!a}, which no loader is known to have."
        yield IMPOSSIBLE_CONFIG.at(message, [CONFIG], severity="warning")


def rope_numbers(context: StructureContext) -> Findings:
    """transformers takes any value here, and fails when it builds the model."""
    declared = _declared(context)
    tables = rope_tables(declared).values() if declared.get("rope_parameters") else ()
    given = ((key, table[key]) for table in tables for key in ("rope_theta", "factor") if key in table)
    for key, value in [(key, value) for key, value in given if type(value) not in (int, float)][:1]:
        yield IMPOSSIBLE_CONFIG.at(f"In {CONFIG}, {key} is {json.dumps(value):.40}, which is no number.", [CONFIG])


def parts_called_for(context: StructureContext) -> Findings:
    declared = _declared(context)
    if not declared or context.has_unread_shard or context.checkpoint.is_draft:
        return
    if any(context.in_decoder(role_of(weight.name)) for weight in context.matching.missing):
        return
    if not is_opaque(context.checkpoint.foreign_dialect):
        roles = [role for role in context.condensed.roles.values() if context.in_decoder(role)]
        yield from MISSING_WEIGHT.over([*_biases(context, declared, roles), *_mlps(context, declared, roles)])


def _biases(context: StructureContext, declared: Mapping[str, Any], roles: list[Role]) -> Iterator[Violation]:
    """Families differ in which of a block's projections have one, so only a lack of all is certain."""
    for key, block in (("attention_bias", "self_attn"), ("mlp_bias", "mlp")):
        inside = [role for role in roles if role.part.startswith(f"{block}.")]
        if declared.get(key) is True and inside and not any(role.part.endswith("bias") for role in inside):
            name = context.layers[context.decoder][inside[0].layer or 0]
            yield Violation(f"{name}.{block}", f"has no bias, though {CONFIG} sets {key}")


def _mlps(context: StructureContext, declared: Mapping[str, Any], roles: list[Role]) -> Iterator[Violation]:
    sparse = {role.layer for role in roles if role.part.startswith("mlp.experts")}
    dense = {role.layer for role in roles if role.part == "mlp.down_proj"}
    written = context.checkpoint.text_config
    if not sparse or "mlp_layer_types" in written:
        return
    if type(first := declared.get("first_k_dense_replace")) is int and written.get("moe_layer_freq", 1) == 1:
        key, plain = "first_k_dense_replace", list(range(min(first, context.architecture.layers)))
    elif isinstance(listed := declared.get("mlp_only_layers"), list) and declared.get("decoder_sparse_step") == 1:
        key, plain = "mlp_only_layers", listed
    else:
        return
    for layer, name in context.layers[context.decoder].items():
        if layer in plain and layer in sparse - dense:
            yield Violation(f"{name}.mlp", f"has experts, where {key} in {CONFIG} calls for a dense MLP")
        elif layer not in plain and layer in dense - sparse:
            yield Violation(f"{name}.mlp", f"is dense, where {key} in {CONFIG} calls for experts")


CHECKS = [unknown_functions, rope_numbers, parts_called_for]
