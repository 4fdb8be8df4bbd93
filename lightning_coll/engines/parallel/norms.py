"""The norm of a gradient that is spread over the ranks. Nothing here waits for a GPU."""

from collections.abc import Collection, Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_coll.comm.backend import Communicator
from lightning_coll.engines.parallel.buckets import Bucket, real
from lightning_coll.engines.parallel.grad_buffer import GradBuffer
from lightning_coll.engines.parallel.layout import ALIGNMENT, round_up

_LABEL = "gradient norm"
_DIGIT = 2.0**31  # 2**32 such digits add up within an int64


def owned_pieces(grads: GradBuffer, buckets: Iterable[Bucket], params: Collection[Tensor]) -> list[Tensor]:
    """This rank's share of the gradients of ``params``, as flat pieces of whole, aligned blocks."""
    pieces = []
    for bucket in buckets:
        members = [i for i, param in enumerate(bucket.params) if param in params]
        owned = grads.owned(bucket) if members else None
        if owned is not None and len(members) == len(bucket.params):
            pieces.append(owned[0])
        elif owned is not None:
            for i in members:
                if bucket.owned[i]:
                    start = bucket.layout.place_in_shard(i, bucket.rank)
                    pieces.append(owned[0][start : start + round_up(len(bucket.owned[i]))])
    return [real(piece) for piece in pieces]


def owned_gradients(grads: GradBuffer, buckets: Iterable[Bucket], params: Collection[Tensor]) -> list[Tensor]:
    """The same without the zeros between the gradients, which nobody would clear after a NaN had been put there."""
    gradients = []
    for bucket in buckets:
        if any(param in params for param in bucket.params) and (owned := grads.owned(bucket)):
            pairs = zip(bucket.params, owned[1], strict=True)
            gradients += [piece for param, piece in pairs if piece is not None and param in params]
    return gradients


def total_norm(pieces: Sequence[Tensor], comm: Communicator, device: torch.device) -> Tensor:
    """The 2-norm over all ranks' ``pieces``, in float64."""
    squares = torch.zeros(1, dtype=torch.float64, device=device)
    for piece in pieces:
        # Row by row: one running float32 sum over millions of elements loses digits.
        rows = torch.linalg.vector_norm(piece.view(-1, ALIGNMENT), dim=1, dtype=_wide(piece))
        squares += rows.double().square_().sum()
    comm.all_reduce(squares, _LABEL).wait()
    return squares.sqrt_()[0]


def invariant_norm(pieces: Sequence[Tensor], comm: Communicator, device: torch.device) -> Tensor:
    """As ``total_norm``, with the same bits however the blocks are ordered or shared out.

    Each block is summed by a fixed tree. The block sums are then added as integers, which has no rounding.
    """
    zero = torch.zeros(1, dtype=torch.float64, device=device)
    sums = torch.cat([zero, *(_block_sums(piece).double() for piece in pieces)])
    largest = sums.max().nan_to_num(torch.inf, torch.inf).reshape(1)
    comm.all_reduce(largest, _LABEL, dist.ReduceOp.MAX).wait()
    scaled = sums.div_(largest).mul_(_DIGIT).nan_to_num_(0, 0, 0)
    high = scaled.floor()
    digits = torch.stack([high.long().sum(), scaled.sub_(high).mul_(_DIGIT).long().sum()])
    comm.all_reduce(digits, _LABEL).wait()
    total = (digits[0].double() + digits[1].double() / _DIGIT) / _DIGIT * largest
    return torch.where(largest.isfinite(), total, largest).sqrt_()[0]


def whole_norm(gradients: Sequence[Tensor], device: torch.device) -> Tensor:
    """The 2-norm of gradients that this rank holds whole, in float64."""
    values = [real(g.coalesce().values() if g.is_sparse else g.reshape(-1)) for g in gradients]
    norms = [torch.linalg.vector_norm(value, dtype=_wide(value)).to(device, torch.float64) for value in values]
    return torch.linalg.vector_norm(torch.stack([torch.zeros((), dtype=torch.float64, device=device), *norms]))


def clip(gradients: Sequence[Tensor], norm: Tensor, limit: float) -> None:
    """Scale ``gradients`` as ``torch.nn.utils.clip_grad_norm_`` would, given the ``norm`` of all of them."""
    factor = (limit / (norm + 1e-6)).clamp_(max=1.0)
    reals = [torch.view_as_real(g) if g.is_complex() else g for g in gradients]
    for dtype in {g.dtype for g in reals}:
        torch._foreach_mul_([g for g in reals if g.dtype == dtype], factor.to(dtype))


def _block_sums(piece: Tensor) -> Tensor:
    # Elementwise steps only: a reduction kernel picks its order from the shape it is given.
    blocks = piece.to(_wide(piece)).square().view(-1, ALIGNMENT)
    while blocks.shape[1] > 1:
        half = blocks.shape[1] // 2
        blocks = blocks[:, :half].add_(blocks[:, half:])
    return blocks[:, 0]


def _wide(piece: Tensor) -> torch.dtype:
    return torch.promote_types(piece.dtype, torch.float32)
