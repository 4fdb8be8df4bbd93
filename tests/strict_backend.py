"""Importing this registers "strict": a CPU backend, carried by gloo, that punishes what NCCL punishes.

- It refuses NCCL's unsupported types, ops, layouts and overlaps, and lets min and max lose NaN.
- Outputs hold poison until ``wait()``, which fails if a buffer changed in the meantime. A handle dropped without
  ``wait()`` fails the next collective, or `check_finished`.
- A group runs one collective at a time, in order. Each fails unless all ranks have launched the same operation, size,
  dtype and root, and have kept one order across the groups that span the world.
- `synchronize`, and so ``Module.cpu()``, blocks behind a collective that another rank has not joined, until an abort.
- Within ``strict_streams.checked()`` a group has a stream, and ``wait()`` orders only the current one behind it.
"""

import threading
import weakref

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from tests import strict_streams
from tests.strict_streams import StrictError, current_stream

_DTYPES = {torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64}
_DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_OPS = (ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX, ReduceOp.AVG)
_POISON = 0xFF  # NaN in every float type
_DESCRIPTION_BYTES = 128

_dropped = []
_in_flight = weakref.WeakSet()
_running = set()
_world_launches = 0


def synchronize(device=None):
    """Wait for the whole device."""
    for kernel in _running.copy():
        kernel.ended.wait()
    strict_streams.synchronize()


def check_finished():
    """Fail if any collective so far has not been waited for."""
    _check_none_dropped()
    if _in_flight:
        raise StrictError(f"never waited for: {sorted(work.name for work in _in_flight)}")


def _check_none_dropped():
    if _dropped:
        names = _dropped.copy()
        _dropped.clear()
        raise StrictError(f"handle dropped before wait(): {names}")


def _flat(tensor):
    """The tensor's memory in storage order, as NCCL sees it. Writes to it leave autograd's version alone."""
    if tensor.is_sparse or tensor.dtype not in _DTYPES:
        raise StrictError(f"NCCL does not support {tensor.dtype} with layout {tensor.layout}")
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    if not any(tensor.is_contiguous(memory_format=memory_format) for memory_format in formats):
        raise StrictError(f"tensors must be contiguous, not of shape {tensor.shape} with strides {tensor.stride()}")
    return tensor.data.as_strided((tensor.numel(),), (1,))


def _bytes(flat):
    return flat.view(torch.uint8)


def _copy(flat):
    with torch._C._DisableTorchDispatch():  # no stream of the caller's makes it
        return flat.clone()


def _extent(flat):
    return f"of {flat.numel()} x {flat.dtype}"


def _overlap(a, b):
    return max(a.data_ptr(), b.data_ptr()) < min(a.data_ptr() + a.nbytes, b.data_ptr() + b.nbytes)


class _Kernel:
    """A collective as the device runs it: in the background, once the ``previous`` one of its group has ended."""

    def __init__(self, gloo, description, start, previous):
        self.ended, self.error = threading.Event(), None
        _running.add(self)
        threading.Thread(target=self._run, args=(gloo, description, start, previous), daemon=True).start()

    def end(self):
        _running.discard(self)
        self.ended.set()

    def _run(self, gloo, description, start, previous):
        try:
            if previous is not None:
                previous.ended.wait()
                self.error = previous.error
            if self.error is None and not self.ended.is_set():
                _check_all_launched(gloo, description)
                with torch.inference_mode():
                    start().wait()
        except RuntimeError as error:
            self.error = error.with_traceback(None)
        finally:
            del gloo, start  # or this thread could be the one to destroy the group, at any later time
            self.end()


def _check_all_launched(gloo, description):
    own = torch.frombuffer(bytearray(description.ljust(_DESCRIPTION_BYTES).encode()), dtype=torch.uint8)
    everyone = [torch.empty_like(own) for _ in range(gloo.size())]
    gloo.allgather([everyone], [own]).wait()
    descriptions = [bytes(row.tolist()).decode().rstrip() for row in everyone]
    if len(set(descriptions)) > 1:
        table = "".join(f"\n  rank {rank}: {text}" for rank, text in enumerate(descriptions))
        raise StrictError(f"ranks launched unlike collectives, on which NCCL hangs or mixes data:{table}")


