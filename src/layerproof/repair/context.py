"""What a repair is given: one state of the draft, and what the checks find in it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from layerproof.checkpoint.description import Checkpoint
from layerproof.checkpoint.matching import decodable_matrices, match
from layerproof.core.findings import Finding
from layerproof.engines.engine import FUSED_GROUPS
from layerproof.formats.matrices import Rows
from layerproof.formats.weight import Format, Weight
from layerproof.models.architecture import Architecture
from layerproof.models.names import Role, role_of
from layerproof.repair.copy.draft import Draft
from layerproof.repair.copy.edits import CannotMendError, new_tensor
from layerproof.repair.source_trust import SourceTrust, names_in
from layerproof.settings import Settings
from layerproof.stages.structure import check_structure
from layerproof.stages.structure.context import StructureContext


@dataclass(frozen=True, eq=False)
class RepairContext:
    draft: Draft
    settings: Settings
    source: Checkpoint | None
    bf16: Sequence[str] = ()  # the modules to put back, by name or glob
    measured: SourceTrust | None = None  # with the findings of `projections`; None until the weights are measured
    mended: frozenset[str] = frozenset()  # the weights and files that have changed since

    @property
    def checkpoint(self) -> Checkpoint:
        return self.draft.checkpoint

    @property
    def trust(self) -> SourceTrust:
        """Only for a repair that `needs_measurements`."""
        assert self.measured is not None
        return self.measured

    @cached_property
    def structure(self) -> StructureContext:
        return StructureContext(self.checkpoint, self.settings.targets, self._compared_source)

    @property
    def _compared_source(self) -> Checkpoint | None:
        return None if self.measured and self.trust.is_wrong else self.source

    @cached_property
    def structure_findings(self) -> list[Finding]:
        return check_structure(self.checkpoint, self.settings, self._compared_source).findings

    @cached_property
    def findings(self) -> list[Finding]:
        """Those of `structure` on this draft, and those of `projections` on what has not been mended since."""
        found = list(self.structure_findings)
        for finding in self.trust.outcome.findings if self.measured else ():
            names = [name for name in names_in([finding]) if name not in self.mended]
            if names or not finding.tensors:
                found.append(finding.model_copy(update={"tensors": names, "other_tensors": []}))
        return self.graded(found)

    def graded(self, findings: Iterable[Finding]) -> list[Finding]:
        """As the config's `rules` grade them, and without those that are only information."""
        return [finding for finding in self.settings.graded(findings) if finding.severity != "info"]

    def named_by(self, *rules: str, errors_only: bool = False) -> list[str]:
        found = (each for each in self.findings if each.rule in rules and (each.severity == "error" or not errors_only))
        return names_in(found)

    @cached_property
    def faulty(self) -> frozenset[str]:
        """The weights in which `projections` found an error, and that are not yet mended."""
        return self.trust.faulty - self.mended if self.measured else frozenset()

    @cached_property
    def matrices(self) -> dict[str, Weight]:
        """By the names that findings use: a stack's experts are apart, and a vector is one row."""
        return {matrix.name: matrix for matrix in decodable_matrices(self.checkpoint, self.structure.weights)}

    @cached_property
    def by_role(self) -> dict[Role, Weight]:
        return {role_of(name): matrix for name, matrix in self.matrices.items()}

    def fused_with(self, name: str) -> list[Weight]:
        """The other matrices that engines run as one with this, and which therefore have the same input."""
        role = role_of(name)
        leaves = dict.fromkeys(leaf for group in FUSED_GROUPS if role.leaf in group for leaf in group)
        others = (self.by_role.get(role.sibling(leaf)) for leaf in leaves if leaf != role.leaf)
        return [] if "cross_attn" in role.part else [other for other in others if other and other.shape[0] > 1]

    def trusted_source(self) -> Checkpoint:
        """Raises CannotMendError unless the weights show that the checkpoint was made from it."""
        self.trust.require_the_source()
        assert self.source is not None
        return self.source

    def source_rows(self, name: str) -> tuple[Rows, ...]:
        """What a matrix is to be compared with. `trust` says whether it may be replaced by that."""
        if self.source is None:
            raise CannotMendError(SourceTrust.NO_SOURCE)
        matching = self.structure.matching
        if self._is_pruned(name):
            raise CannotMendError("Experts were pruned, so which of the source's this one was would be a guess.")
        if name not in matching.pairs or name in matching.columns:
            raise CannotMendError("The source has no tensor of its name and shape.")
        return matching.pairs[name]

    def rows_for(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[Rows, ...]]:
        """The source's rows for matrices that are absent or cannot be decoded, if it has them in these shapes."""
        if self.source is None or not shapes:
            return {}
        stand_ins = {
            name: Weight(name, Format.PLAIN, data=new_tensor(name, "BF16", shape)) for name, shape in shapes.items()
        }
        complete = replace(self.checkpoint)
        vars(complete).update(weights=self.checkpoint.weights | stand_ins)
        pairs = match(complete, self.source).pairs
        return {name: pairs[name] for name in shapes if name in pairs and not self._is_pruned(name)}

    def _is_pruned(self, name: str) -> bool:
        assert self.source is not None
        role, theirs = role_of(name), Architecture(self.source.text_config).experts
        is_by_expert = role.is_routed or role.is_router or role.is_router_bias
        return is_by_expert and self.structure.architecture.experts < theirs
