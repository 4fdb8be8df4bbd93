"""The watchdog for a loop of the user's own, which says neither where it is nor when it has ended."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from typing_extensions import override

from lightning_coll.comm import backend
from lightning_coll.comm.groups import groups
from lightning_coll.engines.watchdog.peers import PeerGroup, current_peers
from lightning_coll.engines.watchdog.rendezvous import Outcome
from lightning_coll.engines.watchdog.sampler import Position
from lightning_coll.engines.watchdog.watchdog import watched_runs
from lightning_coll.engines.watchdog.watched_run import Limits, WatchedRun

Action = Callable[[], None]


class OpenRun(WatchedRun):
    """It lasts until ``end``, the next one's start, or the process's exit.

    Ranks do not meet at its end: as under ``ddp``, one may work on for as long as it likes after the others have left.
    """

    def __init__(
        self,
        limits: Limits,
        folder: Path,
        position: Callable[[], Position],
        finish_transfers: Action,
        before_launcher_kills: Callable[[Action | None], None],
    ) -> None:
        super().__init__(limits, lambda: folder, runs_a_sweep=bool)
        self._position, self._finish_transfers = position, finish_transfers
        self._before_launcher_kills = before_launcher_kills

    def start(self) -> None:
        """Collective."""
        end_open_runs(None)
        self._in_run = True
        self._start(current_peers() or PeerGroup(groups.world.control))
        # Not atexit: the watchdog starts threads, which Python 3.12 and later refuse by then.
        threading._register_atexit(_at_exit, os.getpid(), _uncaught())  # type: ignore[attr-defined]

    def end(self, exception: BaseException | None) -> None:
        """Raises ``SystemExit`` if the watchdog has ended the job, unless ``exception`` is the cause."""
        if self not in watched_runs:
            return
        if exception is None or (isinstance(exception, SystemExit) and not exception.code):
            if (peers := current_peers()) and not peers.ended:
                self._finish_transfers()
            return self._leave()
        try:
            self._note_failure(exception)
        finally:
            self._exception = exception
            self._stop()

    @override
    def _position_reader(self) -> Callable[[], Position]:
        return self._position

    @override
    def _place(self) -> object:
        return self._position().step

    @override
    def _after_rendezvous(self, outcome: Outcome) -> None:
        if outcome in (Outcome.DESYNCED, Outcome.INCOMPLETE) and backend.has_transfers() and (peers := current_peers()):
            peers.abort()  # or the exit would wait for them

    @override
    def _hold_launcher(self, action: Action) -> None:
        self._before_launcher_kills(action)

    @override
    def _release_launcher(self) -> None:
        self._before_launcher_kills(None)


def end_open_runs(exception: BaseException | None) -> None:
    for run in watched_runs.copy():
        if isinstance(run, OpenRun):
            run.end(exception)


def _uncaught() -> BaseException | None:
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def _at_exit(pid: int, earlier: BaseException | None) -> None:
    if pid == os.getpid():
        with suppress(SystemExit):  # the exit code is settled by now
            end_open_runs(None if _uncaught() is earlier else _uncaught())
