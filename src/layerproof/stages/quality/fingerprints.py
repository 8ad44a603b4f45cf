"""Names a checkpoint by its bytes, for the keys that results are kept under."""

from layerproof.checkpoint.description import Checkpoint
from layerproof.checkpoint.selection import own_stamps
from layerproof.core import progress
from layerproof.io.files import LocalFiles
from layerproof.store.digests import digest, file_digest, identity, tensors_of


def with_all_digests(checkpoint: Checkpoint) -> Checkpoint:
    """Reads only the modules that no earlier stage has hashed."""
    unhashed = {name: tensors_of(checkpoint, name) for name in checkpoint.modules if name not in checkpoint.digests}
    if not unhashed:
        return checkpoint
    total = sum(tensor.length for tensors in unhashed.values() for tensor in tensors)
    with progress.track("quality: hash", total, "bytes") as advance:
        return checkpoint.with_digests({name: digest(tensors, advance) for name, tensors in unhashed.items()})


def fingerprint_of(checkpoint: Checkpoint) -> list[str]:
    """Its weights, configs and tokenizer, and any code of its own, which --trust-remote-code runs."""
    code = (file_digest(checkpoint.files, name) for name in sorted(checkpoint.files.sizes) if name.endswith(".py"))
    return [identity(with_all_digests(checkpoint)).fingerprint, *code]


def is_as_hashed(checkpoint: Checkpoint) -> bool:
    """The passes do not hash what they read. So nothing is kept if a file was written to since it was opened."""
    assert isinstance(checkpoint.files, LocalFiles)
    return own_stamps(checkpoint.files) == own_stamps(LocalFiles(checkpoint.folder))
