"""Turns signals into flags. The handlers do nothing else: a thread logs, and ends the process if it must."""

import atexit
import contextlib
import os
import re
import select
import signal
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path
from types import FrameType
from typing import Any

from lightning_coll.engines.preemption import submitit
from lightning_coll.engines.preemption.loader_workers import WorkerShield

ECHO_S = 0.1
"""Wrappers such as ``timeout`` deliver one interrupt twice. Two this close together count as one."""
EXIT_S = 10.0
"""A process that is still running this long after a stop has caught the exit, and heeds SIGTERM again."""
_POLL_S = 0.1
_WAKE = 0


def stop_signals(requeue_signal: int | None) -> frozenset[int]:
    """The signals that ask for a stop. Schedulers warn with the two user signals, and mpirun passes those on."""
    # Python does not know of handlers such as that of faulthandler.register.
    unclaimed = (n for n in (signal.SIGUSR1, signal.SIGUSR2) if callable(signal.getsignal(n)) or not _is_caught(n))
    return frozenset(
        filter(None, (signal.SIGTERM, signal.SIGINT, requeue_signal, submitit.warning_signal(), *unclaimed))
    )


def _is_caught(number: int) -> bool:
    with contextlib.suppress(OSError):
        for mask in re.findall(rb"^SigCgt:\s*(\w+)", Path("/proc/self/status").read_bytes(), re.MULTILINE):
            return bool(int(mask, 16) >> (number - 1) & 1)
    return False


class StopSignals:
    """Catches ``numbers`` until ``close``. Off the main thread, where Python allows no handler, it catches nothing.

    Args:
        numbers: The signals. Any but SIGTERM is left alone if the program has its own handler for it.
        flag: Called in the handler, with the signal's number.
        notice: Called from a thread, once for each kind of signal.
        before_exit: Called from that thread before it ends the process.
        patience_s: End the process this long after a signal. It may be changed at any time.
    """

    def __init__(
        self,
        numbers: Collection[int],
        *,
        flag: Callable[[int], None],
        notice: Callable[[int], None],
        before_exit: Callable[[], None],
        patience_s: float = float("inf"),
    ) -> None:
        self.received: set[int] = set()
        self.first_seen: dict[int, float] = {}
        self.patience_s = patience_s
        self._flag, self._notice, self._before_exit = flag, notice, before_exit
        self._previous: dict[int, Any] = {}
        self._held: int | None = None
        if threading.current_thread() is not threading.main_thread():
            return
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        # Python runs handlers only between bytecodes. The wake-up descriptor is written at once, so that the thread
        # also hears of signals while the main thread is stuck in a collective.
        taken = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        self._owns_wakeup = taken == -1
        if not self._owns_wakeup:
            signal.set_wakeup_fd(taken)
        self._shield = WorkerShield(numbers)
        for number in numbers:
            handler = signal.getsignal(number)
            if number == signal.SIGTERM or handler in (signal.SIG_DFL, signal.default_int_handler):
                self._previous[number] = signal.SIG_DFL if handler is None or type(handler) is _Exiting else handler
                signal.signal(number, self._handle)
        self._thread = threading.Thread(target=self._listen, name="lightning-coll-signals", daemon=True)
        self._thread.start()
        _open.append(self)

    def hold_submitit(self) -> None:
        """Catch submitit's signal too, and keep it from submitit's handler until ``release``."""
        if self in _open and (number := submitit.warning_signal()) and submitit.requeue_handler():
            self._held = number
            self._previous[number] = signal.signal(number, self._handle)

    def release(self) -> None:
        """Call the handler that is being held, if any. It raises."""
        if self._held is not None:
            self._previous[self._held](self._held, None)

    def close(self, exiting: bool = False) -> None:
        """Put back the earlier handlers. ``exiting``: a stop is under way, which SIGTERM should not cut short."""
        if self not in _open:
            return
        if exiting and self._previous[signal.SIGTERM] == signal.SIG_DFL:
            self._previous[signal.SIGTERM] = _Exiting()
        self._restore()
        os.write(self._writer, bytes([_WAKE]))
        self._thread.join()
        self._close_pipe()

    def pass_on(self) -> None:
        """After ``close``: act as if the signals had come only now. A program's own handler has had its call."""
        if signal.SIGINT in self.received:
            signal.raise_signal(signal.SIGINT)
        elif self._held in self.received:
            self.release()
        elif self.received and not callable(self._previous[signal.SIGTERM]):
            raise SystemExit(exit_code(signal.SIGTERM))

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._record(number)
        if not self._owns_wakeup:
            with contextlib.suppress(OSError):
                os.write(self._writer, bytes([number]))
        if number == signal.SIGTERM != self._held and callable(previous := self._previous[number]):
            previous(number, frame)

    def _record(self, number: int) -> None:
        self.received.add(number)
        self._flag(number)

    def _listen(self) -> None:
        first_seen = self.first_seen
        pipe = select.poll()
        pipe.register(self._reader, select.POLLIN)
        while True:
            if first_seen and not pipe.poll(_POLL_S * 1000):
                number, since = next(iter(first_seen.items()))
                if time.monotonic() - since > self.patience_s:
                    self._exit(number)
                continue
            (number,) = os.read(self._reader, 1)
            if number == _WAKE:
                return
            if number in self._previous and number not in first_seen:
                first_seen[number] = time.monotonic()
                self._record(number)
                self._notice(number)
            elif number == signal.SIGINT and time.monotonic() - first_seen.get(number, float("inf")) > ECHO_S:
                self._exit(number)

    def _exit(self, number: int) -> None:
        try:
            self._before_exit()
        finally:
            os._exit(exit_code(number))

    def _restore(self) -> None:
        _open.remove(self)
        self._shield.close()
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self._owns_wakeup:
            signal.set_wakeup_fd(-1)

    def _close_pipe(self) -> None:
        os.close(self._reader)
        os.close(self._writer)


class _Exiting:
    """Ignores the SIGTERM that launchers send to all ranks when the first exits, and that Slurm sends on a requeue."""

    def __init__(self) -> None:
        self._until = time.monotonic() + EXIT_S
        atexit.register(self._at_exit)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if time.monotonic() > self._until:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def _at_exit(self) -> None:
        if signal.getsignal(signal.SIGTERM) is self:  # Python would remove it well before the process ends
            signal.signal(signal.SIGTERM, signal.SIG_IGN)


def exit_code(number: int) -> int:
    """The status of a process that stops because of this signal."""
    return 128 + (signal.SIGINT if number == signal.SIGINT else signal.SIGTERM)


def _before_fork() -> None:
    # Until the child has dropped our handlers and wake-up pipe, a signal to it would be taken for one to the rank.
    ours = {number for signals in _open for number in signals._previous}
    _forking.blocked = ours and ours - signal.pthread_sigmask(signal.SIG_BLOCK, ())
    if _forking.blocked:
        signal.pthread_sigmask(signal.SIG_BLOCK, _forking.blocked)


def _unblock() -> None:
    if blocked := vars(_forking).pop("blocked", None):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, blocked)


def _in_child() -> None:
    # A child with our handlers would never stop: Pool.terminate(), for one, would hang.
    for signals in _open[::-1]:
        signals._restore()
        signals._close_pipe()
    _unblock()


_open: list[StopSignals] = []
_forking = threading.local()
os.register_at_fork(before=_before_fork, after_in_parent=_unblock, after_in_child=_in_child)
