"""A drop-in replacement for Lightning's ``strategy="ddp"``.

Importing this package registers ``"ddp_coll"`` and our other strategy names, without itself importing Lightning.
"""

import sys
from contextlib import suppress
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
from lightning_coll.process.import_hook import when_imported
from lightning_coll.process.packages import serve_twins
from lightning_coll.verify import verify  # at once, or a later import of the package would take the name

if sys.platform == "win32":
    raise ImportError("lightning_coll needs Linux. On Windows, run it under WSL, or use strategy='ddp'.")

if TYPE_CHECKING:
    from lightning_coll.process.determinism import set_deterministic
    from lightning_coll.process.devices import set_device
    from lightning_coll.process.logs import get_logger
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
    "verify",
]

_LAZY = {
    "CollStrategy": "strategy.coll_strategy",
    "get_logger": "process.logs",
    "set_deterministic": "process.determinism",
    "set_device": "process.devices",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)


_STRATEGIES = {
    "ddp_coll": {"grad_sync": "all_reduce"},
    "ddp_coll_sharded": {"grad_sync": "reduce_scatter"},
    "ddp_coll_notebook": {"start_method": "fork"},
    "coll": {"grad_sync": "all_reduce"},
    "coll_sharded": {"grad_sync": "reduce_scatter"},
}


def _register_strategies(package: str, registry_name: str, ours: str) -> None:
    """Put our names into that registry of ``package``, for the ``CollStrategy`` of the module ``ours``."""
    registry = getattr(import_module(f"{package}.strategies"), registry_name)
    for name, options in _STRATEGIES.items():
        # A factory, because Lightning may be imported by the very module that defines the class.
        registry.register(
            name,
            lambda **given: import_module(ours).CollStrategy(**given),
            description=f"CollStrategy with {options}",
            override=True,
            **options,
        )


def _prepare_fabric(package: str, ours: str) -> None:
    with suppress(ImportError, AttributeError):  # as below
        _register_strategies(package, "STRATEGY_REGISTRY", ours)


def _prepare_trainer(package: str, ours: str) -> None:
    # A program may import a release that we do not support and never use us with it. If it does, our import fails.
    with suppress(ImportError, AttributeError):
        _register_strategies(package, "StrategyRegistry", ours)
        import_module(f"{ours}.strategy.trainer_setup").prepare(_STRATEGIES)


serve_twins()
when_imported("lightning.fabric", lambda: _prepare_fabric("lightning.fabric", f"{__name__}.fabric"))
when_imported("lightning_fabric", lambda: _prepare_fabric("lightning_fabric", f"{__name__}.lightning_fabric"))
when_imported("lightning.pytorch", lambda: _prepare_trainer("lightning.pytorch", __name__))
when_imported("pytorch_lightning", lambda: _prepare_trainer("pytorch_lightning", f"{__name__}.pytorch_lightning"))
when_imported("omegaconf", lambda: import_module(f"{__name__}.engines.hydra_jobs.environment").watch())
