"""The ranks' processes: whether they live and work, their stacks, and how they are ended."""

import faulthandler
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from lightning_coll.engines.watchdog.timing import TIMING, BackgroundCall
from lightning_coll.process.env_values import conceal
from lightning_coll.process.pid_namespace import pid_namespace

EXIT_CODE = 1
_SHOW_STACK = getattr(signal, "SIGRTMIN", 0) and signal.SIGRTMIN + 7
_BYTES_PER_S = 100_000  # more than a logger's heartbeats
_SHARE_OF_A_CORE = 0.25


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
        if self.shows_stack and self.alive_here():
            _ask_for_stack(self.pid, wait_s=0.2)

    def kill(self) -> None:
        with suppress(OSError):
            if self.alive_here():
                os.kill(self.pid, signal.SIGKILL)


class ResourceUsage:
    """Tells a call that works, such as an upload or a command, from one that hangs. The stack stands still in both.

    It counts this process's reads and writes, and those and the CPU time of the processes that it has started.

    Its own CPU time says nothing: waiting for a GPU spins. Without Linux's ``/proc``, no work is ever seen.
    """

    def __init__(self, other_ranks: Collection[int]) -> None:
        """``other_ranks`` are process ids. They may be children of this process."""
        self._other_ranks = other_ranks
        self._counts: dict[str, float] = {}
        self._counted_at: float | None = None

    def has_worked(self) -> bool:
        """Since the last call."""
        before, self._counts = self._counts, dict(self._count(os.getpid()))
        since, self._counted_at = self._counted_at, time.monotonic()
        work_s = sum(count - before.get(name, 0.0) for name, count in self._counts.items())
        return since is not None and work_s >= self._counted_at - since

    def _count(self, pid: int) -> Iterator[tuple[str, float]]:
        """Counters that only grow, each in seconds of the least effort that counts as work."""
        own = pid == os.getpid()
        with suppress(OSError):
            if not own:
                ticks = sum(map(int, _stat(pid)[11:15]))
                yield f"cpu {pid}", ticks / os.sysconf("SC_CLK_TCK") / _SHARE_OF_A_CORE
                yield f"bytes {pid}", _bytes_moved(Path(f"/proc/{pid}")) / _BYTES_PER_S
            for thread in Path(f"/proc/{pid}/task").iterdir():
                with suppress(OSError):
                    if own and not _serves_the_watchdog(thread):
                        yield f"bytes {thread.name}", _bytes_moved(thread) / _BYTES_PER_S
                    for child in map(int, (thread / "children").read_bytes().split()):
                        if child not in self._other_ranks:
                            yield from self._count(child)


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
    text = conceal(text)
    with suppress(OSError, ValueError):
        if sys.stderr is not sys.__stderr__ and "ipykernel" in sys.modules:
            print(text, file=sys.stderr, flush=True)
        else:
            os.write(2, f"{text}\n".encode(errors="replace"))


def wait_until(condition: Callable[[], bool], limit_s: float) -> None:
    deadline = time.monotonic() + limit_s
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)


def show_workers() -> None:
    """Make this process's loader workers print their stacks."""
    for pid in _workers() if _signal_is_free() else ():
        _ask_for_stack(pid, wait_s=0.05)  # one at a time, or their lines would mix


def kill_workers() -> None:
    for pid in _workers():
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)


def exit_now() -> NoReturn:
    """End this process and its loader workers, with nothing unwound."""
    try:
        kill_workers()
        BackgroundCall(lambda: [stream.flush() for stream in (sys.stdout, sys.stderr)]).wait(TIMING.parting_s)
    finally:
        os._exit(EXIT_CODE)


def _workers() -> list[int]:
    return [child.pid for child in multiprocessing.active_children() if child.pid and child.daemon]


def _signal_is_free() -> bool:
    return bool(_SHOW_STACK) and signal.getsignal(_SHOW_STACK) == signal.SIG_DFL


def _ask_for_stack(pid: int, wait_s: float) -> None:
    with suppress(OSError):
        if _handles_signal(pid):
            os.kill(pid, _SHOW_STACK)
            time.sleep(wait_s)


def _handles_signal(pid: int) -> bool:
    """The signal would kill a rank that has left the run, or a worker that is still starting."""
    caught = Path(f"/proc/{pid}/status").read_bytes().partition(b"SigCgt:")[2].split()
    return bool(caught and int(caught[0], 16) >> (_SHOW_STACK - 1) & 1)


def _born(pid: int) -> str | None:
    state, *fields = _stat(pid)
    return None if state in "ZX" else fields[18]


def _stat(pid: int) -> list[str]:
    """The fields after the command's name."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()


def _serves_the_watchdog(thread: Path) -> bool:
    return int(thread.name) == threading.get_native_id() or (thread / "comm").read_bytes().startswith(b"pt_tcpstore")


def _bytes_moved(folder: Path) -> int:
    _, read, _, written, *_ = (folder / "io").read_bytes().split()
    return int(read) + int(written)