class _Work(dist.Work):
    """gloo works on copies; ``deliver`` writes the results into the caller's tensors."""

    def __init__(self, group, name, details, start, deliver, reads, writes, result):
        super().__init__()
        self.name, self._done = name, True
        _check_none_dropped()
        group.stream.wait_stream(current_stream())
        group.stream.run(name, reads, writes)
        self._event, self._deliver, self._result = group.stream.record_event(), deliver, result
        with torch._C._DisableTorchDispatch(), torch.inference_mode():
            for flat in writes:
                _bytes(flat).fill_(_POISON)
            self._watched = [(flat, _bytes(flat).clone()) for flat in (*reads, *writes)]
        self.kernel = group.launch(f"{name} {details}", start)
        self._done = False
        _in_flight.add(self)

    def wait(self, timeout=None):
        if not self._done:
            self._done = True
            _in_flight.discard(self)
            watched, deliver = self._watched, self._deliver
            self._watched = self._deliver = None
            self.kernel.ended.wait()
            if self.kernel.error is not None:
                raise type(self.kernel.error)(*self.kernel.error.args)
            with torch._C._DisableTorchDispatch(), torch.inference_mode():
                if not all(torch.equal(_bytes(flat), before) for flat, before in watched):
                    raise StrictError(f"a buffer of {self.name} changed before wait()")
                deliver()
        self._event.wait()
        return True

    def is_completed(self):
        return self.kernel.ended.is_set()

    def get_future(self):
        self.wait()
        future = torch.futures.Future()
        future.set_result(self._result)
        return future

    def __del__(self):
        if not self._done:
            _dropped.append(self.name)


