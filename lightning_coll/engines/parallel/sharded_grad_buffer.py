"""Grad buffers that keep one shard of the sum on each rank, and follow what user code does to ``param.grad``."""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lightning_coll.comm.control import ControlChannel
from lightning_coll.comm.groups import groups
from lightning_coll.engines.parallel.autograd import accumulators
from lightning_coll.engines.parallel.buckets import Bucket, real
from lightning_coll.engines.parallel.comm_hooks import CommHook, Exchange, OrderedHook, finish_all
from lightning_coll.engines.parallel.grad_buffer import FullGradBuffer, GradBuffer
from lightning_coll.engines.parallel.leftovers import LastShards
from lightning_coll.engines.parallel.placeholder import Placeholder
from lightning_coll.errors import CollError
from lightning_coll.process.call_site import user_line
from lightning_coll.process.garbage import collector_paused
from lightning_coll.ranks import get_global_rank


class StagingBuffer:
    """Reusable memory for one bucket at a time, which exists only while it is being sent."""

    def __init__(self, keep_bytes: int) -> None:
        self._keep_bytes = keep_bytes
        self._blocks: dict[tuple[torch.device, int], Tensor] = {}
        self._packed: dict[Bucket, tuple[Tensor, list[Tensor]]] = {}
        self._taken = 0
        self._device = torch.device("cpu")
        self.exchange: Exchange | None = None

    def finish(self) -> None:
        exchange, self.exchange = self.exchange, None
        finish_all([exchange] if exchange else [])

    def open(self, bucket: Bucket) -> tuple[Tensor, list[Tensor]]:
        """Wait until the stage is free; return a flat tensor with clean padding, and its views."""
        self.finish()
        self._taken, self._device = 0, bucket.device
        flat = self.allocate(bucket.layout.size, bucket.dtype)
        flat, views = self._packed.get(bucket) or (flat, bucket.views(flat))
        if flat.nbytes <= self._keep_bytes:
            self._packed[bucket] = flat, views
        return flat.index_fill_(0, bucket.padding, 0), views

    def allocate(self, size: int, dtype: torch.dtype) -> Tensor:
        """Memory that is valid until the next ``open``."""
        key, needed = (self._device, self._taken), size * dtype.itemsize
        self._taken += 1
        if needed > self._keep_bytes or not needed:  # one huge embedding must not make every stage huge
            return torch.empty(size, dtype=dtype, device=self._device)
        if key not in self._blocks or len(self._blocks[key]) < needed:
            self._blocks[key] = torch.empty(needed, dtype=torch.uint8, device=self._device)
            self._packed.clear()
        return self._blocks[key][:needed].view(dtype)


@dataclass(slots=True, eq=False)
class _Slot:
    """What the buffer knows of one parameter. A step goes through all of them, and tables by tensor would be slow."""

    bucket: Bucket
    i: int
    param: Tensor
    piece: Tensor | None
    placeholder: Placeholder | None = None
    spare: Placeholder | None = None
    """The last one that was made, to be used again unless user code has kept it."""
    unsent: Tensor | None = None
    is_trained: bool = False
    is_hooked: bool = False
    accumulator: Any = None
    hook: RemovableHandle | None = None


