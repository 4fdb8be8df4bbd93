"""How a process ends once the job has: it unwinds as from any exception, under a deadline."""

import faulthandler
import multiprocessing.util
import os
import signal
import threading
import time
from collections.abc import Callable, Collection
from types import FrameType

from lightning_coll.comm.mpi import abort_mpi_at_exit
from lightning_coll.engines.watchdog import long_work, processes, stacks
from lightning_coll.engines.watchdog.peers import PeerGroup
from lightning_coll.engines.watchdog.timing import TIMING, BackgroundCall

_UNWIND = getattr(signal, "SIGRTMIN", 0) and signal.SIGRTMIN + 8


class Interrupter:
    """Raises ``SystemExit`` in the thread that builds it, even in a system call. Only the main thread allows that."""

    def __init__(self) -> None:
        self.unwinding = False
        """The thread is handling an exception, and must not get another."""
        self._sent = False
        self._installed = bool(_UNWIND) and threading.current_thread() is threading.main_thread()
        self._installed = self._installed and signal.getsignal(_UNWIND) == signal.SIG_DFL
        if self._installed:
            signal.signal(_UNWIND, self._raise)

    def interrupt(self) -> None:
        if self._installed:
            self._sent = True
            signal.pthread_kill(threading.main_thread().ident or 0, _UNWIND)

    def close(self) -> None:
        installed, self._installed = self._installed, False
        if installed and not self._sent:  # a signal that is still on its way would kill the process
            signal.signal(_UNWIND, signal.SIG_DFL)

    def _raise(self, number: int, frame: FrameType | None) -> None:
        if not self.unwinding:
            self.unwinding = True
            raise SystemExit(processes.EXIT_CODE)


class Shutdown:
    """Launchers kill all ranks when the first exits. So each, at its exit, waits for the others to reach theirs.

    Every limit starts anew while a checkpoint is being written or announced work goes on, for up to ``patience_s``.
    """

    def __init__(self, peers: PeerGroup, interrupter: Interrupter, patience_s: float, has_store: bool) -> None:
        self._peers = peers
        self._interrupter = interrupter
        self._patience_s = patience_s
        self._has_store = has_store
        self._failed: Collection[int] = ()
        self._exiting = threading.Event()
        self._nowhere = os.open(os.devnull, os.O_WRONLY)
        self._thread = threading.Thread(target=self._run, name="watchdog-shutdown", daemon=True)
        self._exit_at_the_latest(0)
        self._count(1, 0)

    def start(self, failed: Collection[int]) -> None:
        """The ranks that ``failed`` exit first, so that a launcher shows their error and not another's exit code."""
        self._failed = failed
        self._thread.start()
        abort_mpi_at_exit()
        # Unlike atexit, this also runs in a rank that multiprocessing has started, and after the script's handlers.
        self._at_exit = multiprocessing.util.Finalize(None, self._leave, exitpriority=-100)

    def spare_process(self) -> None:
        """Wait for the others as at the exit, and then lift the deadline."""
        self._failed = ()
        self._at_exit()
        faulthandler.cancel_dump_traceback_later()
        os.close(self._nowhere)

    def _leave(self) -> None:
        self._exiting.set()
        self._thread.join()

    def _run(self) -> None:
        interrupter = self._interrupter
        self._peers.abort()
        if not self._wait(lambda: interrupter.unwinding, TIMING.parting_s / 3):
            interrupter.interrupt()
        if self._wait(lambda: interrupter.unwinding, TIMING.settle_s):  # else it is stuck in native code
            self._wait(self._exiting.is_set, TIMING.cleanup_s)
        self._wait_for_others()
        if not self._exiting.is_set():
            processes.exit_now()

    def _wait(self, condition: Callable[[], bool], limit_s: float) -> bool:
        self._exit_at_the_latest(limit_s)
        deadline = time.monotonic() + limit_s
        while not condition() and (now := time.monotonic()) < deadline:
            announced = self._interrupter.unwinding and long_work.spend(TIMING.beat_s) > 0
            if self._patience_s > 0 and (announced or stacks.writing_checkpoint()):
                self._patience_s -= TIMING.beat_s
                self._exit_at_the_latest(limit_s)
                self._count(0, 1)
                deadline = now + TIMING.beat_s + limit_s
            processes.wait_until(condition, min(TIMING.beat_s, deadline - now))
        return condition()

    def _wait_for_others(self) -> None:
        peers, change, seen, deadline = self._peers, -1, None, 0.0
        while (counts := self._count(change, 0)) and counts[0] > 0:
            if counts[1] != seen:
                self._exit_at_the_latest(TIMING.cleanup_s)
                deadline = time.monotonic() + TIMING.cleanup_s
            if time.monotonic() > deadline:
                break
            change, seen = 0, counts[1]
            time.sleep(TIMING.beat_s / 2)
        self._exit_at_the_latest(0)
        if peers.rank == 0:
            time.sleep(TIMING.beat_s)  # the store may end with this process, and the others have yet to read it
        if peers.rank not in self._failed:
            first = [peers.processes[rank] for rank in self._failed if peers.processes[rank].pid != os.getppid()]
            processes.wait_until(lambda: not any(process.alive_here() for process in first), 2 * TIMING.parting_s)

    def _count(self, unwinding: int, extensions: int) -> tuple[int, int] | None:
        if not self._has_store:
            return None
        counts = BackgroundCall(lambda: self._peers.store.count_shutdown(unwinding, extensions)).wait(TIMING.farewell_s)
        self._has_store = counts is not None
        return counts

    def _exit_at_the_latest(self, limit_s: float) -> None:
        """Some time after ``limit_s``, the process ends even if the GIL is held."""
        faulthandler.dump_traceback_later(limit_s + TIMING.cleanup_s, exit=True, file=self._nowhere)
