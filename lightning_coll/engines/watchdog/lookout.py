"""Trades this rank's beats for news of the others, and keeps track of who is quiet and who judges."""

import math
import time
from collections.abc import Callable
from typing import TypeVar

from lightning_coll.engines.watchdog.beats import Beat, Notice, State, unpack_ranks
from lightning_coll.engines.watchdog.board import News
from lightning_coll.engines.watchdog.link import Link
from lightning_coll.engines.watchdog.scene import Scene
from lightning_coll.engines.watchdog.timing import TIMING, Attempt

T = TypeVar("T")

_BEATS_READ_PER_BEAT = 256
"""Reading holds the GIL, so the judge of a larger job reads everyone's beats less often."""
_PROBES_PER_BEAT = 8


class Lookout:
    """One rank's view of one run. No method blocks for longer than it is told to.

    The store may end with rank 0's process. So rank 0 stays until the others have *released* it, which is each one's
    last request of the run.
    """

    def __init__(self, link: Link, run: int) -> None:
        self._link = link
        self._run = run
        self.news: News | None = None
        """The store's latest answer."""
        self.notice = Notice()
        self.store_lost = False
        self._released = False
        self._attempt: Attempt[News] | None = None
        self._unanswered_s = self._lease_age_s = 0.0
        self._exchanges = 0
        self._beats = {0: Beat(rank=0)}
        self._quiet_s = {0: 0.0}
        self._awake_at = self._asked_at = self._answered_at = time.monotonic()
        self._overslept_at = -math.inf
        self._missed_nothing = False

    @property
    def store_usable(self) -> bool:
        return not (self.store_lost or self._released or self._attempt)

    @property
    def rank_zero_done(self) -> bool:
        """Rank 0 is past this run without a failure, or has caught it and gone on."""
        beat = self._beats[0]
        return beat.run > self._run or (beat.run == self._run and beat.state == State.OUTSIDE)

    @property
    def rank_zero_writes(self) -> bool:
        return self._beats[0].writing and self._quiet_s[0] < TIMING.silent_s

    def look(self, beat: Beat, elapsed_s: float, wait_s: float) -> Scene | None:
        """Post ``beat``. Return the scene if it is for this rank to judge."""
        for rank in self._quiet_s:
            self._quiet_s[rank] += elapsed_s
        self._lease_age_s += elapsed_s
        self._unanswered_s += elapsed_s
        news = self._exchange(beat, wait_s)
        if self._link.rank != 0 and self._beats[0].run == self._run and self.rank_zero_done:
            self.release()
        if news and not self._released:
            return self._scene(news.beats) if news.complete else None
        if self._released or self._unanswered_s >= TIMING.confirm_s:
            return self._scene({0: self._beats[0], self._link.rank: beat})
        return None

    def ask(self, request: Callable[[], T], wait_s: float) -> T | None:
        """The result of one more request to the store, if that can be had."""
        if not self.store_usable:
            return None
        attempt = Attempt(request)
        return attempt.result if attempt.finished(wait_s) else None

    def catch_up(self, wait_s: float) -> None:
        """Wait for an exchange that is still under way, so that the next request is sent."""
        if self._attempt and self._attempt.finished(wait_s):
            self._collect()

    def release(self) -> None:
        """Tell rank 0 that this rank needs the store no more in this run."""
        if self._link.rank != 0:
            self.ask(lambda: self._link.board.release(self._run), TIMING.farewell_s)
        self._released = True

    def _exchange(self, beat: Beat, wait_s: float) -> News | None:
        self._note_time()
        if self.store_usable:
            claim = None if beat.state == State.OUTSIDE else self._claim()
            everyone = self._exchanges % math.ceil(self._link.size / _BEATS_READ_PER_BEAT) == 0
            self._exchanges += 1
            self._asked_at = time.monotonic()
            self._attempt = Attempt(lambda: self._link.board.exchange(beat, claim, everyone))
        return self._collect() if self._attempt and self._attempt.finished(wait_s) else None

    def _collect(self) -> News | None:
        assert self._attempt is not None
        news, self._attempt = self._attempt.result, None
        if news is None:
            self.store_lost = True
            self._note_time()
            # Workers forked from rank 0 keep its connections open for some seconds; a broken network for minutes.
            self._missed_nothing = self._overslept_at < self._answered_at and self._unanswered_s < TIMING.cleanup_s
            return None
        if self.news is None or news.lease != self.news.lease:
            self._lease_age_s = 0.0
        self.news, self.notice = news, Notice.decode(news.notice)
        self._unanswered_s, self._answered_at = 0.0, self._asked_at
        for beat in news.beats.values():
            if beat.rank not in self._quiet_s or beat.pulse != self._beats[beat.rank].pulse:
                self._beats[beat.rank], self._quiet_s[beat.rank] = beat, 0.0
        if not news.judging:  # or a later turn as judge would start with ranks that seem long quiet
            self._quiet_s = {0: self._quiet_s[0]}
        return news

    def _note_time(self) -> None:
        """A thread that was stopped or starved for long may have missed rank 0's farewell."""
        before, self._awake_at = self._awake_at, time.monotonic()
        if self._awake_at - before > TIMING.farewell_s / 2:
            self._overslept_at = self._awake_at

    def _claim(self) -> str | None:
        if self._link.rank == 0:
            return ""
        if self.news and (self.news.judging or self._lease_age_s >= TIMING.takeover_s):
            return self.news.lease
        return None

    def _scene(self, beats: dict[int, Beat]) -> Scene:
        link = self._link
        ended: set[int] = set().union(*map(unpack_ranks, {beat.ended for beat in beats.values()}))
        # A rank that is alone on its host has no neighbour to see it end.
        quiet = [r for r in beats if beats[r].state == State.RUNNING and self._quiet_s.get(r, 0) >= TIMING.confirm_s]
        ended.update(r for r in quiet[:_PROBES_PER_BEAT] if r not in (0, link.rank, *ended) and link.has_hung_up(r))
        if self.store_lost and link.rank != 0:
            if 0 not in link.neighbours:
                ended.add(0)
            if not self._missed_nothing and self._beats[0].state == State.RUNNING:
                ended.discard(0)
        return Scene(link.size, self._run, dict(beats), {**self._quiet_s, link.rank: 0.0}, ended & beats.keys())
