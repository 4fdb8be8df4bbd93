"""Between two CPU ranks, a small last bucket travels with the step's control frame."""

import pytest
import torch
import torch.distributed as dist

from lightning_coll import RankMismatchError, collectives
from lightning_coll.comm.cargo import CARGO_BYTES, Cargo
from lightning_coll.comm.control import ControlChannel
from lightning_coll.engines.parallel.data_parallel import DataParallel
from lightning_coll.engines.parallel.options import ParallelOptions
from tests.harness import run_ranks


def swap_in_frames():
    dist.init_process_group("gloo")
    rank, control = dist.get_rank(), ControlChannel(range(2), dist.group.WORLD)

    def load(count, dtype):
        cargo = Cargo(torch.full((count,), 10 + rank, dtype=dtype), torch.zeros(count, dtype=dtype))
        return control.load(cargo), lambda: cargo.incoming.tolist() == [11 - rank] * count

    for count, dtype in ((5, torch.bfloat16), (CARGO_BYTES // 8, torch.float64)):
        deliver, has_arrived = load(count, dtype)
        assert not control.has_room(1)
        assert control.all_max("a", [rank]) == [1] and has_arrived()
        deliver()
    deliver, has_arrived = load(7, torch.float32)
    deliver()
    assert has_arrived() and control.frames == 3
    if rank == 1:
        load(1000, torch.float32)
    with pytest.raises(RankMismatchError):
        control.all_max("a")
    return control.all_max("afterwards", [rank]), control.has_room(CARGO_BYTES), control.has_room(CARGO_BYTES + 1)


def test_a_frame_swaps_its_cargo_and_still_meets_a_frame_with_none():
    assert run_ranks(swap_in_frames, 2) == [([1], True, False)] * 2


def count_messages():
    sent, send = [], dist.ProcessGroup.send
    dist.ProcessGroup.send = lambda *args: sent.append(None) or send(*args)
    found = {}
    with collectives.init("gloo"):
        for mode in ("all_reduce", "reduce_scatter"):
            module = torch.nn.Linear(200, 1, bias=False)
            torch.nn.init.zeros_(module.weight)
            optimizer = torch.optim.SGD(module.parameters(), 1)
            with DataParallel(module, [optimizer], ParallelOptions(grad_sync=mode), torch.device("cpu")) as parallel:
                for _ in range(3):
                    sent.clear()
                    parallel.begin_batch(opens_window=True)
                    optimizer.zero_grad()
                    parallel.backward(module(torch.arange(200.0) * (1 + 2 * dist.get_rank())).sum())
                    parallel.step(optimizer)
                found[mode] = len(sent)
            assert torch.equal(module.weight[0], -6 * torch.arange(200.0))
    return found


def test_a_small_step_sends_its_gradients_and_its_frame_as_one_message():
    assert run_ranks(count_messages, 2) == [{"all_reduce": 1, "reduce_scatter": 2}] * 2
