"""Barriers in the job's store, which tell whether all ranks came, and in which those that do not come take no part.

A control frame cannot do that: it waits for every rank, and one that has gone on may be waiting in a collective.
"""

import json
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from lightning_coll.comm.calls import turns, waiting
from lightning_coll.comm.control import ControlChannel

PATIENCE_S = 1.0
"""How long a paused rank waits for the others, beyond the time of its longest batch."""
_POLL_S = 0.01


def propose_barrier_id() -> int:
    """This rank's proposal for a barrier's name. The ranks take the largest."""
    return secrets.randbits(62)


class _StoreBarrier:
    """Writes no key until used. A thread calls ``listen`` every ``period_s``, for a rank that is busy elsewhere."""

    def __init__(self, control: ControlChannel, name: int, listen: Callable[[], None], period_s: float) -> None:
        self._control, self._closed = control, threading.Event()
        self._store = dist.PrefixStore(f"barrier/{name}", dist.distributed_c10d._get_default_store())
        self._used: tuple[str, ...] = ()

        def run() -> None:
            with suppress(RuntimeError):  # a lost store is the watchdog's to report
                while not self._closed.wait(period_s):
                    listen()

        self._listener = threading.Thread(target=run, name="coll-store-barrier", daemon=True)
        self._listener.start()

    def close(self) -> None:
        self._closed.set()
        self._listener.join(PATIENCE_S)  # the store's process may be frozen

    def _all_come(self, point: str, patience_s: float, purpose: str) -> bool:
        """Whether every rank calls this for ``point`` in time, or is excused. All that call get the same answer."""
        store, ranks, verdict, start = self._store, self._control.ranks, f"verdict/{point}", time.monotonic()
        first = store.add(f"present/{point}", 1) == 1
        with waiting(purpose, ranks):
            while not store.check([verdict]):
                waited_s = time.monotonic() - start
                complete = store.add(f"present/{point}", 0) + store.add("excused", 0) == len(ranks)
                if complete or waited_s > patience_s:
                    store.compare_set(verdict, "", str(complete))
                    continue
                if waited_s > _POLL_S:
                    store.set("asked", point)
                time.sleep(min(waited_s / 2, _POLL_S) * max(1, len(ranks) // 32))
        complete = store.get(verdict) == b"True"
        if complete:  # so all have read the previous verdict
            for key in self._used if first else ():
                store.delete_key(key)
            self._used = (verdict, f"present/{point}")
        return complete


class TrainingBarrier(_StoreBarrier):
    """Tells a rank whether all make the same call at the same place in training. The answer does not depend on timing.

    Ranks that do not make it do nothing: the thread answers for them, once they have gone past that place.
    """

    def __init__(self, control: ControlChannel, name: int, progress: Callable[[], int]) -> None:
        """``progress`` rises as each batch starts, and wherever a rank may go on to wait for the others."""
        self._progress, self._channel = progress, getattr(control.process_group, "group_name", "")
        self._waiting_at: list[Any] = []
        self._answered = ""
        super().__init__(control, name, self._answer, period_s=0.5)

    def all_call(self, call: str, patience_s: float) -> bool:
        """``patience_s`` is for a rank that neither comes nor passes, as in a raw collective that needs this one."""
        self._waiting_at = [*self._place(), call]
        try:
            return self._all_come(json.dumps(self._waiting_at), patience_s, call)
        finally:
            self._waiting_at = []

    def _place(self) -> list[int]:
        """A control message counts from its start, as a rank that has gone on gets stuck in the next one."""
        return [self._progress(), turns().get(self._channel, 0)]

    def _answer(self) -> None:
        point = self._store.get("asked").decode() if self._store.check(["asked"]) else ""
        # Of two calls at one place, the smaller is refused.
        if point not in ("", self._answered) and (self._waiting_at or self._place()) > json.loads(point):
            self._store.compare_set(f"verdict/{point}", "", "False")  # if this rank came there, the answer stands
            self._answered = point


class EvaluationBarrier(_StoreBarrier):
    """Halts ranks that run through their batches freely, once any of them has a ``stop_request``.

    Each halts before its next batch, wherever that is. If one does not come, it may be in a collective of the user's
    that needs the others' next batches. They then run on to a batch whose number they all pick alike, and try again.
    """

    def __init__(self, control: ControlChannel, name: int, drain: Callable[[], None]) -> None:
        """``drain`` waits for the device: a collective that is only queued there still needs the other ranks."""
        self._drain, self._heard, self._finished = drain, bool(control.agreed_stop), False
        self._batches = self._attempt = 0
        self._longest_s, self._last = 0.0, time.monotonic()
        super().__init__(control, name, self._listen, period_s=0.2)

    def before_batch(self) -> bool:
        """Whether all ranks have halted or finished, so that they can meet. Returns at once unless a stop is near."""
        self._longest_s = max(self._longest_s, time.monotonic() - self._last)
        halted = False
        if (self._heard or self._control.stop_request) and self._batches % 2 ** max(self._attempt - 1, 0) == 0:
            self._store.set("asked", "")
            self._drain()
            halted = self._all_come(str(self._attempt), PATIENCE_S + self._longest_s, "the stop in evaluation")
            self._attempt += 1
        self._batches += 1
        self._last = time.monotonic()
        return halted

    def finish(self) -> None:
        """This rank has no batch left, and is about to wait for the others in a control frame."""
        self._drain()
        self._finished = True

    def _listen(self) -> None:
        if self._control.stop_request:
            self._store.set("asked", "")
        self._heard = self._heard or self._store.check(["asked"])
        if self._heard and self._finished:
            self._store.add("excused", 1)  # it counts as present from now on
            self._closed.set()
