"""The doctor's check of each collective. Every rank can build every rank's input, so it knows the right answer."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_coll import collectives
from lightning_coll.collectives import Group, groups

# NCCL moves short and long messages by different protocols. No usual number of ranks divides either length.
_LENGTHS = (7, 262_147)
_REDUCTIONS: tuple[tuple[str, torch.dtype, Callable[[Tensor, Tensor], Tensor]], ...] = (
    ("sum", torch.float32, torch.add),
    ("sum", torch.int64, torch.add),
    ("max", torch.bfloat16, torch.maximum),
    ("min", torch.int8, torch.minimum),
    ("bxor", torch.int32, torch.bitwise_xor),
)

_Case = tuple[str, str, bool]
"""The collective, its arguments, and whether this rank got the right result."""


def run() -> list[dict[str, Any]]:
    """One entry per collective, the same on all ranks, with the cases that failed and where."""
    own = list(_cases(groups.world))
    for group in (groups.host, groups.leaders):  # these tell a fault inside a host from one between hosts
        if group.is_member and 1 < group.size < groups.world.size:
            own += [(name, f"{case} in the group {group.name!r}", right) for name, case, right in _cases(group)]
    wrong: dict[str, dict[str, list[int]]] = {name: {} for name, _, _ in own}
    for rank, failures in enumerate(collectives.all_gather_object([case for case in own if not case[2]])):
        for name, case, _ in failures:
            wrong[name].setdefault(case, []).append(rank)
    return [
        {"name": name, "failures": [{"case": case, "ranks": members} for case, members in cases.items()]}
        for name, cases in wrong.items()
    ]


def _cases(group: Group) -> Iterator[_Case]:
    for length in _LENGTHS:
        yield from _reductions(group, length)
        yield from _movements(group, length)
    last = group.ranks[-1]
    own = group.ranks[group.rank]
    yield "broadcast_object", f"root={last}", collectives.broadcast_object(str(own), last, group=group) == str(last)
    yield "all_gather_object", "integers", tuple(collectives.all_gather_object(own, group=group)) == group.ranks
    collectives.barrier(group=group)
    yield "barrier", "", True  # its only way to fail is to time out


def _reductions(group: Group, length: int) -> Iterator[_Case]:
    for op, dtype, combine in _REDUCTIONS:
        case = f"{op} of {str(dtype).removeprefix('torch.')}[{length}]"
        expected = functools.reduce(combine, (_input(group, rank, length, dtype) for rank in group.ranks))
        own = _input(group, group.ranks[group.rank], length, dtype)
        share = collectives.reduce_scatter(own, op, group=group)
        yield "all_reduce", case, torch.equal(collectives.all_reduce(own, op, group=group), expected)
        yield "reduce_scatter", case, torch.equal(share, expected.tensor_split(group.size)[group.rank])


def _movements(group: Group, length: int) -> Iterator[_Case]:
    own, last = group.ranks[group.rank], group.ranks[-1]
    received = collectives.broadcast(_input(group, own, length), last, group=group)
    yield "broadcast", f"float32[{length}] from rank {last}", torch.equal(received, _input(group, last, length))

    length = -(-length // group.size)  # so that the result does not grow with the job
    inputs = [_input(group, rank, length) for rank in group.ranks]
    stacked = collectives.all_gather(inputs[group.rank], group=group)
    yield "all_gather", f"float32[{length}]", torch.equal(stacked, torch.stack(inputs))

    uneven = [values[: length * (i % 3) // 2] for i, values in enumerate(inputs)]
    joined = collectives.all_gather_v(uneven[group.rank], group=group).values
    yield "all_gather_v", f"float32[up to {length}]", torch.equal(joined, torch.cat(uneven))


def _input(group: Group, rank: int, length: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Small integers, whose sums are exact in any order. They differ by rank and position."""
    return ((torch.arange(length, device=group.device) * (rank % 7 + 1) + rank) % 251 - 125).to(dtype)
