"""Comm hooks that send fewer bytes. A new one needs its class here, and its name in ``COMPRESSIONS``."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_coll.comm.backend import Allocate, Communicator, Transfer
from lightning_coll.comm.control import ControlChannel
from lightning_coll.comm.grid import Grid, find_grid
from lightning_coll.comm.groups import groups
from lightning_coll.engines.parallel.buckets import Bucket, real
from lightning_coll.engines.parallel.comm_hooks import CommHook, Steps
from lightning_coll.engines.parallel.options import ParallelOptions
from lightning_coll.engines.parallel.rank_copies import RankCopies
from lightning_coll.engines.parallel.replicas import average, to_host

_CHUNK = 2**17


class BFloat16:
    """Has float32's range, so a cast is enough."""

    dtype = torch.bfloat16
    header = 0

    def encode(self, rows: Tensor, out: Tensor) -> None:
        out.copy_(rows)

    def decode(self, coded: Tensor, out: Tensor) -> None:
        out.copy_(coded)

    def add(self, coded: Tensor, total: Tensor) -> None:
        for piece, addend in _pieces(total, coded):
            piece.add_(addend)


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

    def decode(self, coded: Tensor, out: Tensor) -> None:
        torch.mul(coded[..., self.header :], self._scale(coded), out=out)

    def add(self, coded: Tensor, total: Tensor) -> None:
        scale = self._scale(coded)
        for piece, addend in _pieces(total, coded[..., self.header :]):
            piece.addcmul_(addend, scale)

    def _scale(self, coded: Tensor) -> Tensor:
        return torch.exp2(coded[..., :1].float())


class HalfPrecisionHook(CommHook):
    """16 bits: slices travel rounded, with no arithmetic on the way, and their owner adds them in at least 32.

    On a ``grid``, each host first adds its slices unrounded. Otherwise each of its ranks would send the network a whole
    bucket, where a ring sends one for all of them.
    """

    is_relayed = True

    def __init__(self, comm: Communicator, codec: BFloat16 | Float16, grid: Grid | None) -> None:
        super().__init__(comm)
        self._codec, self._grid = codec, grid

    def all_reduce(self, bucket: Bucket, flat: Tensor) -> Steps:
        rows = self._rows(flat)
        own = bucket.shard_of(flat)
        coded = self._buffer(rows)
        yield from self._sum_slices(
            bucket, rows, coded, own, True, lambda size, dtype: flat.new_empty(size, dtype=dtype)
        )
        self._codec.encode(rows[self.comm.rank], coded[self.comm.rank])
        yield self.comm.all_gather(coded.view(-1), bucket.label)
        self._codec.decode(coded, rows)  # the owner too takes the rounded sum, or replicas would part

    def reduce_scatter(self, bucket: Bucket, flat: Tensor, shard: Tensor, fresh: bool, allocate: Allocate) -> Steps:
        rows = self._rows(flat)
        coded = allocate(self._coded_size(rows), self._codec.dtype).view(len(rows), -1)
        return self._sum_slices(bucket, rows, coded, shard, fresh, allocate)

    def _sum_slices(
        self, bucket: Bucket, rows: Tensor, coded: Tensor, shard: Tensor, fresh: bool, allocate: Allocate
    ) -> Steps:
        rank, all_to_all, wide = self.comm.rank, self.comm.all_to_all, torch.promote_types(rows.dtype, torch.float32)
        if grid := self._grid:  # from here on there is one row per host
            rows = _sum_within(grid.host, rows, wide, bucket.label)
            rank, all_to_all, coded = rank // grid.host.size, grid.all_to_all_by_host, coded[: len(rows)]
        others = slice(0, rank), slice(rank + 1, None)  # this rank's own slice is never rounded
        for some in others:
            self._codec.encode(rows[some], coded[some])
        if self.comm.is_gloo:  # a pass over memory costs more than a call
            transfer, parts = self.comm.trade_slices(coded.view(-1), bucket.label, allocate)
            yield transfer
            total = rows[rank].to(wide)
            for part in parts[:rank] + parts[rank + 1 :]:
                self._codec.add(part, total)
        else:  # as few kernels on any number of ranks, and the rows that have left make room for those that come
            received = allocate(coded.numel(), coded.dtype)
            yield all_to_all(received, coded.view(-1), bucket.label)
            for some in others:
                self._codec.decode(received.view_as(coded)[some], rows[some])
            total = rows.sum(0, dtype=wide)
        (real(shard).copy_ if fresh else real(shard).add_)(total)

    def share_update(self, bucket: Bucket, weights: Tensor) -> Steps:
        """Send the rounded *change*: rounding the weights themselves would lose small updates altogether."""
        rows, rank = self._rows(weights), self.comm.rank
        if rows.element_size() == 2:
            yield from super().share_update(bucket, weights)
            return
        before = rows[rank].clone()
        yield Transfer(bucket.label, self.comm.ranks)
        coded = self._buffer(rows)
        self._codec.encode(rows[rank].sub_(before), coded[rank])
        rows[rank].copy_(before)
        del before
        yield self.comm.all_gather(coded.view(-1), f"weights of {bucket.label}")
        self._codec.add(coded, rows)

    def close(self) -> None:
        super().close()
        self._grid = None

    def _rows(self, flat: Tensor) -> Tensor:
        return real(flat).view(self.comm.size, -1)

    def _coded_size(self, rows: Tensor) -> int:
        return rows.numel() + len(rows) * self._codec.header

    def _buffer(self, rows: Tensor) -> Tensor:
        return rows.new_empty(self._coded_size(rows), dtype=self._codec.dtype).view(len(rows), -1)


