"""The watchdog's keys in the job's store. Any method may block for as long as the store's process is frozen."""

from collections.abc import Iterable
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from lightning_coll.engines.watchdog.beats import Beat, Notice, State


class News(NamedTuple):
    lease: str
    """The judge's rank and pulse."""
    notice: str
    judging: bool
    complete: bool
    beats: dict[int, Beat]
    """Everyone's if ``complete``, else rank 0's."""
    left: int
    released: int
    """How many ranks have left the run, and how many are done with the store. Asked for only by one that has left."""


class Board:
    """A rank makes two or three requests per beat whatever the job's size; only the judge reads all beats."""

    def __init__(self, store: dist.Store, job: str, rank: int, size: int) -> None:
        connection = store.clone()  # type: ignore[attr-defined]  # the training thread can block the shared one
        connection.set_timeout(timedelta(days=20))
        self._store = dist.PrefixStore(f"watchdog/{job}", connection)
        self._rank = rank
        self._beat_keys = [f"beat/{peer}" for peer in range(size)]
        self._counted_run = 0

    def prepare(self) -> None:
        """On one rank, before any other use: reading a missing key would wait."""
        values = [Beat(rank=rank).encode() for rank in range(len(self._beat_keys))]
        keys = [*self._beat_keys, "lease", "notice"]
        self._store.multi_set(keys, [*values, "0", Notice().encode()])  # type: ignore[attr-defined]
        self._store.check(keys)

    def exchange(self, beat: Beat, claim: str | None = None, everyone: bool = True) -> News:
        """Post ``beat`` and read the news. ``claim`` is the lease to replace in order to be the judge."""
        store, mine = self._store, f"{self._rank}:{beat.pulse}"
        store.set(self._beat_keys[self._rank], beat.encode())
        left = released = 0
        if beat.state in (State.OUTSIDE, State.FAILED):
            left = store.add(f"left/{beat.run}", int(self._counted_run != beat.run))
            self._counted_run = beat.run
            released = store.add(f"released/{beat.run}", 0) if self._rank == 0 else 0
        judging = claim is not None
        if judging and self._rank == 0:  # it always takes over: the store may end with it, so it should go last
            store.set("lease", mine)
        elif claim is not None:
            judging = store.compare_set("lease", claim, mine).decode() == mine
        complete = judging and everyone
        lease, notice, *texts = store.multi_get(["lease", "notice", *self._beat_keys[: None if complete else 1]])
        beats = dict(enumerate(map(Beat.decode, texts)))
        return News(lease.decode(), notice.decode(), judging, complete, beats, left, released)

    def release(self, run: int) -> None:
        self._store.add(f"released/{run}", 1)

    def announce(self, notice: Notice, previous: str) -> bool:
        """Post ``notice`` unless another judge has posted one since ``previous``."""
        return self._store.compare_set("notice", previous, notice.encode()).decode() == notice.encode()

    def post_stacks(self, notice: Notice, text: str) -> None:
        self._store.set(f"stacks/{notice.name}/{self._rank}", text)
        self._store.add(f"stacks/{notice.name}", 1)

    def stacks_posted(self, notice: Notice) -> int:
        return self._store.add(f"stacks/{notice.name}", 0)

    def read_stacks(self, notice: Notice, ranks: Iterable[int]) -> dict[int, str]:
        keys = {rank: f"stacks/{notice.name}/{rank}" for rank in ranks}
        if not self._store.check(list(keys.values())):
            keys = {rank: key for rank, key in keys.items() if self._store.check([key])}
        texts = self._store.multi_get(list(keys.values())) if keys else []
        return {rank: text.decode(errors="replace") for rank, text in zip(keys, texts, strict=True)}
