"""Is the model in a format that layerproof reads?"""

from layerproof.core.findings import Rule
from layerproof.formats.weight import Format
from layerproof.stages.structure.context import Findings, StructureContext

UNSUPPORTED_FORMAT = Rule(
    "unsupported-format",
    severity="warning",
    summary="Weights are quantised in a dialect or a format that layerproof does not read.",
    why="They may be valid, but they were not checked, so the run is incomplete.",
    hint="Check them with another tool, or export NVFP4, FP8 or MXFP4 in a dialect that docs/structure.md lists.",
)


def unsupported(context: StructureContext) -> Findings:
    unread = [weight for weight in context.weights if weight.format is Format.UNSUPPORTED]
    names = [weight.name for weight in unread]
    if dialect := context.checkpoint.foreign_dialect:
        yield UNSUPPORTED_FORMAT.at(f"The checkpoint's dialect is {dialect}, which layerproof does not read.", names)
    elif unread:
        stored = " with ".join(f"{tensor.dtype} {tensor.name.rpartition('.')[2]}" for tensor in unread[0].tensors)
        yield UNSUPPORTED_FORMAT.at(f"{names[0]} is stored as {stored}, which layerproof does not read.", names)


CHECKS = [unsupported]
