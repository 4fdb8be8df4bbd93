"""Keeps Python's garbage collector out of a save or a load."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Each tensor makes a dozen objects that live to the block's end, which would set off searches of the whole heap.

    Not for the background writer: a loader worker that is forked meanwhile would never collect.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
