import math
from dataclasses import replace

import pytest

from benchmarks.compare.cases import CASES
from benchmarks.compare.launching import turn
from benchmarks.compare.sections import Section
from benchmarks.compare.speed import loss_gap
from benchmarks.compare.stats import Estimate, estimate, paired_ratio
from benchmarks.compare.targets import judge, targets


def verdicts(case, samples, **fields):
    section = Section(case, "", samples=samples, **fields)
    return {measure: (measured, verdict) for _, measure, _, measured, verdict in judge({case: section})}


@pytest.mark.parametrize(("count", "low", "high"), [(1, 1, 1), (8, 1, 8), (9, 2, 8), (12, 3, 10), (20, 6, 15)])
def test_the_interval_has_the_ranks_of_the_sign_test(count, low, high):
    assert estimate(range(count, 0, -1)) == Estimate((count + 1) / 2, low, high, count)


def test_a_slow_spell_cancels_in_a_ratio():
    assert paired_ratio([2, 20, 2], [1, 10, 1]) == Estimate(2, 2, 2, 3)


def test_the_loss_gap_is_the_worst_step_and_a_nan_cannot_hide():
    assert loss_gap([1, 2.5, 4], [1, 2, 4]) == 0.25
    assert loss_gap([1, math.nan, 4], [1, 2, 4]) == math.inf


def test_a_shorter_step_is_a_higher_speed():
    step_s = {"tuned_ddp": [1, 1, 1], "all_reduce": [1.25] * 3, "reduce_scatter": [0.8] * 3, "fsdp2": [0.4, 1, 1]}
    found = verdicts("main", {"step_s": step_s})
    assert found["`all_reduce` speed against `tuned_ddp`"] == ("0.800 (0.800 to 0.800)", "missed")
    assert found["`reduce_scatter` speed against `tuned_ddp`"] == ("1.250 (1.250 to 1.250)", "met")
    assert found["`reduce_scatter` speed against `fsdp2`"] == ("1.250 (0.500 to 1.250)", "met, within noise")
    assert found["`reduce_scatter` speed against `deepspeed`"] == ("", "not measured")


def test_upper_bounds():
    step_s = {"deterministic": [1], "invariant": [1.1]}
    assert list(verdicts("invariant", {"step_s": step_s}).values()) == [("1.100", "missed")]
    peaks = {
        "whole_bytes": {"tuned_ddp": [100], "reduce_scatter": [60]},
        "above_baseline_bytes": {"tuned_ddp": [80], "reduce_scatter": [40]},
        "steady_bytes": {"tuned_ddp": [50], "reduce_scatter": [35]},
    }
    assert list(verdicts("memory", peaks).values()) == [("0.600", "missed"), ("0.500", "met"), ("0.700", "missed")]
    peaks = {"steady_bytes": {"tuned_ddp": [100], "deepspeed_bf16": [25], "masters": [30]}}
    assert list(verdicts("masters", peaks).values()) == [("0.300", "met"), ("1.200", "missed")]
    found = verdicts("gpu_waits", {"host_waits": {"all_reduce": [0], "overlap": [0.1]}})
    assert found["`all_reduce` host waits per step"] == ("0.000", "met")
    assert found["`overlap` host waits per step"] == ("0.100", "missed")


def test_the_worst_phase_decides_scaling():
    growth = {"set-up": 3, "step": 12, "checkpoint": 9, "resume": 5}
    bars = {f"all_reduce: {phase} time": estimate([value]) for phase, value in growth.items()}
    assert verdicts("tensors_x10", {}, bars=bars)["`all_reduce` time growth, worst phase"] == ("12.000", "missed")


def test_each_size_of_a_phase_is_judged_against_ddps():
    times = {"tuned_ddp": {"small": [1], "large": [10]}, "all_reduce": {"small": [1.1], "large": [13]}}
    found = verdicts("tensors_x10", {"resume time": times})
    assert found["`all_reduce` resume time against `tuned_ddp`, 2,000 tensors"] == ("1.100", "met")
    assert found["`all_reduce` resume time against `tuned_ddp`, 20,000 tensors"] == ("1.300", "missed")


@pytest.mark.parametrize("fields", [{"judged": False}, {"errors": ["a wrong loss"]}])
def test_a_changed_or_broken_case_meets_no_target(fields):
    ((_, verdict),) = verdicts("invariant", {"step_s": {"deterministic": [1], "invariant": [1]}}, **fields).values()
    assert verdict.startswith("not judged")


def test_the_default_run_has_every_contender_that_a_target_names():
    for target in targets():
        assert set(target.what.split("`")[1::2]) <= set(CASES[target.case].contenders), target.what


def test_rounds_that_miss_the_average_are_another_task():
    case = CASES["local_sgd"]
    assert replace(case, rounds=9).same_task(case)
    assert not replace(case, steps=1).same_task(case)


def test_peers_get_the_lead_in_that_an_overlapping_contender_needs():
    assert turn(CASES["shaped"]).lead_in == 1
    assert turn(replace(CASES["shaped"], contenders=("tuned_ddp", "bf16"))).lead_in == 0
