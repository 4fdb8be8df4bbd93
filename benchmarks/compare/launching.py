"""Starts a case's contenders and gives them turns."""

import importlib.util
import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from benchmarks.compare.cases import Case
from benchmarks.compare.contenders import contender
from benchmarks.compare.jobs import Job, JobFailed
from benchmarks.compare.link import Link
from benchmarks.compare.pacer import Reading, Steps
from benchmarks.compare.sections import Section
from benchmarks.compare.training import CHECKPOINT, train_paced

_order = random.Random(0)


def launch(case: Case, name: str, link: Link | None = None, resuming: Job | None = None) -> Job:
    """The job's first answers cover its set-up and first step. The job that it is ``resuming`` has saved."""
    entry = contender(name)
    if entry.kind == "ddp" and case.ddp_world:
        case = replace(case, world=min(case.world, case.ddp_world))
    train = partial(train_paced, case, entry, resuming.folder / CHECKPOINT if resuming else None)
    return Job(train, 1 if entry.kind == "alone" else case.world, case.device, link)


def entrants(case: Case, section: Section) -> list[str]:
    """The case's contenders, less DeepSpeed where it is not installed."""
    others = [name for name in case.contenders if contender(name).kind != "deepspeed"]
    if len(others) < len(case.contenders) and importlib.util.find_spec("deepspeed") is None:
        section.notes.append("DeepSpeed is not installed, so it did not run.")
        return others
    return list(case.contenders)


@contextmanager
def surviving(name: str, section: Section) -> Iterator[None]:
    """Record a contender's failure, so that the others still give their figures."""
    try:
        yield
    except JobFailed as failure:
        print(f"{section.name}: {name} failed: {failure}", file=sys.stderr)
        section.errors.append(f"`{name}` failed ({str(failure).splitlines()[0]}); its output went to stderr.")


def shuffled(names: Iterable[str]) -> list[str]:
    """A new order each time, so that nobody always follows the same neighbour."""
    names = list(names)
    _order.shuffle(names)
    return names


def turn(case: Case, probe: str | None = None) -> Steps:
    # After a pause nothing is in flight, which would make an overlapping contender's first step too cheap.
    # Its lead-in also warms the caches and the link, so its peers get one too.
    overlaps = any(contender(name).overlaps for name in case.contenders)
    return Steps(case.steps, max(case.lead_in, overlaps), probe)


def seconds(readings: list[Reading]) -> float:
    """From when the last rank started to when the last one finished."""
    return max(reading.end for reading in readings) - max(reading.start for reading in readings)
