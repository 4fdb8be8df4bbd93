"""Finds what some objects hold, notices what a piece of code changes in that, and puts it back."""

import io
import math
import sys
import weakref
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import filterfalse, islice
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

_DEPTH, _BREADTH, _BUDGET = 6, 128, 50_000
"""How far to look beyond the layers of a model. An attribute may as well hold a whole dataset."""
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_LEAVES = frozenset({type(None), bool, int, float, str, Tensor, nn.Parameter})
_DATA = (type(None), int, float, str, bytes, tuple, list, dict, set, Tensor, np.ndarray, np.generic)


class Slot(NamedTuple):
    """An attribute or an item, and the value that it had when it was found."""

    owner: Any
    key: Any
    value: Any

    def get(self) -> Any:
        if not isinstance(self.owner, dict | list | tuple):
            return getattr(self.owner, self.key, None)
        try:
            return self.owner[self.key]
        except LookupError:
            return None

    def set(self, value: Any) -> None:
        owner = self.owner
        if isinstance(owner, nn.Module):
            setattr(owner, self.key, value)
        elif isinstance(owner, dict) or (isinstance(owner, list) and self.key < len(owner)):
            owner[self.key] = value
        elif not isinstance(owner, list | tuple):
            vars(owner)[self.key] = value

    @property
    def is_weight(self) -> bool:
        """Whether it is part of a module's ``state_dict``."""
        owner = self.owner
        return (
            isinstance(owner, nn.Module)
            and isinstance(self.value, Tensor)
            and self.key not in owner._non_persistent_buffers_set
            and (self.key in owner._parameters or self.key in owner._buffers)
        )


Slots = dict[str, Slot]
"""By path, such as ``module/encoder/dropout/p``."""


def find(
    roots: Mapping[str, Any], is_closed: Callable[[Any], bool], ignored: Iterable[str] = (), leaves: bool = True
) -> Slots:
    """All that can be reached from ``roots`` without looking into the objects that are closed, which goes by class.

    Without ``leaves``, it omits numbers, text and tensors: most of a model's slots.
    """
    found = {name: Slot({}, name, root) for name, root in roots.items()}
    seen, hidden, budget = {id(root) for root in roots.values()}, _MODULE_INTERNALS.union(ignored), _BUDGET
    queue = deque((name, root, 0) for name, root in roots.items())
    is_open = dict.fromkeys(_LEAVES, False)
    while queue:
        path, owner, depth = queue.popleft()
        if budget <= 0 and depth:
            continue
        members = _members(owner, hidden)
        budget -= len(members) if depth else 0
        for key, value in members:
            kind = type(value)
            if (not leaves and kind in _LEAVES) or kind in weakref.ProxyTypes:  # a proxy may be dead
                continue
            found[inner := f"{path}/{key}"] = Slot(owner, key, value)
            if kind not in is_open:
                is_open[kind] = can_open(value) and not is_closed(value)
            if (
                is_open[kind]
                and id(value) not in seen
                and (below := depth + (not isinstance(value, nn.Module))) < _DEPTH
            ):
                seen.add(id(value))
                queue.append((inner, value, below))
    return found


def slot_at(slots: Slots, path: str) -> Slot | None:
    """Also for an attribute that its owner does not have yet."""
    if path in slots:
        return slots[path]
    above, _, key = path.rpartition("/")
    owner = slots[above].value if above in slots else None
    return Slot(owner, key, None) if hasattr(owner, "__dict__") and not isinstance(owner, Tensor) else None


def can_open(value: Any) -> bool:
    if isinstance(value, dict | list | tuple | SimpleNamespace | Namespace):
        return True
    if isinstance(value, Tensor | type | Iterator) or not hasattr(value, "__dict__"):
        return False
    return type(value).__module__.partition(".")[0] not in sys.stdlib_module_names  # threads, queues, files


def _members(owner: Any, hidden: frozenset[str]) -> list[tuple[Any, Any]]:
    """Each table is copied in one call, since a thread of the user's may add to it."""
    if isinstance(owner, dict | list | tuple):
        if len(owner) > _BREADTH:
            return []
        items = list(owner.items() if isinstance(owner, dict) else enumerate(owner))
        return [(key, value) for key, value in items if isinstance(key, str | int)]
    if not isinstance(owner, nn.Module):
        return list(getattr(owner, "__dict__", {}).items())
    attributes = vars(owner).copy()
    own = [(key, attributes[key]) for key in filterfalse(hidden.__contains__, attributes)]
    return [*owner._modules.items(), *owner._parameters.items(), *owner._buffers.items(), *own]


