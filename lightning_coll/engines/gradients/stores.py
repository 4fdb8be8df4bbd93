"""Where summed gradients end up: whole on every rank, or one shard on each."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from torch import Tensor

from lightning_coll.engines.gradients.buckets import Bucket, real
from lightning_coll.engines.gradients.staging import Stage
from lightning_coll.engines.gradients.sums import Exchange, Sum, finish_all

_STAGES = 2


class Store(ABC):
    """The reducer calls ``send`` for each bucket, then ``drain``, then ``publish``."""

    is_sharded = False
    """Whether published gradients stay here, and ``param.grad`` is None."""

    def __init__(self, summation: Sum) -> None:
        self.summation = summation
        self.missing: dict[Bucket, set[int]] = {}
        """For each bucket that was sent, the positions that have had no gradient."""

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

    def holds_assigned(self, bucket: Bucket) -> bool:
        """Whether a parameter has a gradient other than the one that was published."""
        return any(param.grad is not None for param in bucket.params)

    def has_gradients(self) -> bool:
        """Whether there is a gradient that is not held in ``param.grad``."""
        return any(len(missing) < len(bucket.params) for bucket, missing in self.missing.items())

    def clear(self) -> None:
        """Forget what is not held in ``param.grad``."""
        self.missing.clear()


class WholeStore(Store):
    """Each ``param.grad`` becomes a view of a lasting flat buffer."""

    def __init__(self, summation: Sum) -> None:
        super().__init__(summation)
        self._buffers: dict[Bucket, tuple[Tensor, list[Tensor]]] = {}
        self._owned: dict[Bucket, list[Tensor | None]] = {}
        self._exchanges: list[Exchange] = []

    def buffer(self, bucket: Bucket) -> tuple[Tensor, list[Tensor]]:
        if bucket not in self._buffers:
            flat = bucket.zeros()
            self._buffers[bucket] = flat, bucket.views(flat)
        return self._buffers[bucket]

    def send(self, bucket: Bucket) -> None:
        flat, views = self.buffer(bucket)
        self.missing[bucket] = bucket.pack(flat, views, self.summation.scale)
        self._exchanges.append(Exchange(self.summation.all_reduce(bucket, flat)))
        if self.summation.is_relayed and len(self._exchanges) > 1:  # or all second transfers would wait for backward
            self._exchanges[-2].advance()

    def drain(self) -> None:
        exchanges, self._exchanges = self._exchanges, []
        finish_all(exchanges)

    def publish(self) -> None:
        for bucket, missing in self.missing.items():
            for i, (param, view) in enumerate(zip(bucket.params, self.buffer(bucket)[1], strict=True)):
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


class ShardStore(Store):
    """Keeps this rank's shard alone, adding to it until ``clear``. ``param.grad`` stays None."""

    is_sharded = True

    def __init__(self, summation: Sum, bucket_bytes: int) -> None:
        super().__init__(summation)
        self._stages = [Stage(2 * bucket_bytes + 2**20) for _ in range(_STAGES)]
        self._shards: dict[Bucket, tuple[Tensor, list[Tensor | None]]] = {}
        self._turn = 0

    def send(self, bucket: Bucket) -> None:
        if bucket not in self._shards:
            shard = bucket.zeros(bucket.layout.shard_size)
            self._shards[bucket] = shard, bucket.owned_views(shard)
        stage = self._stages[self._turn % _STAGES]
        self._turn += 1
        flat, views = stage.open(bucket)
        missing = bucket.pack(flat, views, self.summation.scale)
        fresh = bucket not in self.missing
        self.missing[bucket] = missing if fresh else missing & self.missing[bucket]
        steps = self.summation.reduce_scatter(bucket, flat, self._shards[bucket][0], fresh, stage.allocate)
        stage.exchange = Exchange(steps)

    def drain(self) -> None:
        for turn in range(self._turn, self._turn + _STAGES):
            self._stages[turn % _STAGES].finish()
        self._turn = 0

    def publish(self) -> None:
        """The update reads the shards through ``owned``."""

    def owned(self, bucket: Bucket) -> tuple[Tensor, list[Tensor | None]] | None:
        if bucket not in self.missing:
            return None
        shard, pieces = self._shards[bucket]
        missing = self.missing[bucket]
        return shard, [None if i in missing else piece for i, piece in enumerate(pieces)] if missing else pieces


class GatheredStore(ShardStore):
    """Sums into shards, where the order can be fixed, and gathers them into whole gradients once per step."""

    is_sharded = False

    def __init__(self, summation: Sum, bucket_bytes: int) -> None:
        super().__init__(summation, bucket_bytes)
        self._whole = WholeStore(summation)

    def publish(self) -> None:
        transfers = []
        for bucket in self.missing:
            flat, _ = self._whole.buffer(bucket)
            bucket.shard_of(flat).copy_(self._shards[bucket][0])
            transfers.append(self.summation.wire.all_gather(real(flat), bucket.label))
        for transfer in transfers:
            transfer.wait()
        self._whole.missing, self.missing = self.missing, {}
        self._whole.publish()

    def owned(self, bucket: Bucket) -> tuple[Tensor, list[Tensor | None]] | None:
        return super().owned(bucket) or self._whole.owned(bucket)


def drop_gradients(params: Iterable[Tensor]) -> None:
    for param in params:
        param.grad = None
