"""Keeps buckets and rounds in step with what is trainable, which may change at any backward pass."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_coll.comm.control import ControlChannel
from lightning_coll.engines.gradients.arrival import arrival_order
from lightning_coll.engines.gradients.buckets import Bucket, Buckets
from lightning_coll.engines.gradients.reducer import Reducer
from lightning_coll.engines.gradients.replicas import check_same
from lightning_coll.engines.gradients.stores import Store


class Synchronizer:
    """Averages the gradients of the parameters given to ``track``."""

    def __init__(self, buckets: Buckets, store: Store, control: ControlChannel) -> None:
        self.buckets = buckets
        self.reducer = Reducer(store, control)
        self.names: dict[Tensor, str] = {}
        self.rounds = 0
        """Rounds that were published."""
        self._control = control
        self._kind: Callable[[Tensor], Hashable] = lambda _: None
        self._plans: dict[tuple[bool, ...], tuple[str, dict[Bucket, int]]] = {}
        self._unsettled: set[Bucket] = set()
        self._call = ""
        self._accumulators: dict[Tensor, Any] = {}

    @property
    def store(self) -> Store:
        return self.reducer.store

    @store.setter
    def store(self, store: Store) -> None:
        self.reducer.store = store

    def track(self, names: Mapping[Tensor, str], kind: Callable[[Tensor], Hashable]) -> None:
        """Set the parameters to average. Those of different ``kind`` never share a bucket."""
        self.names, self._kind = self.names | {param: name for param, name in names.items() if param.numel()}, kind
        self._plans.clear()
        self._pin_streams()

    @property
    def is_settled(self) -> bool:
        """Whether every gradient so far has been averaged."""
        return not (self._unsettled or self.reducer.has_local)

    def holds_assigned_gradients(self) -> bool:
        """Whether user code has put a gradient of its own making on a parameter."""
        return any(self.store.holds_assigned(bucket) for bucket in self.buckets)

    def defer(self, loss: Tensor) -> None:
        """Let the coming backward pass accumulate locally."""
        self._unsettled.update(self._plan(loss)[1])

    def start(self, loss: Tensor | None) -> None:
        self._call, expected = self._plan(loss)
        if not self._unsettled <= expected.keys():  # frozen since, but still holding local gradients
            expected = {b: expected.get(b, 0) for b in self.buckets if b in expected or b in self._unsettled}
        self.reducer.start(expected)

    def finish_partly(self) -> bool:
        """End the round but publish nothing yet. Returns whether a gradient came late; it waits for the next."""
        late = self.reducer.finish(None)
        self._unsettled.update(self.store.missing)
        return late

    def finish(self, may_skip: bool = False) -> bool:
        """End the round and publish. Returns whether a gradient came late; ``settle`` then fetches it."""
        if may_skip and not self._unsettled:
            self.reducer.skip_idle(self._call)
        late = self.reducer.finish(self._call)
        self._unsettled.clear()
        self.rounds += 1
        return late

    def settle(self) -> None:
        """Average whatever the parameters hold now."""
        self.start(None)
        self.finish()

    def forget(self) -> None:
        """The gradients were zeroed."""
        self.store.clear()

    def layout(self) -> list[list[str]]:
        return [[self.names[param] for param in bucket.params] for bucket in self.buckets]

    def restore_layout(self, layout: Sequence[Sequence[str]], as_is: bool) -> None:
        """Lay out as a checkpoint's run did: the backend's order of addition depends on it."""
        by_name = {name: param for param, name in self.names.items()}
        runs = [[by_name[name] for name in names if name in by_name] for names in layout]
        if as_is:
            for run in runs:
                self.buckets.add_as_is(run)
        else:
            self.buckets.add([param for run in runs for param in run], self._kind)

    def place(self, loss: Tensor | None = None) -> None:
        """Give every trainable parameter a bucket. Collective."""
        trainable = [param for param in self.names if param.requires_grad]
        check_same(self._control, "trainable parameters", {self.names[param]: "trainable" for param in trainable})
        new = [param for param in trainable if param not in self.buckets.places]
        if new:
            order = self._control.broadcast("order of gradients", arrival_order(new, loss))
            self.buckets.add([new[i] for i in order], self._kind)

    def close(self) -> None:
        self.reducer.close()
        self._accumulators.clear()

    def _plan(self, loss: Tensor | None) -> tuple[str, dict[Bucket, int]]:
        trainable = tuple([param.requires_grad for param in self.names])
        if trainable not in self._plans:
            self.place(loss)
            self._pin_streams()
            for bucket in self.buckets:
                self.reducer.watch(bucket)
            counts = {bucket: sum(param.requires_grad for param in bucket.params) for bucket in self.buckets}
            # Ranks that have frozen different parameters are then in different calls.
            call = "gradient exchange" + f" (trainable set {len(self._plans)})" * bool(self._plans)
            self._plans[trainable] = call, {bucket: count for bucket, count in counts.items() if count}
        return self._plans[trainable]

    def _pin_streams(self) -> None:
        """Hooks run on the CUDA stream of their accumulator node. Keeping the nodes keeps that one stream."""
        with torch.enable_grad():
            for param in self.names:
                if param.requires_grad and param not in self._accumulators:
                    self._accumulators[param] = torch.autograd.graph.get_gradient_edge(param).node
