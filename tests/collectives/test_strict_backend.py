import gc
from functools import partial

import pytest
import torch
import torch.distributed as dist

from lightning_coll.comm.abort import run_at_once
from lightning_coll.comm.backend import Communicator
from lightning_coll.process.versions import all_gather_single, reduce_scatter_single
from tests.harness import make_trainer, run_ranks
from tests.watchdog.drill import loader
from tests.watchdog.test_catching import Deep, after_some_buckets_on_rank_zero


def _error(action):
    try:
        action()
    except RuntimeError as error:
        return str(error)
    return "no error"


def _mistakes():
    from tests import strict_backend

    dist.init_process_group("strict")
    rank = dist.get_rank()
    whole = torch.ones(4)
    other_slice = whole.view(2, 2)[1 - rank]

    def change_input():
        sent = torch.ones(2)
        work = dist.all_to_all_single(torch.empty(2), sent, async_op=True)
        sent[0] = 5
        work.wait()

    def change_output():
        x = torch.ones(2)
        work = dist.all_reduce(x, async_op=True)
        x.zero_()
        work.wait()

    def drop_handle():
        dist.all_reduce(torch.ones(2), async_op=True)
        gc.collect()
        dist.barrier()

    def never_wait():
        work = dist.all_reduce(torch.ones(2), async_op=True)
        try:
            strict_backend.check_finished()
        finally:
            work.wait()

    mistakes = {
        "int16": lambda: dist.broadcast(torch.ones(2, dtype=torch.int16), 0),
        "uint32": lambda: dist.all_reduce(torch.ones(2, dtype=torch.uint32)),
        "bitwise": lambda: dist.all_reduce(torch.ones(2, dtype=torch.int32), dist.ReduceOp.BOR),
        "mean of bool": lambda: dist.all_reduce(torch.ones(2, dtype=torch.bool), dist.ReduceOp.AVG),
        "strided": lambda: dist.all_reduce(whole[::2]),
        "gather from another slice": lambda: all_gather_single(whole, other_slice),
        "scatter to another slice": lambda: reduce_scatter_single(other_slice, whole),
        "wrong length": lambda: reduce_scatter_single(torch.ones(3), whole),
        "all_to_all in place": lambda: dist.all_to_all_single(whole, whole),
        "changed input": change_input,
        "changed output": change_output,
        "dropped handle": drop_handle,
        "never waited": never_wait,
    }
    return {name: _error(action) for name, action in mistakes.items()} | _unlike_launches(rank)


def _unlike_launches(rank):
    """Each spoils its group for good."""

    def in_another_order(first):
        groups = [first, dist.new_group([0, 1])][:: -1 if rank else 1]
        works = [dist.all_reduce(torch.ones(2), group=group, async_op=True) for group in groups]
        return max(_error(work.wait) for work in works)

    def behind_a_failure(group):
        works = [dist.all_reduce(torch.ones(size), group=group, async_op=True) for size in (2 + rank, 2)]
        return [_error(work.wait) for work in reversed(works)][0]  # noqa: RUF015

    x, ops = torch.ones(2), (dist.ReduceOp.SUM, dist.ReduceOp.MAX)
    launches = {
        "unlike calls": lambda group: dist.broadcast(x, 0, group) if rank else dist.all_reduce(x, group=group),
        "unlike sizes": lambda group: dist.all_reduce(torch.ones(2 + rank), group=group),
        "unlike dtypes": lambda group: dist.broadcast(x.int() if rank else x, 0, group),
        "unlike ops": lambda group: dist.all_reduce(x, ops[rank], group),
        "unlike roots": lambda group: dist.broadcast(x, rank, group),
        "unlike parts": lambda group: dist.gather(torch.ones(2 + rank), None if rank else [x, x.clone()], 0, group),
    }
    errors = {name: _error(partial(launch, dist.new_group([0, 1]))) for name, launch in launches.items()}
    errors["unlike orders"] = in_another_order(dist.new_group([0, 1]))
    return errors | {"behind a failure": behind_a_failure(dist.new_group([0, 1]))}


