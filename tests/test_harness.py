"""The way in which tests/gpu starts its ranks, tried on gloo."""

import os

import pytest

from lightning_coll import collectives
from tests.harness import launch_afresh


@pytest.mark.slow
def test_a_closure_runs_in_a_new_interpreter_that_sees_the_given_gpus(monkeypatch):
    monkeypatch.setenv("TESTS_GIVEN_GPUS", "7")
    offset = 10

    def gather(factor):
        with collectives.init("gloo"):
            return collectives.all_gather_object(offset + factor * int(os.environ["RANK"])), os.environ[
                "CUDA_VISIBLE_DEVICES"
            ]

    assert [outcome.value for outcome in launch_afresh(gather, 2, (3,), "gloo", 120)] == [([10, 13], "7")] * 2
