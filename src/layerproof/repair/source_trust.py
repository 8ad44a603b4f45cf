"""What may be taken from the source, by what `projections` measured.

`check` passes on any copy that has been made equal to its source. So before anything is taken, the weights must show
that this is the model that was quantised, and not a relative of it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property

import torch

from layerproof.checkpoint.description import Checkpoint
from layerproof.checkpoint.recipe import Recipe, declared_recipes
from layerproof.core.findings import Finding
from layerproof.formats.nvfp4.format import BLOCK, MAGNITUDES
from layerproof.formats.weight import Format
from layerproof.io.reader import reader_for
from layerproof.models.names import Role, role_of
from layerproof.repair.copy.edits import CannotMendError
from layerproof.report.details import ProjectionRow
from layerproof.report.record import Outcome
from layerproof.stages.projections.limits import BY_RECIPE
from layerproof.stages.structure.tensors.source_tensors import is_embedding

# Training moves every row of a matrix by about as much, and leaves it like its source. Noise is at -2 dB, zeros at 0.
ALIKE_DB, ROWS_WITHIN_DB = 2, 10


def names_in(findings: Iterable[Finding]) -> list[str]:
    return list(dict.fromkeys(name for finding in findings for name in (*finding.tensors, *finding.other_tensors)))


@dataclass(frozen=True, eq=False)
class SourceTrust:
    checkpoint: Checkpoint  # as it was measured
    outcome: Outcome  # of `projections`, before the config's `rules` were applied
    has_source: bool

    NO_SOURCE = "It takes the model that was quantised: give --source."

    @cached_property
    def recipe(self) -> Recipe:
        return Recipe(getattr(self.outcome.metrics, "recipe", Recipe.NEAREST))

    @cached_property
    def faulty(self) -> frozenset[str]:
        errors = (each for each in self.outcome.findings if each.severity == "error" and each.blame == "checkpoint")
        return frozenset(names_in(errors))

    @cached_property
    def compared(self) -> dict[str, ProjectionRow]:
        return {row.name: row for row in self.outcome.projections if row.sqnr_db is not None}

    @cached_property
    def is_wrong(self) -> bool:
        return any(finding.rule == "wrong-source" for finding in self.outcome.findings)

    def require_the_source(self) -> None:
        if self._doubt:
            raise CannotMendError(self._doubt)

    def require_the_same_basis(self, name: str) -> None:
        """That the source's tensor would fit in among the checkpoint's others."""
        if self.recipe is Recipe.ROTATED:
            raise CannotMendError("The weights were rotated, so the source's would not fit in among them.")
        if self._is_smoothed and not is_embedding(role_of(name)):
            raise CannotMendError("The weights were smoothed (AWQ), so the source's would not fit in among them.")

    def require_restorable(self, name: str) -> None:
        self.require_the_source()
        self.require_the_same_basis(name)

    @cached_property
    def _is_smoothed(self) -> bool:
        """Smoothing that is declared counts even unseen: what is lost may be the very tensors that would show it."""
        return self.recipe is Recipe.AWQ or Recipe.AWQ in declared_recipes(self.checkpoint)

    @cached_property
    def _doubt(self) -> str | None:
        if not self.has_source:
            return self.NO_SOURCE
        if self.is_wrong:
            return "The source is not the model that was quantised, so nothing is taken from it."
        if self.recipe is Recipe.ROTATED:  # which was seen against this source, or chosen by the user
            return None
        in_layers = [name for name in self.compared if role_of(name).layer is not None]
        flipped = names_in(each for each in self.outcome.findings if each.rule == "damaged-codes")  # and else proved
        if len(self.faulty.difference(flipped).intersection(in_layers)) > len(in_layers) / 2 or not in_layers:
            return "Too few of the weights match the source to show that it is the model that was quantised."
        if like_training := self._like_training():
            return f"{like_training}, as after further training, so this may not be the model that was quantised."
        return None

    def _like_training(self) -> str | None:
        """An adapter moves some kinds of tensor in every layer. A partial fine-tune moves whole layers or modules."""
        rules = ("source-deviation", "plain-tensor-differs")
        differing = names_in(finding for finding in self.outcome.findings if finding.rule in rules)
        moved = [role_of(name) for name in differing if self._may_have_been_trained(name)]
        if not moved:
            return None
        roles = [role_of(part.name) for weight in self.checkpoint.weights.values() for part in weight.unstacked()]
        if part := _mostly(moved, roles, lambda role: (role.stack, role.part)):
            return f"Most layers' {part.part} is near the source's and not the same"
        projections = [role_of(name) for name in self.compared]
        if layer := _mostly(moved, projections, lambda role: role[:2]):
            return f"Most of layer {layer.layer} is not the source's"
        modules: dict[Hashable, list[str]] = defaultdict(list)
        for name in self.compared:
            modules[_module(role_of(name))].append(name)
        were_moved = set(moved)
        for *others, last in modules.values():
            if others and were_moved.issuperset(map(role_of, (*others, last))):
                return f"{', '.join(others[:2])} and {last} are near the source's and not the same"
        return None

    def _may_have_been_trained(self, name: str) -> bool:
        row = self.compared.get(name)
        if row is None:  # a vector
            return not role_of(name).is_router_bias
        assert row.sqnr_db is not None and row.worst_row_db is not None
        is_moved = row.sqnr_db > ALIKE_DB and row.worst_row_db > row.sqnr_db - ROWS_WITHIN_DB
        return is_moved and not (row.sqnr_db > BY_RECIPE[Recipe.NEAREST].sqnr_db and self._is_dequantised(name))

    def _is_dequantised(self, name: str) -> bool:
        """A plain matrix that has no more magnitudes in a block than NVFP4 has."""
        weight = self.checkpoint.weights.get(name)
        if not (weight and weight.format is Format.PLAIN and weight.data and len(weight.shape) == 2):
            return False
        rows = weight.data.rows(0, 1)
        blocks = reader_for(torch.device("cpu")).read([rows])[rows].flatten().float().abs().split(BLOCK)
        return all(len(block.unique()) <= len(MAGNITUDES) for block in blocks)


def _module(role: Role) -> Hashable:
    """What is trained as one: a layer's attention, its MLP, one expert, or the embedding with the head."""
    if role.layer is None:
        return "vocabulary" if is_embedding(role) or role.leaf == "lm_head" else role
    return role.stack, role.layer, role.expert, role.part.rpartition(".")[0]


def _mostly(some: list[Role], among: list[Role], key: Callable[[Role], Hashable]) -> Role | None:
    """One of `some` from a group of which they are several, and over half."""
    counts, totals = Counter(map(key, some)), Counter(map(key, among))
    in_layers = (role for role in some if role.layer is not None)
    return next((role for role in in_layers if counts[key(role)] > max(1, totals[key(role)] / 2)), None)
