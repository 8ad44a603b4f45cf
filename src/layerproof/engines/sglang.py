"""SGLang 1.0.1, as read from its source. No server has been run against these rules."""

from collections.abc import Sequence
from typing import Literal

from layerproof.engines.engine import DIVIDED, Engine, ExpertLimits, LayerTraits, Module, ModuleKind
from layerproof.engines.gpus import Gpu
from layerproof.engines.reading import all_or_none, read_compressed_tensors
from layerproof.formats.declaration import PLAIN, Declaration, Scheme
from layerproof.formats.patterns import NameList
from layerproof.formats.weight import Dialect

LIST_KEYS = ("ignore", "modules_to_not_convert", "exclude_modules")  # it reads the first that is there
FUSED_NAMES = {"qkv_proj": "qkv_proj", "gate_up_proj": "gate_up_proj", "fused_qkv_a_proj": "fused_qkv_a_proj_with_mqa"}
IN_EVERY_LAYER = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")  # if an entry ends in one of these
NOT_JUDGED = (ModuleKind.ROUTER, ModuleKind.TIED_HEAD, ModuleKind.EMBEDDING)  # each family builds these in its own way


def excludes(listed: NameList, module: Module) -> bool | None:
    """Whether ModelOpt's list leaves a module unquantised. None if it has only some members of a fused group."""
    if module.kind is not ModuleKind.EXPERTS:
        by_parts = all_or_none(module, lambda names: listed.has(_runs(names)))
        if by_parts is not False:
            return by_parts
    leaf = module.names[0].rpartition(".")[2]
    if any(ending in leaf and ending in listed.leaves for ending in IN_EVERY_LAYER):
        return True
    return listed.matches_glob([*module.names, *{part for name in module.names for part in name.split(".")}])


def _runs(names: Sequence[str]) -> list[str]:
    """Each run of whole dotted parts, with and without a last dot."""
    split = [name.split(".") for name in names]
    runs = {".".join(parts[i:j]) for parts in split for j in range(len(parts) + 1) for i in range(j)}
    return [run + dot for run in runs for dot in ("", ".")]


def _read_modelopt(declaration: Declaration, module: Module) -> Scheme | None:
    if module.kind in NOT_JUDGED:
        return None
    if module.kind is ModuleKind.COMPRESSOR:
        return PLAIN
    listed = declaration.list_under(["exclude_modules"] if declaration.is_nested else LIST_KEYS)
    if (is_excluded := excludes(listed, _renamed(module))) is not False:
        return PLAIN if is_excluded else DIVIDED
    if declaration.layers or declaration.dialect is None:
        return None
    # It goes by quant_algo alone, and never looks at input_activations.
    scheme = declaration.default
    return scheme._replace(static_inputs=True) if scheme and scheme.algorithm == "NVFP4" else scheme


def _read_compressed_tensors(declaration: Declaration, module: Module) -> Scheme | None:
    listed = declaration.list_under(["ignore"])

    def is_ignored(names: Sequence[str]) -> bool:
        endings = [name.split(".", start)[-1] for name in names for start in range(name.count(".") + 1)]
        return listed.has(endings) or listed.matches_regex(names)

    return None if module.kind in NOT_JUDGED else read_compressed_tensors(declaration, _renamed(module), is_ignored)


def _renamed(module: Module) -> Module:
    """With its own name for a fused group. If that is not known, any of the group's names will do."""
    if module.kind is not ModuleKind.LINEAR or not module.members:
        return module
    leaf = module.names[0].rpartition(".")[2]
    if leaf not in FUSED_NAMES:
        return module._replace(names=module.names + module.members[0])
    return module._replace(names=tuple(name.removesuffix(leaf) + FUSED_NAMES[leaf] for name in module.names))


def _runs_in_marlin(gpu: Gpu, layer: LayerTraits) -> bool:
    """compressed-tensors' weights-only scheme, which also stands in for W4A4 before Blackwell."""
    return layer.dialect is Dialect.COMPRESSED_TENSORS and not (layer.is_w4a4 and gpu.multiplies_fp4)


def _expert_limits(gpu: Gpu, layer: LayerTraits) -> ExpertLimits:
    if _runs_in_marlin(gpu, layer):
        return ExpertLimits(width=64, hidden=128, even=True)
    is_cutlass = layer.dialect is Dialect.MODELOPT and gpu.capability >= (11, 0)
    return ExpertLimits(width=64 if is_cutlass and layer.is_gated and layer.is_w4a4 else 1, even=True)


def _unequal_scales(gpu: Gpu, layer: LayerTraits) -> Literal["merged", "kept", "refused"]:
    if _runs_in_marlin(gpu, layer):
        return "refused"
    if layer.is_experts and gpu.multiplies_fp4 and layer.dialect is not Dialect.COMPRESSED_TENSORS:
        return "kept" if gpu.capability < (11, 0) else "refused"  # by TRT-LLM's runner, and by CUTLASS's
    return "merged"


SGLANG = Engine(
    name="sglang",
    title="SGLang",
    version="1.0.1",
    readers={Dialect.MODELOPT: _read_modelopt, Dialect.COMPRESSED_TENSORS: _read_compressed_tensors},
    never_quantises=lambda module, scheme: module.kind is ModuleKind.COMPRESSOR,
    refused_algorithms=frozenset({"NVFP4_SVD"}),
    refused_in_nvfp4=frozenset({"kv_b_proj"}),  # it splits the weight into the absorbed matrices, and cannot decode it
    without_architectures="stops at start-up",
    loads_nvfp4={Dialect.MODELOPT: True, Dialect.COMPRESSED_TENSORS: True, Dialect.INKLING: True},
    expert_limits=_expert_limits,
    unequal_scales=_unequal_scales,
)
