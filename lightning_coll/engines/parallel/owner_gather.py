"""Joins the optimizer state of tensors that each have one owner. An entry may hold anything, in any shape.

The ranks' tensors count as one stream of bytes, which passes through a buffer of bounded size. Each rank fills in its
own bytes and leaves the rest zero, so a sum gives them all. An all-gather would pad every rank's part to the largest.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from math import prod
from typing import Any

import torch
from torch import Tensor

from lightning_coll.comm.control import ControlChannel
from lightning_coll.comm.groups import groups
from lightning_coll.engines.checkpoints.sharing import choose_channel
from lightning_coll.engines.checkpoints.snapshot import Packed, pack
from lightning_coll.engines.parallel.layout import round_up
from lightning_coll.engines.parallel.state_gather import CALL, Empty

_MESSAGE_BYTES = 2**27


@torch.inference_mode(False)
@torch.no_grad()
def gather(
    own: Mapping[int, Any], control: ControlChannel, empty: Empty | None, device: torch.device | None = None
) -> dict[int, Any]:
    """All ranks' entries in host memory from ``empty(count, dtype)``, or none without it. Collective.

    Given a ``device``, what its owner does not keep on the host goes there.
    """
    packed = pack(dict(own))
    kinds = [(block.dtype, tuple(block.shape), block.is_cpu) for block in packed.blocks]
    ranks = control.gather(CALL, (packed.skeleton, packed.views, kinds))
    starts = [0, *accumulate(prod(shape) * dtype.itemsize for *_, each in ranks for dtype, shape, _ in each)]
    firsts = [0, *accumulate(len(each) for *_, each in ranks)]
    blocks = [empty(prod(shape), dtype).view(shape) for *_, each in ranks for dtype, shape, _ in each] if empty else []

    total = round_up(starts[-1])
    comm, buffer = choose_channel(groups.world, CALL, min(total, _MESSAGE_BYTES))
    for start in range(0, total, _MESSAGE_BYTES):
        message = buffer[: total - start].zero_()
        for part, content in _overlaps(message, start, packed.blocks, starts[firsts[comm.rank] :]):
            part.copy_(content)
        comm.all_reduce(message.view(torch.int32), CALL).wait()
        for part, content in _overlaps(message, start, blocks, starts):
            content.copy_(part)

    entries: dict[int, Any] = {}
    for (skeleton, views, each), first in zip(ranks if empty else (), firsts, strict=False):
        pairs = zip(blocks[first : first + len(each)], each, strict=True)
        placed = [block if on_host or device is None else block.to(device) for block, (*_, on_host) in pairs]
        entries |= Packed(skeleton, views, placed).unpack()
    return entries


def others_entries(held: Mapping[Any, Any], owners: Mapping[Tensor, int], control: ControlChannel) -> dict[Tensor, Any]:
    """The entries that this rank does not own, each where its owner keeps it. Collective."""
    params, rank = list(owners), groups.world.rank
    own = {key: held[param] for key, param in enumerate(params) if owners[param] == rank and held.get(param)}
    entries = gather(own, control, _fresh, params[0].device if params else None)
    return {params[key]: entry for key, entry in entries.items() if key not in own}


def _fresh(count: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(count, dtype=dtype, device="cpu")


def _overlaps(
    message: Tensor, start: int, blocks: Sequence[Tensor], starts: Sequence[int]
) -> Iterator[tuple[Tensor, Tensor]]:
    """The same bytes of the stream in ``message``, which begins at ``start``, and in each of the ``blocks``."""
    end = start + len(message)
    for block, place in zip(blocks, starts, strict=False):
        first, last = max(place, start), min(place + block.nbytes, end)
        if first < last:
            content = block.detach().as_strided((block.numel(),), (1,)).view(torch.uint8)
            yield message[first - start : last - start], content[first - place : last - place]
