"""Notices buffers that a training step changes."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_coll.local.digest import tensor_digest


class BufferWatch:
    """Compares identities and version counters, which costs no wait for the GPU; ``thorough`` also compares values."""

    def __init__(self, buffers: Mapping[str, Tensor], thorough: bool) -> None:
        self._thorough = thorough
        self._before = {name: (buffer, self._state(buffer)) for name, buffer in buffers.items()}

    def changed(self, buffers: Mapping[str, Tensor]) -> list[str]:
        return [name for name, buffer in buffers.items() if name in self._before and self._differs(name, buffer)]

    def _differs(self, name: str, buffer: Tensor) -> bool:
        before, state = self._before[name]
        if before is not buffer:  # a cache that is rebuilt with the same values is harmless
            return before.shape != buffer.shape or not torch.equal(before, buffer)
        return state != self._state(buffer)

    def _state(self, buffer: Tensor) -> object:
        if self._thorough:  # writes through .data leave the version alone
            return tensor_digest(buffer)
        return 0 if buffer.is_inference() else buffer._version
