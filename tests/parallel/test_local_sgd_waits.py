"""Borrowing local SGD's average makes the host wait as often for any number of tensors."""

from dataclasses import replace

import pytest

from benchmarks.cost.rank import MODES, SMALL, run_rank


@pytest.mark.slow
def test_waits_in_validation_and_in_a_save_do_not_grow_with_the_model():
    few, many = (run_rank(MODES["local_sgd"], 8, replace(SMALL, layers=layers), until="save") for layers in (1, 3))
    for phase in ("validation", "save"):
        assert 0 < few.counts(phase).host_waits == many.counts(phase).host_waits, phase
