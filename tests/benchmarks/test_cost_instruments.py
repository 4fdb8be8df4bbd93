"""The cost benchmark's stand-ins and arithmetic, on programs whose cost is known."""

import os
import resource

import pytest
import torch
import torch.distributed as dist

from benchmarks.cost.device import Device
from benchmarks.cost.peers import Peers
from benchmarks.cost.prediction import Cluster
from benchmarks.cost.trace import Counts, HostWait, Kernel, Message, Wait
from tests.harness import run_ranks


def as_one_of_64(program):
    def run():
        device = Device()
        Peers(device, []).connect(0, 64)
        device.install()
        x = torch.ones(64)
        device.place([x])
        return program(device, x), device.events

    return run_ranks(run, 1)[0]


def test_it_sees_each_way_in_which_the_host_waits_and_no_other():
    def program(device, x):
        actions = {
            "item": lambda: (x * 2).sum().item(),
            "bool": lambda: bool(x.any()),
            "tolist": lambda: x.tolist(),
            "nonzero": lambda: x.nonzero(),
            "cpu": lambda: x.cpu().tolist(),
            "copy": lambda: torch.empty(64, device="cpu").copy_(x).numpy(),
            "barrier": lambda: dist.barrier(),
            "synchronize": lambda: torch.cpu.current_stream().synchronize(),
            "in inference": torch.inference_mode()(lambda: float(x[0])),
            "none: non-blocking": lambda: x.to("cpu", non_blocking=True).tolist(),
            "none: on the host": lambda: torch.ones(3).sum().item(),
            "none: collective": lambda: dist.all_reduce(x.to(x.device)),
        }
        waits = {}
        for name, action in actions.items():
            start = len(device.events)
            action()
            waits[name] = [event.place for event in device.events[start:] if isinstance(event, HostWait)]
        return waits

    for name, places in as_one_of_64(program)[0].items():
        assert [os.path.basename(__file__) in place for place in places] == [True] * ("none" not in name), name


def test_it_counts_messages_bytes_and_serial_rounds():
    def program(_, x):
        control, own, theirs = dist.new_group(backend="gloo"), torch.tensor([7]), torch.zeros(3, 1, dtype=torch.int64)
        dist.all_reduce(x.mul_(2).view(8, 8))
        works = [control.recv([row], peer, 0) for peer, row in enumerate(theirs[:2], 1)] + [control.send([own], 1, 0)]
        [work.wait() for work in works]
        dist.recv(theirs[2], 3, control)
        dist.all_reduce(own, group=control)
        return theirs.flatten().tolist(), own.item()

    answers, events = as_one_of_64(program)
    assert answers == ([7, 7, 7], 7 * 64)
    assert Counts.of(events, range(len(events))) == Counts(
        collectives=1,
        collective_bytes=2 * 256 * 63 / 64,
        control_messages=5,
        control_rounds=1 + 1 + 2 * 63,
        control_bytes=4 * 8 + 2 * 8 * 63 / 64,
        operations=1,
        host_waits=0,
    )


def test_large_tensors_count_in_full_and_take_no_memory():
    def program(device, x):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        torch.empty(2**30, dtype=torch.uint8, device="cpu").fill_(1)
        square = x.new_zeros(2**14, 2**14)
        for _ in range(3):
            square = square @ square
        return device.peak_bytes, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before

    (peak, grown_kib), events = as_one_of_64(program)
    assert peak == 2 * 2**30 + 256
    assert grown_kib < 2**18
    assert events[-1] == Kernel("mm.default", 0, 3 * 2**30, 2 * 2**42)


CLUSTER = Cluster(1, 1, 0, 0, nvlink_rate=100, nvlink_hop=1, network_rate=5, network_hop=10, gloo_round=3)


def message(kind, nbytes=0, on_host=False):
    return Message(kind, "world", 16, 2, on_host, nbytes, None, 0)


def test_a_collective_takes_its_hops_and_its_bytes():
    assert CLUSTER.duration(message("all_gather", 640)) == 14 + 10 + 600 / 40
    assert CLUSTER.duration(message("all_reduce", 640)) == 2 * (7 + 10) + 1200 / 40
    assert CLUSTER.duration(message("all_to_all", 640)) == 10 + 320 / 5


WORK, GATHER, VOTE = Kernel("mm", 0, 0, 30), message("all_gather"), message("barrier", on_host=True)


@pytest.mark.parametrize(
    ("events", "elapsed"),
    [
        ([GATHER, WORK, Wait(0, 0)], 30),
        ([GATHER, Wait(0, 0), WORK], 24 + 30),
        ([WORK, GATHER, Wait(1, 0)], 30 + 24),
        ([GATHER, GATHER, WORK, Wait(1, 0)], 24 + 24),
        ([WORK, VOTE, Wait(1, 0), WORK], 30 + 30),
        ([WORK, HostWait("", 0), VOTE, Wait(2, 0), WORK], 30 + 4 * 3 + 30),
    ],
)
def test_only_what_is_waited_for_adds_to_a_step(events, elapsed):
    assert CLUSTER.elapsed(events, range(len(events))) == elapsed
