"""Rank 0 alone touches the files. These pass its results, its errors and its checkpoint to the other ranks."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_coll.comm import calls
from lightning_coll.comm.backend import Communicator
from lightning_coll.comm.control import ControlChannel
from lightning_coll.comm.group import Group
from lightning_coll.comm.groups import groups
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


def choose_channel(world: Group, call: str, size: int) -> tuple[Communicator, Tensor]:
    """What carries a checkpoint's tensors, and a buffer of ``size`` bytes for its messages. Collective.

    That is the data channel, unless some rank has no room on its device, or has launched a collective that others have
    not, as inside backward or after an exception there. Then the slower control channel's group does it from the host.
    """
    buffer, launched = None, count_launched(world)
    with suppress(torch.OutOfMemoryError):
        buffer = torch.empty(size, dtype=torch.uint8, device=buffer_device(world.comm))
    is_full, most, minus_least = world.control.all_max(call, [buffer is None, launched, -launched])
    if buffer is None or is_full or most != -minus_least:
        return Communicator(world.control.process_group), torch.empty(size, dtype=torch.uint8, device="cpu")
    return world.comm, buffer


def count_launched(world: Group) -> int:
    """A count of the collectives on all data channels that span the world, since NCCL needs one order across them."""
    turns = calls.turns()
    spanning = {group.process_group for group in groups.every_group() if group.size == world.size}
    count = sum(turns.get(group.group_name, 0) for group in spanning if group is not None)
    with suppress(AttributeError, RuntimeError):  # the backend's own count has torch's wrapper and raw calls too
        count += world.process_group._get_sequence_number_for_group()  # type: ignore[union-attr]
    return count


@torch.inference_mode(False)
def broadcast_packed(world: Group, call: str, packed: Packed | None) -> Any:
    """Send rank 0's ``packed`` in large messages, so that no rank holds it twice. Rank 0 gets ``None``."""
    content, total = bytearray(), 0
    if packed is not None:
        kinds: dict[tuple, tuple] = {}  # equal ones are pickled once
        shapes = [kinds.setdefault(kind := (block.dtype, tuple(block.shape)), kind) for block in packed.blocks]
        content = bytearray(pickle.dumps((packed.skeleton, packed.views, shapes)))
        total = sum(block.nbytes for block in packed.blocks)
    size, total = world.control.all_max(call, [len(content), total])
    comm, buffer = choose_channel(world, call, min(max(size, total), _MESSAGE_BYTES))
    content = content or bytearray(size)
    _broadcast([torch.frombuffer(content, dtype=torch.uint8)], comm, buffer, call)
    if packed is not None:
        return _broadcast(packed.blocks, comm, buffer, call)
    skeleton, views, shapes = pickle.loads(content)
    blocks = [torch.empty(shape, dtype=dtype, device="cpu") for dtype, shape in shapes]
    _broadcast(blocks, comm, buffer, call)
    return Packed(skeleton, views, blocks).unpack()


def _broadcast(blocks: Sequence[Tensor], comm: Communicator, buffer: Tensor, call: str) -> None:
    """Overwrite contiguous tensors with rank 0's, many in one message."""
    on_device = buffer_device(comm) != torch.device("cpu")
    staging = torch.empty_like(buffer, device="cpu") if on_device else buffer
    for pieces in _messages(blocks):
        sizes, is_joined = [piece.numel() for piece in pieces], len(pieces) > 1
        message = host = staging[: sum(sizes)] if is_joined else pieces[0]
        if is_joined and comm.rank == 0:
            torch.cat(pieces, out=host)
        if on_device:
            message = buffer[: len(host)].copy_(host) if comm.rank == 0 else buffer[: len(host)]
        comm.broadcast(message, 0, call).wait()
        if on_device and comm.rank != 0:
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
