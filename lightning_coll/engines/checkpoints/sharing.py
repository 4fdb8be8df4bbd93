"""Rank 0 alone touches the files. These pass its results, its errors and its checkpoint to the other ranks."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from lightning_coll.comm.backend import Communicator
from lightning_coll.comm.control import ControlChannel
from lightning_coll.engines.checkpoints.snapshot import Packed
from lightning_coll.errors import CheckpointError

T = TypeVar("T")

_MESSAGE_BYTES = 1 << 28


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


def broadcast_packed(control: ControlChannel, call: str, packed: Packed | None) -> Any:
    """Send rank 0's ``packed`` block by block, so that no rank holds it twice. Rank 0 gets ``None``."""
    outline = None
    if packed is not None:
        outline = packed.skeleton, packed.views, [(block.dtype, block.numel()) for block in packed.blocks]
    outline = control.broadcast(call, outline)
    assert outline is not None
    skeleton, views, sizes = outline
    blocks = packed.blocks if packed else [torch.empty(size, dtype=dtype, device="cpu") for dtype, size in sizes]
    comm = Communicator(control.process_group)
    for block in blocks:
        if block.numel():
            for message in block.cpu().view(torch.uint8).split(_MESSAGE_BYTES):
                comm.broadcast(message, 0, call).wait()
    return None if packed else Packed(skeleton, views, blocks).unpack()


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
