"""Ctrl-C and SIGTERM raise an exception wherever the flow's thread happens to be."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from prefect.exceptions import TerminationSignal


@contextmanager
def unmasking_interrupts() -> Iterator[None]:
    """An interrupt inside a lock's own code comes out as "release unlocked lock". This raises the interrupt again."""
    already_handled = sys.exception()
    try:
        yield
    except Exception as error:
        earlier = error.__context__
        while earlier is not None and earlier is not already_handled:
            if isinstance(earlier, KeyboardInterrupt | TerminationSignal):
                raise earlier from None
            earlier = earlier.__context__
        raise
