"""Puts the members of a fused group under one global scale.

Without a source there are two readings. Each member may have been quantised under its own scale, and decode rightly.
Or all shared one, which was then damaged in one member; to keep what that member decodes to would keep the damage, and
remove the only sign of it.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from statistics import median

import torch
import torch.nn.functional as F

from layerproof.checkpoint.recipe import Recipe
from layerproof.formats.decoding import packed
from layerproof.formats.matrices import cut, whole
from layerproof.formats.nvfp4.codec import Packed, decode, encode, unpack
from layerproof.formats.nvfp4.format import BLOCK, CODE_MAGNITUDES, MAX_SCALE, NAN_BYTE
from layerproof.formats.weight import Format, Weight
from layerproof.models.names import role_of
from layerproof.repair.context import RepairContext
from layerproof.repair.copy.content import Content
from layerproof.repair.copy.edits import CannotMendError, Edits
from layerproof.repair.encoding import as_nvfp4, torch_dtype
from layerproof.repair.protocol import Left, Mend, Steps, mends
from layerproof.repair.quantiser_scales import stored_scale
from layerproof.repair.values import sample_of, sample_rows, sqnr_db
from layerproof.stages.structure.targets.fusion import SAME_WITHIN

USUAL_DB = 20.4  # of NVFP4 against its source
LEAST_DB = 24  # block scales that are rounded again leave 26 dB or more, unless they underflow
NO_BIAS = 0.005  # rounding to nearest has as much
ROUNDED_BY = 1.0625  # half a step of E4M3, at most
NEAR_THE_TOP = 0.9  # a quantiser may leave a little room, and the next scale under 448 is 416
TELLING_RATIO = 1.4  # healthy projections differ from their peers by less, as a rule
LEAST_RATIO = 1.15  # this tells too, where healthy groups are ALIKE
ALIKE = math.log(1.03)
SAMPLED_PEERS = 8
SCALE_VALUES = torch.arange(1, NAN_BYTE, dtype=torch.uint8).view(torch.float8_e4m3fn).float()  # the positive ones


@dataclass(eq=False)
class FusedMember:
    context: RepairContext
    matrix: Weight

    @cached_property
    def stored(self) -> torch.Tensor:
        return stored_scale(self.context, self.matrix)

    @cached_property
    def multiplier(self) -> float:
        return self.matrix.multiplier(float(self.stored))

    @cached_property
    def _scale_counts(self) -> torch.Tensor:
        """How many of its blocks have each of SCALE_VALUES."""
        assert self.matrix.scales is not None
        raw = self.context.draft.load([self.matrix.scales]).raw(self.matrix.scales)
        return raw.bincount(minlength=NAN_BYTE)[1:NAN_BYTE]

    @cached_property
    def top(self) -> float:
        """Its largest block scale."""
        return float(max(SCALE_VALUES[self._scale_counts > 0].tolist(), default=SCALE_VALUES[0]))

    @cached_property
    def log_size(self) -> float:
        """The mean logarithm of its block scales, without the outer tenths, where outliers and placeholders lie."""
        ends = self._scale_counts.cumsum(0).double()
        inner = F.pad(ends, (1, 0)).clamp(0.1 * ends[-1], 0.9 * ends[-1]).diff()
        return float((inner * SCALE_VALUES.log()).sum() / inner.sum().clamp(min=1))

    def shares(self, other: "FusedMember") -> bool:
        return math.isclose(self.multiplier, other.multiplier, rel_tol=SAME_WITHIN)

    def fits_under(self, other: "FusedMember") -> bool:
        return self.top * self.multiplier / other.multiplier < MAX_SCALE * (1 + (ROUNDED_BY - 1) / 2)


@mends("fused-scale-mismatch", needs_measurements=True)
def shared_scales(context: RepairContext, names: list[str]) -> Steps:
    """Only errors: where no target is harmed, it is not worth the loss."""
    errors = filter(context.matrices.__contains__, context.named_by("fused-scale-mismatch", errors_only=True))
    groups = {group[0].matrix.name: group for name in errors if (group := _group(context, name))}
    yield Left("It is an error only for some targets. Give --target to have the scales shared.")
    readings = Readings(context, set(groups))
    for group in groups.values():
        try:
            _require_right_values(context, group, readings)
            fitting = [one for one in group if all(member.fits_under(one) for member in group)]
            shared = max(fitting, key=lambda one: (sum(map(one.shares, group)), -one.multiplier))
            steps = [_moved(context, member, shared) for member in group if not member.shares(shared)]
        except CannotMendError as error:
            yield Left(str(error), [member.matrix.name for member in group])
        else:
            yield from steps


def _group(context: RepairContext, name: str) -> list[FusedMember]:
    """Empty unless each member has a global scale of its own to go by."""
    group = sorted([context.matrices[name], *context.fused_with(name)], key=lambda matrix: matrix.name)
    has_scales = all(each.format is Format.NVFP4 and each.global_scale and not each.global_divisor for each in group)
    return [FusedMember(context, matrix) for matrix in group] if has_scales else []


def _require_right_values(context: RepairContext, group: list[FusedMember], readings: "Readings") -> None:
    trust, names = context.trust, [member.matrix.name for member in group]
    if not context.faulty.isdisjoint(names):
        raise CannotMendError("A member of its group has another fault, which must be mended first.")
    if all(name in trust.compared or (name in context.mended and trust.has_source) for name in names):
        return
    if not readings.were_quantised_apart(group):
        raise CannotMendError("One member's global scale may be damaged, and not merely its own. --source can tell.")


@dataclass(eq=False)
class Readings:
    """Weighs the two readings by what the block scales show."""

    context: RepairContext
    mismatched: set[str]  # the first member of each such group
    _usual: dict[tuple[str, str], list[float]] = field(default_factory=dict)

    def were_quantised_apart(self, group: list[FusedMember]) -> bool:
        if all(member.top < self._top for member in group):
            return True  # under one scale, the largest value would have reached the top
        if self._is_the_rule and all(member.top >= self._top for member in group):
            return True  # a quantiser that knows of no fusion; the few groups that share a scale do so by chance
        if (by_size := self._by_size(group)) is not None:
            return by_size
        return all(self._is_explained(member, group) for member in group)

    def _is_explained(self, member: FusedMember, group: list[FusedMember]) -> bool:
        """Its global scale was made for its own largest value, or for that of the whole group."""
        reach = max(other.top * other.multiplier for other in group) / member.multiplier / self._top
        fills = any(other.top >= NEAR_THE_TOP * self._top for other in group if other.shares(member))
        return fills or 1 / ROUNDED_BY < reach < ROUNDED_BY

    def _by_size(self, group: list[FusedMember]) -> bool | None:
        """Which reading leaves the members as large, beside each other, as those of healthy groups. None if neither."""
        low, high = (pick(group, key=lambda member: member.multiplier) for pick in (min, max))
        ratio, peers = high.multiplier / low.multiplier, self._healthy_gaps(high.matrix, low.matrix)
        usual = median(peers) if peers else 0
        if_shared = abs(high.log_size - low.log_size - usual)
        as_stored = abs(high.log_size - low.log_size + math.log(ratio) - usual)
        if peers and ratio >= TELLING_RATIO:
            return True if as_stored < if_shared / 2 else False if if_shared < as_stored / 2 else None
        scatter = median(abs(peer - usual) for peer in peers) if peers else 0
        if ratio < LEAST_RATIO or scatter > ALIKE:
            return None
        return True if as_stored < ALIKE else False if peers and if_shared < as_stored / 2 else None

    def _healthy_gaps(self, one: Weight, other: Weight) -> list[float]:
        """The difference in `log_size` between these two members, in a few groups that share a scale."""
        part, leaf, by_role = role_of(one.name).part, role_of(other.name).leaf, self.context.by_role
        pairs = ((matrix, by_role.get(role.sibling(leaf))) for role, matrix in by_role.items() if role.part == part)
        gaps = (
            FusedMember(self.context, first).log_size - FusedMember(self.context, second).log_size
            for first, second in pairs
            if second and (group := _group(self.context, first.name)) and group[0].matrix.name not in self.mismatched
        )
        if (part, leaf) not in self._usual:
            self._usual[part, leaf] = list(islice(gaps, SAMPLED_PEERS))
        return self._usual[part, leaf]

    @cached_property
    def _is_the_rule(self) -> bool:
        """Whether most groups have different scales."""
        groups = (_group(self.context, name) for name in self.context.matrices)
        return len(self.mismatched) > len({group[0].matrix.name for group in groups if len(group) > 1}) / 2

    @cached_property
    def _top(self) -> float:
        """The block scale to which this quantiser maps a largest value: 448, or less where it searches."""
        matrices = (each for each in self.context.matrices.values() if each.format is Format.NVFP4)
        alone = islice((each for each in matrices if not self.context.fused_with(each.name)), SAMPLED_PEERS)
        return min((FusedMember(self.context, matrix).top for matrix in alone), default=MAX_SCALE)


def _moved(context: RepairContext, member: FusedMember, shared: FusedMember) -> Mend:
    """Quantising from the source again loses nothing, but would undo any calibration."""
    draft, matrix, trust = context.draft, member.matrix, context.trust
    assert matrix.global_scale is not None
    stored, before = shared.stored.to(torch_dtype(matrix.global_scale)), sample_of(draft, (whole(matrix),))
    if trust.recipe is Recipe.NEAREST:
        try:
            trust.require_restorable(matrix.name)
            rows = context.source_rows(matrix.name)
            edits, theirs = as_nvfp4(draft, matrix, rows, stored), sample_of(draft, rows)
        except CannotMendError:
            pass
        else:
            loss = sqnr_db(before, theirs) - sqnr_db(decode(encode(theirs, shared.multiplier)), theirs)
            what = "Quantised again from the source, under its fused group's global scale."
            return Mend(what, [matrix.name], edits, "from the source", round(max(0.0, loss), 2))
    return _rescaled(context, member, shared.multiplier, stored)


def _rescaled(context: RepairContext, member: FusedMember, multiplier: float, stored: torch.Tensor) -> Mend:
    """Only the block scales change, each by less than a step of E4M3. That is too little for another code to fit."""
    draft, matrix = context.draft, member.matrix
    data, scales = matrix.data, matrix.scales
    assert data and scales and matrix.global_scale
    [sample] = cut((whole(matrix),), 0, sample_rows(matrix))
    was = packed(sample.weight, draft.load(sample.weight.tensors)).rows(0, sample_rows(matrix))
    factor = _unbiased(was, member.multiplier / multiplier)

    def make(start: int, stop: int) -> torch.Tensor:
        some = scales.rows(start, stop)
        old = draft.load([some])[some]
        if matrix.swizzled or matrix.transposed:
            return _times(old, factor)
        codes = data.rows(start, stop)  # a block of zeros keeps the placeholder that the quantiser gave it
        is_live = (draft.load([codes]).raw(codes).view(torch.int64) & CODE_MAGNITUDES).bool().view(old.shape)
        return _times(old, factor).view(torch.uint8).where(is_live, old.view(torch.uint8))

    kept_db = sqnr_db(decode(Packed(was.codes, _times(was.scales, factor), multiplier)), decode(was))
    if kept_db < LEAST_DB:
        raise CannotMendError(f"It is so much smaller than the rest of its group that it would keep {kept_db:.0f} dB.")
    loss = 10 * math.log10(1 + 10 ** ((USUAL_DB - kept_db) / 10))
    tensors = {matrix.global_scale: Content.of(stored), scales: Content.lazy(scales.length, scales.shape, make)}
    what = "Rounded its block scales again, under its fused group's global scale. The codes are as they were."
    return Mend(what, [matrix.name], Edits(tensors=tensors), "small loss", round(loss, 2))


def _times(block_scales: torch.Tensor, factor: float) -> torch.Tensor:
    return (block_scales.float() * factor).clamp(-MAX_SCALE, MAX_SCALE).to(torch.float8_e4m3fn)


def _unbiased(sample: Packed, ratio: float) -> float:
    """The factor nearest to `ratio` that, after rounding, multiplies the matrix by `ratio`.

    A ratio of 1.03 would round every scale back to what it was, and leave the matrix as wrong as an engine makes it.
    """
    squares = unpack(sample.codes).square().unflatten(-1, (-1, BLOCK)).sum(-1)  # of each block's codes
    exact = sample.scales.float() * ratio

    def bias(factor: float) -> float:
        gain = (squares * exact * _times(sample.scales, factor).float()).sum() / (squares * exact * exact).sum()
        return max(abs(float(gain) - 1), NO_BIAS)

    return min((ratio * (1 + step / 200) for step in sorted(range(-10, 11), key=abs)), key=bias)
