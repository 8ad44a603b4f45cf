"""vLLM 0.35.0. tests/engines/test_against_vllm.py holds what is said here of its loader against the real one."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from layerproof.checkpoint.description import QUANT_CONFIG
from layerproof.engines.engine import DIVIDED, Engine, ExpertLimits, LayerTraits, Module, ModuleKind, Spellings
from layerproof.engines.gpus import Gpu
from layerproof.engines.reading import all_or_none, read_compressed_tensors
from layerproof.formats.declaration import PLAIN, Declaration, Scheme
from layerproof.formats.patterns import NameList
from layerproof.formats.weight import Dialect, Format


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Sets of model types.
# transformers has a config class for each of these, but vLLM uses its own or mends it.
OWN_CONFIGS = _words("""
    bailing_hybrid beam dory dots3_note gemma4_text hy_v4 hy_v4_vl inkling_mm_model kimi_linear laguna lfm3 lfm3_vl
    minicpm5_moe muse_spark muse_spark_text nemo_speechlm qwen2_5_omni qwen3_asr qwen3_omni_moe""")
# Their classes have no hf_to_vllm_mapper, so nothing rewrites the entries that end in a star.
WITHOUT_MAPPER = _words("""
    deepseek_v2 deepseek_v3 deepseek_v32 ernie4_5_moe glm4 glm4_moe glm4_moe_lite glm_moe_dsa granitemoe""")
# Served through transformers' own classes, with a mapper that puts in or takes out a leading `model.`.
THROUGH_TRANSFORMERS = _words("""
    arcee ernie4_5 gemma llama olmo olmo2 olmo3 olmoe phi phi3 qwen2 qwen2_moe seed_oss smollm3 stablelm starcoder2""")
QUANTISED_ROUTERS = _words("k2_horizon lfm2_moe qwen3_moe qwen3_vl_moe_text")  # all others build theirs plain
# They build the head plain, or have none but the embedding.
PLAIN_HEADS = _words("""
    alice_ai bloom cohere cohere2 cohere2_moe dory falcon_h1 gemma2 gemma3n_text gpt_oss mamba2 opt qwen3_next
    step3_text zamba2 zaya""")
PLAIN_TIED_HEADS = PLAIN_HEADS | _words("domyn_edge qwen3_5_text qwen3_5_moe_text")
ROUTED_AS_DEEPSEEK_V3 = _words("deepseek_v3 deepseek_v32 glm_moe_dsa kimi_k2")
NEED_AN_EXPERT_PER_RANK = _words("""
    cohere2_moe ernie4_5_moe exaone_moe lfm2_moe minimax_m2 qwen3_5_moe_text qwen3_moe qwen3_next qwen3_vl_moe_text""")

PLAIN_TOWERS = re.compile("vision_tower|vision_model|vit_large_projector")  # under ModelOpt, unless it lists each layer
LET_THROUGH = re.compile(r"\.(bias|g_idx|kv_scale|[qkv]_scale|[qkv]_zero_point)$|rotary_(pos_)?emb\.")

REFUSED_ALGORITHMS = frozenset({"NVFP4_AWQ", "NVFP4_SVD"})
# What it asks of a config in the form of hf_quant_config.json.
NESTED_ALGORITHMS = _words("NVFP4 MIXED_PRECISION FP8 FP8_PER_CHANNEL_PER_TOKEN FP8_PB_WO INT8_PB_WO")
REQUIRED_KEYS = ("group_size", "kv_cache_quant_algo", "exclude_modules")  # even if they are null or empty


def excludes(listed: NameList, module: Module) -> bool | None:
    """Whether ModelOpt's list leaves a module unquantised. None if it has only some members of a fused group."""
    module = _as_mapped(module)
    if module.model_type not in WITHOUT_MAPPER:
        listed = _without_last_stars(listed)
    if (by_name := all_or_none(module, listed.has)) is not False:
        return by_name
    if module.kind is ModuleKind.EXPERTS and listed.names_a_child(module.names):  # one expert stands for the layer's
        return True
    return listed.matches_substring(module.names) or listed.matches_glob(module.names)


@lru_cache(maxsize=8)
def _without_last_stars(listed: NameList) -> NameList:
    """`X*` becomes `X` and `X.*`."""
    starred = {entry for entry in listed.entries if re.search(r"[^.]\*$", entry)}
    return NameList([*listed.entries - starred, *(entry[:-1] + end for entry in starred for end in ("", ".*"))])


