"""What the quantisation config says of all layers at once, written as the tensors are stored."""

from typing import Any

from layerproof.checkpoint.description import CONFIG, QUANT_CONFIG
from layerproof.checkpoint.recipe import Recipe, declared_recipes
from layerproof.engines.vllm import NESTED_ALGORITHMS
from layerproof.formats.dialects import nested_text_config
from layerproof.formats.dialects.compressed_tensors import NVFP4_ARGUMENTS, NVFP4_PACKED
from layerproof.formats.dialects.modelopt import algorithm_format
from layerproof.formats.nvfp4.format import BLOCK
from layerproof.formats.weight import Dialect, Format
from layerproof.repair.context import RepairContext
from layerproof.repair.copy.edits import CannotMendError, Edits
from layerproof.repair.dialects import NVFP4, W4A4, W4A16, WRITERS
from layerproof.repair.kinds.config import QUANTISATION
from layerproof.repair.kinds.strays import holds_codes
from layerproof.repair.protocol import Left, Mend, Steps, mends
from layerproof.repair.quantisation_tables import QuantisationTables, groups_in
from layerproof.stages.structure.context.scale_values import KV_ENDINGS
from layerproof.stages.structure.quantisation.declarations import linear_layers

FP8_CACHE = {"num_bits": 8, "type": "float", "dynamic": False}


@mends("format-mismatch", "configs-disagree", "w4a4-without-input-scales")
def schemes(context: RepairContext, names: list[str]) -> Steps:
    structure, tables = context.structure, QuantisationTables(context)
    has_inputs = any(weight.input_scale for weight in structure.nvfp4)
    algorithm = _algorithm(context)
    has_mxfp4 = any(weight.format is Format.MXFP4 for weight in structure.weights)
    for declaration in structure.schemes.declarations if structure.nvfp4 else ():
        table = tables.table(declaration.file)
        layers = list(table["quantized_layers"].values()) if declaration.layers else []
        groups = [group for group in groups_in(table) if (group.get("weights") or {}).get("num_bits") == 4]
        sized = [each for each in (table, *layers) if algorithm_format(str(each.get("quant_algo"))) is Format.NVFP4]
        for each in (*sized, *(group["weights"] for group in groups)):
            if each.get("group_size") and not has_mxfp4:
                each["group_size"] = BLOCK
        for each in sized if not has_inputs else ():
            each["quant_algo"] = W4A16 if each["quant_algo"] == W4A4 else each["quant_algo"]
        if algorithm and declaration.dialect is Dialect.MODELOPT and not layers:
            table["quant_algo"] = algorithm
        for group in groups:
            if not has_inputs:
                group["input_activations"] = None
            elif algorithm == W4A4 and declaration.dialect is Dialect.MODELOPT:
                group["input_activations"] = group.get("input_activations") or NVFP4
        if declaration.dialect is Dialect.COMPRESSED_TENSORS and not has_mxfp4:
            _declare_as_nvfp4(table, groups)
    _kv_cache(context, tables)
    yield Left("The tensors are not all of one kind that the config could declare.")
    inputs = "" if has_inputs or not structure.nvfp4 else ": in the weights only, as they have no input scales"
    yield from tables.steps(f"Declared the quantisation as the tensors have it{inputs}.")


def _declare_as_nvfp4(table: dict[str, Any], groups: list[dict[str, Any]]) -> None:
    """Some of compressed-tensors' groups, with the keys that its loaders know NVFP4 by."""
    for group in groups:
        for side in filter(group.get, ("weights", "input_activations")):
            group[side] |= NVFP4_ARGUMENTS
    for each in (*groups, table) if groups == groups_in(table) else groups:
        if each.get("format") not in (None, "mixed-precision"):
            each["format"] = NVFP4_PACKED


def _algorithm(context: RepairContext) -> str | None:
    """ModelOpt's quant_algo, if all that is quantised is its plain NVFP4."""
    quantised = [weight for weight in context.structure.weights if weight.format is not Format.PLAIN]
    if any(weight.dialect is not Dialect.MODELOPT or weight.pre_quant_scale or weight.lora_a for weight in quantised):
        return None
    declared = {declaration.algorithm for declaration in context.structure.schemes.declarations}
    if not any(weight.input_scale for weight in quantised):
        return W4A16
    return W4A16 if declared == {W4A16} else W4A4


def _kv_cache(context: RepairContext, tables: QuantisationTables) -> None:
    """Where one file is silent: on a cache that has scales, or that engines quantise by the other already."""
    match [declaration.kv_cache for declaration in context.structure.schemes.declarations]:
        case [str(algorithm), None]:
            tables.table(QUANT_CONFIG)["kv_cache_quant_algo"] = algorithm
        case [None, "FP8"] if _has_kv_scales(context):
            tables.table(context.checkpoint.config_file)["kv_cache_scheme"] = FP8_CACHE


def _has_kv_scales(context: RepairContext) -> bool:
    return any(name.endswith(KV_ENDINGS) for name in context.checkpoint.tensors)


@mends("wrong-quantisation-status")
def status(context: RepairContext, names: list[str]) -> Steps:
    tables = QuantisationTables(context)
    tables.table(names[0])["quantization_status"] = "compressed"
    return tables.steps("Set quantization_status to compressed.")


