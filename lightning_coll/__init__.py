"""A drop-in replacement for Lightning's ``strategy="ddp"``.

Importing this package registers the strategies ``"coll"`` and ``"coll_sharded"``, without itself importing Lightning.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_coll.errors import (
    CheckpointError,
    CollError,
    ConfigError,
    GroupError,
    NonFiniteError,
    RankMismatchError,
)
from lightning_coll.local.import_hook import when_imported

if TYPE_CHECKING:
    from lightning_coll.local.determinism import set_deterministic
    from lightning_coll.local.devices import set_device
    from lightning_coll.local.logs import get_logger
    from lightning_coll.strategy.coll_strategy import CollStrategy

__all__ = [
    "CheckpointError",
    "CollError",
    "CollStrategy",
    "ConfigError",
    "GroupError",
    "NonFiniteError",
    "RankMismatchError",
    "get_logger",
    "set_deterministic",
    "set_device",
]

_LAZY = {
    "CollStrategy": "strategy.coll_strategy",
    "get_logger": "local.logs",
    "set_deterministic": "local.determinism",
    "set_device": "local.devices",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)


def _register_strategies() -> None:
    registry = import_module("lightning.pytorch.strategies").StrategyRegistry
    for name, grad_sync in (("coll", "all_reduce"), ("coll_sharded", "reduce_scatter")):
        # A factory, because Lightning may be imported by the very module that defines the class.
        registry.register(
            name,
            lambda **options: __getattr__("CollStrategy")(**options),
            description=f"CollStrategy with grad_sync={grad_sync!r}",
            override=True,
            grad_sync=grad_sync,
        )


def _prepare_lightning() -> None:
    _register_strategies()
    mpi = import_module(f"{__name__}.strategy.internals.mpi_detection")
    mpi.detect_mpi_only_under_a_launcher()
    mpi.adopt_mpi_rank()


when_imported("lightning.pytorch", _prepare_lightning)
