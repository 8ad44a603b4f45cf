"""FP8 keys that were quantised rank by rank, as MiMo's heads of 192 rows, start their tiles afresh at each head."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from layerproof.formats.declaration import fp8_tile
from layerproof.formats.dialects import quantization_config
from layerproof.formats.weight import Format, Weight


def settle_head_tiles(weights: dict[str, Weight], config: Mapping[str, Any]) -> None:
    """Gives `row_tiles` to each k_proj whose rows of scales can be counted out head by head."""
    tile, head = fp8_tile(quantization_config(config)), config.get("head_dim")
    if tile is None or type(head) is not int or head < (height := tile[0]) or head % height == 0:
        return
    for name, weight in weights.items():
        if name.endswith(".k_proj") and weight.format is Format.FP8 and len(weight.shape) == 2 and weight.scales:
            heads, spare = divmod(weight.shape[0], head)
            if not spare and weight.scales.shape[:1] == (heads * math.ceil(head / height),):
                weights[name] = replace(weight, row_tiles=(*[height] * (head // height), head % height) * heads)