def _as_mapped(module: Module) -> Module:
    """With the names that vLLM's mapper lets a config use too."""

    def either_way(names: Spellings) -> Spellings:
        return (*names, names[0].removeprefix("model.") if names[0].startswith("model.") else f"model.{names[0]}")

    if module.model_type not in THROUGH_TRANSFORMERS:
        return module
    return module._replace(names=either_way(module.names), members=tuple(map(either_way, module.members)))


def _never_quantises(module: Module, scheme: Scheme) -> bool:
    match module.kind:
        case ModuleKind.ROUTER:
            return module.model_type not in QUANTISED_ROUTERS
        case ModuleKind.HEAD:
            return module.model_type in PLAIN_HEADS
        case ModuleKind.TIED_HEAD:
            return module.model_type in PLAIN_TIED_HEADS
        case ModuleKind.EMBEDDING:
            return scheme.algorithm != "W4A16_NVFP4"
        case ModuleKind.COMPRESSOR:
            return True
    return bool(scheme.algorithm and PLAIN_TOWERS.search(module.names[0]))


def _list_key(declaration: Declaration) -> str:
    """The one key of ModelOpt's from which it takes the exclusions."""
    return "ignore" if "ignore" in declaration.lists and not declaration.is_nested else "exclude_modules"


def _read_modelopt(declaration: Declaration, module: Module) -> Scheme | None:
    if (is_excluded := excludes(declaration.list_under([_list_key(declaration)]), module)) is not False:
        return PLAIN if is_excluded else DIVIDED
    if declaration.dialect is None:
        return _of_block_fp8(declaration, module)
    scheme = _of_mixed(declaration, _as_mapped(module)) if declaration.layers else declaration.default
    return PLAIN if scheme and _never_quantises(module, scheme) else scheme


def _of_block_fp8(declaration: Declaration, module: Module) -> Scheme | None:
    """Such a config does not say what it covers. Only of a router is that known."""
    if module.kind is not ModuleKind.ROUTER or module.model_type not in QUANTISED_ROUTERS or not declaration.fp8_tile:
        return None
    listed = declaration.excluded
    return (
        PLAIN if listed.matches_parent(module.names) or listed.matches_substring(module.names) else Scheme(Format.FP8)
    )


def _of_mixed(declaration: Declaration, module: Module) -> Scheme:
    """The module's entry in quantized_layers, or else its members', or else the first one below it."""
    layers = declaration.layers
    for group in ([module.names], module.members if module.kind is ModuleKind.LINEAR else []):
        if schemes := [layers[name] for names in group for name in names if name in layers]:
            return schemes[0] if len({scheme.algorithm for scheme in schemes}) == 1 else DIVIDED
    # Experts that are not listed take after a shared expert or a router that is.
    beside = [name.removesuffix(".experts") for name in module.names if module.kind is ModuleKind.EXPERTS]
    below = (declaration.first_below.get(name) for name in (*module.names, *beside))
    return next(filter(None, below), PLAIN)


def _read_compressed_tensors(declaration: Declaration, module: Module) -> Scheme | None:
    is_ignored = declaration.list_under(["ignore"]).matches_regex
    scheme = read_compressed_tensors(declaration, _as_mapped(module), is_ignored)
    return PLAIN if scheme and _never_quantises(module, scheme) else scheme


def _read_quark(declaration: Declaration, module: Module) -> Scheme | None:
    """An exclusion is a whole name or a `re:` pattern, where Quark itself takes globs too."""
    if module.kind is not ModuleKind.LINEAR:
        return None
    if (is_excluded := all_or_none(_as_mapped(module), declaration.excluded.matches_regex)) is not False:
        return PLAIN if is_excluded else DIVIDED
    return declaration.scheme_of([*module.members, module.names][0], is_expert=False)


def _quark_refusals(declaration: Declaration, written: Mapping[str, Any]) -> Iterator[str]:
    if written.get("export") is None:
        yield f"a {declaration.file} of Quark's without export"
    match written.get("global_quant_config"):
        case {"input_tensors": [{"dtype": "fp4", "group_size": 16}, {"dtype": "fp8_e4m3", "is_dynamic": False}]}:
            pass
        case _ if declaration.default and declaration.default.format is Format.NVFP4:
            yield "Quark's NVFP4 unless its inputs are NVFP4 too, with a stored scale"


