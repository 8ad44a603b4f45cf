"""Do AWQ's factors cancel? This is the part of the source comparison that only AWQ needs.

Fitting a factor to each row and column would excuse a wrong global scale. But what AWQ multiplies into a projection it
divides out of the norm or the projection before it, so along each such chain the typical factors multiply to one.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from layerproof.checkpoint.matching import CONCATENATED
from layerproof.core.findings import Rule
from layerproof.models.names import Role
from layerproof.stages.projections.folding import FOLDED_FROM, FOLDED_INTO, feeder_of, norm_before
from layerproof.stages.projections.job import Matrix, Rescaling
from layerproof.stages.projections.measurements import Comparison, Locations
from layerproof.stages.projections.rules import TensorFault

Compared = Mapping[Role, tuple[Matrix, Comparison]]


class Chain(NamedTuple):
    gain: float
    others: list[str]  # the tensors that share the blame


def chain_of(matrix: Matrix, compared: Compared) -> Chain | None:
    """The product of the gains along the matrix's chain; None where layerproof does not know the chain."""
    role = matrix.role
    if matrix.rescaling is Rescaling.NONE:
        return Chain(compared[role][1].gain, [])
    if role.leaf in FOLDED_INTO:
        links = [role.sibling(FOLDED_INTO[role.leaf]), role]
    else:
        after = role.sibling(FOLDED_FROM.get(role.leaf, ""))
        links = [role, after] if after in compared and compared[after][0].rescaling is Rescaling.COLUMNS else [role]
    norm = norm_before(links[0], compared)
    # Part of a fused matrix's rows are rescaled for the next projection, so its median row says nothing.
    if norm is None or role.leaf in CONCATENATED or not all(link in compared for link in links):
        return None
    gain = math.prod(compared[link][1].gain for link in links)
    others = [compared[link][0].name for link in (*links, norm) if link != role]
    return Chain(gain * compared[norm][1].gain, others)


AWQ_FACTORS_MISMATCH = Rule(
    "awq-factors-mismatch",
    summary="In some channels, a projection and the norm or projection that feeds it do not multiply to the source's.",
    why="AWQ scales a channel up in one tensor and down in the other. If only one half was saved, or either was "
    "damaged, that input is too strong or too weak.",
    hint="Export again, and take the norms from the quantised model, never from the source.",
)


def check_channels(valid: Sequence[tuple[Matrix, Comparison]]) -> Iterator[TensorFault]:
    """Either end of a channel may be wrong. Where one tensor feeds several, what they have in common tells which."""
    if not any(found.channels.total for _, found in valid):
        return
    matrices = {matrix.role: matrix for matrix, _ in valid}
    fed: dict[str, list[tuple[str, Locations]]] = defaultdict(list)
    for matrix, found in valid:
        producer = feeder_of(matrix, matrices)
        if producer or matrix.weight.pre_quant_scale:
            fed[producer.name if producer else ""].append((matrix.name, found.channels))
    for before, projections in fed.items():
        mismatches = [(name, channels) for name, channels in projections if channels.total]
        blamed = [(name, before or "its pre_quant_scale", channels) for name, channels in mismatches]
        if before and len(mismatches) == len(projections):
            blamed = [(before, *mismatches[0]), *(blamed if len(projections) == 1 else ())]
        for name, partner, channels in blamed:
            detail = f"and {partner} together differ from the source in {channels.describe('channel')}"
            yield TensorFault(AWQ_FACTORS_MISMATCH, name, detail, channels.total, 0, channels.total)
