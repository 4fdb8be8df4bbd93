"""Stops code that must not communicate before it does. Afterwards, ranks may hang or hold each other's values."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch.distributed as dist

_COLLECTIVE = re.compile(r"_?(all_?(reduce|gather|to)|reduce|gather|scatter|broadcast|send|recv)")


@cache
def _collectives(kind: type) -> dict[str, Any]:
    return {name: method for name, method in vars(kind).items() if _COLLECTIVE.match(name)}


@contextmanager
def refusing_collectives(error: Callable[[], Exception]) -> Iterator[None]:
    """In this block, this thread gets ``error()`` for sending or receiving tensors through any process group.

    The groups' methods are replaced, since a torch function or dispatch mode would disturb compiled code.
    """
    thread = threading.get_ident()

    def guarded(method: Any) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread:
                raise error()
            return method(*args, **kwargs)

        return call

    kinds = {dist.ProcessGroup, *map(type, dist.distributed_c10d._world.pg_map)}
    methods = [(kind, name, method) for kind in kinds for name, method in _collectives(kind).items()]
    try:
        for kind, name, method in methods:
            setattr(kind, name, guarded(method))
        yield
    finally:
        for kind, name, method in methods:
            setattr(kind, name, method)