@mends("plain-layer-declared-quantised", needs_measurements=True)
def dequantised(context: RepairContext, names: list[str]) -> Steps:
    linears = linear_layers(context.structure)
    if any(weight.format is not Format.PLAIN or weight.scales for weight in context.structure.weights):
        return
    if any(holds_codes(context, weight) for weight in linears[:: max(1, len(linears) // 64)]):
        raise CannotMendError("The values look like codes that were cast up without their scales.")
    if any(declaration.rotations for declaration in context.structure.schemes.declarations):
        raise CannotMendError("The config also has the engine rotate activations, which would be lost with it.")
    tables = QuantisationTables(context)
    tables.quant_config.clear()
    for table in (tables.config, nested_text_config(tables.config)):
        for key in QUANTISATION:
            table.pop(key, None)
    yield from tables.steps("Removed the quantisation config, as no weight is quantised.")


@mends("undeclared-quantisation", needs_measurements=True)
def lost_config(context: RepairContext, names: list[str]) -> Steps:
    """The exclusion list is filled in afterwards."""
    weights = context.structure.weights
    kinds = {(w.dialect, w.input_scale is not None, w.pre_quant_scale) for w in weights if w.format is not Format.PLAIN}
    dialect, has_inputs, awq = kinds.pop()
    writer = WRITERS.get(dialect)
    if kinds or awq or not (writer and writer.new_config) or _has_kv_scales(context):
        raise CannotMendError("The tensors alone do not say all that the config said.")
    has_transforms = any(weight.name.endswith(("_input", "_output", "_attn", "_k_cache")) for weight in weights)
    if has_transforms or Recipe.ROTATED in {context.trust.recipe, *declared_recipes(context.checkpoint)}:
        raise CannotMendError("The config may have had the engine rotate activations.")
    head = context.structure.outer("lm_head")
    ignore = [] if head and head.format is not Format.PLAIN else ["lm_head"]
    ignore += [
        each.name for each in weights if each.format is Format.PLAIN and context.structure.roles[each.name].is_router
    ]
    tables = QuantisationTables(context)
    table = {"quant_method": str(dialect), **writer.new_config(has_inputs), writer.exclusion_key: ignore}
    tables.config["quantization_config"] = table
    yield from tables.steps("Declared the quantisation as the tensors have it.")


@mends("weights-not-rotated", needs_measurements=True)
def unrotated(context: RepairContext, names: list[str]) -> Steps:
    context.trusted_source()
    tables = QuantisationTables(context)
    tables.table(CONFIG).pop("transform_config", None)
    return tables.steps("Removed transform_config, as the weights are the source's, unrotated.")


@mends("engine-refuses")
def form_of_the_config(context: RepairContext, names: list[str]) -> Steps:
    """The keys that vLLM wants of ModelOpt's config, even where they say nothing."""
    yield Left("The engine does not load this kind of checkpoint at all.")
    for declaration in context.structure.schemes.declarations[:1]:
        if declaration.dialect is not Dialect.MODELOPT or declaration.file not in names:
            continue
        tables = QuantisationTables(context)
        written, table = tables.written(declaration.file), tables.table(declaration.file)
        table |= {key: [] for key in ("ignore", "exclude_modules") if table.get(key, ()) is None}
        if not declaration.is_nested:
            table["quant_method"] = table.get("quant_method") or Dialect.MODELOPT.value
        elif declaration.algorithm in NESTED_ALGORITHMS:
            producer = written.get("producer")
            written["producer"] = (producer if isinstance(producer, dict) else {}) | {"name": Dialect.MODELOPT.value}
            defaults: dict[str, Any] = {"group_size": BLOCK, "kv_cache_quant_algo": None, "exclude_modules": []}
            table |= defaults | table if "NVFP4" in declaration.algorithm else {}
        else:  # it takes the other algorithms only from config.json
            flat = {"ignore" if key == "exclude_modules" else key: value for key, value in table.items()}
            tables.config["quantization_config"] = flat | {"quant_method": Dialect.MODELOPT.value}
        yield from tables.steps("Put the quantisation config in the form that engines ask for.")


@mends("engine-refuses", needs_measurements=True)
def architectures(context: RepairContext, names: list[str]) -> Steps:
    """transformers says which class generates text for a model_type."""
    structure, config = context.structure, context.checkpoint.config
    if CONFIG not in names or config.get("architectures") or "model_type" not in config:
        return
    from transformers.models.auto import modeling_auto  # takes seconds

    is_multimodal = bool(nested_text_config(config))
    classes = "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES" if is_multimodal else "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES"
    name = getattr(modeling_auto, classes).get(str(config["model_type"]))
    has_other_head = any(structure.outer(part) for part in ("score", "classifier", "qa_outputs"))
    is_bare = any(each.startswith("layers.") for each in structure.roles)  # as an embedding model is saved
    if not name or has_other_head or is_bare or not (structure.outer("lm_head") or structure.config.tying.top):
        raise CannotMendError("The tensors do not show that it is a model that generates text. Give --source.")
    edits = Edits(
        files={CONFIG: context.draft.as_json(CONFIG, {"architectures": [], **config} | {"architectures": [name]})}
    )
    yield Mend(f"Named the architecture, {name}.", [CONFIG], edits)
