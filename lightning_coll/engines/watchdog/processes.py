"""The ranks' processes, and how this one ends."""

import faulthandler
import multiprocessing
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from lightning_coll.engines.watchdog.timing import TIMING, Attempt
from lightning_coll.local.pid_namespace import pid_namespace

EXIT_CODE = 1
_SHOW_STACK = getattr(signal, "SIGRTMIN", 0) and signal.SIGRTMIN + 7


class Process(NamedTuple):
    """Identifies a process well enough to signal it from another on the same host."""

    host: str
    pid: int
    namespace: str | None
    born: str | None
    shows_stack: bool

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    @classmethod
    def this(cls) -> "Process":
        born = _born(os.getpid()) if pid_namespace() else None
        return cls(socket.gethostname(), os.getpid(), pid_namespace(), born, _signal_is_free())

    def is_visible(self) -> bool:
        """Whether it runs on this host, and under the same numbering of processes as the caller."""
        return bool(self.born) and self.namespace == pid_namespace() is not None

    def alive_here(self) -> bool:
        """False also where that cannot be told."""
        return self.is_visible() and not self.has_ended()

    def has_ended(self) -> bool:
        """For a visible process. A reused pid has another time of birth."""
        try:
            return self.born != _born(self.pid)
        except OSError as error:  # running out of descriptors says nothing about it
            return isinstance(error, FileNotFoundError | ProcessLookupError)

    def show_stack(self) -> None:
        """Make it print its stack, which works even while it holds the GIL."""
        with suppress(OSError):
            if self.shows_stack and self.alive_here() and _handles_signal(self.pid):
                os.kill(self.pid, _SHOW_STACK)
                time.sleep(0.2)

    def kill(self) -> None:
        with suppress(OSError):
            if self.alive_here():
                os.kill(self.pid, signal.SIGKILL)


@contextmanager
def showing_stack_on_request() -> Iterator[None]:
    """Let ``Process.show_stack`` get a stack without the GIL. Forked loader workers inherit this."""
    if not _signal_is_free():
        yield
        return
    faulthandler.register(_SHOW_STACK, file=2, all_threads=False)
    try:
        yield
    finally:
        faulthandler.unregister(_SHOW_STACK)


def say(text: str) -> None:
    """Straight to the console: logging may be filtered by rank, or locked by the thread that hangs."""
    with suppress(OSError, ValueError):
        if sys.stderr is not sys.__stderr__ and "ipykernel" in sys.modules:
            print(text, file=sys.stderr, flush=True)
        else:
            os.write(2, f"{text}\n".encode(errors="replace"))


def wait_until(condition: Callable[[], bool], limit_s: float) -> None:
    deadline = time.monotonic() + limit_s
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)


def exit_at_the_latest(seconds: float) -> None:
    """From now on nothing can keep this process alive for longer, not even a held GIL."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=os.open(os.devnull, os.O_WRONLY))


def exit_now(show_workers: bool) -> NoReturn:
    """End this process and its loader workers. The training thread may be anywhere, so nothing is unwound."""
    try:
        workers = [child.pid for child in multiprocessing.active_children() if child.pid and child.daemon]
        if show_workers and _signal_is_free():
            for pid in workers:
                os.kill(pid, _SHOW_STACK)
                time.sleep(0.05)  # one at a time, or their lines would mix
        for pid in workers:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        Attempt(lambda: [stream.flush() for stream in (sys.stdout, sys.stderr)]).finished(TIMING.parting_s)
    finally:
        os._exit(EXIT_CODE)


def _signal_is_free() -> bool:
    return bool(_SHOW_STACK) and signal.getsignal(_SHOW_STACK) == signal.SIG_DFL


def _handles_signal(pid: int) -> bool:
    """Once a rank has left the run, the signal would kill it."""
    caught = Path(f"/proc/{pid}/status").read_bytes().partition(b"SigCgt:")[2].split()
    return bool(caught and int(caught[0], 16) >> (_SHOW_STACK - 1) & 1)


def _born(pid: int) -> str | None:
    state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    return None if state in "ZX" else fields[18]
