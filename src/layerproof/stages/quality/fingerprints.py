"""Names a checkpoint by its bytes, for the keys that results are kept under."""

from layerproof.checkpoint.description import Checkpoint
from layerproof.checkpoint.selection import own_stamps
from layerproof.io.files import LocalFiles
from layerproof.store.digests import file_digest, identity, with_all_digests


def fingerprint_of(checkpoint: Checkpoint) -> list[str]:
    """Its weights, configs and tokenizer, and any code of its own, which --trust-remote-code runs."""
    code = (file_digest(checkpoint.files, name) for name in sorted(checkpoint.files.sizes) if name.endswith(".py"))
    return [identity(with_all_digests(checkpoint)).fingerprint, *code]


def is_as_hashed(checkpoint: Checkpoint) -> bool:
    """The passes do not hash what they read. So nothing is kept if a file was written to since it was opened."""
    assert isinstance(checkpoint.files, LocalFiles)
    return own_stamps(checkpoint.files) == own_stamps(LocalFiles(checkpoint.folder))
