"""Engines cannot cut a tile of block FP8: not between two ranks, and not between two members of a fused group."""

import sys
from typing import NamedTuple

from layerproof.engines import ENGINES
from layerproof.engines.engine import Engine
from layerproof.formats.weight import Format, Weight
from layerproof.stages.structure.context import StructureContext

WHOLE_ON_EACH_RANK = ("compressor", "indexer")
FINEST_TILE = 32  # under `quant_method: fp8`, engines repeat the routed experts' scales over tiles as small as this


class TiledSide(NamedTuple):
    """The side of a weight that the ranks share out."""

    what: str  # such as "inputs"
    length: int
    multiple: int  # that each share must be
    is_fused: bool = False  # another weight follows it in one matrix, even on one GPU
    most_shares: int = sys.maxsize  # further ranks get copies
    is_tiled_by_head: bool = False
    binds: tuple[str, ...] = tuple(ENGINES)

    def misfit(self, engine: Engine, ranks: int) -> str:
        shares = min(ranks, self.most_shares)
        if self.is_tiled_by_head and shares < self.most_shares:
            return "has FP8 tiles that start afresh at each head, which are misread unless each rank has just one head"
        if engine.name not in self.binds or self.length % (shares * self.multiple) == 0:
            return ""
        if shares > 1:
            share = f"{self.length / shares:g} of its {self.length} {self.what} on each rank"
            return f"has {share}, which is no multiple of {self.multiple}, as its FP8 tiles need"
        return f"has {self.length} {self.what}, so its fused group would cut an FP8 tile" if self.is_fused else ""


def tiled_side(context: StructureContext, weight: Weight, *, along_inputs: bool) -> TiledSide | None:
    """None unless it is block FP8 that ranks share out. ModelOpt's algorithms have their own limits."""
    scheme, role = context.schemes.scheme_of(weight.name), context.roles[weight.name]
    if weight.format is not Format.FP8 or scheme is None or scheme.algorithm:
        return None
    height, width = context.schemes.declarations[0].tile_of(scheme) or (1, 1)
    if height in (1, sys.maxsize) or any(part in role.part for part in WHOLE_ON_EACH_RANK):
        return None
    side = _inputs(context, weight, height, width) if along_inputs else _outputs(context, weight, height)
    if side and "shared" in role.part:
        cutting = (engine for engine in ENGINES.values() if engine.cuts_shared_experts(context.architecture.model_type))
        return side._replace(binds=tuple(engine.name for engine in cutting))
    return side


def _inputs(context: StructureContext, weight: Weight, height: int, width: int) -> TiledSide:
    """A routed expert's down_proj stands for its gate and up too, which are as wide, and fused."""
    (outputs, inputs), is_routed = weight.shape[-2:], context.roles[weight.name].is_routed
    is_whole = inputs % width == outputs % height == 0
    is_refined = is_routed and is_whole and context.schemes.declarations[0].method == "fp8"
    return TiledSide("inputs", inputs, FINEST_TILE if is_refined else width, is_fused=is_routed)


def _outputs(context: StructureContext, weight: Weight, height: int) -> TiledSide | None:
    """v_proj and up_proj come last in their groups, and are shared out as k_proj and gate_proj are."""
    outputs, is_fused = weight.shape[-2], bool(context.schemes.module_of(weight.name).members)
    match context.roles[weight.name].leaf:
        case "q_proj" | "gate_proj" | "q_b_proj" | "kv_b_proj":
            return TiledSide("outputs", outputs, height, is_fused)
        case "q_a_proj":
            return TiledSide("outputs", outputs, height, is_fused, most_shares=1)
        case "k_proj":
            return _keys(context, weight, outputs, height)
        case "qkv_proj":
            return _keys(context, weight, context.architecture.kv_heads * context.architecture.head, height)
    return None


def _keys(context: StructureContext, weight: Weight, rows: int, height: int) -> TiledSide | None:
    """A head is never split."""
    architecture = context.architecture
    head = architecture.head
    if not 0 < head <= rows or (architecture.model_type.startswith("mimo_v2") and not weight.row_tiles):
        return None  # engines have more than one way of loading MiMo's
    # Loaders round a head up to whole tiles, and have room for one such in a fused group.
    has_room = context.schemes.declarations[0].method == "fp8" and architecture.value_head % height == 0
    multiple = head if weight.row_tiles and has_room else height
    return TiledSide("rows of keys", rows, multiple, True, rows // head, is_tiled_by_head=bool(weight.row_tiles))
