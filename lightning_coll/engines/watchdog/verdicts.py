"""Decides from the ranks' beats whether something is wrong. No clock, no input or output."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from lightning_coll.engines.watchdog import stacks
from lightning_coll.engines.watchdog.beats import State, name_ranks, unpack_ranks
from lightning_coll.engines.watchdog.scene import Scene
from lightning_coll.engines.watchdog.timing import TIMING

_EVERY_RANK = (
    "Every rank must call it. Move it out of `if trainer.is_global_zero`, or whichever branch only some ranks take."
)
_LONG_WORK = "If this is long work, wrap it in `with trainer.strategy.long_work(seconds):` or raise hang_timeout_s."


class Verdict(NamedTuple):
    headline: str
    advice: str
    blamed: Collection[int]
    fatal: bool = True
    traceback: str = ""


def judge(scene: Scene, hang_timeout_s: float) -> Verdict | None:
    settled = scene.waits(rank for rank in scene.waiting if scene.beats[rank].waited_s >= TIMING.confirm_s)
    return (
        _killed(scene)
        or _failed(scene, settled)
        or _left_early(scene, settled)
        or _deadlock(scene, settled)
        or _broken(scene)
        or _stall(scene, hang_timeout_s)
    )


def _killed(scene: Scene) -> Verdict | None:
    killed = scene.gone & scene.running
    if not killed:
        return None
    return Verdict(
        f"{_subject(killed, 'was', 'were')} killed or crashed, last seen in {scene.place(min(killed))}.",
        "There was no Python exception. Look for the out-of-memory killer (dmesg), a scheduler's limit or a crash "
        "in native code.",
        killed,
    )


def _failed(scene: Scene, waits: list[tuple[set[int], set[int]]]) -> Verdict | None:
    """An exception ends the job only once others are known to suffer: they may all be about to raise it too."""
    failed, stranded = scene.in_state(State.FAILED), scene.in_state(State.STRANDED)
    needed = any(missing & failed for _, missing in waits)
    if not failed or not (needed or stranded or (failed & scene.gone and scene.running)):
        return None
    first = scene.beats[min(failed)]
    alike = {rank for rank in failed if (scene.beats[rank].error, scene.beats[rank].line) == (first.error, first.line)}
    return Verdict(
        f"{_subject(alike)} failed with {first.error}{f' at {first.line}' if first.line else ''}.",
        "The other ranks cannot go on alone. Fix that error; any from the others only follow from it.",
        failed,
        traceback=first.traceback,
    )


def _left_early(scene: Scene, waits: list[tuple[set[int], set[int]]]) -> Verdict | None:
    exited = scene.gone & scene.in_state(State.OUTSIDE)
    stuck = scene.in_state(State.STRANDED).union(*(who for who, missing in waits if missing & exited))
    if not exited or not stuck:
        return None
    return Verdict(
        f"{_subject(stuck, 'waits', 'wait')} in {scene.place(min(stuck))}, but {name_ranks(exited)} exited without "
        "calling it.",
        _EVERY_RANK,
        stuck,
    )


def _deadlock(scene: Scene, waits: list[tuple[set[int], set[int]]]) -> Verdict | None:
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
    return Verdict(
        f"Deadlock: {name_ranks(odd)} wait{'s' * (len(odd) == 1)} in {scene.place(min(odd))}, and "
        f"{name_ranks(others)} in {scene.place(min(others))}.",
        _EVERY_RANK,
        odd,
    )


def _broken(scene: Scene) -> Verdict | None:
    """A collective has failed, and no rank's end has come to explain it."""
    stranded = {r for r in scene.in_state(State.STRANDED) if scene.beats[r].waited_s >= TIMING.silent_s + 1}
    if not stranded:
        return None
    return Verdict(
        f"{_subject(stranded)} lost the connection to another rank in {scene.place(min(stranded))}.",
        "No rank is known to have ended. Check the network, and the output of every rank.",
        stranded,
        traceback=scene.beats[min(stranded)].traceback,
    )


