"""What a dataset, loader or sampler without a ``state_dict`` carries from one epoch into the next.

We watch which of its attributes change during a pass. If those are only counters and generators, a resumed run sets
them. If not, it goes through the earlier epochs again.
"""

import copy
import io
import re
from collections import deque
from collections.abc import Collection, Iterator, Sequence, Sized
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_coll.engines.data.generators import KINDS, is_private_generator, plain_state, set_plain_state
from lightning_coll.process.packages import package_of

Record = dict[str, Any]
Look = dict[str, Any]
"""By path: an integer, a flag or None; a generator's state; a short list; or an `_Other`."""

_MOST_OBJECTS = 2000
_MOST_ITEMS = 64
_MOST_DEPTH = 8
_LONGEST_LIST = 4096
_NOT_ENTERED = (type, ModuleType, FunctionType, MethodType, torch.Tensor, np.ndarray, io.IOBase, *KINDS)
_PLACE = re.compile(r"consumed|resume|skip|counter|start_(i[ndt]|batch|step|sample|pos)")
_MAYBE_PLACE = re.compile(_PLACE.pattern + r"|start|offset|pos|cursor|index|idx|seen|done|yielded|restor")


class Slot(NamedTuple):
    """Where a value is held: under ``name`` in a list, a tuple or a dict, such as an object's ``vars``."""

    holder: Any
    name: Any
    default: Any = None

    def get(self) -> Any:
        return self.holder.get(self.name, self.default) if isinstance(self.holder, dict) else self.holder[self.name]


def slots_of(root: Any, without: Sequence[Any] = ()) -> dict[str, Slot]:
    """By path, what ``root`` holds, nearest first. Large containers and the objects ``without`` are not entered."""
    found: dict[str, Slot] = {}
    seen, queue = {id(item) for item in (root, *without)}, deque([("", root, 0)])
    while queue and len(found) < _MOST_OBJECTS:
        path, owner, depth = queue.popleft()
        holder = _holder_in(owner)
        if holder is getattr(owner, "__dict__", None):  # a counter often starts as its class's
            defaults = {name: value for kind in reversed(type(owner).__mro__) for name, value in vars(kind).items()}
            found |= {
                f"{path}.{name}": Slot(holder, name, value)
                for name, value in defaults.items()
                if type(value) in (int, bool) and not name.startswith("__")
            }
        for name, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
            if type(name) not in (str, int) or (name == "_iterator" and isinstance(owner, torch.utils.data.DataLoader)):
                continue
            if isinstance(holder, dict) or not isinstance(value, int | float | str):
                found[f"{path}.{name}"] = Slot(holder, name)
            if depth < _MOST_DEPTH and id(value) not in seen and _can_enter(value):
                seen.add(id(value))
                queue.append((f"{path}.{name}", value, depth + 1))
    return found


def _can_enter(value: Any) -> bool:
    holder = _holder_in(value)
    return bool(holder) or (isinstance(holder, dict) and holder is not value)


def _holder_in(owner: Any) -> Any:
    if type(owner) in (list, tuple) or isinstance(owner, dict):
        return owner if len(owner) <= _MOST_ITEMS else ()
    # Through a Trainer or a module, everything is within reach.
    if isinstance(owner, _NOT_ENTERED) or any(map(_is_machinery, type(owner).__mro__)):
        return ()
    try:
        return vars(owner)
    except TypeError:
        return ()


def _is_machinery(kind: type) -> bool:
    return package_of(kind) in ("lightning", "lightning_coll")


def is_running(value: Any) -> bool:
    """Whether it is an iterator, which has a place that can be neither read nor copied."""
    return isinstance(value, Iterator) and not isinstance(value, io.IOBase) and not hasattr(value, "__dict__")


