"""Does compressed-tensors' config say that the weights are compressed, if they are?"""

from layerproof.core.findings import Rule
from layerproof.formats.weight import Format
from layerproof.stages.structure.context import Findings, StructureContext

WRONG_QUANTISATION_STATUS = Rule(
    "wrong-quantisation-status",
    severity="warning",
    summary="The weights are compressed, but compressed-tensors' quantization_status says that they are not.",
    why="Engines do not read it. transformers builds uncompressed layers, and leaves them random or unscaled.",
    hint='Set quantization_status to "compressed".',
    repair="",
)


def quantisation_status(context: StructureContext) -> Findings:
    for declaration in context.schemes.declarations[:1]:
        is_compressed = (weight.format is not Format.PLAIN for weight in context.weights)
        if declaration.status is not None and declaration.status.lower() != "compressed" and any(is_compressed):
            status = f"{declaration.status!a:.60}" if declaration.status else "absent"
            message = f"The weights are compressed, but quantization_status in {declaration.file} is {status}."
            yield WRONG_QUANTISATION_STATUS.at(message, [declaration.file])


CHECKS = [quantisation_status]
