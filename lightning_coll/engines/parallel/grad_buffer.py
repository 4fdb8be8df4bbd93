"""Where summed gradients end up, and the grad buffer that keeps them whole on every rank."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from lightning_coll.engines.parallel.buckets import Bucket
from lightning_coll.engines.parallel.comm_hooks import CommHook, Exchange, finish_all
from lightning_coll.process.garbage import collector_paused


class GradBuffer(ABC):
    """The reducer calls ``send`` for each bucket, then ``drain``, then ``publish``."""

    is_sharded = False
    """Whether published gradients stay here, and ``param.grad`` is a placeholder."""

    def __init__(self, comm_hook: CommHook) -> None:
        self.comm_hook = comm_hook
        self.waits_in_send = comm_hook.is_relayed
        """Whether ``send`` may wait for an earlier bucket."""
        self.missing: dict[Bucket, set[int]] = {}
        """For each bucket that was sent, the positions that have had no gradient."""
        self.kept_local: Collection[Tensor] = ()
        """Parameters whose gradients are to go on accumulating on this rank, although their bucket is sent."""

    @abstractmethod
    def send(self, bucket: Bucket) -> None:
        """Take the bucket's gradients from its parameters and start their sum."""

    @abstractmethod
    def drain(self) -> None:
        """Wait for all that was sent."""

    @abstractmethod
    def publish(self) -> None:
        """Hand over the sums. By now ``missing`` holds what no rank had."""

    @abstractmethod
    def owned(self, bucket: Bucket) -> tuple[Tensor, list[Tensor | None]] | None:
        """This rank's shard of the gradient, zero where there is none, and the same by parameter."""

    @abstractmethod
    def holds_assigned(self, bucket: Bucket) -> bool:
        """Whether a parameter has a gradient other than the one that was published."""

    def recover(self) -> None:
        """A round has ended in an exception. What it had sent must not land in the midst of the next."""
        self.drain()

    def pack_ahead(self, bucket: Bucket, i: int) -> None:  # noqa: B027
        """Autograd has left a gradient on the large parameter ``i`` of a bucket that is still to be sent."""

    def set_aside(self, bucket: Bucket, i: int) -> None:  # noqa: B027
        """Autograd has left a gradient on parameter ``i`` of a bucket that was sent."""

    def holding_is_free(self, buckets: Iterable[Bucket]) -> bool:
        """Whether it takes no more memory to send these buckets only when backward has ended."""
        return False

    def edits(self) -> int:
        """A hash of what user code has cleared or replaced since the last call, where all ranks must do alike."""
        return 0

    def has_gradients(self) -> bool:
        """Whether there is a gradient that is not held in ``param.grad``."""
        return any(len(missing) < len(bucket.params) for bucket, missing in self.missing.items())

    def held(self) -> list[Tensor]:
        """Between passes: the tensors other than ``param.grad`` in which the step's gradient has accumulated."""
        return []

    def clear(self) -> None:
        """Forget what is not held in ``param.grad``."""
        self.missing.clear()

    def close(self, keep_last: bool = False) -> None:  # noqa: B027
        """The run is over. With ``keep_last``, ``param.grad`` must go on giving the last gradients."""


class FullGradBuffer(GradBuffer):
    """Each ``param.grad`` becomes a view of a lasting flat buffer."""

    def __init__(self, comm_hook: CommHook) -> None:
        super().__init__(comm_hook)
        self._buffers: dict[Bucket, tuple[Tensor, list[Tensor]]] = {}
        self._addresses: dict[Bucket, list[int]] = {}
        self._owned: dict[Bucket, list[Tensor | None]] = {}
        self._exchanges: list[Exchange] = []
        self._ahead: dict[Bucket, set[int]] = {}

    def buffer(self, bucket: Bucket) -> tuple[Tensor, list[Tensor]]:
        if bucket not in self._buffers:
            flat = bucket.zeros()
            with collector_paused():
                self._buffers[bucket] = flat, bucket.views(flat)
            self._addresses[bucket] = list(map(Tensor.data_ptr, self._buffers[bucket][1]))
        flat, views = self._buffers[bucket]
        addresses = self._addresses[bucket]
        if list(map(Tensor.data_ptr, views)) != addresses:  # by param.grad.data = ..., which counts as an assignment
            for i, fresh in enumerate(bucket.views(flat)):
                if views[i].data_ptr() != addresses[i]:
                    views[i] = fresh
        return flat, views

    def holding_is_free(self, buckets: Iterable[Bucket]) -> bool:
        return self._buffers.keys().isdisjoint(buckets)  # else the gradients would pile up beside their buffers

    def recover(self) -> None:
        super().recover()
        self.missing.clear()
        self._ahead.clear()

    @torch.no_grad()
    def pack_ahead(self, bucket: Bucket, i: int) -> None:
        """It is still in the cache, and the next gradient can have its memory."""
        if bucket not in self._ahead:
            self.buffer(bucket)
        param, ahead = bucket.params[i], self._ahead.setdefault(bucket, set())
        if i not in ahead and param.grad is not None and not param.grad.is_sparse:
            torch.mul(param.grad, self.comm_hook.scale, out=self._buffers[bucket][1][i])
            param.grad = None
            ahead.add(i)

    def send(self, bucket: Bucket) -> None:
        flat, views = self.buffer(bucket)
        self.missing[bucket] = bucket.pack(flat, views, self.comm_hook.scale, self._ahead.pop(bucket, ()))
        self._exchanges.append(Exchange(self.comm_hook.all_reduce(bucket, flat)))
        if self.comm_hook.is_relayed and len(self._exchanges) > 1:  # or all second transfers would wait for backward
            self._exchanges[-2].advance()

    def drain(self) -> None:
        exchanges, self._exchanges = self._exchanges, []
        finish_all(exchanges)

    def publish(self) -> None:
        for bucket, missing in self.missing.items():
            for i, (param, view) in enumerate(zip(bucket.params, self._buffers[bucket][1], strict=True)):
                if param.grad is not None:  # it came late; averaging an average again does no harm
                    param.grad = view.add_(param.grad)
                elif i not in missing:
                    param.grad = view
        self.missing.clear()

    def holds_assigned(self, bucket: Bucket) -> bool:
        pairs = zip(bucket.params, self.buffer(bucket)[1], strict=True)
        return any(param.grad is not None and param.grad is not view for param, view in pairs)

    def owned(self, bucket: Bucket) -> tuple[Tensor, list[Tensor | None]]:
        flat, views = self.buffer(bucket)
        gradients = [param.grad for param in bucket.params]
        for view, gradient in zip(views, gradients, strict=True):
            if gradient is not view:  # user code has replaced or dropped it
                view.zero_() if gradient is None else view.copy_(gradient)
        if bucket not in self._owned:
            self._owned[bucket] = bucket.owned_views(bucket.shard_of(flat))
        pairs = zip(self._owned[bucket], gradients, strict=True)
        return bucket.shard_of(flat), [None if gradient is None else piece for piece, gradient in pairs]
