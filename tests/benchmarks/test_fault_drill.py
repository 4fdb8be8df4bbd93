"""A short form of benchmarks/fault_drill."""

from collections import Counter
from pathlib import Path

import pytest

from benchmarks.fault_drill import training
from benchmarks.fault_drill.drill import Drill, Outcome
from benchmarks.fault_drill.faults import KINDS, MODES, MOMENTS, Fault, Launch, plan
from benchmarks.fault_drill.report import tables
from lightning_coll.engines.checkpoints import storage


def test_the_plan_is_seeded_and_leaves_nothing_out():
    faults = plan(300, 0)
    assert faults == plan(300, 0) != plan(300, 1)
    pairs = Counter((fault.kind, fault.moment) for fault in faults)
    assert len(pairs) == len(KINDS) * len(MOMENTS)
    assert min(pairs.values()) == 6
    victims = {(fault.launch.mode, fault.launch.world, fault.rank) for fault in faults}
    assert victims == {(mode, world, rank) for mode in MODES for world in range(1, 6) for rank in range(world)}


def test_the_report_has_the_mean_the_most_and_the_count():
    kill = Fault(Launch(2, "sharded"), "kill", "forward", 0)
    text = tables([Outcome(kill, 1, "a shard died"), Outcome(kill, 2, "a shard died")])
    assert "| kill (a shard died) |  | 1.5 (2; 2) |" in text


@pytest.mark.slow
def test_faults_lose_no_step_that_could_be_kept_and_end_with_the_unbroken_runs_digest():
    drill = Drill(Path.cwd(), epochs=3)
    faults = [
        Fault(Launch(4, "replicated"), "kill", "backward", 0, steps=1),
        Fault(Launch(3, "sharded"), "exception", "forward", 1, steps=1, fraction=0.5),
        Fault(Launch(2, "sharded"), "kill", "write", 0, fraction=0.3),
        Fault(Launch(5, "sharded"), "SIGTERM", "update", 4, steps=1),
        Fault(Launch(2, "replicated"), "kill", "update", 1, steps=2),
        Fault(Launch(1, "replicated"), "exception", "any call", 0, fraction=0.4),
    ]
    drill.run(faults)
    assert drill.problems == {}
    assert [outcome.fault for outcome in drill.outcomes] == faults
    assert [outcome.lost for outcome in drill.outcomes if not outcome.excuse] == [0] * 4


@pytest.mark.slow
def test_the_drill_notices_planted_defects(monkeypatch):
    drill = Drill(Path.cwd(), epochs=1)
    monkeypatch.setattr(storage, "_remove_stale", lambda *_: None)
    drill.run([Fault(Launch(1, "replicated"), "kill", "write", 0, fraction=0.3)])
    assert drill.problems == {"leftover files": 1}
    monkeypatch.setattr(training.Tally, "load_state_dict", lambda *_: None)
    drill.run([Fault(Launch(1, "replicated"), "SIGTERM", "forward", 0, steps=1)])
    assert drill.problems["wrong digests"] == 1
