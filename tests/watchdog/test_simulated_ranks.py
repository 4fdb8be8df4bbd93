"""The diagnosis of simulated heartbeats and a simulated clock: 1,024 ranks, and the real time limits."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from lightning_coll.engines.watchdog import report, stacks
from lightning_coll.engines.watchdog.diagnosis import END_OF_RUN, Snapshot, diagnose
from lightning_coll.engines.watchdog.heartbeat import Heartbeat, State, name_ranks, pack_ranks, unpack_ranks
from lightning_coll.engines.watchdog.monitor import HeartbeatMonitor
from lightning_coll.engines.watchdog.store import HeartbeatStore
from lightning_coll.engines.watchdog.timing import TIMING

SIZE = 1024


def working(rank, seconds=0.0, **changes):
    beat = Heartbeat(rank=rank, step="step 70", starting=False, line="model.py:31", turns={"data": 9, "control": 4})
    return replace(beat, **{"idle_s": seconds, "still_s": seconds, **changes})


def waiting(rank, seconds, size=SIZE, group="data", **changes):
    beat = working(rank, seconds, operation="the gradients", line="train.py:90", waited_s=seconds)
    beat.turns[group] += 1
    return replace(beat, **{"members": f"0-{size - 1}", "turn": (group, beat.turns[group]), **changes})


def first_verdict(beat_of, limit_s):
    """Post ``beat_of(rank, seconds)`` to a store, unless it is None, and let rank 0 look until it has a verdict."""
    store = dist.HashStore()
    heartbeats = HeartbeatStore(store, "job", 0, SIZE)
    heartbeats.prepare()
    monitor = HeartbeatMonitor(SimpleNamespace(rank=0, size=SIZE, store=heartbeats, neighbours=[]), run=1)
    for sequence in range(1, int(limit_s / TIMING.beat_s) + 1):
        seconds = sequence * TIMING.beat_s
        for rank in range(1, SIZE) if sequence % 4 == 1 else ():  # the beats in between would not be read
            if beat := beat_of(rank, seconds):
                beat.sequence = sequence
                store.set(f"watchdog/job/beat/{rank}", beat.encode())
        snapshot = monitor.poll(replace(beat_of(0, seconds), sequence=sequence), TIMING.beat_s, 60)
        assert (snapshot is not None) == (sequence % 4 == 1)
        if snapshot and (verdict := diagnose(snapshot, 1800)):
            return seconds, verdict, snapshot
    return None


def test_a_deadlock_among_1024_ranks_takes_seconds_and_four_lines():
    def beat_of(rank, seconds):
        if rank == 0:
            return waiting(0, seconds, group="control", operation="barrier", line="model.py:57")
        return waiting(rank, seconds)

    seconds, verdict, snapshot = first_verdict(beat_of, 15)
    assert seconds <= 5
    assert verdict.fatal
    lines = report.summary(verdict, snapshot).splitlines()
    assert lines[:3] == [
        "[watchdog] Deadlock: rank 0 waits in barrier at model.py:57, "
        "and ranks 1-1023 in the gradients at train.py:90.",
        "  rank 0        step 70  waits in barrier        model.py:57",
        "  ranks 1-1023  step 70  waits in the gradients  train.py:90",
    ]
    assert len(lines) == 4


def test_one_late_rank_of_1024_is_reported_after_a_minute():
    seconds, verdict, _ = first_verdict(lambda rank, s: working(rank, s) if rank == 700 else waiting(rank, s), 70)
    assert 60 <= seconds <= 62
    assert not verdict.fatal
    assert verdict.headline.endswith("Rank 700 did not arrive: it is in user code at model.py:31.")


def test_a_neighbour_tells_of_a_killed_rank_of_1024():
    def beat_of(rank, seconds):
        if rank == 700:
            return working(rank) if seconds < 1 else None
        return working(rank, ended="700" * (rank == 701))

    seconds, verdict, _ = first_verdict(beat_of, 15)
    assert seconds <= 5
    assert verdict.headline == "Rank 700 was killed or crashed, last seen in user code at model.py:31."


def test_1024_ranks_in_a_slow_transfer_are_no_deadlock():
    assert first_verdict(waiting, 15) is None


def test_the_report_stays_short_when_1024_ranks_are_scattered():
    beats = {r: waiting(r, 99) if r % 2 else working(r, 99, line=f"model.py:{r}") for r in range(SIZE)}
    snapshot = Snapshot(SIZE, 1, beats)
    verdict = diagnose(snapshot, 1800)
    lines = report.summary(verdict, snapshot).splitlines()
    assert len(lines) <= 12
    assert max(map(len, lines)) <= 140
    assert "and 1016 more ranks in 505 other places" in lines[9]
    details = report.details(verdict, snapshot, dict.fromkeys(beats, "a host"), {r: f"stack {r % 2}\n" for r in beats})
    assert "1022: step 70, in user code, model.py:1022" in details
    assert details.count("stack ") == 2


def verdict_on(*beats, timeout=1800, **snapshot):
    return diagnose(Snapshot(len(beats), 1, dict(enumerate(beats)), **snapshot), timeout)


@pytest.mark.parametrize(
    ("seconds", "changes", "fatal"),
    [
        (59, {}, None),
        (60, {}, False),
        (1799, {}, False),
        (1800, {}, True),
        (3599, {"starting": True}, False),
        (3600, {"starting": True}, True),
        (9999, {"idle_s": -1}, None),
        (9999, {"activity": stacks.PREPARING}, False),
    ],
)
def test_when_a_late_rank_is_reported_and_when_it_ends_the_job(seconds, changes, fatal):
    verdict = verdict_on(waiting(0, seconds, size=2), working(1, seconds, **changes))
    assert (verdict and verdict.fatal) is fatal


def test_ranks_that_are_all_busy_raise_no_alarm_while_their_stacks_move():
    assert verdict_on(working(0, 9999, still_s=1), working(1, 9999, still_s=0)) is None


def test_where_no_wait_is_on_record_the_rank_outside_backward_is_blamed():
    verdict = verdict_on(working(0, 1800, activity=stacks.BACKWARD), working(1, 1800))
    assert verdict.fatal
    assert "Rank 1 has not moved from user code at model.py:31." in verdict.headline


def test_a_silent_ranks_stale_beat_does_not_extend_the_timeout():
    verdict = verdict_on(working(0, starting=True), working(1, 1800), quiet_s={0: 1800})
    assert verdict.fatal
    assert "Rank 0 is silent" in verdict.headline


def test_an_exception_that_holds_nobody_up_is_left_to_its_rank():
    failed = working(0, state=State.FAILED, error="ValueError")
    assert verdict_on(failed, working(1)) is None
    assert verdict_on(failed, waiting(1, 2, size=2)).headline == "Rank 0 failed with ValueError at model.py:31."


def test_a_broken_collective_ends_the_job_even_if_every_rank_lives():
    stranded = working(0, state=State.LOST_PEER, operation="the gradients", waited_s=6)
    assert "Rank 0 lost the connection to another rank in the gradients" in verdict_on(stranded, working(1)).headline


@pytest.mark.parametrize(
    ("ranks", "name"),
    [((3,), "rank 3"), ((5, 0, 1, 2), "ranks 0-2, 5"), (tuple(range(0, 20, 2)), "ranks 0, 2, 4, 6, ... (10 in all)")],
)
def test_lists_of_ranks(ranks, name):
    assert name_ranks(ranks) == name
    assert unpack_ranks(pack_ranks(ranks)) == set(ranks)


@pytest.mark.parametrize(("still_s", "fatal"), [(1, None), (1800, True)])
def test_a_rank_may_work_for_hours_in_a_last_hook_while_its_stack_moves(still_s, fatal):
    verdict = verdict_on(waiting(0, 9999, size=2, operation=END_OF_RUN), working(1, 9999, still_s=still_s))
    assert (verdict and verdict.fatal) is fatal
