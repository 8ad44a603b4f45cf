"""One fault gives one error, though both our own rule and vLLM's loader see it."""

from collections.abc import Hashable, Sequence
from typing import get_args

from layerproof.core.findings import NAMED_TENSORS, Finding, Severity
from layerproof.core.stages import Stage
from layerproof.engines.engine import fused_role
from layerproof.formats.grouping import owner_of
from layerproof.models.names import holders_of, role_of

# The structure stage's rules whose faults a loader can meet. Those on values and on the tokenizer are not among them.
ON_CONFIGS = """
    bad-quantisation-config config-refused engine-refuses exclusion-misread format-mismatch fused-precision-mismatch
    impossible-config packed-layer-excluded plain-layer-declared-quantised routing-not-declared tensor-parallel-misfit
    undeclared-quantisation wrong-architecture""".split()  # noqa: SIM905
ON_TENSORS = """
    misplaced-prefix missing-expert missing-from-checkpoint missing-input-scale missing-layer missing-scale
    missing-weight shape-mismatch sibling-mismatch source-shape-mismatch stray-scale stray-tensor training-wrapper
    tying-mismatch unexpected-layer unmerged-adapter w4a4-without-input-scales weight-transposed
    wrong-dtype""".split()  # noqa: SIM905


def merged_with_loader(findings: Sequence[Finding]) -> list[Finding]:
    """The loader's error stands, and takes over our rule's cause, tensors and hint. Ours becomes information."""
    told = list(findings)
    errors = [place for place, finding in enumerate(told) if finding.severity == "error"]
    ours = [place for place in errors if told[place].rule in ON_CONFIGS + ON_TENSORS]
    for theirs in (place for place in errors if told[place].stage == Stage.ENGINE):
        nearness = {place: _nearness(told[place], told[theirs]) for place in ours}
        if any(nearness.values()):
            ours.remove(cause := max(nearness, key=nearness.__getitem__))
            told[cause], told[theirs] = _joined(told[cause], told[theirs])
    return sorted(told, key=lambda finding: get_args(Severity).index(finding.severity))


def _joined(ours: Finding, theirs: Finding) -> tuple[Finding, Finding]:
    """A loader stops at its first tensor, and our rule names them all."""
    covered = set(map(owner_of, theirs.tensors + theirs.other_tensors))
    more = [name for name in ours.tensors + ours.other_tensors if owner_of(name) not in covered]
    tensors = theirs.tensors + theirs.other_tensors + more
    error = {
        "message": f"{theirs.message.rstrip('.')}. As {ours.rule} has it: {ours.message}",
        "hint": ours.hint,
        "count": max(len(tensors), ours.count),
        "tensors": tensors[:NAMED_TENSORS],
        "other_tensors": tensors[NAMED_TENSORS:],
    }
    note = {"severity": "info", "message": f"{ours.message} vLLM's loader met it too, so it counts as {theirs.rule}."}
    return ours.model_copy(update=note), theirs.model_copy(update=error)


def _nearness(ours: Finding, theirs: Finding) -> int:
    """3 if they name one weight, 2 if one of vLLM's modules, 1 if a faulty config may be why it refused; else 0."""
    named, met = ({owner_of(name) for name in each.tensors + each.other_tensors} for each in (ours, theirs))
    if any(named.intersection(holders_of(name)) for name in met):
        return 3
    if set(map(_module_of, named)) & set(map(_module_of, met)):
        return 2
    is_of_a_config = not met or all(name.endswith(".json") for name in ours.tensors)
    return int(theirs.rule == "loader-refuses" and ours.rule in ON_CONFIGS and is_of_a_config)


def _module_of(name: str) -> Hashable:
    role = role_of(name)
    if role.is_routed:
        return role.stack, role.layer, "experts"
    return fused_role(role)
