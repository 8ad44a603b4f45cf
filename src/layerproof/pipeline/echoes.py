"""A wrong global scale gives one error, though `structure` sees it among its peers and `projections` by the source."""

from collections.abc import Sequence

from layerproof.core.findings import Finding
from layerproof.engines.engine import FUSED_GROUPS
from layerproof.models.names import Role, role_of

CAUSES = ("global-scale-off", "global-scale-inverted")  # these say by how much it is wrong
ECHOES = ("bad-global-scale", "absurd-scale", "scale-outlier", "fused-scale-mismatch")


def echoes_as_info(findings: Sequence[Finding]) -> list[Finding]:
    """A finding on scales becomes information if the source shows a wrong global scale for all that it names."""
    causes = [finding for finding in findings if finding.rule in CAUSES and finding.severity == "error"]
    if not causes:
        return list(findings)
    wrong = {name for finding in causes for name in finding.tensors + finding.other_tensors}
    note = {"severity": "info", "hint": f"Mend {' and '.join(finding.rule for finding in causes)} first."}
    return [finding.model_copy(update=note) if _is_echo(finding, wrong) else finding for finding in findings]


def _is_echo(finding: Finding, wrong: set[str]) -> bool:
    names = finding.tensors + finding.other_tensors
    if finding.rule not in ECHOES:
        return False
    if finding.rule == "fused-scale-mismatch":  # of a pair it names both
        return set(map(_fused_group, names)) <= set(map(_fused_group, wrong))
    return wrong.issuperset(names) and len(set(names)) == len(names)  # a weight is named again for its input scale


def _fused_group(name: str) -> Role:
    role = role_of(name)
    return role.sibling(next((group[0] for group in FUSED_GROUPS if role.leaf in group), role.leaf))
