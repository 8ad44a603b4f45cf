"""What tensors hold, as a digest. One pass of many threads reads and hashes them, and can copy them as it goes."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from layerproof.checkpoint.files import Files
from layerproof.checkpoint.layout import Layout, lay_out
from layerproof.checkpoint.model import Checkpoint
from layerproof.checkpoint.selection import companions
from layerproof.checkpoint.tensors import StoredTensor
from layerproof.errors import TransientError
from layerproof.report.record import ModelIdentity

Advance = Callable[[int], None]

# Part of the digest's definition. Smaller pieces are bound by the GIL, and larger ones fall out of the CPU's cache.
PIECE_BYTES = 4 * 2**20
THREADS = min(16, 2 * (os.cpu_count() or 1))
SKETCHED_TENSORS, SKETCHED_BYTES = 16, 64  # enough to tell apart two models of one shape


class _Span(NamedTuple):
    file: str
    offset: int
    length: int


def digest(tensors: Iterable[StoredTensor]) -> str:
    """Of the names, dtypes, shapes and bytes, whatever files they lie in and in whatever order."""
    return transfer(lay_out(tensors))


def tensors_of(checkpoint: Checkpoint, module: str) -> list[StoredTensor]:
    """What `checkpoint.digests[module]` is the digest of: the tensors as stored, before a `Weight` reshapes any."""
    return [checkpoint.tensors[tensor.name] for weight in checkpoint.modules[module] for tensor in weight.tensors]


def identity(checkpoint: Checkpoint) -> ModelIdentity:
    fingerprint = ""
    if checkpoint.digests and checkpoint.digests.keys() >= checkpoint.modules.keys():
        files = {name: file_digest(checkpoint.files, name) for name in companions(checkpoint.files.sizes)}
        fingerprint = blake3(json.dumps([checkpoint.digests, files], sort_keys=True).encode()).hexdigest()
    return ModelIdentity(id=checkpoint.id, revision=checkpoint.revision, fingerprint=fingerprint)


def file_digest(files: Files, name: str) -> str:
    with _reading(name):
        return blake3(files.read(name, 0, files.sizes[name])).hexdigest()


def sketch(layout: Layout) -> str:
    """Equal for equal content, but not only for that. It may say where to look for a shard, never to trust one."""
    found = blake3(layout.header)
    for tensor in layout.tensors[:: -(-len(layout.tensors) // SKETCHED_TENSORS)]:
        with _reading(tensor.file), Path(tensor.file).open("rb", buffering=0) as file:
            middle = tensor.length // 2
            found.update(os.pread(file.fileno(), min(SKETCHED_BYTES, tensor.length - middle), tensor.offset + middle))
    return found.hexdigest(8)


def transfer(layout: Layout, into: int | None = None, threads: int = THREADS, advance: Advance = lambda _: None) -> str:
    """The layout's digest. Given a file descriptor, the very bytes that are hashed are written to it as a shard."""
    pieces = list(enumerate(_pieces(layout.tensors)))
    queue, hashes = iter(pieces), [b""] * len(pieces)
    sources: dict[str, int] = {}

    def work() -> None:
        buffer = memoryview(bytearray(PIECE_BYTES))
        try:
            for number, spans in queue:
                data = _gather(spans, sources, buffer)
                hashes[number] = blake3(data).digest()
                if into is not None:
                    _write(into, data, len(layout.header) + number * PIECE_BYTES)
                advance(len(data))
        finally:
            pieces.clear()  # a thread that fails, or is interrupted, stops the others

    if into is not None:
        _write(into, memoryview(layout.header), 0)
    with ExitStack() as stack:
        for file in {tensor.file for tensor in layout.tensors}:
            with _reading(file):
                sources[file] = os.open(file, os.O_RDONLY)
            stack.callback(os.close, sources[file])
        pool = stack.enter_context(ThreadPoolExecutor(threads, thread_name_prefix="content"))
        others = [pool.submit(work) for _ in range(min(threads, len(pieces)) - 1)]
        work()
        for other in others:
            other.result()
    return blake3(layout.header + b"".join(hashes)).hexdigest()


def _pieces(tensors: list[StoredTensor]) -> Iterator[list[_Span]]:
    """The reads that fill each PIECE_BYTES of the tensors laid end to end."""
    piece: list[_Span] = []
    room = PIECE_BYTES
    for tensor in tensors:
        offset, left = tensor.offset, tensor.length
        while left:
            length = min(left, room)
            if piece and piece[-1].file == tensor.file and piece[-1].offset + piece[-1].length == offset:
                piece[-1] = _Span(tensor.file, piece[-1].offset, piece[-1].length + length)
            else:
                piece.append(_Span(tensor.file, offset, length))
            offset, left, room = offset + length, left - length, room - length
            if room == 0:
                yield piece
                piece, room = [], PIECE_BYTES
    if piece:
        yield piece


def _gather(spans: list[_Span], sources: dict[str, int], buffer: memoryview) -> memoryview:
    filled = 0
    for file, offset, length in spans:
        with _reading(file):
            while length:
                count = os.preadv(sources[file], [buffer[filled : filled + length]], offset)
                if count == 0:
                    raise TransientError(f"{file} was cut short after its header was read. Is it still being written?")
                filled, offset, length = filled + count, offset + count, length - count
    return buffer[:filled]


def _write(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        count = os.pwrite(descriptor, data, offset)
        data, offset = data[count:], offset + count


@contextmanager
def _reading(file: str) -> Iterator[None]:
    """Keeps a failure to read the model apart from a failure to write under LAYERPROOF_HOME."""
    try:
        yield
    except OSError as error:
        raise TransientError(f"Cannot read {file}: {error.strerror}.") from error
