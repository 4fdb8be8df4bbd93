"""What code written for torch's wrapper finds in its place."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lightning_coll.engines.parallel.data_parallel import DataParallel

_SETTINGS = ("broadcast_buffers", "find_unused_parameters", "gradient_as_bucket_view", "static_graph")
_NEED_TORCH = ("join", "reducer", "register_comm_hook")


class ModelView:
    """The module in all but identity, plus the wrapper's ``module``, ``no_sync`` and settings.

    Those are not put on the module itself, which may have its own ``module``, and where a loop that unwraps until there
    is none would never end. The view equals the module, so that callers who look for a wrapper go straight past it.
    """

    __slots__ = ("__dict__", "__weakref__", "_view_core", "_viewed")
    _viewed: nn.Module
    _view_core: DataParallel | None

    def __init__(self, module: nn.Module, core: DataParallel | None = None) -> None:
        object.__setattr__(self, "_viewed", module)
        object.__setattr__(self, "_view_core", core)
        object.__setattr__(self, "__dict__", vars(module))  # torch.compile reads it directly

    # As the wrapper

    @property
    def module(self) -> nn.Module:
        return self._viewed

    @torch.compiler.disable
    def no_sync(self) -> AbstractContextManager[None]:
        """Backward passes in this block need no exchange. A step always gets averaged gradients."""
        return self._view_core.no_sync() if self._view_core else nullcontext()

    @property
    def require_backward_grad_sync(self) -> bool:
        return not (self._view_core and self._view_core.sync.accumulating)

    def _set_static_graph(self) -> None:
        """A promise that the exchange does not need."""

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Takes the wrapper's keys as well as the module's."""
        bare = {key.removeprefix("module."): value for key, value in state_dict.items()}
        own = self._viewed.state_dict().keys()
        is_wrapped = len(own & bare.keys()) > len(own & state_dict.keys())
        return self._viewed.load_state_dict(bare if is_wrapped else state_dict, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        core = self._view_core
        if core is None or hasattr(self._viewed, name):
            return getattr(self._viewed, name)
        if name in _SETTINGS:
            return getattr(core.options if core.wrapper is None else core.wrapper, name)
        if name == "process_group":
            return dist.group.WORLD
        if name == "parameters_to_ignore":
            return set(getattr(self._viewed, "_ddp_params_and_buffers_to_ignore", ()))
        if name == "device_ids":
            return None if core.device.type == "cpu" else [core.device.index]
        if name in _NEED_TORCH:
            raise AttributeError(f"{name!r} belongs to torch's wrapper. Use CollStrategy(grad_sync='torch_ddp').")
        return getattr(self._viewed, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "broadcast_buffers" and (core := self._view_core) and not hasattr(self.module, name):
            if core.wrapper is None:
                core.options = replace(core.options, broadcast_buffers=value)
            else:
                core.wrapper.broadcast_buffers = value
        elif name != "require_backward_grad_sync":
            setattr(self._viewed, name, value)
        elif self._view_core and not self._view_core.options.invariant:  # there the loop alone says where a step ends
            self._view_core.sync.accumulating = not value

    # As the module

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._viewed)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._viewed(*args, **kwargs)

    def __delattr__(self, name: str) -> None:
        delattr(self._viewed, name)

    def __eq__(self, other: object) -> bool:
        return self._viewed is (other._viewed if type(other) is ModelView else other)

    def __hash__(self) -> int:
        return hash(self._viewed)

    def __repr__(self) -> str:
        return repr(self._viewed)

    def __reduce_ex__(self, protocol: object) -> tuple:
        return ModelView, (self._viewed,)  # a copy takes no part in training
