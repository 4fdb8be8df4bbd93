"""The watchdog's keys in the job's store. Any method may block for as long as the store's process is frozen."""

from collections.abc import Iterable
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from lightning_coll.engines.watchdog.heartbeat import Alert, Heartbeat, State


class Reply(NamedTuple):
    lease: str
    """The leader's rank and sequence."""
    alert: str
    leading: bool
    complete: bool
    beats: dict[int, Heartbeat]
    """Everyone's if ``complete``, else rank 0's."""
    left: int
    released: int
    """How many ranks have left the run, and how many are done with the store. Asked for only by one that has left."""


class HeartbeatStore:
    """A rank makes two or three requests per beat whatever the job's size; only the leader reads all beats."""

    def __init__(self, store: dist.Store, job: str, rank: int, size: int) -> None:
        connection = store.clone()  # type: ignore[attr-defined]  # the training thread can block the shared one
        connection.set_timeout(timedelta(days=20))
        self.client = dist.PrefixStore(f"watchdog/{job}", connection)
        self._rank = rank
        self._beat_keys = [f"beat/{peer}" for peer in range(size)]
        self._counted_run = 0

    def prepare(self) -> None:
        """On one rank, before any other use: reading a missing key would wait."""
        values = [Heartbeat(rank=rank).encode() for rank in range(len(self._beat_keys))]
        keys = [*self._beat_keys, "lease", "alert"]
        self.client.multi_set(keys, [*values, "0", Alert().encode()])  # type: ignore[attr-defined]
        self.client.check(keys)

    def exchange(self, beat: Heartbeat, claim: str | None = None, everyone: bool = True) -> Reply:
        """Post ``beat`` and read the reply. ``claim`` is the lease to replace in order to be the leader."""
        store, mine = self.client, f"{self._rank}:{beat.sequence}"
        store.set(self._beat_keys[self._rank], beat.encode())
        left = released = 0
        if beat.left and beat.state != State.LOST_PEER:
            left = store.add(f"left/{beat.run}", int(self._counted_run != beat.run))
            self._counted_run = beat.run
            released = store.add(f"released/{beat.run}", 0) if self._rank == 0 else 0
        leading = claim is not None
        if leading and self._rank == 0:  # it always takes over: the store may end with it, so it should go last
            store.set("lease", mine)
        elif claim is not None:
            leading = store.compare_set("lease", claim, mine).decode() == mine
        complete = leading and everyone
        lease, alert, *texts = store.multi_get(["lease", "alert", *self._beat_keys[: None if complete else 1]])
        beats = dict(enumerate(map(Heartbeat.decode, texts)))
        return Reply(lease.decode(), alert.decode(), leading, complete, beats, left, released)

    def heartbeats(self) -> list[Heartbeat]:
        return list(map(Heartbeat.decode, self.client.multi_get(self._beat_keys)))

    def release(self, run: int) -> None:
        self.client.add(f"released/{run}", 1)

    def announce(self, alert: Alert, previous: str) -> bool:
        """Post ``alert`` unless another leader has posted one since ``previous``."""
        return self.client.compare_set("alert", previous, alert.encode()).decode() == alert.encode()

    def job_has_ended(self) -> bool:
        return Alert.decode(self.client.get("alert")).fatal

    def count_shutdown(self, unwinding: int, extensions: int) -> tuple[int, int]:
        """Add to the ranks that have yet to reach their exit, and to their requests for more time. Returns both."""
        return self.client.add("shutdown/unwinding", unwinding), self.client.add("shutdown/extensions", extensions)

    def post_stacks(self, alert: Alert, text: str) -> None:
        self.client.set(f"stacks/{alert.name}/{self._rank}", text)
        self.client.add(f"stacks/{alert.name}", 1)

    def stacks_posted(self, alert: Alert) -> int:
        return self.client.add(f"stacks/{alert.name}", 0)

    def read_stacks(self, alert: Alert, ranks: Iterable[int]) -> dict[int, str]:
        keys = {rank: f"stacks/{alert.name}/{rank}" for rank in ranks}
        if not self.client.check(list(keys.values())):
            keys = {rank: key for rank, key in keys.items() if self.client.check([key])}
        texts = self.client.multi_get(list(keys.values())) if keys else []
        return {rank: text.decode(errors="replace") for rank, text in zip(keys, texts, strict=True)}