@pytest.fixture(scope="module")
def errors():
    return run_ranks(_mistakes, 2, backend="strict")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("int16", "does not support torch.int16"),
        ("uint32", "does not support torch.uint32"),
        ("bitwise", "BOR"),
        ("mean of bool", "AVG"),
        ("strided", "must be contiguous"),
        ("gather from another slice", "own slice"),
        ("scatter to another slice", "own slice"),
        ("wrong length", "2 times the part's length"),
        ("all_to_all in place", "separate buffers"),
        ("changed input", "all_to_all changed before wait()"),
        ("changed output", "all_reduce changed before wait()"),
        ("dropped handle", "dropped before wait(): ['all_reduce']"),
        ("never waited", "never waited for: ['all_reduce']"),
        ("unlike calls", "rank 1: broadcast of 2 x torch.float32"),
        ("unlike sizes", "rank 1: all_reduce of 3 x"),
        ("unlike dtypes", "rank 1: broadcast of 2 x torch.int32"),
        ("unlike ops", "rank 1: all_reduce of 2 x torch.float32 by MAX"),
        ("unlike roots", "rank 1: broadcast of 2 x torch.float32 from 1"),
        ("unlike parts", "rank 1: gather to 0 of 3 x"),
        ("unlike orders", "unlike collectives"),
        ("behind a failure", "rank 1: all_reduce of 3 x"),
    ],
)
def test_it_catches(errors, mistake, message):
    assert all(message in on_rank[mistake] for on_rank in errors), errors[0][mistake]


def _right_uses():
    from tests import strict_backend

    dist.init_process_group("strict")
    rank, comm, seen = dist.get_rank(), Communicator(dist.group.WORLD), {}
    assert not comm.is_gloo
    calls = {
        "all_reduce": lambda x: comm.all_reduce(x, ""),
        "broadcast": lambda x: comm.broadcast(x, 1, ""),
        "all_gather": lambda x: comm.all_gather(x, ""),
        "reduce_scatter": lambda x: comm.reduce_scatter(x, ""),
        "all_to_all": lambda x: comm.all_to_all(x, x.clone(), ""),
    }
    for name, call in calls.items():
        x = torch.tensor([1.0, 2.0]) + 10 * rank
        transfer = call(x)
        poisoned = x.isnan().tolist()
        transfer.wait()
        seen[name] = poisoned, x.tolist()

    x = torch.tensor([torch.nan if rank else 1.0])
    dist.all_reduce(x, dist.ReduceOp.MAX)
    objects = [None, None]
    dist.all_gather_object(objects, "x" * (rank + 1), group=dist.new_group([0, 1]))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), find_unused_parameters=True)
    for _ in range(3):
        model.zero_grad()
        model(torch.tensor([2.0 + 2 * rank])).backward()
    strict_backend.check_finished()
    return seen | {"max": x.item(), "objects": objects, "ddp": model.module.weight.grad.item()}


def test_outputs_are_poison_until_wait_and_right_afterwards():
    first, second = run_ranks(_right_uses, 2, backend="strict")
    assert first == {
        "all_reduce": ([True, True], [12, 14]),
        "broadcast": ([True, True], [11, 12]),
        "all_gather": ([False, True], [1, 12]),
        "reduce_scatter": ([True, False], [12, 2]),
        "all_to_all": ([True, True], [1, 11]),
        "max": 1,
        "objects": ["x", "xx"],
        "ddp": 3,
    }
    assert second["broadcast"] == ([False, False], [11, 12])
    assert second["reduce_scatter"] == ([False, True], [11, 14])


def _queues():
    dist.init_process_group("strict")
    rank, control, seen = dist.get_rank(), dist.new_group(backend="gloo"), {}

    sizes = (2**22, 1)  # left alone, gloo would finish the small one first
    large, small = (dist.all_reduce(torch.ones(size), async_op=True) for size in sizes)
    seen["counted at the launch"] = dist.group.WORLD._get_sequence_number_for_group()
    small.wait()
    seen["the earlier has ended"] = large.is_completed()
    large.wait()

    def blocks(wait):
        return not run_at_once([wait], 0.2)

    if rank == 0:
        work = dist.all_reduce(torch.ones(1), async_op=True)
        seen["blocked"] = [blocks(torch.cpu.synchronize), blocks(torch.nn.Linear(1, 1).cpu), work.is_completed()]
    dist.barrier(control)
    if rank == 1:
        work = dist.all_reduce(torch.ones(1), async_op=True)
    torch.cpu.synchronize()
    seen["ended once joined"] = work.is_completed()
    work.wait()

    if rank == 0:
        lost = torch.ones(1)
        work = dist.all_reduce(lost, async_op=True)
        dist.group.WORLD.abort()
        torch.cpu.synchronize()
        work.wait()
        seen["aborted, with no result"] = lost.isnan().item()
    dist.barrier(control)
    return seen


def test_collectives_end_in_order_and_the_device_waits_for_them():
    assert run_ranks(_queues, 2, backend="strict", timeout=60)[0] == {
        "counted at the launch": 2,
        "the earlier has ended": True,
        "blocked": [True, True, False],
        "ended once joined": True,
        "aborted, with no result": True,
    }


def test_a_teardown_gets_past_buckets_that_only_one_rank_has_launched():
    def fit():
        with pytest.raises(MemoryError):
            make_trainer({"bucket_mb": 1e-4}, max_steps=5).fit(Deep(after_some_buckets_on_rank_zero), loader())

    run_ranks(fit, 2, backend="strict", timeout=60)
