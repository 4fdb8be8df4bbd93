"""The training loaders, read side by side. All ranks get the same number of batches."""

import hashlib
import itertools
import math
import pickle
from collections.abc import Generator, Sequence
from typing import Any

import torch

from lightning_coll.comm.control import ControlChannel
from lightning_coll.engines.data.attribute_tracker import Record
from lightning_coll.engines.data.order import Plan
from lightning_coll.engines.data.sharding import GlobalOrderSource
from lightning_coll.engines.data.source import END, Source, State
from lightning_coll.errors import ConfigError
from lightning_coll.process.logs import get_logger

log = get_logger(__name__)

States = list[State | None]
_ENDLESS = 2**62


class EpochBatchIterator:
    """Gives one list of batches at a time, between `open` and `end_epoch`.

    ``mode`` is a ``CombinedLoader``'s, and ``limit`` is ``limit_train_batches``. ``said`` holds the lines logged so
    far, so that none comes again with each epoch. Making it and opening it are collective.
    """

    def __init__(
        self, sources: Sequence[Source], mode: str, limit: float, control: ControlChannel, said: set[str]
    ) -> None:
        self.sources = sources
        self.length: int | None = None
        """Batches that each rank gets in this epoch, if known."""
        self.read = 0
        """Batches given so far in this epoch."""
        self.ended_early = False
        """Whether this epoch's data has run out before its length."""
        self._mode = mode
        self._limit = limit
        self._control = control
        self._said = said
        self._sure = False
        self._window = 1
        self._rounds: Generator[list[Any], None, None] | None = None
        self._states: dict[int, States] = {}
        self._resumes = False
        self._most: int | None = None
        self._measure()
        self.planned: int | None = self.length
        """The length from which Lightning estimates the run's steps."""
        self._planned_before: int | None = None

    @property
    def stateful(self) -> bool:
        return any(source.stateful for source in self.sources)

    def resume_at(self, first: int, states: States, tracked: Sequence[Record | None], planned: int | None) -> None:
        """Make the next epoch that is opened go on after ``first`` batches. The rest is as an earlier run had it."""
        self.read, self._states, self._resumes, self._planned_before = first, {first: states}, True, planned
        for source, record in zip(self.sources, tracked, strict=True):
            source.load_tracked_state(record)

    def open(self, plan: Plan, window: int, as_planned: bool = False) -> None:
        """Begin an epoch, at most ``as_planned`` long. Stateful loaders are asked for their state each ``window``."""
        for source in self.sources:
            source.prepare(plan, self.read if self._resumes else 0)
        if self._resumes and self.planned != self._planned_before and any(s.was_repositioned for s in self.sources):
            self.planned = self._planned_before and max(self._planned_before, self._own_length())
        self._most, self.ended_early = self.planned if as_planned else None, False
        if self._measure() and plan.world > 1:
            for source in filter(_is_undecided, self.sources):
                source.same_on_all_ranks = self._same_on_all_ranks
        if not self._resumes:
            self.read, self._states = 0, {}
        states = self._states.get(self.read) or [None] * len(self.sources)
        self._window, self._resumes = window, False
        self._rounds = self._combine(self.read, states)

    def __next__(self) -> list[Any]:
        if self._rounds is None or (self.length is not None and self.read >= self.length):
            raise StopIteration
        if self.read % self._window == 0:
            self._keep_states()
        batches = next(self._rounds, None)
        if self._sure and batches is None:  # only a subclass can end early here, and the steps do not pay for that
            self._control.all_max(
                "the end of a training loader that gave fewer batches than its sampler holds (a DataLoader subclass "
                "that drops more batches on some ranks than on others must override __len__)"
            )
        if (not self._sure and self._any_rank_is_dry(batches is None)) or batches is None:
            self.ended_early = self.length is not None
            raise StopIteration
        self.read += 1
        return batches

    def end_epoch(self, whole: bool) -> None:
        """Let go of the loaders' iterators. Unless the epoch is ``whole``, a checkpoint may yet point into it."""
        if self._rounds is None:
            return
        for source in self.sources:
            source.end_epoch(whole)
        if whole:
            self.read, self._states = 0, {}
            for source in self.sources:
                if isinstance(source, GlobalOrderSource):
                    source.shift = 0
        self._keep_states()
        self._rounds.close()
        self._rounds = None

    def close(self) -> None:
        self.end_epoch(whole=False)
        for source in self.sources:
            source.close()

    def states(self, taken: int | None) -> States:
        """The sources' states after ``taken`` batches, or with None the latest; None for each that is not known."""
        if self._rounds is not None and (taken is None or (taken == self.read and taken not in self._states)):
            return self._states_now()
        return self._states.get(self.read if taken is None else taken) or [None] * len(self.sources)

    def tracked_states(self, taken: int | None) -> list[Record | None]:
        """What else a run needs to go on after ``taken`` batches, or with None in the next epoch."""
        return [source.tracked_state(taken) for source in self.sources]

    def forget_before(self, taken: int) -> None:
        """No checkpoint will point at an earlier batch."""
        for source in self.sources:
            source.forget_before(taken)
        for count in [count for count in self._states if count < taken]:
            del self._states[count]

    def _keep_states(self) -> None:
        if self.read not in self._states and self.stateful:
            self._states[self.read] = self._states_now()

    def _states_now(self) -> States:
        return [source.state() if source.stateful else None for source in self.sources]

    def _combine(self, first: int, states: States) -> Generator[list[Any], None, None]:
        lengths = [source.length() or 0 if source.length_is_sure else math.inf for source in self.sources]
        cycling = self._mode == "max_size_cycle" and len(lengths) > 1
        readers = [
            source.read(first, cycling and (length < max(lengths) or length == math.inf), state)
            for source, length, state in zip(self.sources, lengths, states, strict=True)
        ]
        for done in itertools.count(first):
            batches = [next(reader, END) for reader in readers]
            if (all if self._mode == "max_size" else any)(batch is END for batch in batches):
                return
            if cycling and not self._sure and all(source.is_spent(done) for source in self.sources):
                return
            yield [None if batch is END else batch for batch in batches]

    def _measure(self) -> bool:
        """Agree on the length. Return whether the same sources are undecided on all ranks."""
        own = min(self._own_length(), self._most or _ENDLESS)
        kinds = hash(tuple(map(_is_undecided, self.sources))) % 2**61
        unsure = not all(source.length_is_sure for source in self.sources)
        unsure |= self._mode == "max_size_cycle" and 0 in map(self._limited, self.sources)
        mark = (
            sum(source.order.fingerprint() for source in self.sources if isinstance(source, GlobalOrderSource)) % 2**61
        )
        maxima = self._control.all_max("the training data's length", [own, -own, unsure, mark, -mark, kinds, -kinds])
        most, negated_least, any_unsure, highest_mark, negated_lowest_mark, *agreed_kinds = maxima
        if highest_mark != -negated_lowest_mark:
            self._report_unlike_orders()
        least = -negated_least
        self.length, self._sure = None if least == _ENDLESS else least, not any_unsure
        if most != least:
            everyone = self._control.gather("the training data's lengths", own)
            extra = {rank: "the rest" if n == _ENDLESS else n - least for rank, n in enumerate(everyone) if n > least}
            dropped = _listed([f"{count} on rank {rank}" for rank, count in extra.items()])
            self.say(
                f"The training data is uneven: all ranks stop after {least} batches, as rank {everyone.index(least)} "
                f"has no more. Batches dropped from the epoch: {dropped}."
            )
        if self.sources[0].plan.whole_steps:
            self._report_cut()
        if any(isinstance(s, GlobalOrderSource) and s.overrun and s.length() == self.length for s in self.sources):
            self.say(
                "The training sampler has more batches than its __len__ says. As under ddp, each epoch ends at that "
                "length, on which schedules rest. To train on all of them, let __len__ give the highest count."
            )
        return agreed_kinds[0] == -agreed_kinds[1]

    def _same_on_all_ranks(self, batch: Any) -> bool:
        mark = None if batch is END else _fingerprint(batch)
        unknown, highest, negated_lowest = self._control.all_max(
            "the first training batch", [mark is None, mark or 0, -(mark or 0)]
        )
        return not unknown and highest == -negated_lowest

    def _own_length(self) -> int:
        return (min if self._mode == "min_size" else max)(map(self._limited, self.sources))

    def _limited(self, source: Source) -> int:
        length, plan = source.length(), source.plan
        if isinstance(self._limit, int):
            return self._limit if length is None else min(length, self._limit)
        unit = plan.whole_steps // plan.world if plan.whole_steps else 1
        return _ENDLESS if length is None else int(length // unit * self._limit) * unit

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

    def _any_rank_is_dry(self, dry: bool) -> bool:
        some_dry, some_not = self._control.all_max("the next training batch", [dry, not dry])
        if some_dry and some_not:
            everyone = self._control.gather("the ranks without training data", dry)
            others = [f"rank {rank}" for rank, is_dry in enumerate(everyone) if not is_dry]
            self.say(
                f"The training data is uneven: all ranks stop after {self.read} batches, as rank "
                f"{everyone.index(True)} has no more. The rest of the epoch's data is dropped on {_listed(others)}."
            )
        return bool(some_dry)

    def say(self, line: str, warn: bool = True) -> None:
        """Log ``line`` on rank 0, once in a fit."""
        if line not in self._said and self.sources[0].plan.rank == 0:
            self._said.add(line)
            (log.warning if warn else log.info)("%s", line)


def _is_undecided(source: Source) -> bool:
    return source.by_batch is None and source.may_shuffle


def _listed(items: list[str], most: int = 8) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more ranks" if len(items) > most else "")


def _fingerprint(batch: Any) -> int | None:
    """A hash of the contents, or None if they cannot be read."""
    digest = hashlib.blake2b(digest_size=7)

    class Hasher(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return None
            digest.update(value.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
            return "tensor"

    try:
        Hasher(type("Sink", (), {"write": digest.update})()).dump(batch)
    except Exception:  # a batch can be anything
        return None
    return int.from_bytes(digest.digest(), "big")