def trial_copy(sampler: Any, shared: Sequence[Any]) -> Any:
    """A copy that can be run without moving ``sampler``, or None. What ``slots_of`` does not enter is shared."""
    values = [slot.get() for slot in slots_of(sampler, shared).values()]
    if any(map(is_running, values)):
        return None
    memo = {
        id(value): value for value in (*shared, *values) if not _can_enter(value) or any(value is s for s in shared)
    }
    for key, value in memo.items():
        if is_private_generator(value):
            memo[key] = copy.deepcopy(value)
        elif isinstance(value, list | dict | set | deque | np.ndarray) and not any(value is s for s in shared):
            memo[key] = copy.copy(value)
    try:
        return copy.deepcopy(sampler, memo)
    except Exception:  # it holds something that cannot be copied, such as a lock
        return None


class _Other(NamedTuple):
    identity: int
    size: int | None
    is_running: bool


class AttributeTracker:
    """Follows ``root`` through its epochs. It does not look into the objects ``without``."""

    def __init__(self, root: Any, without: Sequence[Any] = ()) -> None:
        self.root, self.without = root, without
        self.history: list[tuple[int, bool]] = []
        """For each epoch that is over: how often it was asked for an item, and whether it was cycled."""
        self._moving: set[str] = set()
        self._settable = True
        self._origin: Look | None = None
        self._start: Look = {}
        self._end: Look | None = None
        self._scalars: dict[str, Slot] | None = None
        self._openings: list[Look] = []
        self._held: list[Any] = []  # what `_start` saw, so that nothing later gets its identity
        self._iterators: list[Any] = []  # likewise for `_openings`

    def begin(self) -> None:
        self._start, self._end, self._held, self._scalars = self._look(), None, self._values(), None
        if self._origin is None:
            self._origin = self._start

    def after_first_item(self) -> None:
        self._openings = [*self._openings[-1:], self._look()]
        self._iterators = [*self._iterators[-1:], list(filter(is_running, self._values()))]

    def holds_iterator(self) -> bool:
        return any(map(is_running, self._values()))

    def end(self, calls: int, cycled: bool) -> None:
        self._end = self._note_changes()
        self.history.append((calls, cycled))

    def record(self, within: bool, calls: int, cycled: bool) -> Record:
        """For a run that goes on ``within`` the latest epoch, or else with the next."""
        is_open = self._end is None and self._origin is not None
        now = self._note_changes() if is_open else self._end or {}
        history = [*self.history, (calls, cycled)] if is_open else self.history
        values = self._start if within else now
        wanted = {path for path, value in values.items() if path in self._moving or _is_scalar(value)}
        return {
            "within": within,
            "history": [list(epoch) for epoch in history[: -1 if within else None]],
            "values": _saved(values, wanted),
            "later": {path: now[path] for path in wanted if type(now.get(path)) is int and now[path] != values[path]},
            "origin": _saved(self._origin or {}, {path for path in self._moving if type(now.get(path)) is int}),
            "moving": sorted(self._moving),
            "settable": self._settable,
            "replay": self._needs_replay(),
        }

    def changes(self, at_end: bool) -> Look:
        """The values in a `record` that are no longer as the epoch found them."""
        if at_end:
            now = self._look()
        else:  # this comes with every step, so the objects are not searched again
            if self._scalars is None:
                found = slots_of(self.root, self.without).items()
                self._scalars = {p: slot for p, slot in found if type(slot.holder) is dict and _is_scalar(slot.get())}
            now = {path: value for path, slot in self._scalars.items() if type(value := slot.get()) is int}
        return _saved(now, {path for path, value in now.items() if value != self._start.get(path)})

    def adopt(self, record: Record) -> bool:
        """Take over an earlier run's record. Return whether ``root`` is as that run found it."""
        now = self._look()
        self.history = [(calls, cycled) for calls, cycled in record["history"]]
        self._moving, self._settable, self._origin = set(record["moving"]), record["settable"], record["origin"]
        return all(now.get(path, value) == value for path, value in record["origin"].items())

    def put_back(self, record: Record, also: Collection[str] = (), root: Any = None) -> None:
        """Set what passes change, and ``also``, in ``root`` or in a copy of it."""
        found = slots_of(self.root if root is None else root, self.without)
        for path, value in record["values"].items():
            if path not in found or not (path in self._moving or path in also):
                continue
            holder, name, _ = slot = found[path]
            if isinstance(value, dict):
                set_plain_state(slot.get(), value)
            elif isinstance(holder, tuple) or not (self._settable or path in also):
                continue
            elif not isinstance(value, list):
                holder[name] = value
            elif type(now := slot.get()) is list and sorted(now, key=repr) == sorted(value, key=repr):
                now[:] = value

    def settle(self, record: Record) -> None:
        """Having read up to the checkpoint's place: what that has not changed, a hook had, so set it as it was then."""
        found = slots_of(self.root, self.without)
        for path, value in record["later"].items():
            if self._settable and path in found and _seen(found[path].get()) == record["values"][path]:
                found[path].holder[found[path].name] = value

    def moved_places(self, record: Record, sure: bool) -> list[str]:
        """Integers and flags that are named like a place in the data, and are not as in ``record``, if it has them.

        Unless they must be ``sure`` to be places, names count that settings have as well.
        """
        pattern, saved = _PLACE if sure else _MAYBE_PLACE, record.get("values", {})
        return [
            path
            for path, value in self._look().items()
            if _is_scalar(value)
            and pattern.search(path.rpartition(".")[2])
            and path not in self._moving
            and (value or 0) != (saved.get(path) or 0)
        ]

    def _note_changes(self) -> Look:
        now = self._look()
        for path, value in now.items():
            if (before := self._start.get(path, _Other(0, None, False))) != value:
                self._moving.add(path)
                self._settable &= _can_be_set(before, value)
        return now

    def _needs_replay(self) -> bool:
        if not self._openings:
            return False
        last = self._openings[-1]
        counters = [] if self._settable else [path for path in self._moving if self._is_lasting_counter(path, last)]
        running = [path for path, value in last.items() if isinstance(value, _Other) and value.is_running]
        if len(self._openings) == 1:  # too early to tell whether each pass starts afresh
            return bool(counters or running) and len(self.history) <= 1
        before = self._openings[0]
        return any(before.get(path) != last[path] for path in counters) or any(
            before.get(path) == last[path] for path in running
        )

    def _is_lasting_counter(self, path: str, look: Look) -> bool:
        """One in an object that passes replace, such as an iterator, goes with that object."""
        owners = (path[:place] for place, letter in enumerate(path) if letter == ".")
        return type(look.get(path)) is int and self._moving.isdisjoint(owners)

    def _values(self) -> list[Any]:
        return [slot.get() for slot in slots_of(self.root, self.without).values()]

    def _look(self) -> Look:
        return {path: _seen(slot.get()) for path, slot in slots_of(self.root, self.without).items()}


def _seen(value: Any) -> Any:
    if isinstance(value, np.integer):
        return int(value)
    if _is_scalar(value):
        return value
    if is_private_generator(value):
        return plain_state(value)
    if type(value) is list and len(value) <= _LONGEST_LIST and all(type(item) in (int, str) for item in value):
        return list(value)
    if isinstance(value, str | float):  # a float that changes is a timing or a statistic
        return _Other(hash(value) if isinstance(value, str) else 0, None, False)
    size = len(value) if isinstance(value, Sized) and type(value).__module__ in ("builtins", "collections") else None
    return _Other(id(value), size, is_running(value))


def _is_scalar(value: Any) -> bool:
    return value is None or type(value) in (int, bool)


def _can_be_set(before: Any, after: Any) -> bool:
    """Anything else may be a cache or an open file, with which a counter or a flag would no longer agree."""
    if type(before) is not type(after):
        return False
    return type(after) in (int, dict) or (type(after) is list and len(before) == len(after))


def _saved(look: Look, paths: Collection[str]) -> Look:
    return {path: value for path, value in look.items() if path in paths and not isinstance(value, _Other)}
