"""The inside of a running ``@hydra.main`` job, and of the launcher that starts its ranks."""

import inspect
import os
import sys
import threading
from collections.abc import Callable
from functools import partial
from subprocess import Popen
from typing import Any, NamedTuple

from hydra.core.utils import run_job
from hydra.experimental.callback import Callback
from lightning.fabric.strategies.launchers.subprocess_script import _ChildProcessObserver
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher
from omegaconf import DictConfig


class RunningJob(NamedTuple):
    """What Hydra keeps in local variables while it runs the app's function."""

    config: DictConfig
    """The whole config, with its ``hydra`` node."""
    task_config: DictConfig
    """The copy that the app was given."""
    callbacks: list[Callback]


def running_job() -> RunningJob | None:
    """The job that called, at whatever depth, the code that asks."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not run_job.__code__:
        frame = frame.f_back
    if frame is None or "task_cfg" not in frame.f_locals:
        return None
    return RunningJob(frame.f_locals["config"], frame.f_locals["task_cfg"], frame.f_locals["callbacks"].callbacks)


def steer_children(
    strategy: Strategy,
    handover: Callable[[], tuple[list[str], dict[str, str]]],
    started: Callable[[list[Popen[Any]]], None],
) -> None:
    """Start the local ranks with ``handover``'s arguments and variables, in place of this process's command line.

    ``started`` is given the launcher's own list of them. Emptying it ends Lightning's watch over them.
    """
    launcher = strategy.launcher
    if isinstance(launcher, _SubprocessScriptLauncher):
        vars(launcher)["_call_children_scripts"] = partial(_start_children, launcher, handover, started)


def spare_this_process(is_spared: Callable[[], bool]) -> None:
    """Lightning answers a failed child by killing this process too. Have it ask ``is_spared``, which may block."""

    def terminate_all(observer: _ChildProcessObserver) -> None:
        if not is_spared():
            type(observer)._terminate_all(observer)

    for thread in threading.enumerate():
        if isinstance(thread, _ChildProcessObserver):
            vars(thread).setdefault("_terminate_all", partial(terminate_all, thread))


def _start_children(
    launcher: _SubprocessScriptLauncher, handover: Callable[[], Any], started: Callable[..., None]
) -> None:
    arguments, variables = handover()
    command_line, sys.argv = sys.argv, [sys.argv[0], *arguments]
    os.environ.update(variables)
    try:
        type(launcher)._call_children_scripts(launcher)
    finally:
        sys.argv = command_line
        for name in variables:
            del os.environ[name]
        started(launcher.procs)
