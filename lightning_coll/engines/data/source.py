"""One training loader, read from any point of an epoch."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from lightning_coll.engines.data.indices import Key
from lightning_coll.engines.data.order import Plan, length_of
from lightning_coll.engines.data.streams import seed_all
from lightning_coll.local.logs import get_logger

log = get_logger(__name__)

State = dict[str, Any]
END = object()


class Source:
    """Any iterable of batches that is already this rank's own. Without a saved state, it is read up to its place.

    ``number`` is its place among the loaders that are read side by side, each with random streams of its own.
    """

    seeks = False
    """Whether it starts anywhere without loading what comes before."""

    def __init__(self, loader: Any, plan: Plan, number: int) -> None:
        self.loader = loader
        self.plan = plan
        self._suffix = f" {number}" if number else ""
        self._born = plan.epoch
        self._done = 0
        self._lap = 0  # where in the epoch the present pass began
        self._pulled = 0
        self._one_shot = isinstance(loader, Iterator) and length_of(loader) is None

    def length(self) -> int | None:
        """This rank's batches in the epoch, if known."""
        return length_of(self.loader)

    @property
    def length_is_sure(self) -> bool:
        return isinstance(self.loader, Sequence)

    @property
    def saves_itself(self) -> bool:
        return hasattr(self.loader, "state_dict") and hasattr(self.loader, "load_state_dict")

    @property
    def stateful(self) -> bool:
        return self._one_shot or self.saves_itself

    def is_spent(self, done: int) -> bool:
        """Whether the batch just read, which followed ``done`` others, lay beyond the first pass."""
        return self._lap > 0

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch to samplers that Lightning does not reach."""

    def prepare(self, plan: Plan) -> None:
        self.plan, self._lap = plan, 0

    def close(self) -> None:
        """Give back what was borrowed from the user's objects."""

    def state(self) -> State:
        """Where it stands now, in built-in types and whatever the loader saves."""
        return {"loader": self._loader_state(), "pulled": self._pulled, "lap": self._lap}

    def read(self, first: int, cycle: bool, state: State | None) -> Iterator[Any]:
        """Yield the batches from ``first`` on. ``state`` was taken there; for 0, at the end of the epoch before."""
        restored = state is not None and self._load(state, first)
        if state is not None and restored and first:
            self._lap = state["lap"]
        self._done = first if restored or self.seeks else 0
        self._announce_skip(first - self._done)
        try_again = restored and first == 0  # it may first finish the epoch in which it was saved
        while True:
            for batch in self._one_pass(cycle):
                self._done += 1
                if self._done > first:
                    yield batch
            if not (try_again if self._done == self._lap else cycle):
                return
            try_again, self._lap = False, self._done

    def _announce_skip(self, count: int) -> None:
        if count > 0:
            name = type(getattr(self.loader, "dataset", self.loader)).__name__
            log.info("Fast-forwarding the training data (%s) by %d batches, which are loaded and dropped.", name, count)

    def _loader_state(self) -> Any:
        return copy.deepcopy(self.loader.state_dict()) if self.saves_itself else None

    def _load(self, state: State, first: int) -> bool:
        if state["loader"] is not None and self.saves_itself:
            self.loader.load_state_dict(copy.deepcopy(state["loader"]))
            self._pulled = state["pulled"]
            return True
        if self._one_shot:
            count = max(state["pulled"] - self._pulled, 0)
            self._announce_skip(count)
            for _ in itertools.islice(self._one_pass(False), count):
                pass
        return self._one_shot

    def _one_pass(self, cycle: bool) -> Iterator[Any]:
        # An iterable may shuffle as it opens or gives its first batch, and then take this rank's share of the result.
        plan = self.plan
        seed_all(*self._key("open", self._lap, plan.seeded_alike))
        iterator = iter(self.loader)
        while True:
            if self._one_shot:  # it knows no epochs
                shared = plan.seeded_alike and self._pulled == 0
                seed_all(plan.seed, "load" + self._suffix, self._born, plan.index(self._pulled) - plan.rank * shared)
            else:
                seed_all(*self._key("load", self._done, plan.seeded_alike and self._done == self._lap))
            if (batch := next(iterator, END)) is END:
                return
            self._pulled += 1
            yield batch

    def _key(self, stream: str, done: int, shared: bool = False) -> Key:
        plan = self.plan
        return plan.seed, stream + self._suffix, plan.epoch, plan.index(done) - plan.rank * shared
