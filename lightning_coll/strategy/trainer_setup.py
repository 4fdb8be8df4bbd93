"""What is done to a Lightning package once it is imported, before any Trainer exists."""

import functools
from collections.abc import Collection, Iterable
from typing import Any

from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import CPUAccelerator

from lightning_coll.errors import ConfigError
from lightning_coll.fabric.common.cluster import launched_hardware
from lightning_coll.process.packages import package_of, source_name, twin_name
from lightning_coll.strategy.hydra_jobs.module_loading import reveal_environment_on_load
from lightning_coll.strategy.process.mpi_detection import adopt_mpi_rank, detect_mpi_only_under_a_launcher

_IS_TWIN = source_name(__name__) != __name__


def prepare(strategy_names: Collection[str]) -> None:
    _check_trainers(strategy_names)  # first, since it reports what the others may fail on
    detect_mpi_only_under_a_launcher()
    adopt_mpi_rank()
    reveal_environment_on_load()


def _check_trainers(strategy_names: Collection[str]) -> None:
    """Lightning counts devices and refuses a strategy before it calls any of its hooks, hence the wrapper."""
    construct = Trainer.__init__

    @functools.wraps(construct)
    def construct_checked(self: Trainer, *args: Any, **kwargs: Any) -> None:
        strategy, callbacks = kwargs.get("strategy"), kwargs.get("callbacks")
        for given in (strategy, *(callbacks if isinstance(callbacks, list | tuple) else [callbacks])):
            _check_package(given)
        is_ours = strategy.lower() in strategy_names if isinstance(strategy, str) else _our_class(strategy)
        if is_ours and kwargs.get("devices", "auto") == "auto" and not _has_own_cluster(strategy, kwargs):
            accelerator = kwargs.get("accelerator")
            on_cpu = accelerator == "cpu" or isinstance(accelerator, CPUAccelerator)
            kwargs |= launched_hardware(on_cpu, kwargs.get("num_nodes", 1))
        try:
            construct(self, *args, **kwargs)
        except MisconfigurationException as error:
            if not is_ours or "interactive environment" not in str(error):
                raise
            raise MisconfigurationException(
                "In a notebook or another interactive session, ranks must be forked. Use "
                "strategy='ddp_coll_notebook', or CollStrategy(start_method='fork') with your other options."
            ) from None
        if _our_class(self.strategy):
            from lightning_coll.strategy.lightning_check import check_lightning  # other programs need not load it

            check_lightning(self)

    Trainer.__init__ = construct_checked  # type: ignore[method-assign]


def _has_own_cluster(strategy: object, arguments: dict[str, Any]) -> bool:
    """Whether the user has said where the ranks are, as for tasks of srun that are to train apart."""
    plugins = arguments.get("plugins")
    given = [getattr(strategy, "cluster_environment", None), *(plugins if isinstance(plugins, Iterable) else [plugins])]
    return any(isinstance(each, LightningEnvironment) for each in given)


def _our_class(given: object) -> type | None:
    return next((kind for kind in type(given).__mro__ if package_of(kind) == "lightning_coll"), None)


def _check_package(given: object) -> None:
    if (kind := _our_class(given)) is None:
        return
    source = source_name(kind.__module__)
    if twin_name(source) == source or (source != kind.__module__) == _IS_TWIN:
        return
    wanted, other = "lightning.pytorch", "pytorch_lightning"
    module = "lightning_coll"
    if _IS_TWIN:
        wanted, other, module = other, wanted, f"{module}.{other}"
    is_callback = source.startswith("lightning_coll.callbacks.")
    name = kind.__name__ if is_callback else "CollStrategy"
    raise ConfigError(
        f"This Trainer is from {wanted}, but its {type(given).__name__} is the one for {other}. "
        f"Use `from {module}{'.callbacks' * is_callback} import {name}`."
    )
