"""The training data's entries in a checkpoint's record, and the same place in the data on any number of ranks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lightning_coll.engines.data.attribute_tracker import Record
from lightning_coll.engines.data.batch_iterator import EpochBatchIterator
from lightning_coll.engines.data.own_batches import States
from lightning_coll.engines.data.sharding import GlobalOrderSource
from lightning_coll.engines.data.source import Source
from lightning_coll.engines.resume.position import WITHIN, Position


def entries(batches: EpochBatchIterator | None, at: Position) -> tuple[Record, Record]:
    """Those that hold for all ranks, and this rank's item in the record's ``ranks``."""
    if batches is None:
        return {"shares": None, "by_batch": [], "planned": None}, {"loaders": [], "memories": []}
    by_batch, taken = [source.by_batch for source in batches.sources], at.taken if at.has_batches_left else None
    step = batches.sources[0].plan.step
    common = {"shares": _shares(batches.sources), "by_batch": by_batch, "planned": batches.planned, "step": step}
    own: Record = {"loaders": batches.states(taken), "memories": batches.tracked_states(taken)}
    if (place := batches.place(taken)) is not None or batches.places_differ:
        own["place"] = place  # with this key, a rescue gives no rank's item to another
    return common | {"ended_early": batches.ended_early}, own


def seek(batches: EpochBatchIterator, at: Position, record: Record, window: int, same_loaders: bool) -> Position:
    """Make the next epoch of ``batches`` begin at ``at``, and return that place in this run's batches."""
    plan = batches.sources[0].plan
    old = replace(plan, world=record["world"], step=record.get("step"))
    world, old_world, total = plan.world, old.world, old.first(at.total)
    at = replace(at, total=plan.rounds_for(total) if plan.step else total // world)
    states = _own_states(batches, record, same_loaders)
    if at.has_batches_left:
        before = old.first(at.done if old.step else at.taken)
        unit = plan.step or world * (window if old.step or at.taken == at.done else 1)
        count = _carry_over(batches, at, record, before, unit)
        if count // world != at.taken and world == old_world:  # they belong to another batch
            states = [None] * len(states)
        if (count, old) != (before, plan):
            at = at.moved_to(plan.rounds_for(count), count // world)
    elif at.stage == WITHIN and old != plan and batches.length:
        at = at.moved_to(plan.rounds_for(old.first(at.done)) if plan.step else batches.length)
    # Format 1 seeded each batch of every iterable, and its runs go on with those draws.
    for source, by_batch in zip(batches.sources, record.get("by_batch", [True] * len(states)), strict=False):
        source.by_batch = by_batch if same_loaders else None
    first = 0 if at.stage == WITHIN and at.last else at.taken
    planned = record.get("planned") if world == old_world else None
    tracked = _own_tracked_states(batches.sources, record, same_loaders)
    place = _own_place(batches.sources, record, first) if same_loaders else None
    batches.resume_at(first, states, tracked, planned, place)
    batches.ended_early = at.stage == WITHIN and at.last and world == old_world and record.get("ended_early", False)
    return at


def _shares(sources: Sequence[Source]) -> list[list[int] | None]:
    """For each loader that we deal to the ranks: the items in a batch, and its shift. None for the other loaders."""
    return [[s.order.items_per_batch, s.shift] if isinstance(s, GlobalOrderSource) else None for s in sources]


def _carry_over(batches: EpochBatchIterator, at: Position, record: Record, before: int, unit: int) -> int:
    """The micro-batches of all ranks, in whole ``unit``s, after which this run is where ``before`` left the earlier.

    Dealt loaders are shifted by the remainder, so that they go on with the first sample not yet seen.
    """
    sources, world, old_world = batches.sources, batches.sources[0].plan.world, record["world"]
    shares, old_shares = _shares(sources), record["shares"]
    if old_shares is None or len(old_shares) != len(shares):
        old_shares = shares
    if world != old_world and None in shares and at.taken:
        batches.say(
            f"The checkpoint was made on {old_world} ranks, and the training data is sharded by its own code. Each of "
            f"the {world} ranks skips its share of the batches done, which may repeat or leave out samples of epoch "
            f"{at.epoch}."
        )
    seen = {
        source: old[1] + before * old[0]
        for source, old in zip(sources, old_shares, strict=True)
        if old is not None and isinstance(source, GlobalOrderSource)
    }
    counts = [items // source.order.items_per_batch for source, items in seen.items()]
    if len(seen) < len(sources):
        counts.append(before)
    count = min(counts) // unit * unit
    for source, items in seen.items():
        source.shift = items - count * source.order.items_per_batch
    return count


def _own_states(batches: EpochBatchIterator, record: Record, same_loaders: bool) -> States:
    sources, plan, saved = batches.sources, batches.sources[0].plan, [rank["loaders"] for rank in record["ranks"]]
    unknown: States = [None] * len(sources)
    if stock := list(record.get("stock_states", ())):
        saving = [source for source in sources if source.saves_itself]
        if len(stock) != len(saving) or not (plan.world == 1 or all(map(_is_elastic, stock, saving))):
            return unknown  # the states are rank 0's
        return [{"loader": stock.pop(0), "pulled": 0, "lap": 0} if s.saves_itself else None for s in sources]
    if not saved or not same_loaders or len(saved[0]) != len(sources):
        return unknown
    if len(saved) == record["world"] == plan.world:
        return saved[plan.rank]
    if all(state and _is_elastic(state["loader"], s) for state, s in zip(saved[0], sources, strict=True)):
        return saved[0]
    if any(source.saves_itself and not source.seeks for source in sources):
        batches.say(
            f"The checkpoint holds loader states for {len(saved)} of {record['world']} ranks, and this run has "
            f"{plan.world}. The loaders start afresh and are fast-forwarded instead."
        )
    pulled = [state and state["pulled"] * record["world"] // plan.world for state in saved[0]]
    return [None if count is None else {"loader": None, "pulled": count, "lap": 0} for count in pulled]


def _own_place(sources: Sequence[Source], record: Record, first: int) -> Record | None:
    """With uneven data, the count of rounds does not tell where a rank stands in its own."""
    plan, ranks = sources[0].plan, record["ranks"]
    place = ranks[plan.rank].get("place") if len(ranks) == record["world"] == plan.world else None
    fits = place and len(place["loaders"]) == len(sources) and (place["is_uneven"] or place["taken"] == first)
    return place if fits else None


def _own_tracked_states(sources: Sequence[Source], record: Record, same_loaders: bool) -> list[Record | None]:
    plan, saved = sources[0].plan, [rank.get("memories", []) for rank in record["ranks"]]
    if not saved:  # from another strategy, under which only the user's code could move a sampler
        return [{"values": {}} for _ in sources]
    if len(saved[0]) != len(sources) or not same_loaders:
        return [None] * len(sources)
    if len(saved) == record["world"] == plan.world:
        return saved[plan.rank]
    # A sampler that we deal out is the same on all ranks. Of the rest, rank 0's record says only what has changed.
    own = ("workers", "generators", "first states")
    return [
        {name: value for name, value in first.items() if name not in own}
        if first and isinstance(source, GlobalOrderSource)
        else {"values": (first or {}).get("values", {})}
        for source, first in zip(sources, saved[0], strict=True)
    ]


def _is_elastic(state: Any, source: Source) -> bool:
    """Whether it is litdata's, from which any rank of any world finds its place, unless ``drop_last`` has changed."""
    saved = state.get("dataset") if isinstance(state, dict) else None
    if not isinstance(saved, dict) or "sample_in_epoch" not in saved:
        return False
    return saved.get("drop_last") == getattr(getattr(source.loader, "dataset", None), "drop_last", None)
