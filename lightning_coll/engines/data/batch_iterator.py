"""The training loaders of all ranks, as rounds of one batch for each rank."""

import math
from collections.abc import Sequence
from typing import Any

from torch.utils.data import DataLoader

from lightning_coll.comm.control import ControlChannel
from lightning_coll.engines.data.attribute_tracker import Record
from lightning_coll.engines.data.lending import Lending, Repeating
from lightning_coll.engines.data.order import Plan
from lightning_coll.engines.data.own_batches import Batches, OwnBatches, States
from lightning_coll.engines.data.parcel import copy_of, fingerprint, shallow_copy
from lightning_coll.engines.data.rounds import FULL, NOBODY, Round, WhenDry
from lightning_coll.engines.data.sharding import GlobalOrderSource
from lightning_coll.engines.data.source import END, Source
from lightning_coll.errors import ConfigError
from lightning_coll.process.logs import get_logger

log = get_logger(__name__)

_ENDLESS = 2**62
_CARRIED_STATE = (
    " A batch then no longer follows on the rank's previous one. If the module carries state from batch to batch, as "
    'truncated BPTT does, pass uneven_data="stop".'
)


class EpochBatchIterator:
    """Gives this rank's batches of one round at a time, between `open` and `end_epoch`.

    ``mode`` is a ``CombinedLoader``'s, and ``limit`` is ``limit_train_batches``. ``said`` holds the lines logged so
    far, so that none comes again with each epoch. Making it, opening it and reading it are collective.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        mode: str,
        limit: float,
        control: ControlChannel,
        said: set[str],
        when_dry: WhenDry = WhenDry.STOP,
    ) -> None:
        self.sources = sources
        self.length: int | None = None
        """The epoch's rounds, if known."""
        self.total: int | None = None
        """The batches of all ranks in them, without the stand-ins of a short last round."""
        self.read = 0
        """Rounds given so far in this epoch."""
        self.ended_early = False
        """Whether the data has run out before its length. If it is uneven, that may be known with its last round."""
        self.is_uneven = False
        """Whether the ranks are known to have unequal numbers of batches in this epoch, and use them all."""
        self.last_ranks: int | None = None
        """Set it if only so many ranks need a batch in the last round. The others then get None for each loader."""
        self.compares_places = False
        """Set it on all ranks if one rank's place in its data may have to be told from another's."""
        self.places_differ = False
        """Whether it cannot, at some point since the epoch was opened."""
        self._mode, self._limit, self._control, self._said, self._when_dry = mode, limit, control, said, when_dry
        self._own = OwnBatches(sources, mode)
        self._sure, self._unchecked = False, 0  # the rounds for which every rank is sure to have a batch
        self._window = 1
        self._own_most: float = math.inf
        self._is_capped = self._is_spent = self._may_end_early = False
        self._ahead: Batches | None = None
        self._last: Batches | None = None  # while its window is open
        self._short: dict[int, Round] = {}
        self._taken: dict[int, int] = {}  # this rank's own batches after so many rounds, once any rank has run out
        self._repeating: Repeating | None = None
        self._most: int | None = None
        self._measure()
        self.planned: int | None = self.length
        """The length from which Lightning estimates the run's steps."""
        self._planned_before: int | None = None

    # From epoch to epoch

    def resume_at(
        self,
        first: int,
        states: States,
        tracked: Sequence[Record | None],
        planned: int | None,
        place: Record | None = None,
    ) -> None:
        """Make the next epoch that is opened go on after ``first`` rounds. The rest is as an earlier run had it."""
        self.read, self._planned_before, self._taken = first, planned, {}
        if place is None:
            return self._own.resume_at(first, states, tracked)
        self._own.resume_from(place)
        if place["is_uneven"]:
            self._taken[first] = place["taken"]

    def open(self, plan: Plan, window: int, as_planned: bool = False) -> None:
        """Begin an epoch, at most ``as_planned`` long. Stateful loaders are asked for their state each ``window``."""
        resumes = self._own.resumes
        self._own.prepare(plan)
        if resumes and self.planned != self._planned_before and any(s.was_repositioned for s in self.sources):
            self.planned = self._planned_before and max(self._planned_before, self._own_length())
        if not resumes:
            self.read, self._taken = 0, {}
        self._most, self._window = self.planned if as_planned else None, window
        self.ended_early, self._is_spent, self._ahead, self._short = False, False, None, {}
        self._last, self.places_differ = None, bool(self._taken)
        if self._measure() and plan.world > 1:
            for source in filter(_is_undecided, self.sources):
                source.same_on_all_ranks = self._same_on_all_ranks
        if self._taken:
            self.is_uneven, self._sure, self._unchecked = not self._when_dry.stops, False, 0
        may_idle = self._when_dry is WhenDry.REPEAT and plan.world > 1 and (self.is_uneven or not self._sure)
        self._repeating = Repeating(self._control, plan.rank) if may_idle else None
        are_plain = all(type(source.loader) is DataLoader for source in self.sources)  # a subclass may drop batches
        self._may_end_early = not (plan.whole_steps or (self._sure and are_plain))
        self._own.open(self._own_most, self._sure)

    def end_epoch(self, whole: bool) -> None:
        """Let go of the loaders' iterators. Unless the epoch is ``whole``, a checkpoint may yet point into it."""
        if not self._own.is_open:
            return
        self._own.end_epoch(whole)
        if whole:
            self.read, self._taken = 0, {}
            for source in self.sources:
                if isinstance(source, GlobalOrderSource):
                    source.shift = 0

    def close(self) -> None:
        self.end_epoch(whole=False)
        self._ahead = self._last = None
        if self._repeating is not None:
            self._repeating.forget()
        for source in self.sources:
            source.close()

    # Reading

    def __next__(self) -> Batches:
        if not self._own.is_open or (self.length is not None and self.read >= self.length):
            raise StopIteration
        batches, self._ahead = self._ahead or self._deal(), None
        last, self._last = self._last, None
        if batches is None:
            self.ended_early = self.length is not None
            if last is None:
                raise StopIteration
            self._short[self.read], self.read = NOBODY, self.read + 1  # or the open window would make no step
            return copy_of(last)
        self.read += 1
        if self.read >= (self.length or 0) or not self._when_dry.has_stand_ins:
            return batches
        if self.is_uneven and not self._sure:
            # It has a last round to tell of. Within a window the weights hold still, so that reading ahead does not
            # harm data that is made from them. Even data is never read ahead: the step may look at its loader.
            if self.read % self._window:
                batches, self._ahead = copy_of(batches), self._deal()
            self.ended_early = self._is_spent and self._ahead is None
        elif self._may_end_early and self.read % self._window:
            self._last = shallow_copy(batches)
        return batches

    def round(self, number: int) -> Round:
        """One of the latest. Where batches move, only the last can be short, and its batches are on the first ranks."""
        return self._short.get(number, FULL)

    def _deal(self) -> Batches | None:
        if self._is_spent:
            return None
        own, number = self._own, self.read
        last = own.catch_up() if own.behind else None
        if number % self._window == 0:
            own.keep_states()
        if self.last_ranks and number + 1 == self.length and not self._sure and (part := self._deal_part()):
            return part
        batches = own.take()
        if self._repeating is not None and (last := batches or last):
            self._repeating.remember(last)
        if number < self._unchecked:
            if batches is None:  # only a subclass can end early here, and the steps do not pay for that
                self._control.all_max(
                    "the end of a training loader that gave fewer batches than its sampler holds (a DataLoader "
                    "subclass that drops more batches on some ranks than on others must override __len__)"
                )
            return batches
        mark = self._place_mark(batches is None or number + 1 == self.length) if self.compares_places else 0
        some_dry, some_not, highest, negated_lowest = self._control.all_max(
            "the next training batch", [batches is None, batches is not None, mark, -mark]
        )
        self.places_differ |= bool(some_dry and some_not) or highest != -negated_lowest
        if some_dry and some_not and self._when_dry.stops:
            self._report_stop(batches is None)
            batches = None
        elif some_dry and some_not:
            batches = self._fill(batches, number)
        if self._taken or (some_dry and self.is_uneven):
            self._taken[number + 1] = own.taken
        self._is_spent |= batches is None
        return batches

    def _place_mark(self, at_end: bool) -> int:
        """A hash of what a checkpoint after this round would hold of the loaders that are this rank's own."""
        if self.places_differ or not (at_end or (self.read + 1) % self._window == 0):
            return 0
        own = [source for source in self.sources if not isinstance(source, GlobalOrderSource)]
        mark = fingerprint([source.progress(at_end) for source in own]) if own else 0
        return self.sources[0].plan.rank if mark is None else mark

    def _deal_part(self) -> Batches | None:
        """A stream that goes on in the next epoch would lose what is read for nothing. None if a rank has run out."""
        is_needed = self.sources[0].plan.rank < (self.last_ranks or 0)
        if self._control.all_max("the last training batch", [is_needed and not self._own.has(1)])[0]:
            return None
        return self._own.take() if is_needed else [None] * len(self.sources)

    def _fill(self, batches: Batches | None, number: int) -> Batches | None:
        plan, self.is_uneven = self.sources[0].plan, True
        caution = _CARRIED_STATE if self._repeating is None else ""
        self.say(f"The training data is uneven: {self._when_dry.value}.{caution}", warn=bool(caution))
        if self._repeating is not None:
            batches, real = self._repeating.fill(batches)
        else:
            # What is read and not used at the limit would be lost to a loader that goes on from there next epoch.
            may_read_ahead = not (self._is_capped and number + 1 == self.length)
            lending = Lending(self._own, self._control, plan.rank, self._when_dry.has_stand_ins)
            batches, real = lending.fill(batches, number, may_read_ahead)
            if batches is None:
                self._report_rest(len(real))
                return None
            if len(real) < plan.world:
                self._is_spent, self.total = True, number * plan.world + len(real)
        if len(real) < plan.world:
            self._short[number] = Round(real, plan.rank not in real)
            self._short.pop(number - 3, None)  # at most one is read ahead here, and one by Lightning
        return batches

    # For checkpoints. Each takes a count of rounds, or None for the next epoch.

    def states(self, taken: int | None) -> States:
        """The sources' states; None for each that is not known."""
        return self._own.states(self._own_count(taken))

    def tracked_states(self, taken: int | None) -> list[Record | None]:
        return self._own.tracked_states(self._own_count(taken))

    def place(self, taken: int | None) -> Record | None:
        """Where this rank goes on in its own data, if that takes more than the count of rounds and the `states`."""
        if taken is None or not (self._taken or self._repeating):
            return None
        return self._own.place(self._taken.get(taken, taken)) | {"is_uneven": taken in self._taken}

    def forget_before(self, taken: int) -> None:
        """No checkpoint will point at an earlier round."""
        may_run_dry = not self._when_dry.stops and (self.is_uneven or not self._sure)
        self._own.forget_before(self._own.way_back(self._taken.get(taken, taken)) if may_run_dry else taken)
        for count in [count for count in self._taken if count < taken]:
            del self._taken[count]

    def _own_count(self, taken: int | None) -> int | None:
        return self._own.way_back(self._taken[taken]) if taken in self._taken else taken

    # Agreeing

    def _measure(self) -> bool:
        """Agree on the length. Return whether the same sources are undecided on all ranks."""
        cap = min(self._limit if isinstance(self._limit, int) else _ENDLESS, self._most or _ENDLESS)
        own = min(self._own_length(), cap)
        kinds = hash(tuple(map(_is_undecided, self.sources))) % 2**61
        unsure = not all(source.length_is_sure for source in self.sources)
        unsure |= self._mode == "max_size_cycle" and 0 in map(self._share_of, self.sources)
        mark = (
            sum(source.order.fingerprint() for source in self.sources if isinstance(source, GlobalOrderSource)) % 2**61
        )
        maxima = self._control.all_max("the training data's length", [own, -own, unsure, mark, -mark, kinds, -kinds])
        most, negated_least, any_unsure, highest_mark, negated_lowest_mark, *agreed_kinds = maxima
        if highest_mark != -negated_lowest_mark:
            self._report_unlike_orders()
        length = least = -negated_least
        total, self._own_most, self.is_uneven = least * len(self._control.ranks), math.inf, False
        if most != least and self._when_dry.stops:
            self._report_dropped(own, least)
        elif most != least:
            lengths, caps = zip(*self._control.gather("the training data's lengths", (self._whole(), cap)), strict=True)
            if (cap := min(caps)) > least < max(lengths):
                length, total = _rounds_for(lengths, cap, self._when_dry)
                self._own_most, self.is_uneven = self._whole(), True
                if length < cap and total < sum(lengths):
                    self._report_rest(sum(lengths) - total)
        self.length, self.total = (None, None) if length == _ENDLESS else (length, total)
        self._sure, self._is_capped = not any_unsure, length == cap
        self._unchecked = least if self._sure else 0
        if self.sources[0].plan.whole_steps:
            self._report_cut()
        if any(isinstance(s, GlobalOrderSource) and s.overrun and s.length() == self.length for s in self.sources):
            self.say(
                "The training sampler has more batches than its __len__ says. As under ddp, each epoch ends at that "
                "length, on which schedules rest. To train on all of them, let __len__ give the highest count."
            )
        return agreed_kinds[0] == -agreed_kinds[1]

    def _same_on_all_ranks(self, batch: Any) -> bool:
        mark = None if batch is END else fingerprint(batch)
        unknown, highest, negated_lowest = self._control.all_max(
            "the first training batch", [mark is None, mark or 0, -(mark or 0)]
        )
        return not unknown and highest == -negated_lowest

    def _own_length(self) -> int:
        return min(self._whole(), self._limit) if isinstance(self._limit, int) else self._whole()

    def _whole(self) -> int:
        """This rank's batches. A limit that is a fraction applies to them, and one that is a count to the rounds."""
        return (min if self._mode == "min_size" else max)(map(self._share_of, self.sources))

    def _share_of(self, source: Source) -> int:
        length, plan = source.length(), source.plan
        if length is None or isinstance(self._limit, int):
            return _ENDLESS if length is None else length
        unit = plan.whole_steps // plan.world if plan.whole_steps and not plan.step else 1
        return int(length // unit * self._limit) * unit

    # Reporting

    def _report_dropped(self, own: int, least: int) -> None:
        everyone = self._control.gather("the training data's lengths", own)
        extra = {rank: "the rest" if n == _ENDLESS else n - least for rank, n in enumerate(everyone) if n > least}
        dropped = _listed([f"{count} on rank {rank}" for rank, count in extra.items()])
        self.say(
            f"The training data is uneven: {self._when_dry.value} after {least} batches, as rank "
            f"{everyone.index(least)} has no more. Batches dropped from the epoch: {dropped}."
        )

    def _report_stop(self, dry: bool) -> None:
        everyone = self._control.gather("the ranks without training data", dry)
        others = [f"rank {rank}" for rank, is_dry in enumerate(everyone) if not is_dry]
        self.say(
            f"The training data is uneven: {self._when_dry.value} after {self.read} batches, as rank "
            f"{everyone.index(True)} has no more. The rest of the epoch's data is dropped on {_listed(others)}."
        )

    def _report_rest(self, count: int) -> None:
        self.say(
            f"The training data is uneven, and its last round has batches for only {count} of the ranks. They are "
            "dropped, as a training_step that takes a dataloader_iter could mix a stand-in with real batches. To "
            "train on them, let it take a batch."
        )

    def _report_unlike_orders(self) -> None:
        problem = (
            "The training sampler drew another order on some ranks, so an epoch repeats some samples and leaves out "
            "others. Seed its own generator alike on every rank, or draw from the global ones. If it shards by "
            "itself, pass use_distributed_sampler=False to the Trainer."
        )
        if self.sources[0].plan.whole_steps:
            raise ConfigError(f"deterministic='invariant' needs one order of samples. {problem}")
        self.say(problem)

    def _report_cut(self) -> None:
        dealt = [source for source in self.sources if isinstance(source, GlobalOrderSource)]
        source = (min if self._mode == "min_size" else max)(dealt, key=lambda source: source.order.count)
        size = source.plan.whole_steps
        if self.length == 0 and not source.shift:
            raise ConfigError(
                f"deterministic='invariant' trains on whole steps of micro_batches_per_step={size} full batches, and "
                f"the epoch has none: the loader has {source.order.count} batches, with limit_train_batches="
                f"{self._limit}. Lower micro_batches_per_step or the batch size, or raise the limit."
            )
        if self.length == source.length() and (cut := source.order.describe_cut(source.plan)):
            self.say(f"Each epoch is cut to whole steps of {size} micro-batches, which drops {cut}.", warn=False)

    def say(self, line: str, warn: bool = True) -> None:
        """Log ``line`` on rank 0, once in a fit."""
        if line not in self._said and self.sources[0].plan.rank == 0:
            self._said.add(line)
            (log.warning if warn else log.info)("%s", line)


def _rounds_for(lengths: Sequence[int], cap: int, when_dry: WhenDry) -> tuple[int, int]:
    """The rounds that use up ranks' data of these ``lengths``, at most ``cap``, and their total."""
    if when_dry is WhenDry.REPEAT:
        return (rounds := min(max(lengths), cap)), rounds * len(lengths)
    whole, rest = divmod(sum(lengths), len(lengths))
    rounds = cap if _ENDLESS in lengths else min(whole + (rest > 0 and when_dry.has_stand_ins), cap)
    return rounds, min(sum(lengths), rounds * len(lengths))


def _is_undecided(source: Source) -> bool:
    return source.by_batch is None and source.may_shuffle


def _listed(items: list[str], most: int = 8) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more ranks" if len(items) > most else "")
