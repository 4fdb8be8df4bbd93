"""Rank 0 alone touches the files. These pass its results, its errors and its checkpoint to the other ranks."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_coll.comm.backend import Communicator
from lightning_coll.comm.control import ControlChannel
from lightning_coll.comm.group import Group
from lightning_coll.engines.checkpoints.snapshot import Packed
from lightning_coll.errors import CheckpointError
from lightning_coll.ranks import get_device

T = TypeVar("T")

_MESSAGE_BYTES = 2**26
"""The device memory that sharing a checkpoint takes."""


def on_rank_zero(control: ControlChannel, is_rank_zero: bool, call: str, action: Callable[[], T]) -> T | None:
    """Run ``action`` on rank 0. Every rank returns its small result, or raises its error."""
    result, error = None, None
    if is_rank_zero:
        try:
            result = action()
        except CheckpointError as failure:
            error = failure
        except Exception as failure:
            error = CheckpointError(f"Rank 0 failed in {call}: {describe(failure)}")
            error.__cause__ = failure
    if any(control.all_max(call, [result is not None or error is not None])):
        result, shared_error = control.broadcast(call, (result, error))
        error = error or shared_error
    if error is not None:
        raise error
    return result


def buffer_device(comm: Communicator) -> torch.device:
    """Where a message must lie. NCCL takes nothing from host memory."""
    return torch.device("cpu") if comm.is_gloo else get_device()


@torch.inference_mode(False)
def broadcast_packed(world: Group, call: str, packed: Packed | None) -> Any:
    """Send rank 0's ``packed`` over the data channel, so that no rank holds it twice. Rank 0 gets ``None``."""
    content = bytearray()
    if packed is not None:
        kinds: dict[tuple, tuple] = {}  # equal ones are pickled once
        shapes = [kinds.setdefault(kind := (block.dtype, tuple(block.shape)), kind) for block in packed.blocks]
        content = bytearray(pickle.dumps((packed.skeleton, packed.views, shapes)))
    (size,) = world.control.all_max(call, [len(content)])
    content = content or bytearray(size)
    _broadcast([torch.frombuffer(content, dtype=torch.uint8)], world.comm, call)
    if packed is not None:
        return _broadcast(packed.blocks, world.comm, call)
    skeleton, views, shapes = pickle.loads(content)
    blocks = [torch.empty(shape, dtype=dtype, device="cpu") for dtype, shape in shapes]
    _broadcast(blocks, world.comm, call)
    return Packed(skeleton, views, blocks).unpack()


def _broadcast(blocks: Sequence[Tensor], comm: Communicator, call: str) -> None:
    """Overwrite contiguous tensors with rank 0's, many in one message."""
    size, device = min(sum(block.nbytes for block in blocks), _MESSAGE_BYTES), buffer_device(comm)
    staging = torch.empty(size, dtype=torch.uint8, device="cpu")
    buffer = None if device == staging.device else torch.empty(size, dtype=torch.uint8, device=device)
    for pieces in _messages(blocks):
        sizes, is_joined = [piece.numel() for piece in pieces], len(pieces) > 1
        message = host = staging[: sum(sizes)] if is_joined else pieces[0]
        if is_joined and comm.rank == 0:
            torch.cat(pieces, out=host)
        if buffer is not None:
            message = buffer[: len(host)].copy_(host) if comm.rank == 0 else buffer[: len(host)]
        comm.broadcast(message, 0, call).wait()
        if buffer is not None and comm.rank != 0:
            host.copy_(message)
        if is_joined and comm.rank != 0:
            torch.split_with_sizes_copy(host, sizes, out=pieces)


def _messages(blocks: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """The blocks' bytes, as runs of pieces. Each run but the last fills a message."""
    pieces: list[Tensor] = []
    room = _MESSAGE_BYTES
    for block in blocks:
        rest, size = block.cpu().as_strided((block.numel(),), (1,)).view(torch.uint8), block.nbytes
        while size >= room:
            yield [*pieces, rest[:room]]
            pieces, rest, size, room = [], rest[room:], size - room, _MESSAGE_BYTES
        if size:
            pieces.append(rest)
            room -= size
    if pieces:
        yield pieces


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
