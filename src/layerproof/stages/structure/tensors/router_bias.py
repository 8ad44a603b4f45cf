"""Is the bias that chooses the experts still in FP32?"""

from layerproof.core.findings import Rule, Violation
from layerproof.stages.structure.context import Findings, StructureContext

ROUTER_BIAS_CAST_DOWN = Rule(
    "router-bias-cast-down",
    severity="warning",
    summary="A router's bias was rounded to 16 bits, where the source or the family keeps it in FP32.",
    why="The experts' biases can differ by less than a step of BF16, so some tokens go to other experts.",
    hint="Copy the tensor from the source model. Casting it back to FP32 does not restore it.",
    repair="with --source",
)


def router_biases(context: StructureContext) -> Findings:
    """The source is the better witness: one that has the bias in 16 bits itself excuses the checkpoint."""
    cases = []
    for weight in context.condensed.valid:
        if not (weight.data and weight.data.dtype in ("BF16", "F16") and context.roles[weight.name].is_router_bias):
            continue
        if source := context.matching.pairs.get(weight.name):
            if (theirs := source[0].weight.data) and theirs.dtype == "F32":
                cases.append(Violation(weight.name, f"is {weight.data.dtype} where the source's is F32"))
        elif context.architecture.family.fp32_router_bias:
            cases.append(Violation(weight.name, f"is {weight.data.dtype}, and this family keeps it in F32"))
    yield from ROUTER_BIAS_CAST_DOWN.over(cases)


CHECKS = [router_biases]
