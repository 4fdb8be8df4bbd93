"""A batch taken apart into its arrays and the rest, so that it can be copied or sent to another rank."""

import copy
import dataclasses
import enum
import hashlib
import io
import pickle
from collections.abc import Mapping, MutableMapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

_Array = Tensor | np.ndarray


class Parcel:
    """It refers to the batch's arrays, and has its own copy of all else. Raises what pickling the batch would."""

    def __init__(self, batch: Any) -> None:
        outline = io.BytesIO()
        pickler = _ArraysApart(outline, pickle.HIGHEST_PROTOCOL)
        pickler.arrays = {}
        pickler.dump(batch)
        self._outline, self._arrays = outline.getvalue(), [array for _, _, array in pickler.arrays.values()]

    def open(self) -> Any:
        """A new batch, which shares nothing with the given one."""
        return _put_together(self._outline, list(map(_clone, self._arrays)))

    def to_bytes(self) -> bytes:
        # A pickled view would bring its whole storage, which may be the whole dataset.
        arrays = [
            (one.detach().to("cpu", copy=True), one.device.type, one.requires_grad) if isinstance(one, Tensor) else one
            for one in self._arrays
        ]
        return pickle.dumps((self._outline, arrays), pickle.HIGHEST_PROTOCOL)


def from_bytes(data: bytes | bytearray) -> Any:
    """The batch of `Parcel.to_bytes`. What was on the sender's device comes to this rank's."""
    outline, arrays = pickle.loads(data)
    return _put_together(
        outline, [one[0].to(one[1]).requires_grad_(one[2]) if isinstance(one, tuple) else one for one in arrays]
    )


def copy_of(batch: Any) -> Any:
    """One that neither the step nor the loader can change. A batch that cannot be pickled is returned as it is."""
    try:
        return Parcel(batch).open()
    except Exception:  # a batch can be anything
        return batch


def shallow_copy(batches: list[Any]) -> list[Any]:
    """Cheap enough for every batch. The step may then take the outer containers apart."""
    try:
        return [one if isinstance(one, Tensor) else copy.copy(one) for one in batches]
    except Exception:  # a batch can be anything
        return batches


def fingerprint(batch: Any) -> int | None:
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


def blank(batch: Any) -> Any:
    """Its structure and shapes with none of its data. Ones are valid as labels, tokens, lengths and masks."""
    if isinstance(batch, Tensor):
        return torch.ones_like(batch)
    if isinstance(batch, np.ndarray | np.generic):
        return np.ones_like(batch)[()]
    if batch is None or isinstance(batch, bool | enum.Enum | torch.dtype):
        return batch
    if isinstance(batch, str | bytes | Number):
        return b"1" if isinstance(batch, bytes) else type(batch)(1)  # type: ignore[call-arg]
    if isinstance(batch, list | tuple):
        items = list(map(blank, batch))
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if isinstance(batch, Mapping):
        values = {key: blank(value) for key, value in batch.items()}
        kind: Any = type(batch)
        return kind(values) if isinstance(batch, MutableMapping) and not hasattr(batch, "default_factory") else values
    if dataclasses.is_dataclass(batch):
        fresh = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(fresh, field.name, blank(getattr(batch, field.name)))
        return fresh
    raise TypeError(f"a {type(batch).__name__} cannot be emptied of its data")


class _ArraysApart(pickle.Pickler):
    arrays: dict[int, tuple[int, _Array, _Array]]
    """By id: the number, the object (which keeps its id from being used again), and an alias with today's shape."""

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is Tensor and value.layout == torch.strided and not value.is_nested:
            if value.grad_fn is not None:
                raise TypeError("it holds a tensor that is part of an autograd graph")
            alias: _Array = value.detach().requires_grad_(value.requires_grad)
        elif type(value) is np.ndarray and not value.dtype.hasobject:
            alias = value.view()
        else:
            return None
        return self.arrays.setdefault(id(value), (len(self.arrays), value, alias))[0]


class _ArraysBack(pickle.Unpickler):
    arrays: list[_Array]

    def persistent_load(self, number: int) -> _Array:
        return self.arrays[number]


def _put_together(outline: bytes, arrays: list[_Array]) -> Any:
    unpickler = _ArraysBack(io.BytesIO(outline))
    unpickler.arrays = arrays
    return unpickler.load()


def _clone(array: _Array) -> _Array:
    if not isinstance(array, Tensor):
        return array.copy(order="K")
    plain = array.detach()
    fresh = torch.empty_like(plain, pin_memory=True).copy_(plain) if plain.is_pinned() else plain.clone()
    return fresh.requires_grad_(array.requires_grad)
