"""Makes this rank's heartbeats by looking at the training thread from outside, so that training pays nothing."""

import threading
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

from lightning_coll.comm import calls
from lightning_coll.engines.watchdog import long_work, stacks
from lightning_coll.engines.watchdog.heartbeat import Heartbeat, State, pack_ranks
from lightning_coll.engines.watchdog.processes import ResourceUsage
from lightning_coll.engines.watchdog.timing import TIMING
from lightning_coll.process.call_site import user_line_among


class Position(NamedTuple):
    """Where the loops are."""

    step: str
    batches: int
    """Any number that changes with every batch."""
    starting: bool


class HeartbeatSampler:
    """Build it on the thread that trains."""

    def __init__(self, rank: int, run: int, position: Callable[[], Position], neighbours: Collection[int] = ()) -> None:
        """``neighbours`` are the process ids of the other ranks on this host."""
        self._usage = ResourceUsage(neighbours)
        self._thread = threading.get_ident()
        self._position = position
        self.beat = Heartbeat(rank=rank, run=run)
        self.progress: object = None
        self._spot: object = None
        self._idle_s = self._waited_s = self._still_s = self._excused_s = self._unchecked_s = 0.0

    def sample(self, elapsed_s: float) -> Heartbeat:
        call, turns = self._wait_and_turns()
        position = self._position()
        stack = stacks.by_thread().get(self._thread, [])
        activity = stacks.activity(stack)
        spare_s = long_work.spend(elapsed_s)

        progress = (calls.entered(), position.batches, call and call.number)
        if progress != self.progress:
            self.progress = progress
            self._idle_s = self._waited_s = self._excused_s = elapsed_s = 0.0
        spot = [(frame.f_code, line) for frame, line in stack]
        self._still_s = self._still_s + elapsed_s if spot == self._spot and elapsed_s else 0.0
        self._spot = spot
        self._unchecked_s = self._unchecked_s + elapsed_s if self._still_s and not (call or activity) else 0.0
        if self._unchecked_s >= TIMING.confirm_s:
            self._unchecked_s = 0.0
            if self._usage.has_worked():
                self._still_s = 0.0
        self._waited_s += elapsed_s if call else 0.0
        writing = bool(elapsed_s) and stacks.writing_checkpoint()  # the training thread may be waiting for that
        known_slow = writing or activity in stacks.KNOWN_SLOW

        if spare_s > 0:
            self._idle_s = 0.0
        elif elapsed_s and call is None and self._excused_s < TIMING.patience_s and known_slow:
            self._excused_s += elapsed_s
            spare_s = TIMING.patience_s - self._excused_s
        else:
            self._idle_s += elapsed_s

        self.beat = replace(
            self.beat,
            step=position.step,
            starting=position.starting,
            activity=activity,
            line=user_line_among(stack),
            operation=call.operation if call else None,
            members=pack_ranks(tuple(call.ranks)) if call else "",
            turn=call.turn if call else None,
            turns=turns,
            waited_s=round(self._waited_s, 2),
            idle_s=round(self._idle_s - max(spare_s, 0.0), 2),
            still_s=round(self._still_s, 2),
            writing=writing,
        )
        return self.beat

    def last(self, exception: BaseException | None) -> Heartbeat:
        """The heartbeat of a rank whose run is over."""
        beat = Heartbeat(rank=self.beat.rank, run=self.beat.run, state=State.OUTSIDE, turns=calls.turns())
        beat.step, _, beat.starting = self._position()
        if exception is None:
            beat.idle_s = -long_work.spend()
            return beat
        stack = stacks.raised_at(exception)
        beat.line, beat.activity = user_line_among(stack), stacks.activity(stack)
        beat.state, beat.error = State.FAILED, type(exception).__name__
        beat.quits = isinstance(exception, SystemExit) and not exception.code
        beat.traceback = stacks.short_traceback(exception)
        if calls.is_lost_peer(exception):
            broken = calls.last_broken()
            beat.state, beat.operation = State.LOST_PEER, broken.operation if broken else None
        return beat

    def _wait_and_turns(self) -> tuple[calls.Call | None, dict[str, int]]:
        """Both as they were at one moment: the proof of a deadlock rests on that."""
        call = self._wait()
        turns = calls.turns()
        return call if self._wait() is call else None, turns

    def _wait(self) -> calls.Call | None:
        """The training thread's wait, or that of an autograd thread, for which the training thread waits in turn."""
        waits = calls.in_flight()
        if self._thread in waits or not waits:
            return waits.get(self._thread)
        threads = stacks.by_thread()
        if stacks.activity(threads.get(self._thread, [])) != stacks.BACKWARD:
            return None
        # Autograd's threads are not Python's: their outermost frame is a hook, not the threading module.
        for thread, call in waits.items():
            modules = [frame.f_globals.get("__name__") for frame, _ in threads.get(thread, [])]
            if modules and modules[-1] != "threading":
                return call
        return None
