"""PowerSGD (Vogels, Karimireddy and Jaggi, 2019): each matrix travels as two thin factors.

torch's hook takes only its own wrapper's buckets and keeps its state by bucket number, so it cannot serve here.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_coll.comm.backend import Wire
from lightning_coll.engines.gradients.buckets import Bucket
from lightning_coll.engines.gradients.sums import Steps, Sum


@dataclass
class Memory:
    """What one matrix carries from step to step."""

    error: Tensor
    """What this rank has not got across yet; it joins the next gradient."""
    right: Tensor
    """The last right factor, from which the next power iteration starts."""


class PowerSGD(Sum):
    def __init__(self, wire: Wire, rank: int) -> None:
        super().__init__(wire)
        self._rank = rank
        self.memories: dict[Tensor, Memory] = {}

    def all_reduce(self, bucket: Bucket, flat: Tensor) -> Steps:
        matrices, plain = [], []
        for param, view in zip(bucket.params, bucket.views(flat), strict=True):
            if self._is_worth_it(view):
                memory = self.memories.get(param) or self.memories.setdefault(param, self._new_memory(view))
                memory.error += view.reshape_as(memory.error)
                matrices.append((view, memory))
            else:
                plain.append(view)
        lefts = [_product(memory.error, memory.right) for _, memory in matrices]
        yield from self._sum_each(bucket, lefts + plain)
        lefts = [torch.linalg.qr(left).Q for left in lefts]
        rights = [_product(memory.error.T, left) for (_, memory), left in zip(matrices, lefts, strict=True)]
        yield from self._sum_each(bucket, rights)
        for (view, memory), left, right in zip(matrices, lefts, rights, strict=True):
            approximation = _product(left, right.T)
            view.copy_(approximation.view(view.shape))
            # A step that is skipped for a NaN must not poison the later ones.
            memory.error.sub_(approximation, alpha=self.scale).nan_to_num_(0, 0, 0)
            # Nor may a zero gradient: a power iteration never leaves a zero column.
            memory.right = torch.where(right.isfinite().all() & right.any(0), right, memory.right)

    def _is_worth_it(self, view: Tensor) -> bool:
        if view.dim() < 2 or view.is_complex():
            return False
        return 2 * self._rank * (len(view) + view[0].numel()) <= view.numel()

    def _new_memory(self, view: Tensor) -> Memory:
        dtype = torch.promote_types(view.dtype, torch.float32)
        same_on_all_ranks = torch.Generator().manual_seed(view.numel())
        right = torch.randn(view[0].numel(), self._rank, generator=same_on_all_ranks, device="cpu")
        return Memory(view.new_zeros(len(view), view[0].numel(), dtype=dtype), right.to(view.device, dtype))

    def _sum_each(self, bucket: Bucket, tensors: list[Tensor]) -> Steps:
        if tensors:
            joined = torch.cat([tensor.reshape(-1) for tensor in tensors])
            yield from super().all_reduce(bucket, joined)
            for tensor, total in zip(tensors, joined.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(total.view(tensor.shape))


def _product(left: Tensor, right: Tensor) -> Tensor:
    with torch.autocast(left.device.type, enabled=False):  # manual optimization runs backward under autocast
        return left @ right
