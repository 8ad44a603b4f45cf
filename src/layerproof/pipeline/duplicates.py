"""One fault gives one finding, though several rules see it."""

from collections.abc import Sequence

from layerproof.core.findings import Finding
from layerproof.engines.engine import fused_role
from layerproof.models.names import holders_of, role_of

WRONG_GLOBAL_SCALE = ("global-scale-off", "global-scale-inverted")
# A rule, and those that say more when they name the same tensors.
EXPLAINED_BY = {
    "absurd-magnitude": ("absurd-scale",),
    "absurd-scale": WRONG_GLOBAL_SCALE,
    "bad-global-scale": WRONG_GLOBAL_SCALE,
    "fused-scale-mismatch": WRONG_GLOBAL_SCALE,
    "magnitude-outlier": ("stray-scale",),
    "missing-from-checkpoint": ("missing-layer", "missing-expert"),
    "missing-weight": ("missing-from-checkpoint",),
    "non-finite-values": ("bad-kv-scale",),
    "plain-tensor-differs": ("stray-scale",),
    "scale-outlier": (*WRONG_GLOBAL_SCALE, "zeroed-tensor", "dead-expert"),
    "shape-mismatch": ("source-shape-mismatch", "weight-transposed"),
}
ON_STORED_VALUES = """
    absurd-magnitude damaged-codes damaged-rows global-scale-off magnitude-outlier nan-block-scale negative-block-scale
    non-finite-values plain-tensor-differs source-deviation weights-exchanged""".split()  # noqa: SIM905
# A rule, and the one that says more when it has the same `subjects`. To name the same file or tensor is not enough.
EXPLAINED_BY_SUBJECT = {
    "plain-layer-declared-quantised": "config-differs",
    "routing-not-declared": "config-differs",
    "token-past-embedding": "chat-template-differs",
    "unexpected-layer": "config-differs",
    "wrong-architecture": "config-differs",
    **dict.fromkeys(ON_STORED_VALUES, "bad-offsets"),
}
# A rule that goes by signs, and the one that compares the whole with the source's.
EXPLAINED_BY_ANY = dict.fromkeys(("bos-lost", "eos-appended", "tokenizer-garbles"), "tokenizer-differs")


def without_duplicates(findings: Sequence[Finding]) -> list[Finding]:
    """For the findings of one stage."""
    return [finding for finding in findings if not _explained_by(finding, findings)]


def duplicates_as_info(findings: Sequence[Finding]) -> list[Finding]:
    """For those of a whole run. A duplicate stays in the report, since it may be why its stage failed."""
    return [
        finding.model_copy(update={"severity": "info", "hint": f"See {' and '.join(rules)}, which explains it."})
        if (rules := _explained_by(finding, findings))
        else finding
        for finding in findings
    ]


def _explained_by(finding: Finding, findings: Sequence[Finding]) -> list[str]:
    """The rules whose findings are at least as grave, and between them cover all that this one is about."""
    if finding.severity == "info":
        return []
    as_grave = [other for other in findings if other.severity in ("error", finding.severity)]
    if (whole := EXPLAINED_BY_ANY.get(finding.rule)) and any(other.rule == whole for other in as_grave):
        return [whole]
    return _by_subjects(finding, as_grave) or _by_tensors(finding, as_grave)


def _by_subjects(finding: Finding, findings: Sequence[Finding]) -> list[str]:
    if (rule := EXPLAINED_BY_SUBJECT.get(finding.rule)) is None:
        return []
    covered = {subject for cause in findings if cause.rule == rule for subject in cause.subjects}
    weights = (name.partition("[")[0] for name in finding.tensors + finding.other_tensors)  # a stack, for its expert
    subjects = finding.subjects or set(weights)
    return [rule] if subjects and subjects <= covered else []


def _by_tensors(finding: Finding, findings: Sequence[Finding]) -> list[str]:
    causes = [other for other in findings if other.rule in EXPLAINED_BY.get(finding.rule, ())]
    if not causes or not (names := finding.tensors + finding.other_tensors):
        return []
    named = {role_of(name) for cause in causes for name in cause.tensors + cause.other_tensors}
    if finding.rule == "fused-scale-mismatch":  # it names the group's healthy members too
        is_explained = {fused_role(role_of(name)) for name in names} <= set(map(fused_role, named))
    else:
        has_other_fault = len(set(names)) < len(names)  # a weight is named again for its input scale
        is_explained = not has_other_fault and all(named & set(map(role_of, holders_of(name))) for name in names)
    return list(dict.fromkeys(cause.rule for cause in causes)) if is_explained else []
