"""One wrong number gives one error, though both `structure` and `projections` see it."""

from collections.abc import Sequence

from layerproof.core.findings import Finding
from layerproof.engines.engine import FUSED_GROUPS
from layerproof.models.names import Role, role_of

ON_SCALES = ("bad-global-scale", "absurd-scale", "scale-outlier", "fused-scale-mismatch")
# By the rule that says most, those that the same fault also breaks.
ECHOES = {
    "global-scale-off": ON_SCALES,
    "global-scale-inverted": ON_SCALES,
    "zeroed-tensor": ("scale-outlier",),
    "dead-expert": ("scale-outlier",),
    "bad-kv-scale": ("non-finite-values",),
    "absurd-scale": ("absurd-magnitude",),
}


def echoes_as_info(findings: Sequence[Finding]) -> list[Finding]:
    """A finding becomes information if others, at least as grave, explain every tensor that it names."""
    told = []
    for finding in findings:
        as_grave = (other for other in findings if other.severity in ("error", finding.severity))
        causes = [other for other in as_grave if finding.rule in ECHOES.get(other.rule, ())]
        if causes and finding.severity != "info" and _is_explained(finding, causes):
            rules = " and ".join(dict.fromkeys(cause.rule for cause in causes))
            finding = finding.model_copy(update={"severity": "info", "hint": f"See {rules}, which explains it."})
        told.append(finding)
    return told


def _is_explained(finding: Finding, causes: Sequence[Finding]) -> bool:
    names = finding.tensors + finding.other_tensors
    explained = {name for cause in causes for name in cause.tensors + cause.other_tensors}
    if finding.rule == "fused-scale-mismatch":  # of a pair it names both
        return set(map(_fused_group, names)) <= set(map(_fused_group, explained))
    return explained.issuperset(names) and len(set(names)) == len(names)  # a weight is named again for its input scale


def _fused_group(name: str) -> Role:
    role = role_of(name)
    return role.sibling(next((group[0] for group in FUSED_GROUPS if role.leaf in group), role.leaf))
