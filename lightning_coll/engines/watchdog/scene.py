"""What one rank knows of the job at one moment."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from lightning_coll.engines.watchdog.beats import Beat, State, unpack_ranks
from lightning_coll.engines.watchdog.timing import TIMING


@dataclass
class Scene:
    """The beats, sorted by what they mean. Without the store, a rank has only its own beat and rank 0's."""

    size: int
    run: int
    beats: dict[int, Beat]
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
        if not self.ended and any(self.beats[r].waited_s >= TIMING.silent_s for r in self.in_state(State.STRANDED)):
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
