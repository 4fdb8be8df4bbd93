"""Compares a scenario under our modes with the same under stock Lightning on one device."""

from functools import partial

from tests.harness import run_ranks
from tests.parallel.models import assert_close, fit, fit_alone

STRATEGIES = [
    {"grad_sync": "all_reduce"},
    {"grad_sync": "reduce_scatter"},
    {"grad_sync": "reduce_scatter", "overlap_param_gather": True},
]


def assert_parity(scenario, world=2, tolerance=1e-9, backend="gloo", strategies=STRATEGIES):
    """``scenario(fit)`` trains through the ``fit`` it is given, and returns tensors and numbers. Ranks must agree."""
    (expected,) = run_ranks(scenario, 1, partial(fit_alone, world=world), backend=backend)
    results = run_ranks(lambda: [scenario(partial(fit, strategy=s)) for s in strategies], world, backend=backend)
    for strategy, (first, *others) in zip(strategies, zip(*results, strict=True), strict=True):
        assert_close(first, expected, tolerance, strategy)
        for other in others:
            assert_close(other, first, 0, strategy)
    return expected