def _config_refusals(declaration: Declaration, written: Mapping[str, Any], model_type: str) -> Iterator[str]:
    if declaration.dialect is Dialect.QUARK:
        yield from _quark_refusals(declaration, written)
    if declaration.method == "fp8" and declaration.activation_scheme not in ("static", "dynamic"):
        yield f"a {declaration.file} whose activation_scheme is neither static nor dynamic"
    if declaration.dialect is Dialect.COMPRESSED_TENSORS and written.get("ignore", []) is None:
        yield f"a {declaration.file} whose ignore is null"
    if declaration.dialect is not Dialect.MODELOPT or model_type.startswith("inkling"):  # it has a reader of its own
        return
    file = f"{'an' if declaration.file == QUANT_CONFIG else 'a'} {declaration.file}"
    table, algorithm = written["quantization"] if declaration.is_nested else written, declaration.algorithm
    if declaration.is_nested:
        producer = written.get("producer")
        is_modelopts = isinstance(producer, dict) and producer.get("name") == "modelopt"
        is_modelopts |= "modelopt_quant_config" in table
        if "NVFP4" in algorithm and (absent := [key for key in REQUIRED_KEYS if key not in table]):
            yield f"{file} without {' and '.join(absent)}"
        if is_modelopts and algorithm not in NESTED_ALGORITHMS | REFUSED_ALGORITHMS:
            yield f"the algorithm {algorithm or 'null'} from {file} in this form"
        if not (is_modelopts or written.get("quant_method")):
            yield f"{file} whose producer.name is not modelopt"
    elif not written.get("quant_method") and (declaration.default != PLAIN or declaration.layers):  # it loads it plain
        yield f"{file} whose quantisation config has no quant_method"
    if table.get(key := _list_key(declaration), []) is None:
        yield f"{file} whose {key} is null"


def _routing_keys_lacking(config: Mapping[str, Any]) -> dict[str, str]:
    """One class serves these and DeepSeek-V2, and its defaults are V2's."""
    if str(config.get("model_type")) not in ROUTED_AS_DEEPSEEK_V3:
        return {}
    lacking = {} if config.get("topk_method") == "noaux_tc" else {"topk_method": "noaux_tc"}
    return lacking if "scoring_func" in config else lacking | {"scoring_func": "sigmoid"}


def _refuses_stray(tensor: str, model_type: str) -> bool:
    is_dropped = model_type in ("cohere", "cohere2") and "_quantizer." in tensor
    return not (is_dropped or LET_THROUGH.search(tensor))


def _expert_limits(gpu: Gpu, layer: LayerTraits) -> ExpertLimits:
    """Of the backend that it chooses by default, with FlashInfer installed."""
    if layer.dialect is None or gpu.capability == (9, 0):  # Humming's own limits are not known
        return ExpertLimits()
    if not (layer.is_w4a4 and gpu.multiplies_fp4):  # Marlin
        return ExpertLimits(hidden=64)
    if gpu.capability < (11, 0):  # TRT-LLM pads, but takes a rank's first expert to be rank x its own count
        return ExpertLimits(even=True)
    return ExpertLimits(width=64 if layer.is_gated else 1)  # CUTLASS


VLLM = Engine(
    name="vllm",
    title="vLLM",
    version="0.35.0",
    readers={
        Dialect.MODELOPT: _read_modelopt,
        Dialect.COMPRESSED_TENSORS: _read_compressed_tensors,
        Dialect.QUARK: _read_quark,
    },
    exact_lists=("fp8",),
    never_quantises=_never_quantises,
    refused_algorithms=REFUSED_ALGORITHMS,
    config_refusals=_config_refusals,
    without_architectures="loads it as an embedding model, which generates nothing",
    needs_no_architectures=frozenset({"gemma2"}),  # it takes Gemma2Model to mean Gemma2ForCausalLM
    refuses_stray=_refuses_stray,
    routing_keys_lacking=_routing_keys_lacking,
    renames_fp8_scales=frozenset({"mistral3"}),
    own_configs=OWN_CONFIGS,
    unties_stored_head=True,
    loads_nvfp4={
        Dialect.MODELOPT: True,
        Dialect.COMPRESSED_TENSORS: True,
        Dialect.QUARK: True,
        Dialect.INKLING: True,
        Dialect.AUTO_ROUND: False,  # it refuses the data_type nv_fp
    },
    rotates_at=("input", "output"),
    expert_limits=_expert_limits,
    input_multiples={"FP8_PB_WO": 128},
    cuts_shared_experts=lambda model_type: not model_type.startswith("deepseek_v4"),
    needs_an_expert_per_rank=NEED_AN_EXPERT_PER_RANK,
)
