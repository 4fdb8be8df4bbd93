"""The last step's gradients after ``fit``. They stay in shards, in host memory, until user code asks for them."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_coll.comm.backend import Communicator
from lightning_coll.comm.groups import groups
from lightning_coll.engines.parallel.all_ranks import all_come
from lightning_coll.engines.parallel.buckets import Bucket, real
from lightning_coll.engines.parallel.placeholder import CONVERSIONS, Placeholder
from lightning_coll.errors import CollError
from lightning_coll.process.call_site import user_line
from lightning_coll.ranks import get_global_rank

_CALL = "gather of the last gradients"


class Leftover(Placeholder):
    """Moving the module and adding a backward pass gather nothing, since one rank alone may do those."""

    added: Tensor | None = None

    def note_zeroing(self) -> None:
        super().note_zeroing()
        self.added = None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._has_compatible_shallow_copy_type:  # so that Module.to assigns what a conversion returns
            return False
        if func not in CONVERSIONS or not _is_unfilled(old := args[0]):
            return super().__torch_function__(func, types, args, kwargs)
        options = {name: value for name, value in (kwargs or {}).items() if name != "memory_format"}
        probe = torch.empty((), dtype=old.dtype, device=old.device)
        if (converted := func(probe, *args[1:], **options)) is probe:
            return old
        new = Leftover(converted.expand(old.shape), old.fetch)
        new.zeroed, new.added = old.zeroed, old.added
        return new

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is not torch.ops.aten.add_.Tensor or kwargs or not _is_unfilled(self := args[0]):
            return super().__torch_dispatch__(func, types, args, kwargs)
        self.added = args[1].clone() if self.added is None else self.added.to(args[1]) + args[1]
        return self


def _is_unfilled(value: object) -> bool:
    return isinstance(value, Leftover) and value.whole is None


def drop_leftovers(params: Iterable[Tensor]) -> None:
    for param in params:
        if isinstance(param.grad, Leftover):
            param.grad = None


class LastShards:
    def __init__(self, shards: Mapping[Bucket, Tensor]) -> None:
        self._shards = {bucket: shard.cpu() for bucket, shard in shards.items()}
        self._wholes: dict[Bucket, list[Tensor]] = {}

    def stand_in(self, bucket: Bucket, i: int, unsent: Tensor | None, zeroed: bool) -> Leftover:
        leftover = Leftover(bucket.params[i], partial(self._fetch, bucket, i))
        leftover.zeroed, leftover.added = zeroed, None if zeroed or unsent is None else unsent.cpu()
        return leftover

    @torch.inference_mode(False)
    @torch.no_grad()
    def _fetch(self, bucket: Bucket, i: int, leftover: Leftover) -> None:
        if not leftover.zeroed and not self._wholes:
            self._gather(bucket.layout.shards)
        whole = torch.zeros(bucket.shapes[i]) if leftover.zeroed else self._wholes[bucket][i]
        whole = whole.to(leftover.device, leftover.dtype)
        leftover.fill(whole if leftover.added is None else whole + leftover.added.to(whole))
        if bucket.params[i].grad is leftover:
            bucket.params[i].grad = leftover.whole

    def _gather(self, world: int) -> None:
        control = groups.world.control
        if len(control.ranks) != world or not all_come(control, _CALL):
            raise CollError(
                f"Rank {get_global_rank()}: {user_line() or 'this code'} uses a .grad from fit, which is sharded, and "
                "the other ranks have not come to gather it. Do that on every rank, call zero_grad() first, or set "
                "reads_gradients = True on the LightningModule."
            )
        control.all_max(_CALL)
        comm = Communicator(control.process_group)
        while self._shards:
            bucket, shard = self._shards.popitem()
            flat = shard.new_empty(bucket.layout.size)
            bucket.shard_of(flat).copy_(shard)
            comm.all_gather(real(flat), _CALL).wait()
            self._wholes[bucket] = bucket.views(flat)
