"""One fault gives one finding, though both the config and the source show it."""

from collections.abc import Mapping, Sequence

from layerproof.core.findings import Finding
from layerproof.models.names import Role, role_of

# A rule, and those that say more of the same tensors.
SAID_BETTER_BY = {
    "missing-from-checkpoint": ("missing-layer", "missing-expert"),
    "missing-weight": ("missing-from-checkpoint",),
    "shape-mismatch": ("source-shape-mismatch", "weight-transposed"),
}


def without_repeats(findings: Sequence[Finding], grades: Mapping[str, str]) -> list[Finding]:
    """`grades` are the config's `rules`. A finding stands in for another only if it fails the run under them."""
    errors = [each for each in findings if each.severity == grades.get(each.rule, "error") == "error"]

    def is_repeat(finding: Finding) -> bool:
        better = (each for each in errors if each.rule in SAID_BETTER_BY.get(finding.rule, ()))
        named = {role_of(name) for each in better for name in each.tensors + each.other_tensors}
        names = finding.tensors + finding.other_tensors
        return bool(named and names) and all(named & _with_holders(name) for name in names)

    return [finding for finding in findings if not is_repeat(finding)]


def _with_holders(name: str) -> set[Role]:
    """A rule may name a whole layer or expert, and under another spelling than the source's."""
    return {role_of(name.rsplit(".", depth)[0]) for depth in range(name.count(".") + 1)}
