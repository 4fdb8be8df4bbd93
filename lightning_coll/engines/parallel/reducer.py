"""Sends each bucket as soon as backward has filled it, in one order on all ranks."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from lightning_coll.comm.backend import Communicator
from lightning_coll.comm.control import ControlChannel
from lightning_coll.engines.parallel.autograd import accumulators, arrival_order, hooks_after, leaves_of
from lightning_coll.engines.parallel.buckets import Bucket, Buckets, SparseGradient
from lightning_coll.engines.parallel.grad_buffer import GradBuffer
from lightning_coll.engines.parallel.other_collectives import OtherCollectives
from lightning_coll.engines.parallel.replicas import average, check_same
from lightning_coll.engines.parallel.sharded_grad_buffer import ShardedGradBuffer
from lightning_coll.errors import RankMismatchError
from lightning_coll.process.call_site import user_line
from lightning_coll.process.garbage import collector_paused

# Many times faster than torch.cuda.current_stream. A build without CUDA lacks it.
_raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)


class Reducer:
    """Averages the gradients of the parameters given to ``track``. Which are trainable may change at any pass.

    One round runs from ``start`` to ``finish``. Outside a round, gradients just pile up in ``param.grad``.
    """

    def __init__(self, buckets: Buckets, grads: GradBuffer, control: ControlChannel) -> None:
        self.buckets, self.grads, self._control = buckets, grads, control
        self.others = OtherCollectives()
        self.names: dict[Tensor, str] = {}
        self.on_host: dict[Tensor, str] = {}
        """Those of ``names`` that the data channel cannot carry. They get no bucket, and take the control channel."""
        self.rounds = 0
        """Rounds that were published."""
        self.rounds_at_batches = 0, 0
        """``rounds`` as the previous batch and this one began."""
        self.before_settle: Callable[[], None] | None = None
        self.loss_code = 0
        """Set before ``finish``, which replaces it with the ranks' largest."""
        self.has_local = False
        """A gradient came outside a round."""
        self.module_hooks: list[Any] = []
        """Each module's table of backward hooks."""
        self._kind: Callable[[Tensor], Hashable] = lambda _: None
        self._plans: dict[tuple[bool, ...], tuple[str, dict[Bucket, int]]] = {}
        self._unsettled: set[Bucket] = set()
        self._accumulators: set[Any] = set()
        self._hooks: dict[Tensor, int] = {}
        """The key of our hook in each parameter's table of hooks."""
        self._tables: list[Any] = []
        self._node_hooks: list[Any] = []
        """For each large parameter, the hooks on its accumulator. They run after ours."""
        self._strays = 0
        """Buckets that have left in rounds that raised."""
        self._must_recover = False
        # The current round
        self._call = ""
        self._stream: torch.cuda.Stream | None = None
        self._order: list[Bucket] = []
        self._expected: dict[Bucket, int] = {}
        self._awaited: dict[Bucket, int] | None = None
        self._sent = 0
        self._carried = 0
        """1 if the last bucket goes with the round's control frame, which on gloo saves a message."""
        self._had_local = self._votes_last = self._holds = self._packs_ahead = self._came_late = False

    def use_buffer(self, grads: GradBuffer) -> None:
        self.grads.close()
        self.grads = grads

    def close(self, keep_last: bool) -> None:
        while self._hooks:
            self._tables.pop().pop(self._hooks.popitem()[1], None)
        self._accumulators.clear()
        self._node_hooks.clear()
        self.grads.close(keep_last)

    # Parameters and their buckets

    def track(self, names: Mapping[Tensor, str], kind: Callable[[Tensor], Hashable]) -> None:
        """Add parameters to average. Those of different ``kind`` never share a bucket."""
        self.names, self._kind = self.names | {param: name for param, name in names.items() if param.numel()}, kind
        self._plans.clear()

    def layout(self) -> list[list[str]]:
        return [[self.names[param] for param in bucket.params] for bucket in self.buckets]

    def restore_layout(self, layout: Sequence[Sequence[str]], as_is: bool) -> None:
        """Lay out as a checkpoint's run did: the backend's order of addition depends on it."""
        by_name = {name: param for param, name in self.names.items() if param not in self.on_host}
        runs = [[by_name[name] for name in names if name in by_name] for names in layout]
        if as_is:
            for run in runs:
                self.buckets.add_as_is(run)
        else:
            self.buckets.add([param for run in runs for param in run], self._kind)

    @collector_paused()
    def place(self, loss: Tensor | None = None) -> None:
        """Give every trainable parameter a bucket. Collective."""
        trainable = [name for param, name in self.names.items() if param.requires_grad]
        check_same(self._control, "trainable parameters", dict.fromkeys(trainable, "trainable"))
        if new := [param for param in self.names if param.requires_grad and self._lacks_bucket(param)]:
            order = self._control.broadcast("order of gradients", arrival_order(new, loss), self._control.ranks[0])
            self.buckets.add([new[i] for i in order], self._kind)

    def _lacks_bucket(self, param: Tensor) -> bool:
        return param not in self.buckets.places and param not in self.on_host

    def _plan(self, loss: Tensor | None) -> tuple[str, dict[Bucket, int]]:
        """The name of the round's call, and after how many gradients each of its buckets is full."""
        trainable = tuple([param.requires_grad for param in self.names])
        if trainable not in self._plans:
            with collector_paused():
                self.place(loss)
                self._pin_streams()
                counts = {bucket: self._hook_trainable(bucket) for bucket in self.buckets}
            # Ranks that have frozen different parameters are then in different calls.
            call = "gradient exchange" + f" (trainable set {len(self._plans)})" * bool(self._plans)
            self._plans[trainable] = call, {bucket: count for bucket, count in counts.items() if count}
        return self._plans[trainable]

    def _hook_trainable(self, bucket: Bucket) -> int:
        """Returns how many there are. A frozen parameter cannot be hooked until it thaws."""
        trainable = [i for i, param in enumerate(bucket.params) if param.requires_grad]
        shared = partial(self._on_gradient, bucket, None)
        for i in trainable:
            if (param := bucket.params[i]) not in self._hooks:
                hook = partial(self._on_gradient, bucket, i) if bucket.is_large(i) else shared
                handle = param.register_post_accumulate_grad_hook(hook)
                self._hooks[param] = handle.id
                self._tables.append(handle.hooks_dict_ref())
                if hook is not shared:  # for small ones, the empty table would cost too much in each pass
                    self._node_hooks += map(hooks_after, accumulators([param]))
        return len(trainable)

    @collector_paused()
    def _pin_streams(self) -> None:
        """Hooks run on the CUDA stream of their accumulator node. Keeping the nodes keeps that the training stream.

        Not before the first batch: a node from the default stream would spoil the capture of a CUDA graph.
        """
        self._accumulators.update(accumulators([param for param in self.names if param.requires_grad]))

    # Between rounds

    @property
    def is_settled(self) -> bool:
        """Whether every gradient that autograd has made so far has been averaged."""
        return not (self._unsettled or self.has_local)

    def holds_assigned_gradients(self) -> bool:
        """Whether a parameter has a gradient that no hook of ours has seen, as when user code has made it."""
        unseen = any(p.requires_grad and p.grad is not None for p in self.names if self._lacks_bucket(p))
        return unseen or any(map(self.grads.holds_assigned, self.buckets))

    def _recover(self) -> None:
        """Not while the exception is on its way: the other ranks may never send their part."""
        if self._must_recover:
            self._must_recover = False
            with torch.no_grad(), self.others.own():
                self.grads.recover()

    def begin_batch(self) -> None:
        self._recover()
        if not self._plans:
            self._pin_streams()
        self.others.begin_forward()
        self.rounds_at_batches = self.rounds_at_batches[1], self.rounds

    def defer(self, loss: Tensor) -> None:
        """Let the coming backward pass accumulate locally."""
        self._recover()
        self._unsettled.update(self._plan(loss)[1])

    def settle(self) -> None:
        """Average whatever the parameters hold now."""
        if self.before_settle:
            self.before_settle()
        self.start(None)
        self.finish()

    def complete_shards(self, all_max: Callable[[Sequence[int]], list[int]]) -> None:
        """Bring into the shards whatever any rank holds outside them. Collective."""
        self._recover()
        grads = self.grads
        assert isinstance(grads, ShardedGradBuffer)
        unsent, edits = grads.has_unsent(), grads.edits()
        unsent_anywhere, most, negated_fewest, *extremes = all_max([unsent, grads.sends, -grads.sends, edits, -edits])
        if most != -negated_fewest:
            raise RankMismatchError(
                f"{user_line() or 'User code'} uses sharded gradients, but the ranks do so after different batches. "
                "Do it after the same batch on every rank."
            )
        _check_same_edits(*extremes)
        if unsent_anywhere:
            grads.send_unsent()

    # One round

    @property
    def in_round(self) -> bool:
        return self._awaited is not None

    def start(self, loss: Tensor | None, may_keep: bool = False, may_skip: bool = False) -> None:
        """With ``may_keep``, a gradient that a hook of the user's looks at goes on accumulating on this rank.

        With ``may_skip``, buckets that no rank touches may stay out of the round.
        """
        self._recover()
        with self.others.own():
            self._call, expected = self._plan(loss)
        if not self._unsettled <= expected.keys():  # frozen since, but still holding local gradients
            expected = {b: expected.get(b, 0) for b in self.buckets if b in expected or b in self._unsettled}
        # A rank that waits inside backward for a bucket of ours would never come to a vote after it. One before it
        # costs a walk through the graph, which pays where passes take turns, as with several optimizers.
        self._votes_last = may_skip and not self.grads.waits_in_send
        if may_skip and self.grads.waits_in_send and len({self._kind(bucket.params[0]) for bucket in expected}) > 1:
            expected = {bucket: expected[bucket] for bucket in self._reached_anywhere(loss, list(expected))}
        hooked = self._yield_to_user_hooks()
        self.grads.kept_local = hooked if may_keep else ()
        if loss is not None:
            self.others.begin_backward(loss, self.grads.holding_is_free(expected))
        is_watched = bool(hooked) or any(self._node_hooks)  # a hook may look at any gradient
        self._holds = is_watched and not isinstance(self.grads, ShardedGradBuffer)
        self._packs_ahead = not (self._holds or any(self.module_hooks))
        device = next((bucket.device for bucket in expected if bucket.device.type == "cuda"), None)
        self._stream = None if device is None else torch.cuda.current_stream(device)
        self._order, self._expected, self._awaited = list(expected), expected, dict(expected)
        self._sent, self._had_local = 0, not self.is_settled
        self._carried = int(bool(expected) and not self._votes_last and self._fits_a_frame(self._order[-1]))
        self._came_late = self.has_local = False

    def _fits_a_frame(self, bucket: Bucket) -> bool:
        is_direct = self.grads.comm_hook.comm.is_gloo and bucket.device.type == "cpu"
        return is_direct and self._control.has_room(bucket.layout.size * bucket.dtype.itemsize)

    def abandon(self) -> None:
        """The pass has raised."""
        if self.in_round:
            self._strays += self._sent
        self._awaited, self._must_recover = None, True

    @torch.no_grad()
    def finish_partly(self) -> bool:
        """End the round but publish nothing yet. Returns whether a gradient came late; it waits for the next."""
        self._send_rest()
        self.grads.drain()
        self._unsettled.update(self.grads.missing)
        return self._came_late

    @torch.no_grad()
    def finish(self) -> bool:
        """End the round and publish. Returns whether a gradient came late on any rank; ``settle`` then fetches it."""
        if self._votes_last:
            self._skip_untouched()
        self._send_rest(self._control if self._carried else None)
        # The control channel comes first: it is what tells a rank that its peers are somewhere else.
        grads, edits = self.grads, self.grads.edits()
        values = [not any(grads.missing.values()), self._came_late, self.loss_code, self._strays, -self._strays]
        agreed = self._control.all_max(self._call, [*values, edits, -edits])
        someone_has_all, late, self.loss_code, most_strays, negated_fewest, *extremes = agreed
        if most_strays != -negated_fewest:
            raise RankMismatchError(
                "A backward pass has raised on some ranks only, or in different layers, so the ranks' gradients no "
                "longer pair up. Do not go on after such an exception: resume from a checkpoint."
            )
        _check_same_edits(*extremes)
        self._agree_on_missing(bool(someone_has_all))
        grads.drain()
        grads.publish()
        if self.on_host:
            self._average_on_host()
        self._unsettled.clear()
        self.rounds += 1
        return bool(late)

    def _yield_to_user_hooks(self) -> set[Tensor]:
        """Move our hooks behind the user's, whenever those were added. Returns the parameters that have some."""
        hooked: set[Tensor] = set()
        if max(map(len, self._tables), default=0) <= 1:
            return hooked
        for (param, key), table in zip(self._hooks.items(), self._tables, strict=True):
            if len(table) > 1:
                table[key] = table.pop(key)  # autograd reads the plain dict, which move_to_end leaves alone
                hooked.add(param)
        return hooked

    def _on_gradient(self, bucket: Bucket, large: int | None, param: Tensor) -> None:
        """``large`` is the position of a parameter that may be packed ahead."""
        awaited, stream = self._awaited, self._stream
        if stream is not None and awaited is not None and _raw_stream(stream.device_index) != stream.cuda_stream:
            # A hook runs on the stream where its accumulator was made, such as that of a CUDA graph's capture. A bucket
            # mixes many parameters' gradients, so all its work must be on one stream.
            stream.wait_stream(torch.cuda.current_stream(stream.device))
            if type(param.grad) is Tensor and not param.grad.is_sparse and bucket.device == stream.device:
                param.grad.record_stream(stream)  # packing frees it, and its own stream would reuse the memory at once
            with torch.cuda.stream(stream):
                return self._on_gradient(bucket, large, param)
        if bucket in self.grads.missing:
            self.grads.set_aside(*self.buckets.places[param])
        if awaited is None or bucket not in awaited:
            self.has_local = True
            self._came_late = True  # within a round, the graph has hidden it
            return
        awaited[bucket] = left = awaited[bucket] - 1
        if left > 0:
            if large is not None and self._packs_ahead:
                self.grads.pack_ahead(bucket, large)
            return
        if left < 0 and self._order.index(bucket) < self._sent:  # as when reentrant checkpointing reuses a layer
            self._came_late = True
        if self._holds:
            return
        order = self._order
        while self._sent < len(order) - self._carried and awaited[order[self._sent]] <= 0 and self.others.are_over():
            self._sent += 1
            with torch.no_grad(), self.others.own():
                self.grads.send(order[self._sent - 1])

    def _reached_anywhere(self, loss: Tensor | None, order: list[Bucket]) -> list[Bucket]:
        """The buckets for which some rank has gradients, or is about to get some."""
        leaves, places = None if self.has_local else leaves_of(loss), self.buckets.places
        reached = set(order) if leaves is None else {places[leaf][0] for leaf in leaves if leaf in places}
        flags = [bucket in reached or bucket in self._unsettled for bucket in order]
        with self.others.own():
            if self._control.all_max(f"start of {self._call}", [all(flags)])[0]:
                return order
            return list(compress(order, self._control.any_of(self._call, flags)))

    def _skip_untouched(self) -> None:
        """Take out of the round the buckets that no rank has touched."""
        order, awaited = self._order, self._awaited
        assert awaited is not None
        if self._control.all_max(self._call, [self._sent < len(order)])[0]:
            sure = len(order) if self._had_local else self._sent  # nothing says where a gradient from before is
            flags = [i < sure or awaited[bucket] != self._expected[bucket] for i, bucket in enumerate(order)]
            self._order = list(compress(order, self._control.any_of(self._call, flags)))

    def _send_rest(self, carrier: ControlChannel | None = None) -> None:
        self._awaited, comm = None, self.grads.comm_hook.comm
        try:
            for bucket in self._order[self._sent :]:
                comm.carrier = carrier if bucket is self._order[-1] else None
                self.grads.send(bucket)
        finally:
            comm.carrier = None

    def _agree_on_missing(self, someone_has_all: bool) -> None:
        missing = self.grads.missing
        if someone_has_all:
            for positions in missing.values():
                positions.clear()
            return
        slots = [(bucket, i) for bucket in missing for i in range(len(bucket.params))]
        used = self._control.any_of(self._call, [i not in missing[bucket] for bucket, i in slots])
        for bucket, i in compress(slots, used):
            missing[bucket].discard(i)

    def _average_on_host(self) -> None:
        flags = self._control.any_of(self._call, [param.grad is not None for param in self.on_host])
        gradients = []
        for param in compress(self.on_host, flags):
            if param.grad is None:
                param.grad = torch.zeros_like(param)
            if param.grad.is_sparse:
                raise SparseGradient(param)
            gradients.append(param.grad)
        average(gradients, Communicator(self._control.process_group), "gradients in host memory")


def _check_same_edits(largest: int, negated_smallest: int) -> None:
    """Takes the extremes of ``GradBuffer.edits``. Once gradients are summed, no rank can take its own out again."""
    if largest != -negated_smallest:
        raise RankMismatchError(
            "Some ranks have cleared or replaced a .grad that others have kept, after it had been summed into shards. "
            "Call zero_grad() or assign .grad alike on every rank, or use shard_gradients=False, with which "
            "accumulated gradients stay on their rank."
        )
