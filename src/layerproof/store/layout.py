"""The one way in which a set of tensors is laid out as a shard, whatever files they came from."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from json.encoder import encode_basestring_ascii
from pathlib import Path

from layerproof.checkpoint.header import LENGTH_BYTES
from layerproof.io.tensors import DTYPES, StoredTensor
from layerproof.models.names import natural_order

PAGE_BYTES = 4096  # the data begins on a page, so that offsets in a shard are aligned as they are in memory
RUN_BYTES = 256  # the reader pads tensors to this, so it reads a run of such lengths in one call
SHARD_FOLDER = "splitted_model"  # AirLLM's name

# No hyphen, after which AirLLM expects a number; no leading dot; short enough for any file system.
_SAFE_NAME = re.compile(r"\w[\w.]{0,199}", re.ASCII)


@dataclass(frozen=True)
class Layout:
    header: bytes  # with its length before it and its padding after
    tensors: list[StoredTensor]  # where each is now, in the order in which the shard holds them

    @property
    def size(self) -> int:
        return len(self.header) + sum(tensor.length for tensor in self.tensors)

    def places(self) -> Iterable[tuple[StoredTensor, int]]:
        """Each tensor, with its offset from the end of the header."""
        return zip(self.tensors, accumulate((tensor.length for tensor in self.tensors), initial=0), strict=False)

    def placed_in(self, shard: Path) -> "Layout":
        """The same tensors, as they lie in a file with this layout."""
        file, offset, placed = str(shard), len(self.header), []
        for tensor in self.tensors:
            placed.append(StoredTensor(tensor.name, tensor.dtype, tensor.shape, file, offset, tensor.length))
            offset += tensor.length
        return Layout(self.header, placed)


def lay_out(tensors: Iterable[StoredTensor]) -> Layout:
    ordered = sorted(dict.fromkeys(tensors), key=_place)
    entries, offset = ['"__metadata__":{"format":"pt"}'], 0
    for tensor in ordered:
        shape, end = ",".join(map(str, tensor.shape)), offset + tensor.length
        name = encode_basestring_ascii(tensor.name)  # json.dumps, without its overhead
        entries.append(f'{name}:{{"dtype":"{tensor.dtype}","shape":[{shape}],"data_offsets":[{offset},{end}]}}')
        offset = end
    text = f"{{{','.join(entries)}}}".encode()
    text += b" " * (-(LENGTH_BYTES + len(text)) % PAGE_BYTES)
    return Layout(len(text).to_bytes(LENGTH_BYTES, "little") + text, ordered)


def shard_name(module: str) -> str:
    """The shard's path within its folder. The module's name comes from the checkpoint, so it may be anything."""
    if not _SAFE_NAME.fullmatch(module):
        tag = hashlib.sha256(module.encode(errors="surrogatepass")).hexdigest()[:16]
        module = f"{re.sub(r'[^A-Za-z0-9]+', '_', module)[:100]}+{tag}"
    return f"{SHARD_FOLDER}/{module}.safetensors"


def _place(tensor: StoredTensor) -> tuple[int, list[tuple[int, str]]]:
    """Whole runs first, then the rest from the widest dtype down: with no gaps, that leaves each one aligned.

    Digests depend on this order, so a change to it changes every checkpoint's fingerprint.
    """
    width = RUN_BYTES if tensor.length % RUN_BYTES == 0 else DTYPES[tensor.dtype].bits // 8
    return -width, natural_order(tensor.name)
