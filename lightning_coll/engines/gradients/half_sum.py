"""16 bits on the wire, summed in 32."""

import torch
from torch import Tensor

from lightning_coll.comm.backend import Allocate, Transfer, Wire
from lightning_coll.engines.gradients.buckets import Bucket, real
from lightning_coll.engines.gradients.sums import Steps, Sum

_CHUNK = 2**17


class BFloat16:
    """Has float32's range, so a cast is enough."""

    dtype = torch.bfloat16
    header = 0

    def encode(self, rows: Tensor, out: Tensor) -> None:
        out.copy_(rows)

    def decode(self, coded: Tensor) -> Tensor:
        return coded


class Float16:
    """Each row is scaled by a power of two to fill float16's narrow range, and carries that exponent."""

    dtype = torch.float16
    header = 8  # keeps rows aligned to 16 bytes

    def encode(self, rows: Tensor, out: Tensor) -> None:
        low, high = torch.aminmax(rows, dim=-1, keepdim=True)
        largest = torch.maximum(high, -low).float()
        exponent = (torch.frexp(largest).exponent - 15).clamp(-120, 120).float()
        out[..., : self.header] = exponent
        torch.mul(rows, torch.exp2(-exponent), out=out[..., self.header :])

    def decode(self, coded: Tensor) -> Tensor:
        return coded[..., self.header :] * torch.exp2(coded[..., :1].float())


class HalfSum(Sum):
    """Slices travel rounded, with no arithmetic on the way; their owner adds them in at least 32 bits."""

    is_relayed = True

    def __init__(self, wire: Wire, name: str) -> None:
        super().__init__(wire)
        self._codec = BFloat16() if name == "bf16" else Float16()

    def all_reduce(self, bucket: Bucket, flat: Tensor) -> Steps:
        rows = self._rows(flat)
        own = bucket.shard_of(flat)
        coded = self._buffer(rows)
        yield from self._sum_slices(
            bucket, rows, coded, own, True, lambda size, dtype: flat.new_empty(size, dtype=dtype)
        )
        self._codec.encode(rows[self.wire.rank], coded[self.wire.rank])
        yield self.wire.all_gather(coded.view(-1), bucket.label)
        rows.copy_(self._codec.decode(coded))  # the owner too takes the rounded sum, or replicas would part

    def reduce_scatter(self, bucket: Bucket, flat: Tensor, shard: Tensor, fresh: bool, allocate: Allocate) -> Steps:
        rows = self._rows(flat)
        coded = allocate(self._coded_size(rows), self._codec.dtype).view(len(rows), -1)
        return self._sum_slices(bucket, rows, coded, shard, fresh, allocate)

    def _sum_slices(
        self, bucket: Bucket, rows: Tensor, coded: Tensor, shard: Tensor, fresh: bool, allocate: Allocate
    ) -> Steps:
        rank = self.wire.rank
        for others in (slice(0, rank), slice(rank + 1, None)):
            self._codec.encode(rows[others], coded[others])
        transfer, parts = self.wire.trade_slices(coded.view(-1), bucket.label, allocate)
        yield transfer
        total = rows[rank].to(torch.promote_types(rows.dtype, torch.float32))
        for part in parts[:rank] + parts[rank + 1 :]:
            _add(total, self._codec.decode(part))
        (real(shard).copy_ if fresh else real(shard).add_)(total)

    def share_update(self, bucket: Bucket, weights: Tensor) -> Steps:
        """Send the rounded *change*: rounding the weights themselves would lose small updates altogether."""
        rows, rank = self._rows(weights), self.wire.rank
        if rows.element_size() == 2:
            yield from super().share_update(bucket, weights)
            return
        before = rows[rank].clone()
        yield Transfer(bucket.label, self.wire.ranks)
        coded = self._buffer(rows)
        self._codec.encode(rows[rank].sub_(before), coded[rank])
        rows[rank].copy_(before)
        del before
        yield self.wire.all_gather(coded.view(-1), f"weights of {bucket.label}")
        _add(rows, self._codec.decode(coded))

    def _rows(self, flat: Tensor) -> Tensor:
        return real(flat).view(self.wire.size, -1)

    def _coded_size(self, rows: Tensor) -> int:
        return rows.numel() + len(rows) * self._codec.header

    def _buffer(self, rows: Tensor) -> Tensor:
        return rows.new_empty(self._coded_size(rows), dtype=self._codec.dtype).view(len(rows), -1)


def _add(total: Tensor, part: Tensor) -> None:
    # On a CPU, adding another dtype first converts all of it. In chunks, that copy stays in the cache.
    size = _CHUNK if total.is_cpu else max(total.shape[-1], 1)
    for piece, addend in zip(total.split(size, -1), part.split(size, -1), strict=True):
        piece.add_(addend)
