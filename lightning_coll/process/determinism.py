"""Deterministic mode: torch, cuDNN, cuBLAS and the communication backend, switched together."""

import logging
import os
import sys
import weakref
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from lightning_coll.errors import ConfigError
from lightning_coll.process.logs import get_logger
from lightning_coll.process.rank import get_local_rank

log = get_logger(__name__)

Mode = bool | str


class _Variable(NamedTuple):
    name: str
    values: tuple[str, ...]
    """The first is the one that gets set. A user who has chosen another of them keeps it."""
    backend: str | None = None
    """The backend that reads it, once, when a group is built."""

    def is_right(self) -> bool:
        return os.environ.get(self.name, "").strip().lower() in map(str.lower, self.values)


_CUBLAS = _Variable("CUBLAS_WORKSPACE_CONFIG", (":4096:8", ":16:8"))
# Not Tree: NCCL has no tree broadcast, all-gather or reduce-scatter. NVLS reduces in the switch, in no fixed order.
_NCCL = _Variable("NCCL_ALGO", ("Ring", "^NVLS"), "nccl")
_HCCL_ON = _Variable("HCCL_DETERMINISTIC", ("true", "strict"), "hccl")
_HCCL_OFF = _Variable("HCCL_DETERMINISTIC", ("false", ""), "hccl")

_requested: Mode | None = None
_displaced = ExitStack()  # puts back the variables that set_deterministic has changed
# The world group outlives a run and its variables, and keeps the settings that it was built with.
_group_modes: "weakref.WeakKeyDictionary[Any, Mode]" = weakref.WeakKeyDictionary()


def set_deterministic(mode: Mode = True, *, backend: str | None = None) -> None:
    """Make this process's kernels and collectives give the same bits on every run. Call it before ranks connect.

    Args:
        mode: ``True`` raises on an operation with no deterministic form, and ``"warn"`` warns of it. ``False`` turns
            the mode off and puts back the variables that an earlier call changed.
        backend: The process group's backend. By default ``"hccl"`` if ``torch_npu`` is loaded, else ``"nccl"``.

    Raises:
        ConfigError: The mode would change after the process group was built.
    """
    global _requested
    if not isinstance(mode, bool) and mode != "warn":
        hint = " 'invariant' is an option of CollStrategy." if mode == "invariant" else ""
        raise ConfigError(f"set_deterministic({mode!r}): expected True, False or 'warn'.{hint}")
    if dist.is_initialized():
        if mode == current_mode():
            return
        if not mode or mode != _group_modes.get(dist.group.WORLD):
            raise ConfigError(
                f"Rank {dist.get_rank()}: set_deterministic({mode!r}) comes too late. The process group already "
                f"exists and the mode is {current_mode()!r}. Call it at the top of the script, before the ranks "
                f"connect, or pass CollStrategy(deterministic={mode!r})."
            )
    if _requested and not mode:
        _displaced.close()
    _apply(mode, backend or ("hccl" if "torch_npu" in sys.modules else "nccl"), _displaced)
    _requested = mode


def requested_mode() -> Mode | None:
    """What ``set_deterministic`` was last given, if it was called."""
    return _requested


def current_mode() -> Mode:
    """The mode that torch is in, whoever set it."""
    if not torch.are_deterministic_algorithms_enabled():
        return False
    return "warn" if torch.is_deterministic_algorithms_warn_only_enabled() else True


def note_new_group() -> None:
    """Remember the settings under which the world group has just been built."""
    if not missing_backend_variables():
        _group_modes[dist.group.WORLD] = current_mode()


def missing_backend_variables() -> list[str]:
    """``NAME=value`` for each variable that determinism needs, and that the world group was built without."""
    if dist.group.WORLD in _group_modes:
        return []
    backend = str(dist.get_backend())
    wanted = [variable for variable in _variables(True, backend) if variable.backend and variable.backend in backend]
    return [f"{variable.name}={variable.values[0]}" for variable in wanted if not variable.is_right()]


def hold(mode: Mode, backend: str, undo: ExitStack) -> None:
    """Hold ``mode`` until ``undo`` is closed, which puts every flag and variable back."""
    undo.callback(_set_flags, current_mode(), torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark)
    _apply(mode, backend, undo)


def _variables(mode: Mode, backend: str) -> list[_Variable]:
    if "hccl" in backend:
        return [_HCCL_ON if mode else _HCCL_OFF]
    return [_CUBLAS, _NCCL] if mode else []


def _apply(mode: Mode, backend: str, undo: ExitStack) -> None:
    _set_flags(mode, bool(mode), torch.backends.cudnn.benchmark and not mode)
    for variable in _variables(mode, backend):
        if not variable.is_right():
            name, value = variable.name, variable.values[0]
            found = os.environ.get(name)
            if found is None:
                undo.callback(os.environ.pop, name, None)
            else:
                undo.callback(os.environ.update, {name: found})
            if found:
                level = logging.INFO if get_local_rank() else logging.WARNING  # the ranks of a host share a shell
                log.log(level, "%s=%s conflicts with deterministic=%r; using %s=%s.", name, found, mode, name, value)
            os.environ[name] = value


def _set_flags(mode: Mode, cudnn_deterministic: bool, cudnn_benchmark: bool) -> None:
    torch.use_deterministic_algorithms(bool(mode), warn_only=mode == "warn")
    torch.backends.cudnn.deterministic = cudnn_deterministic
    torch.backends.cudnn.benchmark = cudnn_benchmark
