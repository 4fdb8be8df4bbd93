"""What ranks tell each other, as JSON."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache

from typing_extensions import Self

from lightning_coll.process.affinity import format_cpus, parse_cpus


class State(str, Enum):
    RUNNING = "running"
    OUTSIDE = "outside"
    """Not in a run of the Trainer: it has finished this one, or has yet to start it."""
    FAILED = "failed"
    """It has an exception of its own, which not all ranks are known to share."""
    LOST_PEER = "lost peer"
    """It has an exception because a collective found another rank's process gone."""


class _Message:
    def encode(self) -> str:
        return json.dumps(vars(self), separators=(",", ":"))

    @classmethod
    def decode(cls, text: str | bytes) -> Self:
        return cls(**json.loads(text))


@dataclass(kw_only=True)
class Heartbeat(_Message):
    """One rank's account of itself."""

    rank: int
    run: int = 1
    """Counts the calls of ``fit``, ``validate``, ``test`` and ``predict``."""
    sequence: int = 0
    state: str = State.RUNNING
    left: bool = False
    """Its teardown is over."""
    step: str = "set-up"
    starting: bool = True
    """The run's first batch is not done yet."""
    activity: str = ""
    line: str | None = None
    operation: str | None = None
    """The collective of ours that it waits in."""
    members: str = ""
    turn: tuple[str, int] | None = None
    turns: dict[str, int] = field(default_factory=dict)
    waited_s: float = 0.0
    """Time in that collective, or since it lost a peer."""
    idle_s: float = 0.0
    """Time since it made progress, less the time that it may still take for long work."""
    still_s: float = 0.0
    """Time since its stack last changed, or the call that it stands in was seen to work."""
    writing: bool = False
    """It makes no progress, and one of its threads is at work on a checkpoint."""
    ended: str = ""
    """Ranks on its host whose processes have ended."""
    error: str = ""
    traceback: str = ""
    quits: bool = False
    """Its exception is ``sys.exit(0)``."""
    together: bool = False
    """It has learned that all ranks have an exception, and still act as one."""


@dataclass(kw_only=True)
class Alert(_Message):
    """The leader's word to all ranks."""

    run: int = 0
    name: str = ""
    """Tells one report of a job from another."""
    fatal: bool = False
    headline: str = ""
    path: str = ""
    silent: str = ""
    unreachable: str = ""
    """Ranks that will not read this, and must be ended by a neighbour: the silent, and the blamed outside a run."""
    failed: str = ""
    lost: str = ""
    """Ranks that are dead, or are about to be ended."""


# Ranks are written as the kernel writes CPUs: (0, 1, 2, 5) is "0-2,5".
pack_ranks = lru_cache(maxsize=64)(format_cpus)
unpack_ranks = lru_cache(maxsize=64)(parse_cpus)


def name_ranks(ranks: Iterable[int]) -> str:
    """``rank 3`` or ``ranks 0-2, 5``, kept short however scattered they are."""
    ranks = tuple(ranks)
    spans = pack_ranks(ranks).split(",")
    if len(spans) > 5:
        return f"ranks {', '.join(spans[:4])}, ... ({len(ranks)} in all)"
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(spans)}"
