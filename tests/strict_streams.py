"""Stand-ins for CUDA streams on a CPU. Within `checked`, an access that no wait orders after another stream's fails.

Operations still run at once, so the verdict does not depend on timing: each stream keeps a vector clock.
"""

import sys
import weakref
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class StrictError(RuntimeError):
    """A use that NCCL or CUDA would refuse, or answer with wrong data."""


class _Access(NamedTuple):
    name: str
    writes: bool
    start: int
    end: int
    storage: weakref.ref


class Event:
    def __init__(self):
        self.seen = {}

    def record(self, stream=None):
        self.seen = dict((stream or current_stream()).seen)
        return self

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        _host.wait_event(self)

    def query(self):
        self.synchronize()
        return True


class Stream:
    device = torch.device("cpu")

    def __init__(self, name="a side stream"):
        self.name, self.accesses = name, []
        self.seen = {}
        """For each stream, how many of its accesses come before whatever this one is given next."""

    def record_event(self):
        return Event().record(self)

    def wait_event(self, event):
        self.seen |= {other: max(count, self.seen.get(other, 0)) for other, count in event.seen.items()}

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        _host.wait_stream(self)

    def run(self, name, reads, writes):
        """Note an operation on this stream. It fails if it races with one on another."""
        if not _current:
            return
        self.wait_stream(_host)
        accesses = [_access(name, tensor, False) for tensor in reads if _has_memory(tensor)]
        accesses += [_access(name, tensor, True) for tensor in writes if _has_memory(tensor)]
        for other in _used - {self}:
            for earlier in other.accesses[self.seen.get(other, 0) :]:
                if race := next((access for access in accesses if _conflict(earlier, access)), None):
                    raise StrictError(
                        f"{name} on {self.name} {'writes' if race.writes else 'reads'} memory that {earlier.name} on "
                        f"{other.name} {'writes' if earlier.writes else 'reads'}, and does not wait for it"
                    )
        _used.add(self)
        self.accesses += accesses
        self.seen[self] = len(self.accesses)


_host, _default = Stream("the host"), Stream("the default stream")
_used = set()
_current = []
"""Empty outside `checked`."""


def current_stream(device=None):
    return _current[-1] if _current else _default


@contextmanager
def stream(chosen):
    _current.append(chosen or current_stream())
    try:
        yield
    finally:
        _current.pop()


def synchronize():
    for each in _used:
        each.synchronize()


@contextmanager
def checked():
    """Put the stand-ins into ``torch.cuda``. To our package, though not to torch, every tensor ``is_cuda``."""

    def is_cuda(_):
        return sys._getframe(1).f_globals["__name__"].startswith("lightning_coll.")

    def record_stream(*_):
        """Memory is never handed out again while a stream may use it."""

    with ExitStack() as stack:
        names = {"Stream": Stream, "Event": Event, "stream": stream, "current_stream": current_stream}
        stack.enter_context(mock.patch.multiple(torch.cuda, **names))
        stack.enter_context(mock.patch.multiple(torch.Tensor, is_cuda=property(is_cuda), record_stream=record_stream))
        stack.enter_context(stream(_default))
        stack.enter_context(_Checker())
        stack.callback(synchronize)
        yield


class _Checker(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # the subclass goes first, and its own operations come here
        result = op(*args, **kwargs)
        if op.namespace == "aten" and not op.is_view and "empty" not in op.__name__:
            arguments = op._schema.arguments
            given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
            written = [given.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write]
            takes_only_a_shape = op.__name__.startswith("new_") or "_like" in op.__name__
            reads = [] if takes_only_a_shape else tree_leaves(given)
            current_stream().run(op.__name__, reads, tree_leaves([written, result]))
            if torch.Tag.data_dependent_output in op.tags:  # as .item(), which waits for the stream
                current_stream().synchronize()
        return result


def _has_memory(value):
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta and value.numel()


def _access(name, tensor, writes):
    """From its first element to its last, gaps included."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.data_ptr()
    return _Access(name, writes, start, start + (last + 1) * tensor.itemsize, weakref.ref(tensor.untyped_storage()))


def _conflict(earlier, later):
    overlap = max(earlier.start, later.start) < min(earlier.end, later.end)
    return overlap and (earlier.writes or later.writes) and earlier.storage() is not None
