"""Reusable memory for buckets that exist only while they are on the wire."""

import torch
from torch import Tensor

from lightning_coll.engines.gradients.buckets import Bucket
from lightning_coll.engines.gradients.sums import Exchange, finish_all


class Stage:
    """The buffers of one exchange at a time."""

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
