"""``CollStrategy`` for Fabric. Programs that import ``lightning_fabric`` use ``lightning_coll.lightning_fabric``."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# First, since its import runs our set-up, which needs modules of this package that must not be half imported then.
import lightning.fabric  # noqa: F401

if TYPE_CHECKING:
    from lightning_coll.fabric.coll_strategy import CollStrategy

__all__ = ["CollStrategy"]


def __getattr__(name: str) -> Any:
    if name != "CollStrategy":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.coll_strategy").CollStrategy
