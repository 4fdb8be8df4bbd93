"""Sends each bucket as soon as backward has filled it, in one order on all ranks."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lightning_coll.comm.control import ControlChannel
from lightning_coll.engines.gradients.buckets import Bucket
from lightning_coll.engines.gradients.stores import Store


class Reducer:
    """One round runs from ``start`` to ``finish``. Outside a round, gradients just pile up in ``param.grad``."""

    def __init__(self, store: Store, control: ControlChannel) -> None:
        self.store = store
        self._control = control
        self._hooks: dict[Tensor, RemovableHandle] = {}
        self._order: list[Bucket] = []
        self._expected: dict[Bucket, int] = {}
        self._awaited: dict[Bucket, int] | None = None
        self._sent = 0
        self._had_local = False
        self.came_late = False
        """A gradient came for a bucket that had left, as when reentrant checkpointing reuses a layer."""
        self.has_local = False
        """A gradient came outside a round."""

    def watch(self, bucket: Bucket) -> None:
        """Hook the bucket's parameters; a frozen one cannot be hooked until it thaws."""
        hook = partial(self._on_gradient, bucket)
        for param in bucket.params:
            if param.requires_grad and param not in self._hooks:
                self._hooks[param] = param.register_post_accumulate_grad_hook(hook)

    def close(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def start(self, expected: dict[Bucket, int]) -> None:
        """Begin a round over these buckets, each of which is full after so many gradients."""
        self._order, self._expected, self._awaited = list(expected), expected, dict(expected)
        self._sent, self._had_local = 0, self.has_local
        self.came_late = self.has_local = False

    def abandon(self) -> None:
        self._awaited = None

    def skip_idle(self, call: str) -> list[Bucket]:
        """Take out of the round, and return, the buckets that no rank has touched."""
        assert self._awaited is not None
        if not self._control.vote(call, [self._sent < len(self._order)])[0]:
            return []
        order, awaited = self._order, self._awaited
        sure = len(order) if self._had_local else self._sent  # nothing says where a gradient from before is
        flags = [i < sure or awaited[bucket] != self._expected[bucket] for i, bucket in enumerate(order)]
        touched = self._control.any_of(call, flags)
        self._order = [bucket for bucket, flag in zip(order, touched, strict=True) if flag]
        return [bucket for bucket, flag in zip(order, touched, strict=True) if not flag]

    @torch.no_grad()
    def finish(self, call: str | None) -> bool:
        """Send what is left and wait. With a ``call``, also agree on what is unused, and publish.

        Returns whether any rank had a late gradient, which a further round must fetch.
        """
        self._awaited = None
        store = self.store
        for bucket in self._order[self._sent :]:
            store.send(bucket)
        if call is None:
            store.drain()
            return self.came_late
        # The vote comes first: it is what tells a rank that its peers are somewhere else.
        someone_has_all, late = self._control.vote(call, [not any(store.missing.values()), self.came_late])
        self._agree_on_missing(call, bool(someone_has_all))
        store.drain()
        store.publish()
        return bool(late)

    def _agree_on_missing(self, call: str, someone_has_all: bool) -> None:
        missing = self.store.missing
        if someone_has_all:
            for positions in missing.values():
                positions.clear()
            return
        slots: Sequence = [(bucket, i) for bucket in missing for i in range(len(bucket.params))]
        used = self._control.any_of(call, [i not in missing[bucket] for bucket, i in slots])
        for (bucket, i), is_used in zip(slots, used, strict=True):
            if is_used:
                missing[bucket].discard(i)

    def _on_gradient(self, bucket: Bucket, _param: Tensor) -> None:
        awaited = self._awaited
        if awaited is None or bucket not in awaited:
            self.has_local = True
            return
        awaited[bucket] = left = awaited[bucket] - 1
        if left > 0:
            return
        order = self._order
        if left < 0 and order.index(bucket) < self._sent:
            self.came_late = True
        with torch.no_grad():
            while self._sent < len(order) and awaited[order[self._sent]] <= 0:
                self._sent += 1
                self.store.send(order[self._sent - 1])