def _stall(scene: Scene, hang_timeout_s: float) -> Verdict | None:
    """No rank has made progress. It may be long work, so this is reported first and ends the job much later."""
    if not scene.running:
        return None
    idle = {rank: beat.idle_s + scene.quiet(rank) for rank, beat in scene.beats.items()}
    stalled_s = min(idle[r] for r, beat in scene.beats.items() if r in scene.running or beat.idle_s < 0)
    if stalled_s < min(TIMING.report_s, hang_timeout_s):
        return None
    starting = any(scene.beats[rank].starting for rank in scene.running - scene.silent)
    report_s, limit_s = TIMING.report_s, hang_timeout_s * (2 if starting else 1)
    preparing = any(scene.beats[rank].activity == stacks.PREPARING for rank in scene.running)
    raw = {rank for rank in scene.running - scene.silent if scene.beats[rank].activity.startswith(stacks.RAW)}
    late = _late(scene, raw)
    if late:
        headline, advice = _explain_late(scene, late)
    elif scene.waiting or raw:
        late = scene.waiting | raw
        headline = f"{_subject(late, 'is', 'are')} in a collective that does not finish: {scene.place(min(late))}."
        advice = "No rank is known to be missing. Check the network, and that all ranks make the same calls."
    elif any(beat.state == State.OUTSIDE and beat.run >= scene.run for beat in scene.beats.values()):
        return None  # the run's last collective is over, so nobody is held up
    elif scene.silent:
        late, stalled_s = scene.silent, min(stalled_s, max(map(scene.quiet, scene.silent)))
        headline, advice = _explain_late(scene, late)
    else:
        # All may be busy with the same long work, or waiting for a GPU. Only a stack that never moves is suspect.
        still = {rank: scene.beats[rank].still_s + scene.quiet(rank) for rank in scene.running}
        stalled_s = min(stalled_s, max(still.values()))
        report_s, limit_s = TIMING.patience_s, hang_timeout_s + TIMING.patience_s * starting
        late = {rank for rank in still if still[rank] >= stalled_s - TIMING.silent_s}
        late = _fewest_alike(scene, late)
        headline = f"{_subject(late, 'has', 'have')} not moved from {scene.place(min(late))}."
        advice = f"On a GPU, this line may be waiting for an earlier collective. {_LONG_WORK}"
    if stalled_s >= limit_s and not preparing:
        return Verdict(f"No progress for {stalled_s:.0f} s. {headline}", advice, late)
    if stalled_s >= report_s:
        limit = "prepare_data has no limit" if preparing else f"the job ends after {limit_s:g} s without progress"
        advice += f" Still waiting: {limit}."
        return Verdict(f"No progress for {stalled_s:.0f} s. {headline}", advice, late, fatal=False)
    return None


def _late(scene: Scene, raw: set[int]) -> set[int]:
    """The ranks that others wait for, and that do not wait themselves."""
    if not scene.waiting:
        return set(scene.beats) - raw if raw else set()
    late: set[int] = set().union(*(missing for _, missing in scene.waits(scene.waiting)))
    for members, numbered in {(scene.beats[r].members, bool(scene.beats[r].turn)) for r in scene.waiting}:
        late |= unpack_ranks(members) & (scene.silent if numbered else scene.beats.keys())
    return late - scene.waiting


def _fewest_alike(scene: Scene, ranks: set[int]) -> set[int]:
    """Those at the rarest place. A backward pass is the likeliest to be waiting for the others, unseen."""
    places = defaultdict(set)
    for rank in sorted(ranks):
        places[scene.place(rank)].add(rank)
    return min(places.values(), key=lambda alike: (scene.beats[min(alike)].activity == stacks.BACKWARD, len(alike)))


def _explain_late(scene: Scene, late: set[int]) -> tuple[str, str]:
    if silent := late & scene.silent:
        alone = len(scene.beats) < scene.size or scene.quiet(0) >= TIMING.silent_s
        return (
            f"{_subject(silent, 'is', 'are')} silent, last seen in {scene.place(min(silent))}.",
            "A silent rank is frozen, holds the GIL or is cut off from the network."
            + " The rank that reports this may be the one that is cut off." * (alone and 0 in silent),
        )
    first = scene.beats[min(late)]
    if first.state == State.OUTSIDE:
        call = "Every rank must call fit, validate, test and predict, and each collective inside them."
        return f"{_subject(late)} did not arrive: outside this run of the Trainer.", f"{call} {_LONG_WORK}"
    headline = f"{_subject(late)} did not arrive: rank {first.rank} is in {scene.place(first.rank)}."
    if len(late) == 1:
        headline = f"{_subject(late)} did not arrive: it is in {scene.place(first.rank)}."
    if first.activity.startswith(stacks.RAW):
        return headline, "That is a collective that the others are not in. Every rank must call it."
    return headline, _LONG_WORK


def _subject(ranks: Collection[int], singular: str = "", plural: str = "") -> str:
    return f"{name_ranks(ranks).capitalize()} {singular if len(ranks) == 1 else plural}".rstrip()
