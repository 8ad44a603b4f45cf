"""What the stage's answers depend on, and which of them may be kept for a later run."""

import math

import psutil

from layerproof.backends.refs import surroundings
from layerproof.checkpoint.description import Checkpoint
from layerproof.checkpoint.selection import companions
from layerproof.core.stages import Stage
from layerproof.device.inventory import devices
from layerproof.io.ring import why_no_ring
from layerproof.report.record import Outcome
from layerproof.settings import Settings
from layerproof.store.cache import cache_key
from layerproof.store.digests import file_digest, identity

DECODED_BYTES = 2  # of an element, at the least


def refusal_key(checkpoint: Checkpoint, settings: Settings) -> str | None:
    """None with --trust-remote-code, as for any kept outcome."""
    if settings.trust_remote_code:
        return None
    tensors = ascii([(tensor.name, tensor.dtype, tensor.shape) for tensor in checkpoint.tensors.values()])
    files = ascii([(name, file_digest(checkpoint.files, name)) for name in companions(checkpoint.files.sizes)])
    generates = Stage.GENERATION in settings.stages
    return cache_key("refusal", tensors, files, generates, _options(checkpoint, settings), surroundings())


def generation_inputs(checkpoint: Checkpoint, shards: Checkpoint, settings: Settings) -> list[object] | None:
    """None if the weights have not been hashed."""
    contents = [identity(each).fingerprint for each in (checkpoint, shards)]
    if not all(contents) or shards.damage:
        return None
    machine = devices(settings.device)[0].is_cuda and why_no_ring() is None, _host_bytes()
    return [Stage.GENERATION, contents, machine, reads_shards_twice(checkpoint, shards), _options(checkpoint, settings)]


def is_lasting(checkpoint: Checkpoint, outcome: Outcome) -> bool:
    """Only a pass is, and not one that lacks its full load just because the memory was in use."""
    if outcome.unfinished or any(finding.severity == "error" for finding in outcome.findings):
        return False
    decoded = DECODED_BYTES * sum(math.prod(weight.shape) for weight in checkpoint.weights.values())
    return "reference" in outcome.metrics.as_tree() or decoded > _host_bytes()


def reads_shards_twice(checkpoint: Checkpoint, shards: Checkpoint) -> bool:
    """Whether the full load reads shards too, as it must once originals have been deleted."""
    files = {tensor.file for tensor in shards.tensors.values()}
    return any(tensor.file in files for tensor in checkpoint.tensors.values())


def _options(checkpoint: Checkpoint, settings: Settings) -> list[object]:
    return [ascii(settings.generation.model_dump(exclude={"timeout_seconds"})), checkpoint.foreign_dialect]


def _host_bytes() -> int:
    return int(psutil.virtual_memory().total)
