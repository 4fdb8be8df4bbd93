"""Decides from the ranks' heartbeats whether something is wrong. No clock, no input or output."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lightning_coll.engines.watchdog import stacks
from lightning_coll.engines.watchdog.heartbeat import Heartbeat, State, name_ranks, unpack_ranks
from lightning_coll.engines.watchdog.timing import TIMING

END_OF_LOOPS = "the end of the loops"
END_OF_RUN = "the end of the run"
END_OF_HOOKS = "the end of the exception hooks"
"""Waits that plain DDP does not have. A rank may keep the others in them for as long as it is seen to work."""

_EVERY_RANK = (
    "Every rank must call it. Move it out of `if trainer.is_global_zero`, or whichever branch only some ranks take."
)
_LONG_WORK = "If this is long work, wrap it in `with trainer.strategy.long_work(seconds):` or raise hang_timeout_s."


@dataclass
class Snapshot:
    """What one rank knows of the job at one moment. Without the store, it has only its own beat and rank 0's."""

    size: int
    run: int
    beats: dict[int, Heartbeat]
    quiet_s: Mapping[int, float] = field(default_factory=dict)
    """How long each rank's beat has not changed."""
    ended: Collection[int] = ()
    """Ranks whose processes are known to have ended."""

    def __post_init__(self) -> None:
        for rank, beat in self.beats.items():
            if beat.run != self.run:
                self.beats[rank] = replace(beat, state=State.OUTSIDE, operation=None, idle_s=min(beat.idle_s, 0))
        self.running = self.in_state(State.RUNNING)
        self.gone = {r for r in self.ended if r not in self.running or self.quiet(r) >= TIMING.confirm_s}
        self.silent = {r for r in self.running - self.gone if self.quiet(r) >= TIMING.silent_s}
        if not self.ended and any(self.beats[r].waited_s >= TIMING.silent_s for r in self.in_state(State.LOST_PEER)):
            # A collective has lost a peer whose end nobody saw. It is among those that do not beat.
            self.gone, self.silent = self.silent or self.in_state(State.OUTSIDE), set()
        self.waiting = {r for r in self.running - self.gone - self.silent if self.beats[r].operation}

    def in_state(self, state: State) -> set[int]:
        return {rank for rank, beat in self.beats.items() if beat.state == state}

    def quiet(self, rank: int) -> float:
        return self.quiet_s.get(rank, 0.0)

    def waits(self, ranks: Iterable[int]) -> list[tuple[set[int], set[int]]]:
        """For each collective that some of ``ranks`` wait in: who waits, and which members have not launched it."""
        waiters = defaultdict(set)
        for rank in ranks:
            beat = self.beats[rank]
            if beat.turn:
                waiters[(*beat.turn, beat.members)].add(rank)
        return [
            (who, {r for r in self.beats.keys() & unpack_ranks(members) if self.beats[r].turns.get(group, 0) < turn})
            for (group, turn, members), who in waiters.items()
        ]

    def place(self, rank: int) -> str:
        beat = self.beats[rank]
        doing = beat.operation or beat.activity or "user code"
        return f"{doing} at {beat.line}" if beat.line else doing


class Diagnosis(NamedTuple):
    headline: str
    advice: str
    blamed: Collection[int]
    fatal: bool = True
    traceback: str = ""


def diagnose(snapshot: Snapshot, hang_timeout_s: float) -> Diagnosis | None:
    settled = snapshot.waits(rank for rank in snapshot.waiting if snapshot.beats[rank].waited_s >= TIMING.confirm_s)
    return (
        _killed(snapshot)
        or _failed(snapshot, settled)
        or _left_early(snapshot, settled)
        or _deadlock(snapshot, settled)
        or _broken(snapshot)
        or _stuck_failing(snapshot, hang_timeout_s)
        or _stall(snapshot, hang_timeout_s)
    )


def _killed(snapshot: Snapshot) -> Diagnosis | None:
    killed = snapshot.gone & snapshot.running
    if not killed:
        return None
    return Diagnosis(
        f"{_subject(killed, 'was', 'were')} killed or crashed, last seen in {snapshot.place(min(killed))}.",
        "There was no Python exception. Look for the out-of-memory killer (dmesg), a scheduler's limit or a crash "
        "in native code.",
        killed,
    )