class ShardedGradBuffer(GradBuffer):
    """Keeps this rank's shard alone, adding to it until ``clear``.

    ``param.grad`` is a placeholder, whose use calls ``on_read``. If user code clears or replaces it, the shard follows
    before it is next used. A gradient that has not been sent yet is set aside, so that nobody takes it for the whole.
    """

    is_sharded = True

    def __init__(self, comm_hook: CommHook, bucket_bytes: int, on_read: Callable[[], None]) -> None:
        super().__init__(comm_hook)
        self.waits_in_send = True
        self._on_read = on_read
        # A second stage keeps the link busy while a bucket is packed. Within a host, gloo's link is the CPU itself.
        has_link = not comm_hook.comm.is_gloo or groups.host.size < groups.world.size
        self._stages = [StagingBuffer(2 * bucket_bytes + 2**20) for _ in range(1 + has_link)]
        self._shards: dict[Bucket, tuple[Tensor, list[Tensor | None]]] = {}
        self._turn = 0
        self._slots: dict[Bucket, list[_Slot]] = {}
        self._sends: Counter[Bucket] = Counter()
        self._edits: set[tuple[int, ...]] = set()

    # A round

    def send(self, bucket: Bucket) -> None:
        if bucket in self._shards:
            return self._send(bucket)
        with collector_paused():
            shard = bucket.zeros(bucket.layout.shard_size)
            pieces = bucket.owned_views(shard)
            self._shards[bucket] = shard, pieces
            self._slots[bucket] = [_Slot(bucket, i, param, pieces[i]) for i, param in enumerate(bucket.params)]
            self._send(bucket)

    def _send(self, bucket: Bucket) -> None:
        stage, slots = self._stages[self._turn % len(self._stages)], self._slots[bucket]
        self._turn += 1
        flat, views = stage.open(bucket)
        for slot in slots:
            if slot.placeholder is not None:
                self._uncover(slot)
        for slot in slots if self.kept_local else ():
            if slot.param in self.kept_local and slot.param.grad is not None:
                slot.unsent, slot.param.grad = slot.param.grad, None
        missing = bucket.pack(flat, views, self.comm_hook.scale)
        fresh = bucket not in self.missing
        self.missing[bucket] = missing if fresh else missing & self.missing[bucket]
        steps = self.comm_hook.reduce_scatter(bucket, flat, self._shards[bucket][0], fresh, stage.allocate)
        stage.exchange = Exchange(steps)
        self._sends[bucket] += 1
        # Used or not: another rank may have used it.
        self._cover([slot for slot in slots if slot.is_trained or slot.param.requires_grad])

    def drain(self) -> None:
        for turn in range(self._turn, self._turn + len(self._stages)):
            self._stages[turn % len(self._stages)].finish()
        self._turn = 0

    def publish(self) -> None:
        for bucket, missing in self.missing.items():
            for slot in self._slots[bucket]:
                if missing and slot.i in missing:
                    if slot.unsent is None:
                        _remove_placeholder(slot)
                elif not slot.is_trained and slot.param.grad is None:  # frozen after it had got its gradient
                    self._cover([slot])

    def owned(self, bucket: Bucket) -> tuple[Tensor, list[Tensor | None]] | None:
        if bucket not in self.missing:
            return None
        for slot in self._slots[bucket]:
            placeholder = slot.placeholder
            if placeholder is None or slot.param.grad is not placeholder or placeholder.is_touched:
                self._follow(slot, is_final=True)
        shard, pieces = self._shards[bucket]
        missing = self.missing[bucket]
        return shard, [None if i in missing else piece for i, piece in enumerate(pieces)] if missing else pieces

    def holds_assigned(self, bucket: Bucket) -> bool:
        if bucket not in self._slots:
            return any(param.grad is not None for param in bucket.params)
        return any(s.param.grad is not None and s.param.grad is not s.placeholder for s in self._slots[bucket])

    def set_aside(self, bucket: Bucket, i: int) -> None:
        slot = self._slots[bucket][i]
        if slot.placeholder is not None:  # a new accumulator has no hook yet
            self._follow(slot)
        if (gradient := slot.param.grad) is not None:
            slot.unsent = gradient
            self._cover([slot])

    def widen_unsent(self, bucket: Bucket, i: int) -> None:
        if bucket in self._slots and (slot := self._slots[bucket][i]).unsent is not None:
            slot.unsent = slot.unsent.to(bucket.dtype)

    def edits(self) -> int:
        edits, self._edits = self._edits, set()
        return hash(frozenset(edits)) // 2 if edits else 0

    def held(self) -> list[Tensor]:
        unsent = [slot.unsent for slot in self._sent_slots() if slot.unsent is not None]
        return [self._shards[bucket][0] for bucket in self.missing] + unsent

    @property
    def sends(self) -> int:
        """How many buckets have left since ``clear``."""
        return self._sends.total()

    def clear(self) -> None:
        for slot in self._sent_slots():
            _remove_placeholder(slot)
            slot.unsent, slot.is_trained = None, False
        self._sends.clear()
        super().clear()

    def close(self, keep_last: bool = False) -> None:
        if keep_last:
            last = LastShards({bucket: self._shards[bucket][0] for bucket in self.missing})
            for slot in self._sent_slots():
                if slot.placeholder is not None and slot.param.grad is slot.placeholder:
                    slot.param.grad = last.stand_in(slot.bucket, slot.i, slot.unsent, slot.placeholder.zeroed)
        self.clear()
        while self._slots:
            for slot in self._slots.popitem()[1]:
                if slot.hook is not None:
                    slot.hook.remove()
                slot.accumulator = slot.hook = slot.spare = None
        self._shards.clear()

    def _sent_slots(self) -> list[_Slot]:
        return [slot for bucket in self.missing for slot in self._slots[bucket]]

    # Reading. The caller has made sure that all ranks are here.

    def has_unsent(self) -> bool:
        slots = self._sent_slots()
        for slot in slots:
            self._follow(slot)
        return any(slot.unsent is not None for slot in slots) or any(map(self.holds_assigned, self.missing))

    @torch.no_grad()
    def send_unsent(self) -> None:
        self.kept_local = ()
        for bucket in self.missing:
            self.send(bucket)
        self.drain()

    def gather(self, control: ControlChannel) -> None:
        """Put the whole gradients in the placeholders' stead."""
        slots = self._sent_slots()
        flags = control.any_of("read of gradients", [slot.i not in self.missing[slot.bucket] for slot in slots])
        used = dict(zip(slots, flags, strict=True))
        with torch.inference_mode(False), torch.no_grad():
            for bucket in self.missing:
                flat = bucket.zeros()
                bucket.shard_of(flat).copy_(self._shards[bucket][0])
                self.comm_hook.comm.all_gather(real(flat), bucket.label).wait()
                for slot, view in zip(self._slots[bucket], bucket.views(flat), strict=True):
                    # The reader may be Module.to, which gives parameters new dtypes and accumulators.
                    slot.is_hooked, slot.spare = False, None
                    if slot.placeholder is not None:
                        whole = slot.placeholder.fill(view.to(slot.param.device, slot.param.grad_dtype))
                        slot.param.grad = whole if used[slot] else None

    def _fetch(self, slot: _Slot, placeholder: Placeholder) -> None:
        if slot.placeholder is placeholder and slot.param.grad is placeholder:
            self._on_read()
        if placeholder.whole is None:
            raise _stale(f"{user_line() or 'User code'} uses")

    # Placeholders

    def _cover(self, slots: list[_Slot]) -> None:
        unhooked, fetch = [], self._fetch
        for slot in slots:
            if slot.placeholder is None:
                # The count's own argument is the second reference.
                if slot.spare is None or slot.spare.is_touched or sys.getrefcount(slot.spare) > 2:
                    slot.spare = Placeholder(slot.param, MethodType(fetch, slot))
                slot.placeholder = slot.spare
            slot.param.grad, slot.is_trained = slot.placeholder, True
            if not slot.is_hooked and slot.param.requires_grad:
                unhooked.append(slot)
        if unhooked:
            self._hook(unhooked)

    def _hook(self, slots: list[_Slot]) -> None:
        before_accumulating = self._before_accumulating
        for slot, node in zip(slots, accumulators([slot.param for slot in slots]), strict=True):
            if slot.hook is not None:
                slot.hook.remove()
            slot.hook = node.register_prehook(MethodType(before_accumulating, slot))
            slot.accumulator, slot.is_hooked = node, True

    def _before_accumulating(self, slot: _Slot, _gradients: Any) -> None:
        if slot.placeholder is not None:
            self._uncover(slot)
            slot.placeholder = None

    def _uncover(self, slot: _Slot) -> None:
        """Leave in ``param.grad`` what has not been sent."""
        self._follow(slot)
        if slot.placeholder is not None:
            slot.param.grad, slot.unsent = slot.unsent, None

    def _follow(self, slot: _Slot, is_final: bool = False) -> None:
        """Apply to the shard what user code has done to ``param.grad``.

        A real tensor there counts as this rank's own gradient, which is averaged with the next pass, as under ``ddp``.
        If no pass follows, or sums are not scaled, the shard takes its slice.
        """
        placeholder, gradient = slot.placeholder, slot.param.grad
        if placeholder is None and (gradient is None or not is_final):
            return
        if placeholder is not None and gradient is placeholder and not placeholder.is_touched:
            return
        bucket, i = slot.bucket, slot.i
        if placeholder is not None and placeholder.whole is None:
            self._edits.add((bucket.index, i, self._sends[bucket]))
        slot.unsent = None
        if slot.piece is not None:
            slot.piece.zero_()
        if isinstance(gradient, Placeholder):
            if gradient is placeholder and gradient.whole is None:
                gradient.zeroed = gradient.is_touched = False
                return
            if gradient.whole is None:
                raise _stale("User code has assigned")
            slot.param.grad = gradient = gradient.whole
        slot.placeholder = None
        if gradient is None or not (is_final or isinstance(self.comm_hook, OrderedHook)):
            self.missing[bucket].add(i)
            return
        if slot.piece is not None:
            slot.piece.copy_(bucket.owned_part(i, gradient.detach()))
        self.missing[bucket].discard(i)
        self._cover([slot])


