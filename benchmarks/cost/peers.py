"""The other ranks, on torch's ``fake`` backend. Each of them says what this rank says.

Only a broadcast cannot be answered so. A rank other than 0 is given what rank 0 has broadcast in an earlier run.
"""

import itertools
import pickle
from collections import deque
from collections.abc import Callable, Iterable
from functools import cache
from importlib import import_module
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # registers the backend
from torch import Tensor
from torch._ops import OpOverload

from benchmarks.cost.device import Device
from benchmarks.cost.hollow import by_name, is_hollow, memory_of, tensors_in
from benchmarks.cost.trace import GPUS_PER_HOST, Message, Wait

_KINDS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    **{
        kind: kind for kind in ("reduce_scatter", "reduce", "broadcast", "gather", "scatter", "barrier", "send", "recv")
    },
}
_SUM = 0
_ranks = cache(dist.get_process_group_ranks)


class Peers:
    def __init__(self, device: Device, broadcasts: Iterable[bytes | None]) -> None:
        self.broadcasts = deque(broadcasts)
        self._device = device
        self._sent: dict[tuple[str, int], Tensor] = {}
        self._works: list[dist.Work] = []  # torch holds only their C++ halves
        self._pickles = _Pickles()
        device.communicate = self._communicate

    def connect(self, rank: int, world: int) -> None:
        """The default group plays NCCL's part. A group that is asked of gloo is fake too, and keeps gloo's name."""
        dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=world)
        new_group, known = dist.new_group, dist.distributed_c10d._world.pg_map

        def new_fake_group(ranks: Any = None, timeout: Any = None, backend: Any = None, **options: Any) -> Any:
            group = new_group(ranks, timeout, "fake", **options)
            if backend == "gloo" and group in known:
                known[group] = backend, known[group][1]
            return group

        dist.new_group = new_fake_group
        self._pickles.install()
        # The one thing that the peers must not echo.
        mock.patch.object(import_module("lightning_coll.comm.groups"), "_host_identity", _NextHost).start()
        # Once per run, another rank opens a store and broadcasts its address.
        mock.patch.object(import_module("lightning_coll.strategy.resume.rescue"), "Standby", lambda: None).start()

    def _communicate(self, op: OpOverload, args: tuple, kwargs: dict[str, Any]) -> Any:
        given, tensors = by_name(op, args, kwargs), tensors_in(args)
        group = dist.ProcessGroup.unbox(given["process_group"])
        kind = next(kind for word, kind in _KINDS.items() if word in op.__name__)
        peer = next((given[name] for name in ("src", "dst", "root_rank") if name in given), None)
        on_host = dist.get_backend(group) == "gloo"
        nbytes = 0 if kind == "barrier" else max(sum(t.nbytes for t in tensors_in(value)) for value in args)
        nbytes += self._pickles.bytes_left_out(tensors[-1])
        peer = None if peer == group.rank() else peer
        ranks = _ranks(group)
        if splits := given.get("input_split_sizes"):  # only some take part
            ranks = sorted({*itertools.compress(ranks, splits), dist.get_rank()})
        hosts = len({rank // GPUS_PER_HOST for rank in ranks})
        message = Message(kind, group.group_name, len(ranks), hosts, on_host, nbytes, peer, self._device.stream)
        handle = self._device.note(message)
        if not on_host:
            self._device.place(tensors)
        is_real, arrive = not any(map(is_hollow, tensors)), None
        if kind == "broadcast":
            self._broadcast(tensors[0], is_root=peer is None)
        elif kind == "send" and is_real:
            self._sent[message.group, given["tag"]] = tensors[0].clone()
        elif kind == "recv" and is_real:  # the matching send may be started after it
            arrive = lambda: self._echo(tensors[0], (message.group, given["tag"]))  # noqa: E731
        elif is_real:
            op(*args, **kwargs)
            if kind == "all_reduce" and given["reduce_op"].op() == _SUM:
                tensors[0].mul_(group.size())
        work = _Work(self._device, handle, tensors, arrive)
        self._works.append(work)
        if not given.get("async_op", True):
            work.wait()
        if kind == "barrier" and not on_host:
            self._device.wait()
        return (args[0], work.boxed()) if len(op._schema.returns) == 2 else work.boxed()

    def _broadcast(self, tensor: Tensor, is_root: bool) -> None:
        with torch._C._DisableTorchDispatch():
            memory = None if is_hollow(tensor) else tensor.detach().view(-1).view(torch.uint8)
            if dist.get_rank() == 0:
                self.broadcasts.append(None if memory is None else torch._C.TensorBase.numpy(memory).tobytes())
            elif (sent := self.broadcasts.popleft()) and not is_root and memory is not None:
                memory.copy_(torch.frombuffer(bytearray(sent), dtype=torch.uint8))

    def _echo(self, tensor: Tensor, channel: tuple[str, int]) -> None:
        """A root that gathers objects sends nothing, so it is given its own."""
        with torch._C._DisableTorchDispatch(), torch.inference_mode():
            for sent in (self._pickles.last, self._sent.get(channel)):
                if sent is not None and (sent.shape, sent.dtype) == (tensor.shape, tensor.dtype):
                    tensor.copy_(sent)
                    return
            tensor.zero_()


class _NextHost:
    """Its copies are unpickled in rank order, each as the number of that rank's host."""

    ranks = itertools.count()

    def __reduce__(self) -> tuple:
        return _next_host, ()


def _next_host() -> int:
    return next(_NextHost.ranks) // GPUS_PER_HOST


class _Pickles:
    """Keeps the last pickle. Hollow tensors are left out of it, since W copies of them would fill the memory."""

    def __init__(self) -> None:
        self.last: Tensor | None = None
        self._left_out = 0

    def install(self) -> None:
        reduce, dumps = Tensor.__reduce_ex__, pickle.dumps

        def reduce_hollow(tensor: Tensor, protocol: int) -> Any:
            if not is_hollow(tensor):
                return reduce(tensor, protocol)
            self._left_out += tensor.nbytes
            return _zeros, (tuple(tensor.shape), tensor.dtype)

        def dumps_and_keep(*args: Any, **kwargs: Any) -> bytes:
            self._left_out = 0
            data = dumps(*args, **kwargs)
            self.last = torch.frombuffer(bytearray(data), dtype=torch.uint8)
            return data

        Tensor.__reduce_ex__, pickle.dumps = reduce_hollow, dumps_and_keep

    def bytes_left_out(self, message: Tensor) -> int:
        if self.last is None or message.dtype != torch.uint8 or is_hollow(message):
            return 0
        copies, rest = divmod(message.numel(), self.last.numel())
        return 0 if rest else copies * self._left_out


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype).expand(shape)


class _Work(dist.Work):
    """Like NCCL's, it keeps its tensors until it is waited for."""

    def __init__(self, device: Device, handle: int, tensors: list[Tensor], arrive: Callable[[], None] | None) -> None:
        super().__init__()
        self._device, self._handle, self._tensors, self._arrive = device, handle, tensors, arrive

    def wait(self, timeout: Any = None) -> bool:
        self._device.note(Wait(self._handle, self._device.stream))
        if self._arrive is not None:
            self._arrive()
        self._tensors, self._arrive = [], None
        return True

    def get_future(self) -> torch.futures.Future:
        future: torch.futures.Future = torch.futures.Future()
        future.set_result(self._tensors)
        self._device.in_flight.update({memory_of(tensor): self._handle for tensor in self._tensors})
        self._tensors = []
        return future
