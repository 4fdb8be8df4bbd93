"""What ranks tell each other, as JSON."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from functools import lru_cache
from typing import Self


class State(StrEnum):
    RUNNING = "running"
    OUTSIDE = "outside"
    """Not in a run of the Trainer: it has finished this one, or has yet to start it."""
    FAILED = "failed"
    """It left the run with an exception of its own."""
    STRANDED = "stranded"
    """It left the run because a collective found another rank's process gone."""


class _Message:
    def encode(self) -> str:
        return json.dumps(vars(self), separators=(",", ":"))

    @classmethod
    def decode(cls, text: str | bytes) -> Self:
        return cls(**json.loads(text))


@dataclass(kw_only=True)
class Beat(_Message):
    """One rank's account of itself."""

    rank: int
    run: int = 1
    """Counts the calls of ``fit``, ``validate``, ``test`` and ``predict``."""
    pulse: int = 0
    state: str = State.RUNNING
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
    """Time in that collective, or since it was stranded."""
    idle_s: float = 0.0
    """Time since it made progress, less the time that it may still take for long work."""
    still_s: float = 0.0
    """Time since its stack last changed."""
    writing: bool = False
    """It makes no progress, and one of its threads is at work on a checkpoint."""
    ended: str = ""
    """Ranks on its host whose processes have ended."""
    error: str = ""
    traceback: str = ""


@dataclass(kw_only=True)
class Notice(_Message):
    """The judge's word to all ranks."""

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


@lru_cache(maxsize=64)
def pack_ranks(ranks: tuple[int, ...]) -> str:
    """``(0, 1, 2, 5)`` as ``"0-2,5"``."""
    spans: list[list[int]] = []
    for rank in sorted(ranks):
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)


@lru_cache(maxsize=64)
def unpack_ranks(text: str) -> frozenset[int]:
    spans = [span.split("-") for span in text.split(",") if span]
    return frozenset(rank for span in spans for rank in range(int(span[0]), int(span[-1]) + 1))


def name_ranks(ranks: Iterable[int]) -> str:
    """``rank 3`` or ``ranks 0-2, 5``, kept short however scattered they are."""
    ranks = tuple(ranks)
    spans = pack_ranks(ranks).split(",")
    if len(spans) > 5:
        return f"ranks {', '.join(spans[:4])}, ... ({len(ranks)} in all)"
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(spans)}"
