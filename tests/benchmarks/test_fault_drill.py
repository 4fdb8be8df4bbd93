"""A short form of benchmarks/fault_drill.py."""

import signal
from collections import Counter
from pathlib import Path

import pytest

from benchmarks import fault_drill
from lightning_coll.engines.checkpoints import storage
from tests.harness import run_ranks


def drill(faults):
    return fault_drill.Drill(Path.cwd(), 2, "reduce_scatter").run(faults)


def test_the_plan_is_seeded_and_half_its_faults_come_during_a_write():
    plan = fault_drill.plan(100, 0, 2)
    assert plan == fault_drill.plan(100, 0, 2) != fault_drill.plan(100, 1, 2)
    assert list(Counter((fault.number, fault.in_write) for fault in plan).values()) == [25] * 4


@pytest.mark.slow
def test_kills_and_stops_end_in_the_undisturbed_runs_weights():
    counts = drill(fault_drill.plan(8, 3, 2))
    assert {name: counts[name] for name in fault_drill.PROBLEMS if counts[name]} == {}
    assert (counts["faults"], counts["SIGKILL during a write"], counts["SIGTERM during a write"]) == (8, 2, 2)


def with_no_clean_up():
    storage._remove_stale = lambda *_: None
    return drill([fault_drill.Fault(signal.SIGKILL, 0, in_write=True, batches=1, fraction=0.3)])


def test_the_drill_notices_a_planted_defect():
    assert run_ranks(with_no_clean_up, 1)[0]["leftover files"] == 1
