"""Keeps Python's garbage collector from searching objects that are made to last."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """For code that makes some objects per tensor. Every 85,000 or so would start a search of the whole heap."""
    if was_enabled := gc.isenabled():  # else another thread's pause might end in between, and this one last for good
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
