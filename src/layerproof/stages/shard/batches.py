"""Cuts a checkpoint's modules into batches that the page cache can hold until they have been measured."""

from collections.abc import Mapping

import psutil

from layerproof.core.units import GB

LARGEST_BATCH = 32 * GB  # with --delete-original, a batch is on disk twice


def batch_bytes(checkpoint_bytes: int, source_bytes: int) -> int:
    """Half of the free memory is for a batch's originals, its shards and its share of the source."""
    cached_for_each_byte = 2 + source_bytes / max(checkpoint_bytes, 1)
    return int(min(psutil.virtual_memory().available / 2 / cached_for_each_byte, LARGEST_BATCH))


def in_batches(sizes: Mapping[str, int], limit: float) -> list[dict[str, int]]:
    """In order. There is always one, and a module over the limit is a batch by itself."""
    batches: list[dict[str, int]] = [{}]
    for module, size in sizes.items():
        if batches[-1] and sum(batches[-1].values()) + size > limit:
            batches.append({})
        batches[-1][module] = size
    return batches
