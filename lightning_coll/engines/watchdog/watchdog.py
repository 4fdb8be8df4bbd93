"""The watchdog of one rank for one run: its thread, and what it does about a diagnosis."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_coll.engines.watchdog import processes, report, stacks
from lightning_coll.engines.watchdog.diagnosis import Diagnosis, Snapshot, diagnose
from lightning_coll.engines.watchdog.heartbeat import Alert, Heartbeat, State, pack_ranks, unpack_ranks
from lightning_coll.engines.watchdog.monitor import HeartbeatMonitor
from lightning_coll.engines.watchdog.peers import PeerGroup
from lightning_coll.engines.watchdog.sampler import HeartbeatSampler, Position
from lightning_coll.engines.watchdog.shutdown import Interrupter, Shutdown
from lightning_coll.engines.watchdog.timing import TIMING, BackgroundCall
from lightning_coll.errors import RankMismatchError
from lightning_coll.process.env_values import conceal
from lightning_coll.process.logs import FILE_ONLY, get_logger

log = get_logger(__name__)

watched_runs: list[Any] = []
"""Outermost first: a hook may run another Trainer, of either package. Only the innermost run has a watchdog."""
os.register_at_fork(after_in_child=watched_runs.clear)

_CHATTY_SIZE = 16


class Watchdog:
    """Build it, and later call ``stop``, on the thread that trains."""

    def __init__(
        self,
        peers: PeerGroup,
        hang_timeout_s: float,
        position: Callable[[], Position],
        folder: Callable[[], Path],
        has_more_jobs: bool,
    ) -> None:
        """A process that ``has_more_jobs`` is ended only if its training thread cannot leave the run."""
        self._has_more_jobs = has_more_jobs
        self.ended_job = False
        self.headline = ""
        """Of the report that has ended the job."""
        self._shutdown: Shutdown | None = None
        self._peers = peers
        self._run = peers.runs
        self._hang_timeout_s = hang_timeout_s
        self._folder = folder
        neighbours = [peers.processes[rank].pid for rank in peers.neighbours]
        self._sampler = HeartbeatSampler(peers.rank, self._run, position, neighbours)
        self._monitor = HeartbeatMonitor(peers, self._run)
        self._beat = peers.stamp(self._sampler.beat)
        self._failure: Heartbeat | None = None
        self._together = False
        self._last: Heartbeat | None = None
        self._exception: BaseException | None = None
        self._handled: set[str] = set()
        self._reported_at: object = None
        self._wake = threading.Event()
        self._to_confirm: list[threading.Event] = []
        self._undo = ExitStack()
        self._undo.enter_context(processes.showing_stack_on_request())
        self._interrupter = Interrupter()
        self._undo.callback(self._interrupter.close)
        peers.beat_now = self._beat_now
        self._undo.callback(setattr, peers, "beat_now", None)
        self._thread = threading.Thread(target=self._keep_watching, name="watchdog", daemon=True)
        self._thread.start()

    def wait_for_end(self, limit_s: float) -> None:
        self._thread.join(limit_s)

    def note_failure(self, exception: BaseException | None) -> None:
        """The run has failed on this rank. ``None`` takes that back: it has on all, so they still act as one."""
        self._interrupter.unwinding = exception is not None
        self._exception = exception or self._exception
        self._together = exception is None
        self._failure = None if exception is None else self._sampler.last(exception)
        self._wake.set()

    def stop(self, exception: BaseException | None) -> None:
        """Leave the run. With an exception, first stay for as long as the others may have to be told."""
        with self._undo:
            self._interrupter.unwinding = True
            self._exception = exception
            self._last = replace(self._failure or self._sampler.last(exception), left=True)
            self._wake.set()
            self._thread.join()
        if self._shutdown is not None and self.ended_job and self._has_more_jobs:
            self._shutdown.spare_process()
        if isinstance(exception, RankMismatchError) and self._peers.rank == 0 and not self.ended_job:
            # All ranks raise it, so the console has it already.
            text = f"{report.PREFIX} {exception}\n{report.stack_section([0], stacks.everything(exception))}"
            BackgroundCall(lambda: _append(self._path(f"mismatch-{self._run}"), text)).wait(TIMING.parting_s)

    def _path(self, name: str) -> Path:
        return self._folder() / f"watchdog-{self._peers.job}-{name}.txt"

    def _beat_now(self) -> None:
        """Return once a fresh beat is posted: the caller may be about to hold the GIL."""
        posted = threading.Event()
        self._to_confirm.append(posted)
        self._wake.set()
        posted.wait(TIMING.confirm_s)

    # The thread

    def _keep_watching(self) -> None:
        """If this thread ended over a passing lack of threads or memory, the others would take the rank for frozen."""
        said = False
        while True:
            try:
                return self._watch()
            except Exception as error:
                if not said:
                    cause = f"{type(error).__name__}: {error}"
                    processes.say(f"{report.PREFIX} Rank {self._peers.rank} missed a heartbeat ({cause}).")
                if self._last or self._shutdown:  # the run is over, or the deadline for this process's exit is set
                    return
                said = True
                time.sleep(TIMING.beat_s)

    def _watch(self) -> None:
        pause_s, lingered_s, before = 0.002, 0.0, time.monotonic()
        while True:
            self._wake.clear()
            waiting, self._to_confirm = self._to_confirm, []
            now = time.monotonic()
            # A long gap means that this process was stopped or starved, which is no evidence against anyone.
            elapsed_s, before = min(now - before, 4 * TIMING.beat_s), now
            last, failure = self._last, self._failure
            lingered_s = lingered_s + elapsed_s if last or failure else 0.0
            if last:
                self._monitor.collect(TIMING.confirm_s)
            beat = last or replace(self._sampler.sample(elapsed_s), together=self._together)
            if failure and not last:
                beat = replace(failure, idle_s=beat.idle_s, still_s=beat.still_s, writing=beat.writing)
            self._beat = self._peers.stamp(replace(beat, waited_s=round(lingered_s, 2)) if last or failure else beat)
            snapshot = self._monitor.poll(self._beat, elapsed_s, TIMING.confirm_s if last else TIMING.beat_s)
            for posted in waiting:
                posted.set()
            self._act(snapshot)
            if last is None and not self.ended_job:
                self._wake.wait(TIMING.beat_s)
                continue
            # If this rank exits with an error, a launcher kills rank 0, and with it the checkpoint that it is writing.
            if self._beat.state == State.FAILED and self._monitor.rank_zero_writes:
                lingered_s = 0.0
            if self.ended_job or self._may_leave(lingered_s):
                break
            time.sleep(pause_s)
            pause_s = min(1.5 * pause_s, TIMING.beat_s / 2)
        if not self.ended_job:
            self._monitor.release()

    def _may_leave(self, lingered_s: float) -> bool:
        peers, monitor, state = self._peers, self._monitor, self._beat.state
        if lingered_s >= (TIMING.farewell_s if state == State.OUTSIDE else TIMING.linger_s):
            return True
        if isinstance(self._exception, KeyboardInterrupt):
            return True
        if state == State.LOST_PEER:
            return False
        if peers.rank == 0:
            return monitor.store_lost or (monitor.reply is not None and monitor.reply.released >= peers.size - 1)
        all_left = monitor.reply is not None and monitor.reply.left >= peers.size
        return state == State.OUTSIDE or all_left or monitor.rank_zero_done or monitor.store_lost

    def _act(self, snapshot: Snapshot | None) -> None:
        alert = self._monitor.alert
        if alert.fatal or (alert.run == self._run and alert.name not in self._handled):
            self._follow(alert)
        elif snapshot and self._beat.state != State.OUTSIDE and (diagnosis := diagnose(snapshot, self._hang_timeout_s)):
            name = report.name_of(diagnosis, snapshot)
            if diagnosis.fatal or (name not in self._handled and self._reported_at != self._sampler.progress):
                self._announce(diagnosis, snapshot, name)

    def _announce(self, diagnosis: Diagnosis, snapshot: Snapshot, name: str) -> None:
        peers, monitor = self._peers, self._monitor
        alert = Alert(
            run=self._run,
            name=name,
            fatal=diagnosis.fatal,
            headline=diagnosis.headline,
            path=str(self._path(name)),
            silent=pack_ranks(tuple(snapshot.silent)),
            unreachable=pack_ranks(tuple(snapshot.silent | (snapshot.in_state(State.OUTSIDE) & set(diagnosis.blamed)))),
            failed=pack_ranks(tuple(snapshot.in_state(State.FAILED))),
            lost=pack_ranks(tuple(snapshot.gone | snapshot.silent)),
        )
        reply = monitor.reply if monitor.store_usable else None
        if reply and not monitor.ask(lambda: peers.store.announce(alert, reply.alert), TIMING.confirm_s):
            return  # another leader was first, or the store has just stopped; the next beat will tell
        self._begin(alert)
        path, summary = Path(alert.path), report.summary(diagnosis, snapshot)
        # Without the store every rank gets here, and the one that creates the file speaks for them.
        created = BackgroundCall(lambda: _append(path, summary + "\n", exclusive=reply is None))
        fault = created.error if created.finished(TIMING.parting_s) else "timed out"
        if isinstance(fault, FileExistsError):
            own = self._own_stacks()
            time.sleep(TIMING.parting_s / 2)
            added = BackgroundCall(lambda: _add_to_report(path, report.stack_section([peers.rank], own)))
            alert.headline = added.wait(TIMING.parting_s) or alert.headline
        else:
            where = f"Could not write {path}: {fault}" if fault else f"Stacks of all ranks: {path}"
            processes.say(f"\n{summary}\n{where}")
            _record(summary)
            hosts = {rank: str(process) for rank, process in enumerate(peers.processes)}
            text = report.details(diagnosis, snapshot, hosts, self._collect_stacks(alert, snapshot))
            BackgroundCall(lambda: _append(path, text)).wait(TIMING.parting_s)
            if alert.fatal and reply is None:
                time.sleep(TIMING.parting_s)  # a launcher may end the others as soon as this rank exits
        self._show_silent(alert)
        if alert.fatal:
            self._end(alert)

    def _follow(self, alert: Alert) -> None:
        self._begin(alert)
        own = self._own_stacks()
        self._monitor.ask(lambda: self._peers.store.post_stacks(alert, own), TIMING.parting_s)
        self._show_silent(alert)
        if alert.fatal:
            time.sleep(TIMING.parting_s)  # a launcher may end the leader as soon as this rank exits
            self._end(alert)

    def _begin(self, alert: Alert) -> None:
        self._handled.add(alert.name)
        self._reported_at = self._sampler.progress
        if alert.fatal:
            # A write that has itself run into the timeout gets no more time.
            hung = self._beat.writing and self._beat.idle_s >= self._hang_timeout_s
            patience_s = 0.0 if hung else max(TIMING.patience_s, self._hang_timeout_s)
            self._peers.lost = set(unpack_ranks(alert.lost) | unpack_ranks(alert.unreachable))
            self._peers.ended = self._peers.out_of_sync = True
            self._shutdown = Shutdown(self._peers, self._interrupter, patience_s, self._monitor.store_usable)
            if on_end := self._peers.on_end:
                on_end()

    def _show_silent(self, alert: Alert) -> None:
        """A last beat may be half a second old. The first rank on the host that can asks for the present place."""
        peers, silent = self._peers, unpack_ranks(alert.silent)
        if all(rank in silent or rank > peers.rank for rank in peers.neighbours):
            for rank in sorted(silent.intersection(peers.neighbours))[:2]:
                processes.say(f"{report.PREFIX} If rank {rank} holds the GIL, its stack follows.")
                peers.processes[rank].show_stack()

    def _own_stacks(self) -> str:
        records = BackgroundCall(stacks.flight_records).wait(TIMING.parting_s / 3)
        return stacks.everything(self._exception) + (records or "")

    def _collect_stacks(self, alert: Alert, snapshot: Snapshot) -> dict[int, str]:
        peers, monitor = self._peers, self._monitor
        others = set(snapshot.beats) - snapshot.in_state(State.OUTSIDE) - snapshot.silent - snapshot.gone - {peers.rank}
        own = self._own_stacks()

        def all_posted() -> bool:
            posted = monitor.ask(lambda: peers.store.stacks_posted(alert), TIMING.parting_s)
            return posted is None or posted >= len(others)

        processes.wait_until(all_posted, TIMING.farewell_s)
        found = monitor.ask(lambda: peers.store.read_stacks(alert, others), TIMING.parting_s) if others else None
        return {**(found or {}), peers.rank: own}

    def _end(self, alert: Alert) -> None:
        peers = self._peers
        assert self._shutdown is not None
        self.headline = alert.headline
        host = peers.processes[peers.rank].host
        first_on_host = all(process.host != host for process in peers.processes[: peers.rank])
        if peers.size <= _CHATTY_SIZE or first_on_host:
            processes.say(f"{report.PREFIX} Rank {peers.rank} stops. {alert.headline}")
        _record(f"Rank {peers.rank} stops. {alert.headline} See {alert.path}")
        unreachable = unpack_ranks(alert.unreachable).intersection(peers.neighbours)
        time.sleep(TIMING.parting_s / 3 * bool(unreachable))  # a neighbour may still be asking for their stacks
        for rank in unreachable:
            peers.processes[rank].kill()
        self.ended_job = True
        if self._beat.activity == stacks.LOADING:
            processes.show_workers()
            processes.kill_workers()  # one that is stuck would outlive this process
        self._shutdown.start(unpack_ranks(alert.failed))


def _record(text: str) -> None:
    """Into this rank's log file, unless the thread that hangs holds the lock of logging."""
    BackgroundCall(lambda: log.error("%s", text, extra=FILE_ONLY)).wait(TIMING.parting_s / 3)


def _add_to_report(path: Path, text: str) -> str:
    """Return the headline of the report, which another rank has begun."""
    _append(path, text)
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.readline().removeprefix(report.PREFIX).strip()


def _append(path: Path, text: str, exclusive: bool = False) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a" if not exclusive else "x", encoding="utf-8", errors="replace") as file:
        file.write(conceal(text))
