"""Content digests of tensors. Many threads read and hash them in one pass, and can copy them as they go."""

import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from blake3 import blake3

from layerproof.checkpoint.description import Checkpoint
from layerproof.checkpoint.selection import companions
from layerproof.core.identity import ModelIdentity
from layerproof.core.progress import Advance
from layerproof.io.files import Files
from layerproof.io.parallel import each
from layerproof.io.ranges import OpenFiles, joined, pieces, reading
from layerproof.io.tensors import StoredTensor
from layerproof.store.layout import Layout, lay_out

# Part of the digest's definition. Smaller pieces are bound by the GIL, and larger ones fall out of the CPU's cache.
PIECE_BYTES = 4 * 2**20
THREADS = min(16, 2 * (os.cpu_count() or 1))
SAMPLED_TENSORS, SAMPLED_BYTES = 16, 64  # enough to tell apart two models of one shape


def digest(tensors: Iterable[StoredTensor], advance: Advance = lambda _: None) -> str:
    """Of the names, dtypes, shapes and bytes, whatever files they lie in and in whatever order."""
    return transfer(lay_out(tensors), advance=advance)


def tensors_of(checkpoint: Checkpoint, module: str) -> list[StoredTensor]:
    """What `checkpoint.digests[module]` is the digest of: the tensors as stored, before a `Weight` reshapes any."""
    names = (tensor.name for weight in checkpoint.modules[module] for tensor in weight.tensors)
    return [checkpoint.tensors[name] for name in dict.fromkeys(names)]  # weights may share a scale


def with_all_digests(checkpoint: Checkpoint) -> Checkpoint:
    """Reads only the modules that have not been hashed."""
    left = {module: tensors_of(checkpoint, module) for module in checkpoint.modules if module not in checkpoint.digests}
    sizes = {module: sum(tensor.length for tensor in tensors) for module, tensors in left.items()}
    hashed = each("hash", sizes, lambda module, advance: digest(left[module], advance), at_once=1)
    return checkpoint.with_digests(dict(hashed))


def identity(checkpoint: Checkpoint) -> ModelIdentity:
    fingerprint = ""
    if checkpoint.digests and checkpoint.digests.keys() >= checkpoint.modules.keys():
        files = {name: file_digest(checkpoint.files, name) for name in companions(checkpoint.files.sizes)}
        fingerprint = blake3(json.dumps([checkpoint.digests, files], sort_keys=True).encode()).hexdigest()
    return ModelIdentity(id=checkpoint.id, revision=checkpoint.revision, fingerprint=fingerprint)


def file_digest(files: Files, name: str) -> str:
    with reading(name):
        return blake3(files.read(name, 0, files.sizes[name])).hexdigest()


def sample_hash(layout: Layout) -> str:
    """A hash of a few bytes. It says where to look for a shard, and is never a reason to trust one."""
    found, files = blake3(layout.header), OpenFiles()
    for tensor in layout.tensors[:: -(-len(layout.tensors) // SAMPLED_TENSORS)]:
        middle = tensor.length // 2
        found.update(files.read(tensor.file, tensor.offset + middle, min(SAMPLED_BYTES, tensor.length - middle)))
    return found.hexdigest(8)


def transfer(layout: Layout, into: int | None = None, threads: int = THREADS, advance: Advance = lambda _: None) -> str:
    """The layout's digest. Given a file descriptor, the very bytes that are hashed are written to it as a shard."""
    waiting = list(enumerate(pieces(joined(layout.places()), PIECE_BYTES)))
    queue, hashes, files = iter(waiting), [b""] * len(waiting), OpenFiles()

    def work() -> None:
        buffer = memoryview(bytearray(PIECE_BYTES))
        try:
            for number, ranges in queue:
                data = files.fill(buffer, ranges)
                hashes[number] = blake3(data).digest()
                if into is not None:
                    _write(into, data, len(layout.header) + number * PIECE_BYTES)
                advance(len(data))
        finally:
            waiting.clear()  # a thread that fails, or is interrupted, stops the others

    if into is not None:
        _write(into, memoryview(layout.header), 0)
    with ThreadPoolExecutor(threads, thread_name_prefix="digest") as pool:
        others = [pool.submit(work) for _ in range(min(threads, len(waiting)) - 1)]
        work()
        for other in others:
            other.result()
    return digest_from(layout, hashes)


def digest_from(layout: Layout, piece_hashes: Iterable[bytes]) -> str:
    return blake3(layout.header + b"".join(piece_hashes)).hexdigest()


def _write(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        count = os.pwrite(descriptor, data, offset)
        data, offset = data[count:], offset + count
