"""Keeps a bucket's weights in one flat tensor, so that the gather writes straight into the parameters."""

from collections.abc import Collection
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack, to_dlpack

from lightning_coll.engines.parallel import weight_guard
from lightning_coll.engines.parallel.buckets import Bucket
from lightning_coll.engines.parallel.comm_hooks import CommHook, Exchange, finish_all
from lightning_coll.engines.parallel.shardable import holders


class ParamBuffer:
    """One update is ``open``, the optimizer's step, ``close``, ``share`` and ``finish``.

    A parameter moves in at its first update. While cuDNN, a CUDA graph or a view in user code points at its old memory,
    it stays there as a guest: it is copied in before each update and out after it.
    """

    def __init__(self, bucket: Bucket, comm_hook: CommHook, stay_put: Collection[Tensor]) -> None:
        self.bucket = bucket
        self._comm_hook = comm_hook
        self.flat = torch.zeros(bucket.layout.size, dtype=bucket.params[0].dtype, device=bucket.device)
        self._homes = list(map(_with_own_storage, bucket.views(self.flat)))
        self._addresses = [home.data_ptr() for home in self._homes]
        self._cuts = bucket.cut_views(bucket.shard_of(self.flat))
        self._guests: dict[int, Tensor] = {}
        self._stay_put = stay_put
        self._exchange: Exchange | None = None
        self._stream: torch.cuda.Stream | None = None

    def open(self, may_move: bool) -> None:
        """Point each parameter at what this rank owns of it."""
        params = self.bucket.params
        self._guests = {}  # these are views too
        addresses = [param.data_ptr() for param in params]
        if addresses != self._addresses:
            self._move_in([i for i, address in enumerate(addresses) if address != self._addresses[i]], may_move)
        self._exchange = Exchange(self._comm_hook.share_update(self.bucket, self.flat))
        for i, piece in self._cuts.items():
            params[i].data = piece

    def _move_in(self, away: list[int], may_move: bool) -> None:
        params, homes = self.bucket.params, self._homes
        staying = [i for i in away if not may_move or params[i] in self._stay_put or holders(params[i]) > 1]
        self._guests = {i: params[i].data for i in staying}
        torch._foreach_copy_([homes[i] for i in away], [params[i] for i in away])
        for i in away:
            params[i].data = homes[i]

    def close(self) -> None:
        """Make the parameters whole again."""
        for i in self._cuts.keys() | self._guests.keys():
            self.bucket.params[i].data = self._guests.get(i, self._homes[i])

    def share(self) -> None:
        assert self._exchange is not None
        self._exchange.advance()
        # As a whole update would, so that every rank notices a stale graph or cache alike.
        torch.autograd.graph.increment_version(self.bucket.params)

    def finish_on_first_use(self) -> None:
        # A use through a view that user code has kept cannot be seen.
        has_views = any(holders(home) > 2 for home in self._homes)  # the home itself, and its parameter
        if self._guests or has_views or any(type(param) is not nn.Parameter for param in self.bucket.params):
            self.finish()
        else:
            self._stream = torch.cuda.current_stream(self.bucket.device) if self.flat.is_cuda else None
            weight_guard.guard(self.bucket.params, self.finish)

    def finish(self) -> None:
        exchange, self._exchange = self._exchange, None
        if exchange is None:
            return
        weight_guard.release(self.bucket.params)
        stream, self._stream = self._stream, None
        # The first use may come under any mode, and on a side stream. Later uses count on the training stream's wait.
        with torch.inference_mode(False), torch.no_grad(), torch.cuda.stream(stream) if stream else nullcontext():
            finish_all([exchange])
            for i, data in self._guests.items():
                data.copy_(self._homes[i])
        if stream is not None and (user := torch.cuda.current_stream(stream.device)) != stream:
            user.wait_stream(stream)

    def dissolve(self) -> None:
        """Give each parameter memory of its own again, without waiting for anyone."""
        weight_guard.release(self.bucket.params)
        for param, address in zip(self.bucket.params, self._addresses, strict=True):
            if param.data_ptr() == address:
                param.data = param.data.clone()


def _with_own_storage(view: Tensor) -> Tensor:
    """The same memory, through DLPack, so that saving or copying it does not take the whole bucket."""
    alone = from_dlpack(to_dlpack(view))
    # Some versions change the strides of dimensions of size 1.
    return alone if alone.stride() == view.stride() else alone.as_strided_(view.shape, view.stride())
