"""A mistake raises on every rank, changes no data, and leaves the ranks able to go on."""

import re

import numpy as np
import torch

from lightning_coll import collectives as c
from lightning_coll import ranks
from tests.collectives.helpers import error_of, run_connected

HERE = r" at test_mistakes\.py:\d+"


def differing(first, second):
    table = rf"rank 0: {re.escape(first)}{HERE}\n  rank 1: {re.escape(second)}{HERE}"
    return rf"RankMismatchError: Ranks are in different calls:\n  {table}\n"


def behind_a_gradient_bucket(rank, x):
    """One rank has launched a transfer that the other will launch only later."""
    bucket = torch.zeros(4, device=c.groups.world.device)
    transfer = c.groups.world.comm.all_reduce(bucket, "bucket") if rank == 0 else None
    try:
        c.all_reduce(x)
    finally:
        (transfer or c.groups.world.comm.all_reduce(bucket, "bucket")).wait()


MISTAKES = [
    (
        lambda rank, x: c.all_gather(x) if rank else c.all_reduce(x),
        differing("all_reduce(float32[4], op='sum')", "all_gather(float32[4])"),
    ),
    (
        lambda rank, x: c.all_reduce(x.view(2, 2) if rank else x),
        differing("all_reduce(float32[4], op='sum')", "all_reduce(float32[2, 2], op='sum')"),
    ),
    (
        lambda rank, x: c.all_gather(x.int() if rank else x),
        differing("all_gather(float32[4])", "all_gather(int32[4])"),
    ),
    (
        lambda rank, x: c.reduce_scatter(x, "max" if rank else "min", async_op=True),
        differing("reduce_scatter(float32[4], op='min')", "reduce_scatter(float32[4], op='max')"),
    ),
    (
        lambda rank, x: c.broadcast(x, root=rank),
        differing("broadcast(float32[4], root=0)", "broadcast(float32[4], root=1)"),
    ),
    (
        lambda rank, x: c.all_gather_v(x.view(-1, rank + 1)),
        differing("all_gather_v(float32[any, 1])", "all_gather_v(float32[any, 2])"),
    ),
    (
        lambda rank, x: c.all_gather_object(1) if rank else ranks.barrier_if_distributed(),
        differing("barrier", "all_gather_object"),
    ),
    (
        lambda rank, x: c.broadcast(None if rank else x),
        differing("broadcast(float32[4], root=0)", "broadcast(NoneType object, root=0)"),
    ),
    (behind_a_gradient_bucket, "RankMismatchError: .* would be paired with another transfer"),
    (lambda rank, x: c.all_reduce(x, "band"), "TypeError: op='band' is bitwise"),
    (lambda rank, x: c.reduce_scatter(x.half(), "bxor"), "TypeError: op='bxor' is bitwise"),
    (lambda rank, x: c.all_reduce(x.long(), "mean"), "TypeError: op='mean' would be truncated"),
    (lambda rank, x: c.all_reduce(x, "avg"), "ValueError: op='avg': expected one of 'sum', 'mean'"),
    (lambda rank, x: c.all_reduce(x.cfloat()), "TypeError: torch.complex64 cannot be reduced"),
    (lambda rank, x: c.all_reduce(1.5), "TypeError: all_reduce takes a dense tensor .* float scalar"),
    (lambda rank, x: c.all_gather(np.array(["a"])), "TypeError: .* all_gather_object"),
    (lambda rank, x: c.all_gather_v(x.to_sparse()), "TypeError: all_gather_v takes a dense tensor"),
    (lambda rank, x: c.all_reduce(x[:1].expand(4) if rank else x), "ValueError: .* rank 1 passed read-only"),
    (lambda rank, x: c.broadcast(np.frombuffer(bytes(8)), 1), "ValueError: .* rank 0 passed read-only"),
    (lambda rank, x: c.broadcast(x, 2), "GroupError: root=2 is not in the group 'world'"),
    (lambda rank, x: c.broadcast_object("", -1), "GroupError: root=-1 is not in the group 'world'"),
    (lambda rank, x: c.all_gather_v(x, [4 - rank]), r"ValueError: all_gather_v on rank 1: sizes=\[3\] .* 4"),
    (lambda rank, x: c.all_gather_v(x, [5, -1]), "ValueError: all_gather_v on rank 0: .* negative"),
    (lambda rank, x: c.all_gather_v(x, [2.0, 2.0]), "ValueError: .* list of integers"),
    (lambda rank, x: c.all_gather_object((lambda: 0) if rank else 0), "CollError: Rank 1 could not pickle"),
    (lambda rank, x: c.broadcast_object(lambda: 0), "CollError: Rank 0 could not pickle"),
    (lambda rank, x: c.barrier(group=3), "TypeError: group=3: expected a name"),
]


def make_each_mistake():
    rank = ranks.get_global_rank()
    for mistake, expected in MISTAKES:
        x = torch.full((4,), rank + 1.0, device=ranks.get_device())
        message = error_of(lambda: mistake(rank, x))  # noqa: B023
        assert re.match(expected, message), message
        assert c.all_reduce(x).tolist() == [3] * 4, message


def test_mistakes(backend):
    run_connected(make_each_mistake, 2, backend=backend)
