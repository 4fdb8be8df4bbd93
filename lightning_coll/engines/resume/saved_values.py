"""The values outside any ``state_dict`` that a checkpoint can hold: generators' states, numbers and small tensors."""

import random
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_coll.engines.data.generators import GLOBAL, is_generator, set_state, tensor_state
from lightning_coll.engines.resume.attributes import Slot, Slots, slot_at

Values = dict[str, Any]
"""By path. A generator's state is a dict, and nothing else is. Text is left out: it may be a secret."""

_LARGEST = 2**16


def global_generators() -> Slots:
    found = dict(GLOBAL)
    if torch.cuda.is_initialized():
        found["cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
    return {name: Slot(found, name, generator) for name, generator in found.items()}


def are_freshly_seeded() -> bool:
    """Whether nothing has been drawn from the global generators since they were seeded."""
    state: Any = np.random.get_state()
    key, place = state[1:3]
    by_number = np.random.RandomState(key[0]).get_state(legacy=False)["state"]["key"]
    words = random.getstate()[1]
    # A Mersenne Twister that was seeded with an array starts with this word, and stands at its end.
    if not (place == words[-1] == len(key) and words[0] == 2**31 and (key[0] == 2**31 or (key == by_number).all())):
        return False
    ours = [slot.value for slot in global_generators().values() if isinstance(slot.value, torch.Generator)]
    return all(
        torch.equal(one.get_state(), torch.Generator(one.device).manual_seed(one.initial_seed()).get_state())
        for one in ours
    )


def can_save(value: Any) -> bool:
    if type(value) is Tensor:
        return value.numel() <= _LARGEST and not value.requires_grad and value.layout == torch.strided
    return value is None or type(value) in (bool, int, float, np.float64) or is_generator(value)


def small_part(value: Any) -> Any:
    """Of a step's output, the numbers and small tensors."""
    if isinstance(value, Mapping):
        parts = {key: small_part(item) for key, item in value.items() if type(key) is str}
        return {key: part for key, part in parts.items() if part is not None}
    value = value.detach() if isinstance(value, Tensor) else value
    return saved_form(value) if can_save(value) and not is_generator(value) else None


class ValueReader:
    """Reads the same slots again and again, with no wait for a device. A tensor is copied only if it has changed."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._copies: dict[str, tuple[Tensor, int, Tensor]] = {}

    def read(self) -> Values:
        found = ((path, slot.get()) for path, slot in self._slots.items())
        return {path: self._saved(path, value) for path, value in found if can_save(value)}

    def _saved(self, path: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return saved_form(value)
        version, known = -1 if value.is_inference() else value._version, self._copies.get(path)
        if known is None or known[0] is not value or known[1] != version:
            known = self._copies[path] = value, version, value.clone()
        return known[2]


def saved_form(value: Any) -> Any:
    if is_generator(value):
        return tensor_state(value)
    return float(value) if isinstance(value, float) else value


def write(values: Values, slots: Slots, device: torch.device) -> None:
    """Set what ``slots`` has a place for. A generator that the code makes at its first use is made here."""
    for path, saved in values.items():
        if (slot := slot_at(slots, path)) is None or slot.is_weight:
            continue
        now = slot.get()
        if not isinstance(saved, dict):
            if (saved is None or can_save(now)) and not same(saved, now):
                slot.set(saved.clone() if isinstance(saved, Tensor) else saved)
            continue
        if now is None:
            slot.set(now := _new_generator(saved, device))
        if is_generator(now) and _sort(saved_form(now)) == _sort(saved):
            set_state(now, saved["state"])


def same(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.dtype == other.dtype and torch.equal(one.cpu(), other.cpu())
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same, one, other))
    return type(one) is type(other) and one == other


def on_other_ranks(saved: Sequence[Values], rank: int, alike_now: Iterable[str]) -> Values:
    """This rank's values after a change of the world size. Integers may count ranks or shares, and are left out."""
    own = {path: value for path, value in saved[rank].items() if isinstance(value, dict)} if rank < len(saved) else {}
    for path in set(alike_now) & saved[0].keys():
        value = saved[0][path]
        if isinstance(value, dict) or (type(value) is not int and all(same(value, old.get(path)) for old in saved)):
            own[path] = value
    return own


def _sort(saved: Mapping[str, Any]) -> tuple:
    state = saved["state"]
    return saved["kind"], saved.get("device"), state["bit_generator"] if isinstance(state, dict) else None


def _new_generator(saved: Mapping[str, Any], device: torch.device) -> Any:
    kind, where, algorithm = _sort(saved)
    if kind == "torch":
        return torch.Generator(device if where == device.type else "cpu")
    if kind == "random":
        return random.Random()
    bits = getattr(np.random, algorithm, np.random.PCG64)()
    return np.random.Generator(bits) if kind == "numpy" else np.random.RandomState(bits)
