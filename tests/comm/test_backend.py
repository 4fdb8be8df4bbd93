"""The data channel's own transfers."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from lightning_coll.comm.backend import Communicator
from tests.harness import run_ranks


def gather_late():
    dist.init_process_group("gloo")
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=2))
    group.set_timeout(timedelta(seconds=60))
    time.sleep(2.5 * dist.get_rank())
    flat = torch.full((2,), dist.get_rank())
    Communicator(group).all_gather(flat, "late").wait()
    return flat.tolist()


@pytest.mark.slow
def test_a_timeout_that_was_raised_for_long_work_counts_for_direct_transfers():
    assert run_ranks(gather_late, 2) == [[0, 1]] * 2