def _failed(snapshot: Snapshot, waits: list[tuple[set[int], set[int]]]) -> Diagnosis | None:
    """An exception ends the job only once others are known to suffer: they may all be about to raise it too."""
    failed, stranded = snapshot.in_state(State.FAILED), snapshot.in_state(State.LOST_PEER)
    if any(snapshot.beats[rank].together for rank in snapshot.running):
        failed = {rank for rank in failed if snapshot.beats[rank].left or rank in snapshot.gone}  # others will learn it
    needed = any(missing & failed for _, missing in waits)
    crashed = {rank for rank in failed & snapshot.gone if not snapshot.beats[rank].quits}
    if not failed or not (needed or stranded or (crashed and snapshot.running)):
        return None
    first = snapshot.beats[min(failed)]
    alike = {
        rank for rank in failed if (snapshot.beats[rank].error, snapshot.beats[rank].line) == (first.error, first.line)
    }
    return Diagnosis(
        f"{_subject(alike)} failed with {first.error}{f' at {first.line}' if first.line else ''}.",
        "The other ranks cannot go on alone. Fix that error; any from the others only follow from it.",
        failed,
        traceback=first.traceback,
    )


def _left_early(snapshot: Snapshot, waits: list[tuple[set[int], set[int]]]) -> Diagnosis | None:
    exited = snapshot.gone & snapshot.in_state(State.OUTSIDE)
    stuck = snapshot.in_state(State.LOST_PEER).union(*(who for who, missing in waits if missing & exited))
    if not exited or not stuck:
        return None
    return Diagnosis(
        f"{_subject(stuck, 'waits', 'wait')} in {snapshot.place(min(stuck))}, but {name_ranks(exited)} exited without "
        "calling it.",
        _EVERY_RANK,
        stuck,
    )


def _deadlock(snapshot: Snapshot, waits: list[tuple[set[int], set[int]]]) -> Diagnosis | None:
    """Ranks that each wait for a collective that another of them has not launched, and so never will."""
    while True:
        stuck: set[int] = set().union(*(who for who, _ in waits))
        hopeless = [(who, missing) for who, missing in waits if missing & stuck]
        if len(hopeless) == len(waits):
            break
        waits = hopeless
    if not waits:
        return None
    odd, missing = min(waits, key=lambda wait: (len(wait[0]), min(wait[0])))
    others = max((who & missing for who, _ in waits), key=len)
    return Diagnosis(
        f"Deadlock: {name_ranks(odd)} wait{'s' * (len(odd) == 1)} in {snapshot.place(min(odd))}, and "
        f"{name_ranks(others)} in {snapshot.place(min(others))}.",
        _EVERY_RANK,
        odd,
    )


def _broken(snapshot: Snapshot) -> Diagnosis | None:
    """A collective has failed, and no rank's end has come to explain it."""
    stranded = {r for r in snapshot.in_state(State.LOST_PEER) if snapshot.beats[r].waited_s >= TIMING.silent_s + 1}
    if not stranded:
        return None
    return Diagnosis(
        f"{_subject(stranded)} lost the connection to another rank in {snapshot.place(min(stranded))}.",
        "No rank is known to have ended. Check the network, and the output of every rank.",
        stranded,
        traceback=snapshot.beats[min(stranded)].traceback,
    )


def _stuck_failing(snapshot: Snapshot, hang_timeout_s: float) -> Diagnosis | None:
    failed = [beat for beat in snapshot.beats.values() if beat.state == State.FAILED and not beat.left]
    stuck = {beat.rank for beat in failed if min(beat.idle_s, beat.still_s) >= hang_timeout_s} - snapshot.gone
    if not stuck:
        return None
    first = snapshot.beats[min(stuck)]
    return Diagnosis(
        f"{_subject(stuck)} failed with {first.error}, and then hung in an exception hook or in the teardown.",
        _LONG_WORK,
        stuck,
        traceback=first.traceback,
    )