def _sum_within(host: Communicator, rows: Tensor, dtype: torch.dtype, label: str) -> Tensor:
    """The host's sum of the rows whose owners have this rank's place on their hosts."""
    by_place = rows.view(-1, host.size, rows.shape[1]).transpose(0, 1)
    by_place = by_place.to(dtype, copy=True, memory_format=torch.contiguous_format)
    host.reduce_scatter(by_place.view(-1), label).wait()  # as a step of its own, it would hold up the slow transfer
    return by_place[host.rank].clone()


def _pieces(total: Tensor, part: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    # On a CPU, adding another dtype first converts all of it. In chunks, that copy stays in the cache.
    size = _CHUNK if total.is_cpu else max(total.shape[-1], 1)
    return zip(total.split(size, -1), part.split(size, -1), strict=True)


@dataclass
class Memory:
    """What one matrix carries from step to step."""

    error: Tensor
    """What this rank has not got across yet; it joins the next gradient."""
    right: Tensor
    """The last right factor, from which the next power iteration starts."""


class PowerSGDHook(CommHook):
    """Each matrix travels as two thin factors (Vogels, Karimireddy and Jaggi, 2019).

    torch's hook takes only its own wrapper's buckets and keeps its state by bucket number, so it cannot serve here.
    """

    has_error_feedback = True

    def __init__(self, comm: Communicator, rank: int) -> None:
        super().__init__(comm)
        self._rank = rank
        self._memories: dict[Tensor, Memory] = {}
        self._copies = RankCopies("PowerSGD's errors", "Their sum is saved, which changes only the rounding.")

    def all_reduce(self, bucket: Bucket, flat: Tensor) -> Steps:
        matrices, plain = [], []
        for param, view in zip(bucket.params, bucket.views(flat), strict=True):
            if self._is_worth_it(view):
                memory = self._memories.get(param) or self._memories.setdefault(param, self._new_memory(view))
                memory.error += view.reshape_as(memory.error)
                matrices.append((view, memory))
            else:
                plain.append(view)
        lefts = [_product(memory.error, memory.right) for _, memory in matrices]
        yield from self._sum_each(bucket, lefts + plain)
        lefts = [torch.linalg.qr(left).Q for left in lefts]
        rights = [_product(memory.error.T, left) for (_, memory), left in zip(matrices, lefts, strict=True)]
        yield from self._sum_each(bucket, rights)
        for (view, memory), left, right in zip(matrices, lefts, rights, strict=True):
            approximation = _product(left, right.T)
            view.copy_(approximation.view(view.shape))
            # A step that is skipped for a NaN must not poison the later ones.
            memory.error.sub_(approximation, alpha=self.scale).nan_to_num_(0, 0, 0)
            # Nor may a zero gradient: a power iteration never leaves a zero column.
            memory.right = torch.where(right.isfinite().all() & right.any(0), right, memory.right)

    def state_dict(self, names: Mapping[Tensor, str], control: ControlChannel) -> dict[str, Any]:
        own = {names[param]: memory.error for param, memory in self._memories.items()}
        errors = self._copies.gather(own, control)
        if errors is None:  # as if one rank held them all
            own = to_host(own)
            average(list(own.values()), groups.world.comm, "save of PowerSGD's errors")
            errors = [{name: mean.mul_(len(control.ranks)) for name, mean in own.items()}]
        rights = {names[param]: memory.right.cpu() for param, memory in self._memories.items()}
        return {"powersgd": {"errors": errors, "right": rights}}

    def load_state_dict(self, state: Mapping[str, Any], names: Mapping[Tensor, str]) -> None:
        self._memories.clear()
        saved, comm = state.get("powersgd") or {"right": {}}, self.comm
        for param, name in names.items():
            right = saved["right"].get(name)
            if right is not None and right.shape[1] == self._rank:
                errors = [errors[name] for errors in saved["errors"]]
                # The method is linear: only the sum of the ranks' errors matters, apart from rounding.
                error = errors[comm.rank] if len(errors) == comm.size else torch.stack(errors).sum(0) / comm.size
                self._memories[param] = Memory(error.to(param.device, copy=True), right.to(param.device, copy=True))

    def close(self) -> None:
        super().close()
        self._memories = {param: Memory(m.error.cpu(), m.right.cpu()) for param, m in self._memories.items()}

    def _is_worth_it(self, view: Tensor) -> bool:
        if view.dim() < 2 or view.is_complex():
            return False
        return 2 * self._rank * (len(view) + view[0].numel()) <= view.numel()

    def _new_memory(self, view: Tensor) -> Memory:
        dtype = torch.promote_types(view.dtype, torch.float32)
        same_on_all_ranks = torch.Generator().manual_seed(view.numel())
        right = torch.randn(view[0].numel(), self._rank, generator=same_on_all_ranks, device="cpu")
        return Memory(view.new_zeros(len(view), view[0].numel(), dtype=dtype), right.to(view.device, dtype))

    def _sum_each(self, bucket: Bucket, tensors: list[Tensor]) -> Steps:
        if tensors:
            joined = torch.cat([tensor.reshape(-1) for tensor in tensors])
            yield from super().all_reduce(bucket, joined)
            for tensor, total in zip(tensors, joined.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(total.view(tensor.shape))


def _product(left: Tensor, right: Tensor) -> Tensor:
    with torch.autocast(left.device.type, enabled=False):  # manual optimization runs backward under autocast
        return left @ right


COMPRESSIONS: dict[str, Callable[[Communicator, ParallelOptions], CommHook]] = {
    "bf16": lambda comm, _: HalfPrecisionHook(comm, BFloat16(), find_grid(comm)),
    "fp16": lambda comm, _: HalfPrecisionHook(comm, Float16(), find_grid(comm)),
    "powersgd": lambda comm, options: PowerSGDHook(comm, options.powersgd_rank),
}