def _stale(culprit: str) -> CollError:
    return CollError(
        f"Rank {get_global_rank()}: {culprit} a .grad that was taken off its parameter while the gradients were "
        "sharded, so its values are gone. Keep param.grad.clone() instead, or set reads_gradients = True on the "
        "LightningModule."
    )


def _remove_placeholder(slot: _Slot) -> None:
    if slot.placeholder is not None and slot.param.grad is slot.placeholder:
        slot.param.grad = None
    slot.placeholder = None


class GatheredGradBuffer(ShardedGradBuffer):
    """Sums into shards, where the order can be fixed, and gathers them into whole gradients once per step."""

    is_sharded = False

    def __init__(self, comm_hook: CommHook, bucket_bytes: int, on_read: Callable[[], None]) -> None:
        super().__init__(comm_hook, bucket_bytes, on_read)
        self._whole = FullGradBuffer(comm_hook)

    def publish(self) -> None:
        transfers = []
        for bucket in self.missing:
            flat, _ = self._whole.buffer(bucket)
            bucket.shard_of(flat).copy_(self._shards[bucket][0])
            transfers.append(self.comm_hook.comm.all_gather(real(flat), bucket.label))
        for transfer in transfers:
            transfer.wait()
        self._whole.missing = self.missing.copy()
        self.clear()
        self._whole.publish()

    def owned(self, bucket: Bucket) -> tuple[Tensor, list[Tensor | None]] | None:
        return super().owned(bucket) or self._whole.owned(bucket)
