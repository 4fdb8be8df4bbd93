"""Keeps loader workers alive through a stop signal, so that their rank can finish its step.

A terminal, torchrun and Slurm signal every process of a job. torch's workers die of that, and their rank then fails
before it can save. A shielded worker ignores the signals, and ends when its rank says so or is gone.
"""

import contextlib
import functools
import multiprocessing
import os
import signal
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Collection, Iterator
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from torch.utils.data._utils import signal_handling
from torch.utils.data.dataloader import _BaseDataLoaderIter

from lightning_coll.engines.watchdog.processes import showing_stack_on_request

_END_S = 1.0


class WorkerShield:
    """Until ``close``, the workers that any loader starts, by any start method, ignore the signals ``numbers``."""

    def __init__(self, numbers: Collection[int]) -> None:
        self._start = start = BaseProcess.start

        def start_shielded(process: BaseProcess) -> None:
            if _loader_is_starting() and not _is_shielded(process):
                _start_worker(start, process, frozenset(numbers))
            else:
                start(process)

        BaseProcess.start = start_shielded  # type: ignore[method-assign, assignment]

    def close(self) -> None:
        BaseProcess.start = self._start  # type: ignore[method-assign]


@contextlib.contextmanager
def shielded_fork_server(numbers: frozenset[int]) -> Iterator[None]:
    """Use a fork server that outlives the signals. Its children must unblock them, so it is not the program's own."""
    connect = forkserver.connect_to_new_process

    def connect_to_ours(descriptors: Any) -> Any:
        with _blocked(numbers):
            return _fork_server(os.getpid(), numbers).connect_to_new_process(descriptors)

    forkserver.connect_to_new_process = connect_to_ours  # type: ignore[assignment]
    try:
        yield
    finally:
        forkserver.connect_to_new_process = connect


@functools.cache
def _fork_server(owner: int, numbers: frozenset[int]) -> forkserver.ForkServer:
    server = forkserver.ForkServer()
    server.set_forkserver_preload(forkserver._forkserver._preload_modules)  # type: ignore[attr-defined]
    return server


@contextlib.contextmanager
def _blocked(numbers: frozenset[int]) -> Iterator[None]:
    """A new process inherits this, so it is safe from its first instruction on."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _loader_is_starting() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "__init__")
    return any(isinstance(frame.f_locals.get("self"), _BaseDataLoaderIter) for frame in frames)


def _is_shielded(worker: Any) -> bool:
    """As by an inner shield, where one Trainer runs in a hook of another."""
    return getattr(worker._target, "func", None) is _work


def _start_worker(start: Callable[[Any], None], worker: Any, numbers: frozenset[int]) -> None:
    reader, writer = multiprocessing.Pipe(duplex=False)
    worker._target = functools.partial(_work, worker._target, numbers, reader, writer)
    with reader, shielded_fork_server(numbers), _blocked(numbers):
        start(worker)
    # Both the loader and multiprocessing, at exit, go through this.
    worker._popen.terminate = functools.partial(_terminate, weakref.proxy(worker._popen), writer)


def _terminate(worker: Any, writer: Connection) -> None:
    with contextlib.suppress(OSError):
        writer.send_bytes(b"")
    worker.wait(_END_S)
    worker.kill()  # it may be stuck with the interpreter's lock


def _work(
    loop: Callable[..., None],
    numbers: frozenset[int],
    reader: Connection,
    writer: Connection,
    *args: Any,
    **kwargs: Any,
) -> None:
    """In the worker."""
    set_torch_handlers = signal_handling._set_worker_signal_handlers

    def set_handlers() -> None:
        with _blocked(numbers):
            set_torch_handlers()
            for number in numbers:
                signal.signal(number, lambda *_: None)  # SIG_IGN would pass to the programs that the dataset runs
                signal.siginterrupt(number, False)

    def end_on_request() -> None:
        reader.poll(None)
        os._exit(0)

    writer.close()
    threading.Thread(target=end_on_request, name="lightning-coll-shield", daemon=True).start()
    set_handlers()
    signal_handling._set_worker_signal_handlers = set_handlers  # the loop's first act is to call it
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
    with showing_stack_on_request():  # only a forked worker inherits it
        loop(*args, **kwargs)
