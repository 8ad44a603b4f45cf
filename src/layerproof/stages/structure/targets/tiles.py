"""Engines cannot cut a tile of block FP8: not between two ranks, and not between two members of a fused group."""

import sys
from typing import NamedTuple

from layerproof.formats.weight import Format, Weight
from layerproof.stages.structure.context import StructureContext

SPLIT_ALONG_OUTPUTS = frozenset({"q_proj", "k_proj", "gate_proj", "q_b_proj", "kv_b_proj"})  # v and up go as k and gate
NOT_JUDGED = ("shared", "compressor", "indexer")  # engines may give each rank all of one of these
FINEST_TILE = 32  # under `quant_method: fp8`, engines repeat the experts' scales over tiles as small as this


class TiledSide(NamedTuple):
    """The side of a weight that the ranks share out."""

    what: str  # "inputs" or "outputs"
    length: int
    multiple: int  # that each share must be
    is_fused: bool  # another weight follows it in one matrix, even on one GPU
    most_shares: int  # further ranks get copies

    def misfit(self, ranks: int) -> str:
        shares = min(ranks, self.most_shares)
        if (shares == 1 and not self.is_fused) or self.length % (shares * self.multiple) == 0:
            return ""
        share = f"{self.length / shares:g} of its {self.length} {self.what} on each rank"
        return f"has {share}, which is no multiple of {self.multiple}, as its FP8 tiles need"


def tiled_side(context: StructureContext, weight: Weight, *, along_inputs: bool) -> TiledSide | None:
    """None unless it is block FP8 that ranks share out. ModelOpt's algorithms have their own limits."""
    scheme = context.schemes.scheme_of(weight.name)
    if weight.format is not Format.FP8 or scheme is None or scheme.algorithm:
        return None
    declaration, role = context.schemes.declarations[0], context.roles[weight.name]
    height, width = declaration.tile_of(scheme) or (1, 1)
    if height in (1, sys.maxsize) or any(part in role.part for part in NOT_JUDGED):
        return None
    outputs, inputs = weight.shape[-2:]
    if along_inputs:
        is_refined = role.is_routed and declaration.method == "fp8" and inputs % width == 0
        return TiledSide("inputs", inputs, FINEST_TILE if is_refined else width, role.is_routed, inputs)
    head = (context.architecture.head or outputs) if role.leaf == "k_proj" else 1  # ranks never share one of keys
    if role.leaf not in SPLIT_ALONG_OUTPUTS or (head > height and head % height):  # MiMo's have loaders of their own
        return None
    is_fused = bool(context.schemes.module_of(weight.name).members)
    return TiledSide("outputs", outputs, height, is_fused, max(outputs // head, 1))
