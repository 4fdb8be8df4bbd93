"""What the runs of all projects share. A run is a function of the strategy setting, called on two new ranks."""

import os
import tempfile
from pathlib import Path

import pytest
import torch

from tests.harness import run_ranks

each_strategy = pytest.mark.parametrize("strategy", ["ddp_coll", "ddp_coll_sharded"])
# A step has the samples that it has under ddp, but only with batches of one are they on the same ranks.
each_batch_size = pytest.mark.parametrize(("batch_size", "exact"), [(1, True), (3, False)])


def on_two_ranks(run, strategy, *args):
    """Each rank's result."""
    return run_ranks(run, 2, strategy, *args, timeout=120)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_like_ddp(run, strategy, *args, ddp="ddp", exact=True):
    """Every rank gets what it gets under ``ddp``: bit for bit, or within torch's tolerance for rounding."""
    compare = assert_equal if exact else torch.testing.assert_close
    compare(on_two_ranks(_in_folder(run), strategy, *args), on_two_ranks(_in_folder(run), ddp, *args))


def _in_folder(run):
    folder = tempfile.mkdtemp(dir=Path.cwd())

    def moved(*args):
        os.chdir(folder)
        return run(*args)

    return moved


def weights(module):
    return {name: value.clone() for name, value in module.state_dict().items()}
