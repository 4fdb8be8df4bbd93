"""``CollStrategy`` and ``callbacks`` for programs that import ``pytorch_lightning``.

The modules below this package have no files of their own: see ``process/packages.py``.
"""

from importlib import import_module
from typing import Any

__all__ = ["CollStrategy"]

CollStrategy: Any  # a type checker would take the class in the source for one of `lightning`


def __getattr__(name: str) -> Any:
    if name != "CollStrategy":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.strategy.coll_strategy").CollStrategy