def _stall(snapshot: Snapshot, hang_timeout_s: float) -> Diagnosis | None:
    """No rank has made progress. It may be long work, so this is reported first and ends the job much later."""
    if not snapshot.running:
        return None
    idle = {rank: beat.idle_s + snapshot.quiet(rank) for rank, beat in snapshot.beats.items()}
    stalled_s = min(idle[r] for r, beat in snapshot.beats.items() if r in snapshot.running or beat.idle_s < 0)
    if stalled_s < min(TIMING.report_s, hang_timeout_s):
        return None
    starting = any(snapshot.beats[rank].starting for rank in snapshot.running - snapshot.silent)
    report_s, limit_s = TIMING.report_s, hang_timeout_s * (2 if starting else 1)
    preparing = any(snapshot.beats[rank].activity == stacks.PREPARING for rank in snapshot.running)
    raw = {rank for rank in snapshot.running - snapshot.silent if snapshot.beats[rank].activity.startswith(stacks.RAW)}
    late = _late(snapshot, raw)
    if late:
        headline, advice = _explain_late(snapshot, late)
        waits = {snapshot.beats[rank].operation for rank in snapshot.waiting}
        if waits and waits <= {END_OF_LOOPS, END_OF_RUN, END_OF_HOOKS} and late <= snapshot.running:
            stalled_s = min(stalled_s, max(snapshot.beats[rank].still_s + snapshot.quiet(rank) for rank in late))
    elif snapshot.waiting or raw:
        late = snapshot.waiting | raw
        headline = f"{_subject(late, 'is', 'are')} in a collective that does not finish: {snapshot.place(min(late))}."
        advice = "No rank is known to be missing. Check the network, and that all ranks make the same calls."
    elif any(beat.state == State.OUTSIDE and beat.run >= snapshot.run for beat in snapshot.beats.values()):
        return None  # the run's last collective is over, so nobody is held up
    elif snapshot.silent:
        late, stalled_s = snapshot.silent, min(stalled_s, max(map(snapshot.quiet, snapshot.silent)))
        headline, advice = _explain_late(snapshot, late)
    else:
        # All may be busy with the same long work, or waiting for a GPU. Only a stack that never moves is suspect.
        still = {rank: snapshot.beats[rank].still_s + snapshot.quiet(rank) for rank in snapshot.running}
        stalled_s = min(stalled_s, max(still.values()))
        report_s, limit_s = TIMING.patience_s, hang_timeout_s + TIMING.patience_s * starting
        late = {rank for rank in still if still[rank] >= stalled_s - TIMING.silent_s}
        late = _fewest_alike(snapshot, late)
        headline = f"{_subject(late, 'has', 'have')} not moved from {snapshot.place(min(late))}."
        advice = f"On a GPU, this line may be waiting for an earlier collective. {_LONG_WORK}"
    fatal = stalled_s >= limit_s and not preparing
    if not fatal:
        limit = "prepare_data has no limit" if preparing else f"the job ends after {limit_s:g} s without progress"
        advice += f" Still waiting: {limit}."
    headline = f"No progress for {stalled_s:.0f} s. {headline}"
    return Diagnosis(headline, advice, late, fatal) if fatal or stalled_s >= report_s else None


def _late(snapshot: Snapshot, raw: set[int]) -> set[int]:
    """The ranks that others wait for, and that do not wait themselves."""
    if not snapshot.waiting:
        return set(snapshot.beats) - raw if raw else set()
    late: set[int] = set().union(*(missing for _, missing in snapshot.waits(snapshot.waiting)))
    for members, numbered in {(snapshot.beats[r].members, bool(snapshot.beats[r].turn)) for r in snapshot.waiting}:
        late |= unpack_ranks(members) & (snapshot.silent if numbered else snapshot.beats.keys())
    return late - snapshot.waiting


def _fewest_alike(snapshot: Snapshot, ranks: set[int]) -> set[int]:
    """Those at the rarest place. A backward pass is the likeliest to be waiting for the others, unseen."""
    places = defaultdict(set)
    for rank in sorted(ranks):
        places[snapshot.place(rank)].add(rank)
    return min(places.values(), key=lambda alike: (snapshot.beats[min(alike)].activity == stacks.BACKWARD, len(alike)))


def _explain_late(snapshot: Snapshot, late: set[int]) -> tuple[str, str]:
    if silent := late & snapshot.silent:
        alone = len(snapshot.beats) < snapshot.size or snapshot.quiet(0) >= TIMING.silent_s
        return (
            f"{_subject(silent, 'is', 'are')} silent, last seen in {snapshot.place(min(silent))}.",
            "A silent rank is frozen, holds the GIL or is cut off from the network."
            + " The rank that reports this may be the one that is cut off." * (alone and 0 in silent),
        )
    first = snapshot.beats[min(late)]
    if first.state == State.OUTSIDE:
        call = "Every rank must call fit, validate, test and predict, and each collective inside them."
        return f"{_subject(late)} did not arrive: outside this run of the Trainer.", f"{call} {_LONG_WORK}"
    who = "it" if len(late) == 1 else f"rank {first.rank}"
    headline = f"{_subject(late)} did not arrive: {who} is in {snapshot.place(first.rank)}."
    if first.activity.startswith(stacks.RAW):
        return headline, "That is a collective that the others are not in. Every rank must call it."
    return headline, _LONG_WORK


def _subject(ranks: Collection[int], singular: str = "", plural: str = "") -> str:
    return f"{name_ranks(ranks).capitalize()} {singular if len(ranks) == 1 else plural}".rstrip()
