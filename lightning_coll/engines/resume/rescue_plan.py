"""Decides, from what the ranks that are left can offer, who writes a rescue checkpoint and of which moment."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning_coll.engines.resume.packing import Packed
from lightning_coll.engines.resume.stand_ins import Gone, Leaves, StandIns, name_of
from lightning_coll.engines.watchdog.heartbeat import name_ranks


class Moment(NamedTuple):
    """A place in the run, equal on the ranks that stand there. Later ones are greater."""

    updates: int
    passed: int
    """Validations and ends of epochs since the update. Below zero, the step's hooks with state that are yet to run."""


@dataclass(kw_only=True)
class Offer:
    """The moment that one rank can go back to, and what it holds of its own there."""

    problem: str = ""
    """Why there is none."""
    moment: Moment = field(default_factory=lambda: Moment(0, 0))
    step: int = 0
    owed: int = 0
    """The step's hooks that are yet to run, with or without state."""
    weights: list[int] | None = None
    """Sums that must be equal on all ranks that are at the very same place."""
    own: Leaves = field(default_factory=dict)
    totals: Packed | None = None
    steering: list[str] = field(default_factory=list)
    """The totals on which a scheduler or an early stop depends."""
    shards: str = ""
    """Which state is spread over the ranks, if any is."""
    must_be_level: bool = False
    """Whether hooks may change something of which a save takes every rank's part."""
    lacks: str = ""
    """State that only rank 0 keeps."""
    for_hooks: dict[str, Any] = field(default_factory=dict)


class Plan(NamedTuple):
    writer: int
    step: int
    together: bool
    """Whether all ranks save, with collectives that work. Otherwise the writer does it alone."""
    is_level: bool
    """Whether all ranks are at one moment."""
    short: list[int]
    """The ranks whose share of the epoch's totals is missing."""


class Refusal(Exception):
    """No exact checkpoint can be written. The argument says why."""


def choose(offers: Mapping[int, Offer], size: int, stand_ins: StandIns) -> tuple[Plan, list[Leaves]]:
    """The plan, and every rank's own state. ``offers`` lacks the ranks that are lost."""
    usable = {rank: offer for rank, offer in sorted(offers.items()) if not offer.problem}
    _check_replicas(usable)
    moments = sorted({offer.moment for offer in usable.values()}, reverse=True)
    shards = next((offer.shards for offer in offers.values() if offer.shards), "")
    if shards and (lost := [rank for rank in range(size) if rank not in offers]):
        raise Refusal(f"{name_ranks(lost)} held a shard of {shards}, which is lost")
    if not usable or (shards and len(usable) < size):
        rank, problem = next((rank, offer.problem) for rank, offer in sorted(offers.items()) if offer.problem)
        raise Refusal(f"rank {rank} {problem}" + f", and holds a shard of {shards}" * bool(shards))
    if len(usable) == size and len(moments) == 1:
        return _plan(usable, 0, True, size, stand_ins)
    if shards:
        weights = {tuple(offer.weights) for offer in usable.values() if offer.weights is not None}
        hooks_matter = any(offer.must_be_level for offer in usable.values())
        if moments[0].updates != moments[-1].updates or len(weights) > 1 or hooks_matter:
            raise Refusal(f"the ranks stopped at different points of a step, and each holds a shard of {shards}")
        return _plan(usable, 0, True, size, stand_ins)
    refusals = []
    for moment in moments:
        writer = min((rank for rank in usable if usable[rank].moment == moment), key=lambda rank: usable[rank].owed)
        try:
            return _plan(usable, writer, False, size, stand_ins)
        except Refusal as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _plan(
    offers: Mapping[int, Offer], writer: int, together: bool, size: int, stand_ins: StandIns
) -> tuple[Plan, list[Leaves]]:
    chosen = offers[writer]
    if chosen.lacks:
        raise Refusal(f"only rank 0 keeps {chosen.lacks} up to date")
    known = {rank: offer.own for rank, offer in offers.items() if offer.moment == chosen.moment}
    try:
        ranks = stand_ins.complete(known, size)
    except Gone as gone:
        others = name_ranks(rank for rank in range(size) if rank not in known)
        raise Refusal(f"{name_of(gone.args[0])} differs by rank, and that of {others} is lost") from None
    in_step = {rank for rank, offer in offers.items() if offer.moment.updates == chosen.moment.updates}
    short = [rank for rank in range(size) if chosen.totals and not (rank in in_step and offers[rank].totals)]
    short = [rank for rank in short if rank not in known]
    if short and chosen.steering:
        raise Refusal(f"training depends on {chosen.steering[0]!r}, of which the share of {name_ranks(short)} is lost")
    return Plan(writer, chosen.step, together, len(known) == size, short), ranks


def _check_replicas(offers: Mapping[int, Offer]) -> None:
    first: dict[object, int] = {}
    for rank, offer in offers.items():
        if offer.weights is not None:
            twin = first.setdefault((offer.moment, offer.owed), rank)
            if offer.weights != offers[twin].weights:
                raise Refusal(f"the weights of ranks {twin} and {rank} differ")
