"""BLAKE3 of equal pieces on a GPU. On the host, hashing takes as long as reading; here it takes next to no time.

A piece is a power of two of chunks, so its tree is full. The tree is kept as a heap: node 1 is the root, and node n has
the children 2n and 2n + 1. Those lie side by side, and so are the block that their parent compresses. A word is a
tensor with one uint32 for each lane.
"""

import torch
import triton
import triton.language as tl

CHUNK_BYTES, HASH_WORDS = 1024, 8
MOST_LANES = 128  # nodes that a program works on at once, one for each thread

IV = tl.constexpr((0x6A09E667, 0xBB67AE85, 0x3C6EF372, 0xA54FF53A, 0x510E527F, 0x9B05688C, 0x1F83D9AB, 0x5BE0CD19))
CHUNK_START, CHUNK_END, PARENT, ROOT = map(tl.constexpr, (1, 2, 4, 8))


@triton.jit
def _rotated(word: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return (word >> BITS) | (word << (32 - BITS))


@triton.jit
def _mix(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tuple:
    a += b + x
    d = _rotated(d ^ a, 16)
    c += d
    b = _rotated(b ^ c, 12)
    a += b + y
    d = _rotated(d ^ a, 8)
    c += d
    return a, _rotated(b ^ c, 7), c, d


@triton.jit
def _initial(lanes: tl.tensor) -> tl.tuple:
    zero = tl.zeros(lanes.shape, tl.uint32)
    return (
        zero + IV[0],
        zero + IV[1],
        zero + IV[2],
        zero + IV[3],
        zero + IV[4],
        zero + IV[5],
        zero + IV[6],
        zero + IV[7],
    )


@triton.jit
def _load_four(words: tl.tensor) -> tl.tuple:
    return tl.load(words), tl.load(words + 1), tl.load(words + 2), tl.load(words + 3)


@triton.jit
def _compress(chained: tl.tuple, block: tl.tensor, counter: tl.tensor, flags: tl.tensor) -> tl.tuple:
    """The chaining value after the 64 bytes that `block` points to."""
    m = _load_four(block) + _load_four(block + 4) + _load_four(block + 8) + _load_four(block + 12)
    zero = tl.zeros(block.shape, tl.uint32)
    a0, a1, a2, a3, b0, b1, b2, b3 = chained
    c0, c1, c2, c3, _, _, _, _ = _initial(block)
    d0, d1, d2, d3 = zero + counter.to(tl.uint32), zero, zero + 64, zero + flags.to(tl.uint32)
    for _round in tl.static_range(7):
        a0, b0, c0, d0 = _mix(a0, b0, c0, d0, m[0], m[1])
        a1, b1, c1, d1 = _mix(a1, b1, c1, d1, m[2], m[3])
        a2, b2, c2, d2 = _mix(a2, b2, c2, d2, m[4], m[5])
        a3, b3, c3, d3 = _mix(a3, b3, c3, d3, m[6], m[7])
        a0, b1, c2, d3 = _mix(a0, b1, c2, d3, m[8], m[9])
        a1, b2, c3, d0 = _mix(a1, b2, c3, d0, m[10], m[11])
        a2, b3, c0, d1 = _mix(a2, b3, c0, d1, m[12], m[13])
        a3, b0, c1, d2 = _mix(a3, b0, c1, d2, m[14], m[15])
        m = m[2], m[6], m[3], m[10], m[7], m[0], m[4], m[13], m[1], m[11], m[12], m[5], m[9], m[14], m[15], m[8]
    return a0 ^ c0, a1 ^ c1, a2 ^ c2, a3 ^ c3, b0 ^ d0, b1 ^ d1, b2 ^ d2, b3 ^ d3


@triton.jit
def _store(nodes: tl.tensor, value: tl.tuple) -> None:
    for word in tl.static_range(8):
        tl.store(nodes + word, value[word])


@triton.jit
def _hash_chunks(words: tl.tensor, trees: tl.tensor, CHUNKS: tl.constexpr, LANES: tl.constexpr) -> None:
    number = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    piece, chunk = number // CHUNKS, number % CHUNKS
    value = _initial(number)
    for block in range(16):
        flags = tl.where(block == 0, CHUNK_START, 0) | tl.where(block == 15, CHUNK_END, 0)
        value = _compress(value, words + (number * 16 + block) * 16, chunk, flags)
    _store(trees + (piece * 2 * CHUNKS + CHUNKS + chunk) * 8, value)


@triton.jit
def _hash_parents(trees: tl.tensor, CHUNKS: tl.constexpr, LANES: tl.constexpr) -> None:
    """A program climbs one tree. Where a level is narrow, several lanes work out the same node."""
    tree, lanes = trees + tl.program_id(0).to(tl.int64) * 2 * CHUNKS * 8, tl.arange(0, LANES)
    width = tl.full((), CHUNKS // 2, tl.int32)
    while width > 0:
        done = width * 0
        while done < width:
            node, flags = width + (done + lanes) % width, tl.where(width == 1, PARENT | ROOT, PARENT)
            _store(tree + node * 8, _compress(_initial(node), tree + 2 * node * 8, node * 0, flags))
            done += LANES
        tl.debug_barrier()  # the next level reads what other threads wrote
        width //= 2


def hashes(pieces: torch.Tensor) -> torch.Tensor:
    """Of each row of contiguous bytes, as uint8 [rows, 32]. A row is 2 KiB, or 4, or 8, and so on."""
    count, chunks = len(pieces), pieces.shape[1] // CHUNK_BYTES
    assert chunks > 1 and pieces.shape[1] == triton.next_power_of_2(chunks) * CHUNK_BYTES
    lanes = min(chunks, MOST_LANES)
    trees = torch.empty(count, 2 * chunks, HASH_WORDS, dtype=torch.uint32, device=pieces.device)
    _hash_chunks[count * chunks // lanes,](pieces.view(torch.uint32), trees, chunks, lanes)
    _hash_parents[count,](trees, chunks, lanes)
    return trees.view(torch.uint8)[:, 1]
