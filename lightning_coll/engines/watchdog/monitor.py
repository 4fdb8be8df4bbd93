"""Posts this rank's heartbeats and reads the others', and keeps track of who is quiet and who leads."""

import math
import time
from collections.abc import Callable
from typing import TypeVar

from lightning_coll.engines.watchdog.diagnosis import Snapshot
from lightning_coll.engines.watchdog.heartbeat import Alert, Heartbeat, State, unpack_ranks
from lightning_coll.engines.watchdog.peers import PeerGroup
from lightning_coll.engines.watchdog.store import Reply
from lightning_coll.engines.watchdog.timing import TIMING, BackgroundCall

T = TypeVar("T")

_BEATS_READ_PER_BEAT = 256
"""Reading holds the GIL, so the leader of a larger job reads everyone's heartbeats less often."""
_PROBES_PER_BEAT = 8


class HeartbeatMonitor:
    """One rank's view of one run. No method blocks for longer than it is told to.

    The store may end with rank 0's process. So rank 0 stays until the others have *released* it, which is each one's
    last request of the run.
    """

    def __init__(self, peers: PeerGroup, run: int) -> None:
        self._peers = peers
        self._run = run
        self.reply: Reply | None = None
        """The store's latest answer."""
        self.alert = Alert()
        self.store_lost = False
        self._released = False
        self._request: BackgroundCall[Reply] | None = None
        self._unanswered_s = self._lease_age_s = 0.0
        self._exchanges = 0
        self._beats = {0: Heartbeat(rank=0)}
        self._quiet_s = {0: 0.0}
        self._awake_at = self._asked_at = self._answered_at = time.monotonic()
        self._overslept_at = -math.inf
        self._missed_nothing = False

    @property
    def store_usable(self) -> bool:
        return not (self.store_lost or self._released or self._request)

    @property
    def rank_zero_done(self) -> bool:
        """Rank 0 is past this run without a failure, or has caught it and gone on."""
        beat = self._beats[0]
        return beat.run > self._run or (beat.run == self._run and beat.state == State.OUTSIDE)

    @property
    def rank_zero_writes(self) -> bool:
        return self._beats[0].writing and self._quiet_s[0] < TIMING.silent_s

    def poll(self, beat: Heartbeat, elapsed_s: float, wait_s: float) -> Snapshot | None:
        """Post ``beat``. Return a snapshot if it is for this rank to diagnose."""
        for rank in self._quiet_s:
            self._quiet_s[rank] += elapsed_s
        self._lease_age_s += elapsed_s
        self._unanswered_s += elapsed_s
        reply = self._exchange(beat, wait_s)
        if self._peers.rank != 0 and self._beats[0].run == self._run and self.rank_zero_done:
            self.release()
        if reply and not self._released:
            return self._snapshot(reply.beats) if reply.complete else None
        if self._released or self._unanswered_s >= TIMING.confirm_s:
            return self._snapshot({0: self._beats[0], self._peers.rank: beat})
        return None

    def ask(self, request: Callable[[], T], wait_s: float) -> T | None:
        """The result of one more request to the store, if that can be had."""
        return BackgroundCall(request).wait(wait_s) if self.store_usable else None

    def release(self) -> None:
        """Tell rank 0 that this rank needs the store no more in this run."""
        if self._peers.rank != 0:
            self.ask(lambda: self._peers.store.release(self._run), TIMING.farewell_s)
        self._released = True

    def _exchange(self, beat: Heartbeat, wait_s: float) -> Reply | None:
        self._note_time()
        if self.store_usable:
            claim = None if beat.state == State.OUTSIDE else self._claim()
            everyone = self._exchanges % math.ceil(self._peers.size / _BEATS_READ_PER_BEAT) == 0
            self._exchanges += 1
            self._asked_at = time.monotonic()
            self._request = BackgroundCall(lambda: self._peers.store.exchange(beat, claim, everyone))
        return self.collect(wait_s)

    def collect(self, wait_s: float) -> Reply | None:
        """Take in the reply to the exchange that is under way. Until then, no other request is sent."""
        if self._request is None or not self._request.finished(wait_s):
            return None
        reply, self._request = self._request.result, None
        if reply is None:
            self.store_lost = True
            self._note_time()
            # Workers forked from rank 0 keep its connections open for some seconds; a broken network for minutes.
            self._missed_nothing = self._overslept_at < self._answered_at and self._unanswered_s < TIMING.cleanup_s
            return None
        if self.reply is None or reply.lease != self.reply.lease:
            self._lease_age_s = 0.0
        self.reply, self.alert = reply, Alert.decode(reply.alert)
        self._unanswered_s, self._answered_at = 0.0, self._asked_at
        for beat in reply.beats.values():
            if beat.rank not in self._quiet_s or beat.sequence != self._beats[beat.rank].sequence:
                self._beats[beat.rank], self._quiet_s[beat.rank] = beat, 0.0
        if not reply.leading:  # or a later turn as leader would start with ranks that seem long quiet
            self._quiet_s = {0: self._quiet_s[0]}
        return reply

    def _note_time(self) -> None:
        """A thread that was stopped or starved for long may have missed rank 0's farewell."""
        before, self._awake_at = self._awake_at, time.monotonic()
        if self._awake_at - before > TIMING.farewell_s / 2:
            self._overslept_at = self._awake_at

    def _claim(self) -> str | None:
        if self._peers.rank == 0:
            return ""
        if self.reply and (self.reply.leading or self._lease_age_s >= TIMING.takeover_s):
            return self.reply.lease
        return None

    def _snapshot(self, beats: dict[int, Heartbeat]) -> Snapshot:
        peers = self._peers
        ended: set[int] = set().union(*map(unpack_ranks, {beat.ended for beat in beats.values()}))
        # A rank that is alone on its host has no neighbour to see it end.
        quiet = [r for r in beats if beats[r].state == State.RUNNING and self._quiet_s.get(r, 0) >= TIMING.confirm_s]
        ended.update(r for r in quiet[:_PROBES_PER_BEAT] if r not in (0, peers.rank, *ended) and peers.has_hung_up(r))
        if self.store_lost and peers.rank != 0:
            if 0 not in peers.neighbours:
                ended.add(0)
            if not self._missed_nothing and self._beats[0].state == State.RUNNING:
                ended.discard(0)
        return Snapshot(peers.size, self._run, dict(beats), {**self._quiet_s, peers.rank: 0.0}, ended & beats.keys())
