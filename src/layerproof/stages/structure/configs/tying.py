"""Do the config and the tensors agree on whether the head is the embedding? An absent head is found in layers.py."""

from layerproof.checkpoint.config import TIE
from layerproof.checkpoint.description import CONFIG
from layerproof.core.findings import NotChecked, Rule, Severity
from layerproof.engines import ENGINES
from layerproof.formats.weight import Format
from layerproof.io.files import Files, LocalFiles
from layerproof.io.tensors import StoredTensor
from layerproof.stages.structure.context import Findings, StructureContext

# Runs of bytes from the first row to the last. Training or a rotation changes every row, and new tokens the last ones.
SAMPLES, REMOTE_SAMPLES, SAMPLE_BYTES = 256, 3, 2**16

TYING_MISMATCH = Rule(
    "tying-mismatch",
    summary="config.json ties the head to the embedding though the two differ, or (a warning) ties it at one level "
    "and not at the other.",
    why="transformers and vLLM use a stored head that differs, and SGLang drops it for the embedding; so it is a "
    "warning if vLLM is the only target. A loader that goes by the untied level leaves an absent head empty.",
    hint="Set tie_word_embeddings, at the top and in text_config, to false if lm_head is stored and to true if not.",
    repair="with --source",
)


def levels_agree(context: StructureContext) -> Findings:
    tying, written = context.config.tying, context.config.written_tying
    has_head = context.outer("lm_head") is not None
    if tying.top == tying.text or written.text is None or (context.config.needs_head and not has_head):
        return
    # Where the top says nothing its class's default holds, which matters only if that leaves the model with no head.
    if written.top is not None or not (tying.top or has_head):
        top = str(tying.top).lower() + " by default" * (written.top is None)
        message = f"In {CONFIG}, {TIE} is {top} at the top and {str(tying.text).lower()} for the language model."
        yield TYING_MISMATCH.at(message, [CONFIG], severity="warning")


def tied_head(context: StructureContext) -> Findings:
    head, embedding = context.outer("lm_head"), context.outer("embed_tokens")
    if not (head and head.data and embedding and embedding.data and all(context.config.tying)):
        return
    if head.shape != embedding.shape or (context.source_config and context.source_config.tying.top is False):
        return  # the shapes, or the comparison with the source, have said so
    if head.data.dtype != embedding.data.dtype or {head.format, embedding.format} != {Format.PLAIN}:
        yield NotChecked(what=f"whether the tied {head.name} equals the embedding", why="they are stored differently")
    elif _samples_differ(context.checkpoint.files, head.data, embedding.data):
        is_used = context.targets and all(ENGINES[target.engine].unties_stored_head for target in context.targets)
        severity: Severity = "warning" if is_used else "error"
        message = f"{head.name} differs from {embedding.name}, though {TIE} in {CONFIG} ties them."
        yield TYING_MISMATCH.at(message, [head.name], severity=severity)


def _samples_differ(files: Files, one: StoredTensor, other: StoredTensor) -> bool:
    length = min(SAMPLE_BYTES, one.length)
    count = SAMPLES if isinstance(files, LocalFiles) else REMOTE_SAMPLES
    count = min(count, 2 + one.length // SAMPLE_BYTES)
    starts = {(one.length - length) * place // (count - 1) for place in range(count)}
    return any(
        files.read(one.file, one.offset + start, length) != files.read(other.file, other.offset + start, length)
        for start in starts
    )


CHECKS = [levels_agree, tied_head]