class StrictGroup(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        global _world_launches
        super().__init__(rank, size)
        if not dist.is_initialized():
            _world_launches = 0
        self._spans_world = not dist.is_initialized() or size == dist.get_world_size()
        self._last, self._kernels, self._launches = None, weakref.WeakSet(), 0
        self.stream = strict_streams.Stream("its group's stream")
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        # torch keeps a group's name and device in its backend. Calls not overridden below go to it directly.
        self._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, self._gloo)
        self._set_default_backend(dist.ProcessGroup.BackendType.GLOO)

    def getBackendName(self):
        return "strict"

    def _get_sequence_number_for_group(self):
        """NCCL counts a collective at its launch. Our gloo sees it later, and twice."""
        return self._launches

    def launch(self, description, start):
        global _world_launches
        self._launches += 1
        if self._spans_world:
            _world_launches += 1
            description += f", as launch {_world_launches} on the world's groups"
        self._last = _Kernel(self._gloo, description, start, self._last)
        self._kernels.add(self._last)
        return self._last

    def abort(self):
        """As on NCCL, this is the one way to give up collectives that were started. They just end, with no result."""
        for work in list(_in_flight):
            if work.kernel in self._kernels:
                work._done, work._deliver = True, None
                _in_flight.discard(work)
        for kernel in list(self._kernels):
            kernel.error = kernel.error or StrictError("the group was aborted")
            kernel.end()
        _dropped.clear()

    def allreduce(self, tensors, opts=None):
        tensors = [tensors] if isinstance(tensors, torch.Tensor) else tensors
        (flat,) = map(_flat, tensors)
        details, start, reduced = self._reduction(flat, opts)
        return _Work(self, "all_reduce", details, start, lambda: flat.copy_(reduced()), [], [flat], tensors)

    def broadcast(self, tensors, opts):
        (flat,) = map(_flat, tensors)
        copy = _copy(_bytes(flat))
        return _Work(
            self,
            "broadcast",
            f"{_extent(flat)} from {opts.rootRank}",
            lambda: self._gloo.broadcast([copy], opts),
            lambda: _bytes(flat).copy_(copy),
            [flat],
            [] if opts.rootRank == self.rank() else [flat],
            tensors,
        )

    def allgather(self, outputs, inputs, opts=None):
        (own,) = map(_flat, inputs)
        return self._gather([_flat(output) for output in outputs[0]], own, outputs[0])

    def all_gather_single(self, output, own, opts=None):
        return self._gather(self._slices("all_gather", _flat(output), _flat(own)), _flat(own), [output])

    def gather(self, outputs, inputs, opts):
        (own,) = map(_flat, inputs)
        return self._gather([_flat(output) for each in outputs for output in each], own, outputs, opts.rootRank)

    def reduce_scatter_single(self, output, whole, opts=None):
        own, flat = _flat(output), _flat(whole)
        self._slices("reduce_scatter", flat, own)
        details, start, reduced = self._reduction(flat, opts)

        def deliver():
            own.copy_(reduced().view(self.size(), own.numel())[self.rank()])

        return _Work(self, "reduce_scatter", details, start, deliver, [flat], [own], [output])

    def all_to_all_single(self, output, source, output_sizes, source_sizes, opts=None):
        received, sent = _flat(output), _flat(source)
        if _overlap(received, sent) or received.dtype != sent.dtype:
            raise StrictError("all_to_all needs two separate buffers of one dtype")
        arriving, leaving = _copy(received).view(output.shape), _copy(sent).view(source.shape)
        return _Work(
            self,
            "all_to_all",
            f"of uneven parts of {sent.dtype}" if output_sizes or source_sizes else _extent(sent),
            lambda: self._gloo.alltoall_base(arriving, leaving, output_sizes, source_sizes),
            lambda: received.copy_(arriving.view(-1)),
            [sent],
            [received],
            [output],
        )

    def barrier(self, opts=None):
        return _Work(self, "barrier", "", lambda: self._gloo.allreduce([torch.zeros(1)]), lambda: None, [], [], [])

    def _unchecked(name):
        """A collective that we do not use goes to gloo as it is, in its turn."""

        def call(self, *args, **kwargs):
            self._launches += 1
            if self._last is not None:
                self._last.ended.wait()
            return getattr(self._gloo, name)(*args, **kwargs)

        return call

    reduce, scatter, reduce_scatter, alltoall = map(_unchecked, ("reduce", "scatter", "reduce_scatter", "alltoall"))

    # The names before torch 2.13.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single

    def _slices(self, name, whole, own):
        if whole.dtype != own.dtype or whole.numel() != self.size() * own.numel():
            raise StrictError(f"{name} needs one dtype, and a whole buffer of {self.size()} times the part's length")
        slices = list(whole.view(self.size(), own.numel()))
        if _overlap(whole, own) and own.data_ptr() != slices[self.rank()].data_ptr():
            raise StrictError(f"{name} in place needs the part to be this rank's own slice of the whole buffer")
        return slices

    def _gather(self, slices, own, result, root=None):
        """To a ``root``, the other ranks have no ``slices``."""
        if any(part.dtype != own.dtype or part.numel() != own.numel() for part in slices):
            raise StrictError("a gather needs parts of one dtype and length")
        copies = [_copy(_bytes(own)) for _ in range(self.size() + 1)]
        return _Work(
            self,
            "all_gather" if root is None else f"gather to {root}",
            _extent(own),
            lambda: self._gloo.allgather([copies[1:]], copies[:1]),
            lambda: [_bytes(part).copy_(copy) for part, copy in zip(slices, copies[1:], strict=False)],
            [own],
            [part for part in slices if not _overlap(part, own)],
            result,
        )

    def _reduction(self, flat, opts):
        """What ranks must agree on, a function that starts reducing a copy of ``flat``, and one for the result."""
        given = getattr(opts, "reduceOp", ReduceOp.SUM if opts is None else opts)
        op = next((op for op in _OPS if given == op), None)
        if op is None or (op == ReduceOp.AVG and flat.dtype == torch.bool):
            raise StrictError(f"NCCL does not support {getattr(given, 'op', given)} on {flat.dtype}")
        copy = _copy(flat)
        if flat.is_floating_point() and op in (ReduceOp.MIN, ReduceOp.MAX):
            copy[copy.isnan()] = torch.inf if op == ReduceOp.MIN else -torch.inf
        options = dist.AllreduceOptions()
        options.reduceOp = ReduceOp.SUM if op == ReduceOp.AVG else op
        if flat.dtype == torch.bool and op == ReduceOp.SUM:
            options.reduceOp = ReduceOp.MAX

        def reduced():
            rounding = None if flat.is_floating_point() else "trunc"
            return copy.div(self.size(), rounding_mode=rounding) if op == ReduceOp.AVG else copy

        return f"{_extent(flat)} by {op.name}", lambda: self._gloo.allreduce([copy], options), reduced


# A string, unlike a list, does not make this the default backend of the device.
dist.Backend.register_backend("strict", StrictGroup, devices="cpu")

_module_to_host = torch.nn.Module.cpu
torch.nn.Module.cpu = lambda module: synchronize() or _module_to_host(module)
torch.cpu.synchronize = synchronize
