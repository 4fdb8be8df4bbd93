"""A stand-in for the GPU: it notes each kernel, each wait of the host, and the memory in use.

All tensors are really on the CPU. One counts as the device's once it has been `place`d there, has been computed from
one that has, or has travelled over the device's channel. One that code asks for on ``"cpu"`` by name is the host's.
"""

import traceback
import weakref
from collections.abc import Callable, Iterable
from functools import cache, wraps
from pathlib import Path
from typing import Any

import torch
import torch.utils.deterministic
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from benchmarks.cost import hollow
from benchmarks.cost.hollow import memory_of, tensors_in
from benchmarks.cost.trace import Event, HostWait, Kernel, Record, Wait

aten = torch.ops.aten

_STAND_INS = {Path(__file__), Path(__file__).with_name("peers.py")}
_METADATA = {aten._unsafe_view, aten.set_, aten.resize_, aten.is_same_size, aten.is_pinned, aten.is_set_to}
_NEEDS_VALUES = {aten._local_scalar_dense, aten.equal, aten.allclose, aten.nonzero, aten.masked_select, aten._unique2}
_ATTENTION = {
    aten._scaled_dot_product_flash_attention_for_cpu: 2,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: 5,
}
"""Matrix products in each."""


class Device(TorchDispatchMode):
    """`install` changes torch for good, so it belongs in a process of its own."""

    def __init__(self) -> None:
        super().__init__()
        self.events: list[Event] = []
        self.communicate: Callable[[OpOverload, tuple, dict[str, Any]], Any]
        """Stands in for each of torch.distributed's operations."""
        self.in_flight: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        """Messages that the first kernel on a storage waits for. That is all that can be seen of a future."""
        self.peak_bytes = self._bytes = 0
        self._sizes: dict[int, int] = {}
        self._host: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    @property
    def stream(self) -> int:
        return getattr(torch.cpu.current_stream(), "number", 0)

    def note(self, event: Event) -> int:
        self.events.append(event)
        return len(self.events) - 1

    def holds(self, tensor: Tensor) -> bool:
        return not _is_wrapper(type(tensor)) and id(memory_of(tensor)) in self._sizes

    def place(self, tensors: Iterable[Tensor]) -> None:
        for storage in map(memory_of, tensors):
            if id(storage) not in self._sizes and storage not in self._host:
                self._sizes[id(storage)] = 0
                weakref.finalize(storage, self._free, id(storage))
                self._resize(id(storage), storage.nbytes())

    def reset_peak(self) -> None:
        self.peak_bytes = self._bytes

    def _resize(self, key: int, nbytes: int) -> None:
        if key in self._sizes:
            self._bytes += nbytes - self._sizes[key]
            self._sizes[key], self.peak_bytes = nbytes, max(self.peak_bytes, self._bytes)

    def _free(self, key: int) -> None:
        self._bytes -= self._sizes.pop(key, 0)

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._guards.active_fake_mode():  # DTensor works out its shapes so
            return op(*args, **kwargs)
        if any(map(_is_wrapper, types)):
            return NotImplemented  # the subclass goes first, and its own operations come here
        if op.namespace == "c10d":
            return self.communicate(op, args, kwargs)
        if op.namespace == "_c10d_functional" and "wrap" not in op.__name__:  # these call the ones above
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if _is_composite(op):  # these get here only in inference mode
            with self:
                return op.decompose(*args, **kwargs)
        inputs = tensors_in([args, list(kwargs.values())])
        if _is_free(op) or kwargs.get("device") == torch.device("meta") or any(tensor.is_meta for tensor in inputs):
            return op(*args, **kwargs)
        on_device = any(map(self.holds, inputs))
        if op.overloadpacket in _NEEDS_VALUES:
            if on_device:
                self.wait()
            return op(*args, **kwargs)
        result = hollow.run(op, args, kwargs)
        if on_device:
            self._launch(op, args, kwargs, inputs, result)
        return result

    def _launch(self, op: OpOverload, args: tuple, kwargs: dict[str, Any], inputs: list[Tensor], result: Any) -> None:
        outputs = tensors_in(hollow.written_by(op, args, kwargs) if op._schema.is_mutable else result)
        self.place(outputs)
        if "empty" in op.__name__:
            return
        for tensor in inputs if self.in_flight else ():
            if (handle := self.in_flight.pop(memory_of(tensor), None)) is not None:
                self.note(Wait(handle, self.stream))
        only_writes = any(word in op.__name__ for word in ("copy_", "zero_", "fill_"))
        read = [] if "new_" in op.__name__ or "_like" in op.__name__ else tensors_in(args[only_writes:])
        nbytes = sum(tensor.nbytes for tensor in (*read, *outputs))
        self.note(Kernel(op.__name__, self.stream, nbytes, _flops(op, args, kwargs, result)))
        if not all(map(self.holds, outputs)) and not hollow.by_name(op, args, kwargs).get("non_blocking"):
            self.wait()

    def wait(self) -> None:
        """Note that the host waits, at the innermost line that is neither torch's nor a stand-in's."""
        for frame, line in traceback.walk_stack(None):
            path = Path(frame.f_code.co_filename)
            if "torch" not in path.parts and path not in _STAND_INS:
                self.note(HostWait(f"{path.parent.name}/{path.name}:{line}", self.stream))
                return

    # What does not reach the dispatcher on a CPU

    def install(self) -> None:
        torch.utils.deterministic.fill_uninitialized_memory = False  # it would touch every hollow tensor
        for name in ("tolist", "numpy"):
            setattr(Tensor, name, self._reading(getattr(Tensor, name)))
        for name in ("empty", "empty_like", "empty_strided", "zeros", "zeros_like"):
            setattr(torch, name, self._allocating(getattr(torch, name)))
        Tensor.to = self._moving(Tensor.to)
        Tensor.cpu = lambda tensor: tensor.to("cpu")
        Tensor.is_cpu = property(lambda tensor: tensor.device.type == "cpu" and not self.holds(tensor))
        resize = torch.UntypedStorage.resize_

        def resize_(storage: torch.UntypedStorage, nbytes: int) -> torch.UntypedStorage:
            self._resize(id(storage), nbytes)
            return resize(storage, nbytes)

        torch.UntypedStorage.resize_ = resize_
        self._install_streams()
        self.__enter__()

    def _reading(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def read(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if self.holds(tensor):
                self.wait()
            return method(tensor, *args, **kwargs)

        return read

    def _allocating(self, factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @wraps(factory)
        def allocate(*args: Any, **kwargs: Any) -> Tensor:
            tensor = factory(*args, **kwargs)
            if kwargs.get("device") == "cpu" and torch._C._len_torch_dispatch_stack():  # not from `hollow` itself
                self._free(id(tensor.untyped_storage()))
                self._host.add(tensor.untyped_storage())
            return tensor

        return allocate

    def _moving(self, to: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def move(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            names = [name for name in (*args, kwargs.get("device")) if isinstance(name, str)]
            if names != ["cpu"] or not self.holds(tensor):
                return to(tensor, *args, **kwargs)
            _, dtype, non_blocking, _ = torch._C._nn._parse_to(
                *args, **{k: v for k, v in kwargs.items() if k != "copy"}
            )
            copy = torch.empty_like(tensor, dtype=dtype, device="cpu")
            return copy.copy_(tensor, non_blocking)

        return move

    def _install_streams(self) -> None:
        """FSDP2 overlaps by side streams, which on a CPU do nothing."""
        device, numbers = self, iter(range(1, 2**31))

        class Event:
            def __init__(self, **_: Any) -> None:
                self.handle: int | None = None

            def record(self, stream: Any = None) -> "Event":
                self.handle = device.note(Record(device.stream if stream is None else stream.number))
                return self

            def wait(self, stream: Any = None) -> None:
                if self.handle is not None:
                    device.note(Wait(self.handle, device.stream if stream is None else stream.number))

        class Stream:
            def __init__(self, priority: int = 0, number: int | None = None) -> None:
                self.number = next(numbers) if number is None else number

            def record_event(self) -> Event:
                return Event().record(self)

            def wait_event(self, event: Event | None) -> None:
                if event is not None:
                    event.wait(self)

            def wait_stream(self, other: "Stream") -> None:
                self.wait_event(other.record_event())

            def synchronize(self) -> None:
                device.wait()

        torch.cpu.Event, torch.cpu.Stream = Event, Stream
        torch.cpu.synchronize = lambda *_: device.wait()
        torch.cpu._current_stream = torch.cpu._default_cpu_stream = Stream(number=0)


def _is_wrapper(kind: type) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


@cache
def _is_composite(op: OpOverload) -> bool:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return op.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


@cache
def _is_free(op: OpOverload) -> bool:
    is_view = op.is_view or torch.Tag.inplace_view in op.tags
    return is_view or op.overloadpacket in _METADATA or op.namespace in ("profiler", "prim", "_c10d_functional")


def _flops(op: OpOverload, args: tuple, kwargs: dict[str, Any], result: Any) -> int:
    if products := _ATTENTION.get(op.overloadpacket):
        return products * args[0].numel() * args[0].shape[-2]  # the causal mask halves each
    count = flop_registry.get(op.overloadpacket)
    return count(*args, **kwargs, out_val=result) if count else 0
