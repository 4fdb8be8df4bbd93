"""Importing this registers "strict": a CPU backend, carried by gloo, that punishes what NCCL punishes.

It refuses NCCL's unsupported types, ops, layouts and overlaps, and lets min and max lose NaN. Outputs hold poison
until ``wait()``, which fails if a buffer changed in the meantime. A handle dropped without ``wait()`` fails the next
collective, or `check_finished`.
"""

import weakref

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

_DTYPES = {torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64}
_DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_OPS = (ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX, ReduceOp.AVG)
_POISON = 0xFF  # NaN in every float type

_dropped = []
_in_flight = weakref.WeakSet()


class StrictError(RuntimeError):
    """A use that NCCL would refuse, or answer with wrong data."""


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


def _overlap(a, b):
    return max(a.data_ptr(), b.data_ptr()) < min(a.data_ptr() + a.nbytes, b.data_ptr() + b.nbytes)


class _Work(dist.Work):
    """gloo works on copies; ``deliver`` writes the results into the caller's tensors."""

    def __init__(self, name, start, deliver, reads, writes, result):
        super().__init__()
        self.name, self._done = name, True
        _check_none_dropped()
        self._inner, self._deliver, self._result = start(), deliver, result
        with torch.inference_mode():
            for flat in writes:
                _bytes(flat).fill_(_POISON)
        self._watched = [(flat, _bytes(flat).clone()) for flat in (*reads, *writes)]
        self._done = False
        _in_flight.add(self)

    def wait(self, timeout=None):
        if not self._done:
            self._done = True
            _in_flight.discard(self)
            watched, deliver, inner = self._watched, self._deliver, self._inner
            self._watched = self._deliver = self._inner = None
            inner.wait()
            if not all(torch.equal(_bytes(flat), before) for flat, before in watched):
                raise StrictError(f"a buffer of {self.name} changed before wait()")
            with torch.inference_mode():
                deliver()
        return True

    def is_completed(self):
        return self._done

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
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        # torch keeps a group's name and device in its backend. Calls not overridden below go to it directly.
        self._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, self._gloo)
        self._set_default_backend(dist.ProcessGroup.BackendType.GLOO)

    def getBackendName(self):
        return "strict"

    def abort(self):
        """As on NCCL, this is the one way to give up collectives that were started."""
        for work in list(_in_flight):
            work._done = True
        _in_flight.clear()
        _dropped.clear()

    def allreduce(self, tensors, opts=None):
        tensors = [tensors] if isinstance(tensors, torch.Tensor) else tensors
        (flat,) = map(_flat, tensors)
        start, reduced = self._reduction(flat, opts)
        return _Work("all_reduce", start, lambda: flat.copy_(reduced()), [], [flat], tensors)

    def broadcast(self, tensors, opts):
        (flat,) = map(_flat, tensors)
        copy = _bytes(flat).clone()
        return _Work(
            "broadcast",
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

    def reduce_scatter_single(self, output, whole, opts=None):
        own, flat = _flat(output), _flat(whole)
        self._slices("reduce_scatter", flat, own)
        start, reduced = self._reduction(flat, opts)

        def deliver():
            own.copy_(reduced().view(self.size(), own.numel())[self.rank()])

        return _Work("reduce_scatter", start, deliver, [flat], [own], [output])

    def all_to_all_single(self, output, source, output_sizes, source_sizes, opts=None):
        received, sent = _flat(output), _flat(source)
        if _overlap(received, sent) or received.dtype != sent.dtype:
            raise StrictError("all_to_all needs two separate buffers of one dtype")
        arriving, leaving = received.clone().view(output.shape), sent.clone().view(source.shape)
        return _Work(
            "all_to_all",
            lambda: self._gloo.alltoall_base(arriving, leaving, output_sizes, source_sizes),
            lambda: received.copy_(arriving.view(-1)),
            [sent],
            [received],
            [output],
        )

    def barrier(self, opts=None):
        return _Work("barrier", lambda: self._gloo.allreduce([torch.zeros(1)]), lambda: None, [], [], [])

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

    def _gather(self, slices, own, result):
        if any(part.dtype != own.dtype or part.numel() != own.numel() for part in slices):
            raise StrictError("all_gather needs parts of one dtype and length")
        copies = [_bytes(own).clone() for _ in range(self.size() + 1)]
        return _Work(
            "all_gather",
            lambda: self._gloo.allgather([copies[1:]], copies[:1]),
            lambda: [_bytes(part).copy_(copy) for part, copy in zip(slices, copies[1:], strict=True)],
            [own],
            [part for part in slices if not _overlap(part, own)],
            result,
        )

    def _reduction(self, flat, opts):
        """A function that starts reducing a copy of ``flat``, and one that gives the result afterwards."""
        given = getattr(opts, "reduceOp", ReduceOp.SUM if opts is None else opts)
        op = next((op for op in _OPS if given == op), None)
        if op is None or (op == ReduceOp.AVG and flat.dtype == torch.bool):
            raise StrictError(f"NCCL does not support {getattr(given, 'op', given)} on {flat.dtype}")
        copy = flat.clone()
        if flat.is_floating_point() and op in (ReduceOp.MIN, ReduceOp.MAX):
            copy[copy.isnan()] = torch.inf if op == ReduceOp.MIN else -torch.inf
        options = dist.AllreduceOptions()
        options.reduceOp = ReduceOp.SUM if op == ReduceOp.AVG else op
        if flat.dtype == torch.bool and op == ReduceOp.SUM:
            options.reduceOp = ReduceOp.MAX

        def reduced():
            rounding = None if flat.is_floating_point() else "trunc"
            return copy.div(self.size(), rounding_mode=rounding) if op == ReduceOp.AVG else copy

        return lambda: self._gloo.allreduce([copy], options), reduced


# A string, unlike a list, does not make this the default backend of the device.
dist.Backend.register_backend("strict", StrictGroup, devices="cpu")
