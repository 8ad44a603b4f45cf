"""Can each target split the weights over its GPUs, into sizes that its kernels take?"""

from collections.abc import Iterator
from typing import NamedTuple

from layerproof.checkpoint.description import CONFIG
from layerproof.core.findings import Rule, Violation
from layerproof.engines import ENGINES
from layerproof.engines.engine import Engine, LayerTraits
from layerproof.engines.gpus import GPUS, Gpu
from layerproof.formats.nvfp4.format import BLOCK
from layerproof.formats.weight import Format
from layerproof.stages.structure.context import Findings, StructureContext, condensed_first
from layerproof.stages.structure.targets.tiles import TiledSide, tiled_side

SIZES = range(1, 17)  # those that are listed; a target may ask for any
SPLIT_ALONG_INPUTS = frozenset({"o_proj", "o_b_proj", "out_proj", "down_proj", "dense", "fc2", "dense_4h_to_h"})

TENSOR_PARALLEL_MISFIT = Rule(
    "tensor-parallel-misfit",
    summary="The weights cannot be split over a target's GPUs into sizes that its kernels take.",
    why="Each rank needs whole attention heads, whole blocks of 16 inputs, and whole tiles of block FP8. A B200's "
    "default kernels pad the rest. On SM120 and DGX Spark an expert's width on each rank must be a multiple of 64, and "
    "Marlin has limits of its own.",
    hint="Use one of the sizes that work, or deal the experts out whole with expert parallelism (`:ep`).",
)
NONE_WORKS = "Leave these weights unquantised, or quantise them in another format, or choose another engine or GPU."


class MatrixShape(NamedTuple):
    """All that decides whether a quantised weight fits."""

    outputs: int
    inputs: int
    is_split: bool  # along its inputs
    algorithm: str
    layer: LayerTraits
    tiled: TiledSide | None


class Ranks(NamedTuple):
    engine: Engine
    gpu: Gpu
    size: int
    ep: bool


@condensed_first
def tensor_parallelism(context: StructureContext) -> Findings:
    matrices = _matrices(context) if context.targets else {}
    told = set()
    for target in context.targets:
        ranks = Ranks(ENGINES[target.engine], GPUS[target.gpu], target.tp, target.ep)
        if not (misfits := list(_misfits(context, matrices, ranks))):
            continue
        # One of each kind is named first, or thousands of experts would crowd out the attention.
        firsts = {case.detail: case for case in reversed(misfits)}
        misfits.sort(key=lambda case: case is not firsts[case.detail])
        where = f"At tp{target.tp}{' with expert parallelism' * target.ep} on {target.gpu}"
        if (fault := f"{where}, {misfits[0].tensor} {misfits[0].detail}.") not in told:
            told.add(fault)
            working = [size for size in SIZES if not any(_misfits(context, matrices, ranks._replace(size=size)))]
            message = f"{fault} Sizes that work: {', '.join(map(str, working)) or 'none'}."
            yield TENSOR_PARALLEL_MISFIT.at(
                message, [case.tensor for case in misfits], hint=None if working else NONE_WORKS
            )


def working_sizes(context: StructureContext) -> dict[str, list[int]]:
    """Without expert parallelism: in every target's engine or, with no target, in some engine."""
    matrices, enough = _matrices(context.condensed), all if context.targets else any

    def works(gpu: Gpu, size: int) -> bool:
        each = (Ranks(engine, gpu, size, ep=False) for engine in context.engines)
        return enough(not any(_misfits(context, matrices, ranks)) for ranks in each)

    return {gpu.name: [size for size in SIZES if works(gpu, size)] for gpu in GPUS.values()}


def _matrices(context: StructureContext) -> dict[MatrixShape, list[str]]:
    """The names of the decoder's quantised weights. A layer's experts are known by their down_proj."""
    matrices: dict[MatrixShape, list[str]] = {}
    for weight in context.valid:
        role = context.roles[weight.name]
        is_split = role.leaf in SPLIT_ALONG_INPUTS
        if weight.format is not Format.PLAIN and context.in_decoder(role) and (is_split or not role.is_routed):
            scheme, tiled = context.schemes.scheme_of(weight.name), tiled_side(context, weight, along_inputs=is_split)
            outputs, inputs = weight.shape[-2:]
            matrix = MatrixShape(
                outputs, inputs, is_split, scheme.algorithm if scheme else "", context.layer_of(weight), tiled
            )
            matrices.setdefault(matrix, []).append(weight.name)
    return matrices


def _misfits(context: StructureContext, matrices: dict[MatrixShape, list[str]], ranks: Ranks) -> Iterator[Violation]:
    for matrix, names in matrices.items():
        if detail := _misfit(matrix, ranks):
            yield from (Violation(name, detail) for name in names)
    architecture, engine, size = context.architecture, ranks.engine, ranks.size
    heads, kv_heads, experts = architecture.heads, architecture.kv_heads, architecture.experts
    if heads % size:
        yield Violation(CONFIG, f"has {heads} attention heads, which cannot be shared out evenly")
    elif kv_heads % size and size % kv_heads:
        yield Violation(CONFIG, f"has {kv_heads} key-value heads, which can be neither shared out nor repeated evenly")
    layers = {
        LayerTraits(None, is_w4a4=False, is_experts=True),
        *(each.layer for each in matrices if each.layer.is_experts),
    }
    if 1 < experts < size and architecture.config.get("model_type") in tuple(engine.needs_an_expert_per_rank):
        yield Violation(CONFIG, f"has {experts} experts, and {engine.title} needs one for each rank")
    elif ranks.ep and experts > 1 and experts % size and any(engine.expert_limits(ranks.gpu, x).even for x in layers):
        yield Violation(CONFIG, f"has {experts} experts, which {engine.title} needs to deal out evenly")


def _misfit(matrix: MatrixShape, ranks: Ranks) -> str:
    layer, title = matrix.layer, ranks.engine.title
    sharing = 1 if layer.is_experts and ranks.ep else ranks.size
    if matrix.tiled:
        return matrix.tiled.misfit(ranks.engine, sharing)
    size = sharing if matrix.is_split else 1
    share = f"has {matrix.inputs / size:g} of its {matrix.inputs} inputs on each rank, which is no multiple of"
    if layer.dialect and matrix.inputs % (size * BLOCK):
        return f"{share} {BLOCK}"
    if not layer.is_experts:
        multiple = ranks.engine.input_multiples.get(matrix.algorithm)
        return f"{share} {multiple}, as {title} needs" if multiple and matrix.inputs % (size * multiple) else ""
    limits = ranks.engine.expert_limits(ranks.gpu, layer)
    if limits.width > 1 and matrix.inputs % (size * limits.width):
        return f"{share} {limits.width}, as {title}'s kernel for experts needs"
    if matrix.outputs % limits.hidden:
        return f"has {matrix.outputs} outputs, no multiple of {limits.hidden} as {title}'s kernel for experts needs"
    return ""


CHECKS = [tensor_parallelism]
