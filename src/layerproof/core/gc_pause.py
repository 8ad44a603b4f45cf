"""Holds back Python's collector of cycles while millions of objects are made that all stay."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

OBJECTS_BETWEEN_COLLECTIONS = 50_000  # Python's own figure is 700


@contextmanager
def gc_paused() -> Iterator[None]:
    """Looking through a large checkpoint's tensors again and again would take as long as checking them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if not gc.get_freeze_count():  # moves them to the oldest generation, without a look at any
                gc.freeze()
                gc.unfreeze()
            gc.enable()


@contextmanager
def infrequent_gc() -> Iterator[None]:
    """A checkpoint is up to a million lasting objects. Each full collection that they set off idles the devices."""
    thresholds = gc.get_threshold()
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
