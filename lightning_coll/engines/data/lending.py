"""A round in which some ranks have run out of data, and others have not.

Who gets which batch follows from the round's number and from how many batches each rank has left, and not from what
has been read ahead. So a resumed run deals as the earlier one would have.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lightning_coll.comm.control import ControlChannel
from lightning_coll.comm.point_to_point import Post, posting
from lightning_coll.engines.data.own_batches import Batches, OwnBatches
from lightning_coll.engines.data.parcel import Parcel, blank, copy_of, from_bytes, shallow_copy
from lightning_coll.errors import ConfigError

Ranks = tuple[int, ...]
Spare = tuple[int, int]
"""A rank, and which of its batches after the one that it needs itself, from 1 on."""

_CALL = "the training batches for ranks that have run out"


class Lending:
    """Each rank that has run out takes a batch from another. When too few are left, the rest get copies."""

    def __init__(self, own: OwnBatches, control: ControlChannel, rank: int, has_stand_ins: bool = True) -> None:
        self._own, self._control, self._rank, self._has_stand_ins = own, control, rank, has_stand_ins

    def fill(self, batches: Batches | None, number: int, may_read_ahead: bool) -> tuple[Batches | None, Ranks]:
        """This rank's batches of round ``number``, and the ranks whose batches count. Collective.

        Without stand-ins, no rank gets any in a short round.
        """
        live, dry = _who_has(self._control, self._rank, batches is not None)
        if batches is not None:
            self._own.put_back(batches)
        turn = number * len(dry) % len(live)
        spares = find_spares(live[turn:] + live[:turn], len(dry), self._ask, may_read_ahead)
        if len(spares) < len(dry) and not self._has_stand_ins:
            return None, tuple(range(len(live) + len(spares)))
        delivery = _Delivery(self._control, self._rank, None if batches is None else self._own.take())
        lent = {taker: giver for taker, (giver, _) in zip(dry, spares, strict=False)}
        holders, idle = sorted([*live, *lent], reverse=True), dry[len(lent) :]
        with posting(self._control, _CALL) as post:
            post.send({taker: delivery.pack(self._own.take()) for taker, giver in lent.items() if giver == self._rank})
            if self._rank in lent:
                delivery.receive(post, lent[self._rank])
            delivery.spread(post, holders, idle)
        # The first idle ranks have copied from the last holders, so the first ranks hold each batch once. It is theirs
        # that count, as rank 0's buffers and logged values are the ones that are kept.
        return delivery.finish(), tuple(range(len(holders)))

    def _ask(self, spares: Sequence[Spare]) -> list[bool]:
        own = [rank == self._rank and self._own.has(1 + place) for rank, place in spares]
        self._control.all_max(_CALL)
        return self._control.any_of(_CALL, own)


class Repeating:
    """No data leaves its rank. One that has run out repeats its last batch; one that had none gets a blank one."""

    def __init__(self, control: ControlChannel, rank: int) -> None:
        self._control, self._rank = control, rank
        self._last: Batches | None = None

    def remember(self, batches: Batches) -> None:
        self._last = shallow_copy(batches)

    def forget(self) -> None:
        self._last = None

    def fill(self, batches: Batches | None) -> tuple[Batches, Ranks]:
        """As `Lending.fill`."""
        live, _ = _who_has(self._control, self._rank, batches is not None)
        if self._control.all_max(_CALL, [self._last is None])[0]:
            _, empty = _who_has(self._control, self._rank, self._last is not None)
            delivery = _Delivery(self._control, self._rank, batches, blank)
            with posting(self._control, _CALL) as post:
                delivery.spread(post, live[:1], empty)
            if (got := delivery.finish()) and self._last is None:
                self.remember(got)
        assert self._last is not None
        return batches or copy_of(self._last), tuple(live)


def find_spares(
    ranks: Sequence[int], need: int, ask: Callable[[Sequence[Spare]], list[bool]], may_read_ahead: bool
) -> list[Spare]:
    """Up to ``need``: the first spare batch of each of ``ranks`` in turn, then the second, and so on.

    ``ask`` tells which exist. After each miss it is asked about twice as many, or a round in which no rank has one to
    spare would take a question for each rank.
    """
    known: set[Spare] = set()
    ends: dict[int, int] = {}

    def possible() -> Iterator[Spare]:
        left = list(ranks)
        for place in itertools.count(1):
            if not (left := [rank for rank in left if place < ends.get(rank, place + 1)]):
                return
            yield from ((rank, place) for rank in left)

    count = need
    while not known.issuperset((spares := list(itertools.islice(possible(), count)))[:need]):
        for (rank, place), exists in zip(spares, ask(spares), strict=True):
            if exists:
                known.add((rank, place))
            else:
                ends.setdefault(rank, place)
        count = min(2 * count, need + len(ranks)) if may_read_ahead else need
    return spares[:need]


class _Delivery:
    """One rank's part in a round's traffic. A failure travels as an empty message, so that no rank is left waiting."""

    def __init__(
        self, control: ControlChannel, rank: int, batches: Any, prepare: Callable[[Any], Any] | None = None
    ) -> None:
        self._control, self._rank, self._batches, self._prepare = control, rank, batches, prepare
        self._message: bytearray | None = None
        self._error: Exception | None = None

    def pack(self, batches: Any) -> bytearray:
        try:
            return bytearray(Parcel(self._prepare(batches) if self._prepare else batches).to_bytes())
        except Exception as error:  # a batch can be anything
            self._error = error
            return bytearray()

    def receive(self, post: Post, peer: int) -> None:
        self._message = post.receive(peer)
        try:
            self._batches = from_bytes(self._message) if self._message else None
        except Exception as error:
            self._error = error

    def spread(self, post: Post, holders: Sequence[int], needy: Sequence[int]) -> None:
        """Give each of ``needy`` a copy of some holder's batch. Those who get one pass it on, in log2 W stages."""
        while needy:
            for giver, taker in zip(holders, needy, strict=False):
                if taker == self._rank:
                    self.receive(post, giver)
                elif giver == self._rank:
                    self._message = self.pack(self._batches) if self._message is None else self._message
                    post.send({taker: self._message})
            holders, needy = [*holders, *needy[: len(holders)]], needy[len(holders) :]

    def finish(self) -> Any:
        """This rank's batches, or the same error on all ranks."""
        error = self._error
        if self._control.all_max(_CALL, [error is not None])[0]:
            causes = self._control.gather(_CALL, error and f"{type(error).__name__}: {error}")
            rank, cause = next((rank, cause) for rank, cause in enumerate(causes) if cause)
            raise ConfigError(
                f"The training data is uneven, and a batch cannot be sent to a rank that has run out. On rank {rank}: "
                f"{cause}. Make batches of tensors and plain containers, give every rank equally many, or end each "
                'epoch with the shortest rank\'s data: CollStrategy(uneven_data="stop").'
            ) from error
        return self._batches


def _who_has(control: ControlChannel, rank: int, has: bool) -> tuple[list[int], list[int]]:
    """The ranks that have, and the others. It must directly follow a frame."""
    flags = [False] * len(control.ranks)
    flags[rank] = has
    flags = control.any_of(_CALL, flags)
    return [one for one, flag in enumerate(flags) if flag], [one for one, flag in enumerate(flags) if not flag]