class ChangeDetector:
    """Tells later which slots have changed, with no copy of a tensor and no wait for a device."""

    def __init__(self, slots: Slots) -> None:
        self.slots = slots
        self._contents = {path: _content(slot.value) for path, slot in slots.items()}
        self._empty = {path for path, slot in slots.items() if is_spent(slot.value)}

    def changes(self, now: Slots) -> dict[str, bool]:
        """For each changed path, whether the change builds on earlier ones, as a shuffle in place does."""
        changed = {}
        for path, slot in now.items():
            old, new = self.slots.get(path), slot.value
            if old is None:
                above = self.slots.get(path.rpartition("/")[0])
                if above and not _is_numbered(slot):  # else it is new with its owner, or one of a series
                    changed[path] = False
            elif old.value is not new:
                is_data = isinstance(new, str | int | float | list | dict) and type(new) is type(old.value)
                if not is_data or (isinstance(new, list | dict) and new) or self._contents[path] != _content(new):
                    changed[path] = False
            elif self._contents[path] != _content(new):
                changed[path] = not isinstance(new, Tensor) and not _is_wiped(new) and path not in self._empty
        return changed

    def grown(self, now: Slots) -> set[str]:
        """The lists and numbered dicts with new items. ``changes`` takes plain data there for results, not settings."""
        return {path.rpartition("/")[0] for path, slot in now.items() if path not in self.slots and _is_numbered(slot)}


def is_spent(value: Any) -> bool:
    """Whether it is an empty container, a closed file, or the handle of a hook that has been removed."""
    if isinstance(value, RemovableHandle):
        return value.id not in (value.hooks_dict_ref() or ())
    return (
        value.closed
        if isinstance(value, io.TextIOWrapper | io.BufferedWriter)
        else type(value) in (list, dict, set) and not value
    )


def _is_numbered(slot: Slot) -> bool:
    return isinstance(slot.key, int)


def _is_wiped(value: Any) -> bool:
    return (
        len({item.tobytes() for item in value.flat[:_BREADTH][:, None]}) <= 1
        if isinstance(value, np.ndarray)
        else not value
    )


def _content(value: Any) -> Any:
    if type(value) in (int, float, bool):
        return repr(value)
    if isinstance(value, Tensor):
        return 0 if nn.parameter.is_lazy(value) or value.is_inference() else value._version
    if isinstance(value, np.ndarray):
        return value.flat[:_BREADTH].tobytes()
    if isinstance(value, list | dict):
        items = list(islice(value.values() if isinstance(value, dict) else value, _BREADTH + 1))
        # The items of a short one have slots of their own.
        return [id(item) for item in items if len(items) > _BREADTH or not issubclass(type(item), _DATA)]
    if isinstance(value, set):
        return len(value)
    if isinstance(value, str):  # it may be a whole corpus
        return hash(value)
    return repr(value) if isinstance(value, int | float) else None


class Backup:
    """Copies of some slots' values, on the host. Of an array beyond ``largest`` bytes, only the identity is kept."""

    def __init__(self, slots: Slots, largest: float = math.inf) -> None:
        self.slots = slots
        self._copies = {
            path: _copy(slot.value, math.inf if slot.is_weight else largest) for path, slot in slots.items()
        }

    @torch.no_grad()
    def put_back(self, now: Slots | None = None) -> None:
        """With ``now``, values go into the slots that have taken the places of theirs."""
        for path, slot in self.slots.items():
            value, saved = slot.value, self._copies[path]
            if (place := now.get(path, slot) if now else slot).get() is not value:
                place.set(value)
            if saved is None:
                continue
            if isinstance(value, Tensor):
                if value.shape != saved.shape:
                    value.data = saved.to(value.device)
                elif not torch.equal(value.cpu(), saved):
                    value.copy_(saved)
            elif isinstance(value, np.ndarray | list):
                value[:] = saved
            elif _identities(value) != _identities(saved):
                value.clear()
                value.update(saved)


def _identities(container: dict | set) -> Any:
    return {key: id(item) for key, item in container.items()} if isinstance(container, dict) else container


def _copy(value: Any, largest: float) -> Any:
    if isinstance(value, Tensor):
        is_plain = not nn.parameter.is_lazy(value) and value.layout == torch.strided and not value.is_meta
        return value.detach().to("cpu", copy=True) if is_plain and value.nbytes <= largest else None
    if isinstance(value, np.ndarray):
        return value.copy() if value.ndim and value.flags.writeable and value.nbytes <= largest else None
    return next((kind(value) for kind in (dict, list, set) if isinstance(value, kind)), None)
