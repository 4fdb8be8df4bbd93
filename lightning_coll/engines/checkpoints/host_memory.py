"""Host memory for copies of a checkpoint's tensors: a few large slabs, cut into tensors that share no storage."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor, UntypedStorage

_ALIGNMENT = 64
_LARGEST_STEP = 2**28


def tensor_over(
    storage: UntypedStorage, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int] = ()
) -> Tensor:
    """Given a slice of a storage, the tensor has one of its own: saving or copying it does not take the rest along."""
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)


def allocate(size: int, pinned: bool) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)


class Arena:
    """Hands out the same memory again after ``rewind``. Fresh pages cost several times what a copy does.

    Pinning costs more still, and torch rounds each pinned allocation up to a power of two. So slabs have such sizes.
    """

    def __init__(self) -> None:
        self._slabs: list[UntypedStorage] = []
        self._free: list[int] = []
        """The bytes left at the end of each slab."""

    def empty(self, shape: Sequence[int], dtype: torch.dtype, size: int, pin: bool) -> Tensor:
        """A contiguous, unset tensor of ``size`` bytes. ``pin`` applies to a slab that has to be added for it."""
        if not size:
            return torch.empty(shape, dtype=dtype, device="cpu")
        room = size + -size % _ALIGNMENT
        index = next((index for index, free in enumerate(self._free) if free >= room), None)
        index = self._grow(room, pin) if index is None else index
        slab = self._slabs[index]
        start = slab.nbytes() - self._free[index]
        self._free[index] -= room
        return tensor_over(slab[start : start + size], dtype, shape)

    def rewind(self) -> None:
        """What has been handed out may now be overwritten."""
        self._free = [slab.nbytes() for slab in self._slabs]

    def trim(self) -> None:
        """Let go of the slabs that nothing has needed since ``rewind``."""
        used = [(slab, free) for slab, free in zip(self._slabs, self._free, strict=True) if free < slab.nbytes()]
        self._slabs, self._free = [slab for slab, _ in used], [free for _, free in used]

    def _grow(self, room: int, pin: bool) -> int:
        wanted = max(room, min(sum(slab.nbytes() for slab in self._slabs), _LARGEST_STEP))
        size, slab = 1 << (wanted - 1).bit_length(), None
        if pin:
            with suppress(RuntimeError):  # the system's limit on locked memory must not cost a checkpoint
                slab = allocate(size, pinned=True)
        slab = allocate(wanted, pinned=False) if slab is None else slab
        self._slabs.append(slab.untyped_storage())
        self._free.append(slab.nbytes)
        return len(self._slabs) - 1


def copy_to_host(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Queue all copies, then wait once for each device. They run in the background if ``targets`` are pinned."""
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking=True)
    for device in {source.device for source in sources if not source.is_cpu}:
        # Not the whole device: after a failure, another stream may hold a collective that never ends.
        module = torch.get_device_module(device)
        (module.current_stream(device) if hasattr(module, "current_stream") else module).synchronize()
