"""Whether AWQ's factors cancel.

Fitting a factor to each row and column would excuse a wrong global scale. But what AWQ multiplies into a projection it
divides out of the norm or the projection before it, so along each such chain the typical factors multiply to one.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from layerproof.checkpoint.names import Role
from layerproof.checks.projections.plan import Fit, Item
from layerproof.checks.projections.readings import Agreement

# The norm that feeds a projection: the first of these that its layer has.
_ATTENTION, _MLP = ("input_layernorm",), ("pre_feedforward_layernorm", "post_attention_layernorm")
FED_BY = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "q_a_proj", "kv_a_proj_with_mqa", "kv_proj"), _ATTENTION),
    **dict.fromkeys(("gate_proj", "up_proj"), _MLP),
    "q_b_proj": ("self_attn.q_a_layernorm",),
    "kv_b_proj": ("self_attn.kv_a_layernorm",),
}
# A projection whose column factors are folded into the rows of another.
FOLDED_INTO = {"o_proj": "v_proj", "down_proj": "up_proj"}
FOLDED_FROM = {before: after for after, before in FOLDED_INTO.items()}

Compared = Mapping[Role, tuple[Item, Agreement]]


class Chain(NamedTuple):
    gain: float
    others: list[str]  # the tensors that share the blame


def chain_of(item: Item, compared: Compared) -> Chain | None:
    """The product of the gains along the item's chain; None where layerproof does not know the chain."""
    role = item.role
    if item.fit is Fit.NONE:
        return Chain(compared[role][1].gain, [])
    if role.leaf in FOLDED_INTO:
        links = [role.sibling(FOLDED_INTO[role.leaf]), role]
    else:
        after = role.sibling(FOLDED_FROM.get(role.leaf, ""))
        links = [role, after] if after in compared and compared[after][0].fit is Fit.COLUMNS else [role]
    norms = (Role(role.stack, role.layer, None, part) for part in FED_BY.get(links[0].leaf, ()))
    norm = next((norm for norm in norms if norm in compared), None)
    if norm is None or not all(link in compared for link in links) or "compressor" in role.part:
        return None
    gain = math.prod(compared[link][1].gain for link in links)
    nearest = min((compared[norm][1].gain, compared[norm][1].offset_gain), key=lambda factor: abs(gain * factor - 1))
    return Chain(gain * nearest, [compared[link][0].weight.name for link in (*links, norm) if link != role])
