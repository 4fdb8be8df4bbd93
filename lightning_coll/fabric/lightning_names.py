"""The private names of Fabric that we use or override, under names of our own."""

import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from lightning.fabric.plugins import ClusterEnvironment
from lightning.fabric.strategies import DDPStrategy
from lightning.fabric.strategies.launchers.subprocess_script import _ChildProcessObserver
from lightning.fabric.strategies.strategy import _BackwardSyncControl, _validate_keys_for_strict_loading
from lightning.fabric.utilities.types import _Stateful
from torch import nn
from typing_extensions import override

Stateful = _Stateful
check_keys = _validate_keys_for_strict_loading


class DDPBase(DDPStrategy):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._backward_sync_control = _AnyWrapperControl()

    def on_launcher_configured(self) -> None:
        """Called in ``Fabric.__init__``, once it has picked its launcher."""

    def set_world_ranks(self) -> None:
        self._set_world_ranks()

    def replace_environment(self, environment: ClusterEnvironment) -> None:
        """Change the cluster environment after Fabric has built its launcher around the old one."""
        self.cluster_environment = environment
        self._set_world_ranks()
        super()._configure_launcher()

    def state_dicts(self, state: dict[str, Any], filters: Mapping[str, Any]) -> dict[str, Any]:
        return self._convert_stateful_objects_in_state(state, dict(filters))

    @override
    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        self.on_launcher_configured()


class _AnyWrapperControl(_BackwardSyncControl):
    @override
    def no_backward_sync(self, module: nn.Module, enabled: bool) -> AbstractContextManager[None]:
        return module.no_sync() if enabled else nullcontext()  # type: ignore[operator]


def before_launcher_kills(action: Callable[[], None] | None) -> None:
    """When a child fails, the subprocess launcher kills every rank. Run ``action`` first, on the observer's thread."""

    def terminate(observer: _ChildProcessObserver) -> None:
        if action is not None:
            action()
        _ChildProcessObserver._terminate_all(observer)

    for thread in threading.enumerate():
        if isinstance(thread, _ChildProcessObserver):
            vars(thread)["_terminate_all"] = partial(terminate, thread)
