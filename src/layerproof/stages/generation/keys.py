"""What the stage's answers depend on, and which of them may be kept for a later run.

Nothing is kept with --trust-remote-code: a checkpoint's own code can depend on anything.
"""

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
    if settings.trust_remote_code:
        return None
    tensors = ascii([(tensor.name, tensor.dtype, tensor.shape) for tensor in checkpoint.tensors.values()])
    files = ascii([(name, file_digest(checkpoint.files, name)) for name in companions(checkpoint.files.sizes)])
    return cache_key("refusal", tensors, files, Stage.GENERATION in settings.stages, *_common(checkpoint, settings))


def generation_key(checkpoint: Checkpoint, shards: Checkpoint, settings: Settings) -> str | None:
    """None also if the weights have not been hashed."""
    contents = [identity(each).fingerprint for each in (checkpoint, shards)]
    if settings.trust_remote_code or not all(contents) or shards.damage:
        return None
    found = devices(settings.device)
    machine = sorted({device.kind for device in found}), found[0].is_cuda and why_no_ring() is None, _host_bytes()
    run = settings.max_vram_gb, reads_shards_twice(checkpoint, shards)
    return cache_key("generation", contents, machine, run, *_common(checkpoint, settings))


def is_lasting(checkpoint: Checkpoint, outcome: Outcome) -> bool:
    """Only a pass is, and not one that lacks its full load just because the memory was in use."""
    if outcome.unfinished or any(finding.severity == "error" for finding in outcome.findings):
        return False
    if any(finding.other_tensors for finding in outcome.findings):  # which JSON leaves out
        return False
    decoded = DECODED_BYTES * sum(math.prod(weight.shape) for weight in checkpoint.weights.values())
    return "reference" in outcome.metrics.as_tree() or decoded > _host_bytes()


def reads_shards_twice(checkpoint: Checkpoint, shards: Checkpoint) -> bool:
    """Whether the full load reads shards too, as it must once originals have been deleted."""
    files = {tensor.file for tensor in shards.tensors.values()}
    return any(tensor.file in files for tensor in checkpoint.tensors.values())


def _common(checkpoint: Checkpoint, settings: Settings) -> list[object]:
    options = ascii(settings.generation.model_dump(exclude={"timeout_seconds"}))
    return [options, checkpoint.foreign_dialect, surroundings()]


def _host_bytes() -> int:
    return int(psutil.virtual_memory().total)
