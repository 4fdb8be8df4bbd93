"""Starts and stops a rank's watchdog, and acts on an exception. A subclass knows the loop and the launcher."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Protocol

from lightning_coll.comm.calls import is_lost_peer
from lightning_coll.comm.groups import groups
from lightning_coll.engines.watchdog import long_work
from lightning_coll.engines.watchdog.peers import PeerGroup, current_peers
from lightning_coll.engines.watchdog.processes import EXIT_CODE
from lightning_coll.engines.watchdog.rendezvous import Outcome, rendezvous
from lightning_coll.engines.watchdog.sampler import Position
from lightning_coll.engines.watchdog.timing import TIMING
from lightning_coll.engines.watchdog.watchdog import Watchdog, watched_runs
from lightning_coll.errors import CollError


class Limits(Protocol):
    """These of the strategy's options."""

    timeout: float | None

    @property
    def group_timeout(self) -> timedelta: ...

    def hang_limit_s(self, group_timeout: timedelta) -> float | None: ...


class WatchedRun(ABC):
    def __init__(self, limits: Limits, run_folder: Callable[[], Path], runs_a_sweep: Callable[[], bool]) -> None:
        self._limits, self._run_folder, self._runs_a_sweep = limits, run_folder, runs_a_sweep
        self._peers: PeerGroup | None = None
        self._watchdog: Watchdog | None = None
        self._in_run = False
        """Whether this run goes on after one that starts now."""
        self._exception: BaseException | None = None

    @abstractmethod
    def _position_reader(self) -> Callable[[], Position]:
        """It is called on the watchdog's thread."""

    @abstractmethod
    def _place(self) -> object:
        """What is equal on ranks that have failed at the same place."""

    @abstractmethod
    def _after_rendezvous(self, outcome: Outcome) -> None:
        """This rank has an exception, and now knows about the others."""

    @abstractmethod
    def _hold_launcher(self, action: Callable[[], None]) -> None:
        """Until ``_release_launcher``, run ``action`` before the launcher kills the ranks over one that has failed."""

    @abstractmethod
    def _release_launcher(self) -> None: ...

    def _leave(self) -> None:
        """The run has ended in good order on this rank."""
        watchdog = self._watchdog
        self._stop()
        if watchdog is not None and watchdog.ended_job:
            raise self._end_of_job(watchdog)

    def _note_failure(self, exception: BaseException) -> None:
        """Learn whether the others fail too. If the exception only follows from the job's end, raise that instead."""
        peers, watchdog = self._peers, self._watchdog
        if peers is None or peers is not current_peers():
            return
        follows = is_lost_peer(exception) or (watchdog is not None and watchdog.ended_job)
        if watchdog is not None:
            watchdog.note_failure(exception)
        outcome, peers.out_of_sync = Outcome.INCOMPLETE, True
        if follows and watchdog is not None:
            watchdog.wait_for_end(TIMING.linger_s)
        elif not (follows or peers.ended or isinstance(exception, KeyboardInterrupt)):
            outcome = rendezvous(peers, "raised", self._place(), TIMING.linger_s, lambda: peers.ended)
        if watchdog is not None and peers.ended:
            outcome, peers.out_of_sync = Outcome.INCOMPLETE, True
            watchdog.wait_for_end(TIMING.cleanup_s)
        elif watchdog is not None and outcome == Outcome.SAME_PLACE:
            watchdog.note_failure(None)
        self._after_rendezvous(outcome)
        if follows and watchdog is not None and watchdog.ended_job:
            raise self._end_of_job(watchdog) from None

    def _end_of_job(self, watchdog: Watchdog) -> BaseException:
        """The report has said all. Only a sweep is meant to catch this, and go on with new ranks."""
        return CollError(watchdog.headline) if self._runs_a_sweep() else SystemExit(EXIT_CODE)

    def _start(self, peers: PeerGroup) -> None:
        for outer in watched_runs.copy():
            if outer._in_run:
                outer._stop_watchdog(None)
            else:
                outer._stop()
        watched_runs.append(self)
        self._peers = peers
        self._start_watchdog(peers)

    def _stop(self) -> None:
        exception, self._exception = self._exception, None
        if self not in watched_runs:
            return
        self._stop_watchdog(exception)
        self._peers = None
        watched_runs.remove(self)
        if watched_runs and (peers := current_peers()) and peers is watched_runs[-1]._peers and not peers.out_of_sync:
            watched_runs[-1]._start_watchdog(peers)

    def _start_watchdog(self, peers: PeerGroup) -> None:
        peers.runs += 1
        if (limit_s := self._limits.hang_limit_s(groups.timeout)) is None:
            return
        position = self._position_reader()
        folder, sweeps = self._run_folder, self._runs_a_sweep()
        watchdog = self._watchdog = Watchdog(peers, limit_s, position, folder, has_more_jobs=sweeps)
        self._lift_timeouts()

        def hold_launcher() -> None:
            watchdog.wait_for_end(TIMING.linger_s + TIMING.settle_s)
            if peers.ended and not sweeps:
                threading.Event().wait()  # every rank is unwinding, under a deadline of its own

        self._hold_launcher(hold_launcher)

    def _stop_watchdog(self, exception: BaseException | None) -> None:
        watchdog, self._watchdog = self._watchdog, None
        if watchdog is None:
            return
        watchdog.stop(exception)
        if self._limits.timeout is None and current_peers():
            long_work.set_backend_timeouts(max(self._limits.group_timeout, groups.timeout))
        if not watchdog.ended_job:
            self._release_launcher()
        elif isinstance(exception, SystemExit) and not exception.code:
            exception.code = EXIT_CODE

    def _lift_timeouts(self) -> None:
        """Done again after set-up, for the groups that were created in it."""
        if self._watchdog is not None and self._limits.timeout is None and groups.find("world"):
            long_work.set_backend_timeouts(None)
