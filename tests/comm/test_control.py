"""The control channel gives every rank the same answer, in a number of rounds that grows as log W."""

import math
import signal
import time
import warnings
from datetime import timedelta

import numpy as np
import pytest
import torch.distributed as dist

from lightning_coll import RankMismatchError
from lightning_coll.comm.control import ControlChannel
from tests.harness import run_ranks


class Counted:
    """A gloo group that only sends and receives. A round is a run of sends with no wait in between."""

    def __init__(self, group):
        self._group, self.rank, self.size, self.group_name = group, group.rank, group.size, group.group_name
        self.rounds, self._waited = 0, True

    def send(self, *args):
        self.rounds, self._waited = self.rounds + self._waited, False
        return self._noting(self._group.send(*args))

    def recv(self, *args):
        return self._noting(self._group.recv(*args))

    def _noting(self, work):
        def wait(_, timeout):
            self._waited = True
            work.wait(timeout)

        return type("Work", (), {"wait": wait})()


def numbers(rank):
    return np.random.default_rng(rank).integers(-(2**63), 2**63 - 1, 8).tolist()


def flags(rank):
    return (np.random.default_rng(rank).random(1001) < 0.1).tolist()


def in_each_size():
    dist.init_process_group("gloo")
    warnings.simplefilter("error")
    found = {}
    for size in range(2, 9):
        members = list(range(8 - size, 8))
        group, rank = dist.new_group(members), dist.get_rank()
        if rank in members:
            control = ControlChannel(members, counted := Counted(group))
            found[size] = [
                (control.all_max("a", numbers(rank)), counted.rounds),
                (control.any_of("a", flags(rank)), counted.rounds),
                (control.any_of("a", []), counted.rounds),
                (control.gather("b", "x" * rank**5), counted.rounds),
                ControlChannel(members, group).gather_to_first("c", "x" * rank**5),
            ]
            with pytest.raises(RankMismatchError, match=r"(?s)rank 6: usual.*rank 7: odd"):
                control.gather("odd", 0) if rank == 7 else control.all_max("usual")
            assert control.all_max("afterwards", [rank]) == [7]
    return found


def test_results_and_rounds_from_2_to_8_ranks():
    for rank, found in enumerate(run_ranks(in_each_size, 8)):
        assert list(found) == list(range(max(2, 8 - rank), 9))
        for size, results in found.items():
            members, log = range(8 - size, 8), math.ceil(math.log2(size))
            rounds, texts = 1 if size <= 4 else log, ["x" * member**5 for member in members]
            assert results == [
                (np.max([numbers(member) for member in members], 0).tolist(), rounds),
                (np.any([flags(member) for member in members], 0).tolist(), 2 * rounds),
                ([], 2 * rounds),
                (texts, 3 * rounds + log),
                texts if rank == members[0] else [],
            ]


def interrupted():
    dist.init_process_group("gloo", timeout=timedelta(seconds=30))
    control, rank = ControlChannel(range(5), dist.group.WORLD), dist.get_rank()
    control.all_max("start")
    if rank == 0:  # its first round waits for rank 4, and the handler runs as that wait ends
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
    time.sleep(0.6 * (rank == 4))
    try:
        first = control.all_max("first", [rank])
    except KeyboardInterrupt:
        first = None
    return first, control.all_max("second", [-rank])


def test_a_rank_that_is_interrupted_between_rounds_still_passes_on_what_the_others_need():
    assert run_ranks(interrupted, 5) == [(None, [0]), *[([4], [0])] * 4]


def with_a_longer_timeout():
    dist.init_process_group("gloo")
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=2))
    group.set_timeout(timedelta(seconds=60))
    time.sleep(2.5 * dist.get_rank())
    return ControlChannel(range(2), group).all_max("late", [dist.get_rank()])


@pytest.mark.slow
def test_a_timeout_that_was_raised_for_long_work_counts():
    assert run_ranks(with_a_longer_timeout, 2) == [[1], [1]]
