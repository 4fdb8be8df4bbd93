"""Notes what some objects hold, cheaply enough for each step, and can take them back to that moment."""

import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter, is_
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_coll.engines.resume.attributes import can_open

_FEW, _MANY = 16, 1024
"""Items of a list that are each looked into, and items of any container that are copied in each step."""
_SMALL, _MOST_COPIES = 2**16, 32
"""Elements of a tensor or array that is copied, and how many such copies one step may cost."""
_LARGEST_ARRAY = 2**26
"""Bytes. A larger one is taken for a dataset."""
_version = attrgetter("_version")


class Irreversible(Exception):
    """Something has changed of which no copy was kept. The argument says what."""


class Notes:
    """What successive `Rollback`s share. Large things are looked at once, until ``forget``.

    Args:
        is_closed: Whether an object is not to be looked into, which goes by class.
        hidden: The attributes to leave out of a root that is a layer.
        model: The model. Its tensors are the caller's to look after.
    """

    def __init__(self, is_closed: Callable[[Any], bool], hidden: frozenset[str], model: nn.Module) -> None:
        self.is_closed, self.hidden, self._model = is_closed, hidden, model
        self.plain: set[type] = {type(None), bool, int, float, str, bytes, nn.Parameter, FunctionType, MethodType}
        """The classes in which there is nothing to note."""
        self.forget()

    def forget(self) -> None:
        self.large: dict[int, tuple[Any, Any]] = {}
        self._tensors: dict[nn.Module, list[Tensor]] = {}

    def tensors_of(self, layer: nn.Module) -> list[Tensor]:
        if layer not in self._tensors:
            own = {*map(id, self._model.parameters()), *map(id, self._model.buffers())}
            self._tensors[layer] = [t for t in (*layer.parameters(), *layer.buffers()) if id(t) not in own]
        return self._tensors[layer]


class Rollback:
    """Containers and small tensors are copied. Of the rest it can only tell that it has changed."""

    def __init__(self, roots: Iterable[Any], notes: Notes, thorough: bool = False, tables: Sequence[dict] = ()) -> None:
        """If ``thorough``, containers of any length are copied. The values in ``tables`` are only ever replaced."""
        self._notes, self._thorough = notes, thorough
        self._containers: list[tuple[Any, Any]] = list(zip(tables, map(dict, tables), strict=True))
        self._copies: list[tuple[Any, Any]] = []
        self._large: list[tuple[Any, Any, int]] = []
        self._seen: set[int] = set()
        self.uncopied: list[Tensor] = []
        """The tensors whose changes the caller must look out for."""
        for root in roots:
            self._container(root if isinstance(root, dict | list) else vars(root), isinstance(root, nn.Module))

    def _container(self, live: Any, is_layer: bool = False) -> None:
        if id(live) in self._seen:
            return
        self._seen.add(id(live))
        if len(live) > _MANY and not self._thorough:
            return self._note_large(live)
        copy = _shallow(live)
        if not isinstance(live, tuple):
            self._containers.append((live, copy))
        if isinstance(copy, set) or len(copy) > _MANY:
            return
        if is_layer:
            items = [copy[key] for key in copy.keys() - self._notes.hidden]
        else:
            items = copy.values() if isinstance(copy, dict) else copy  # type: ignore[assignment]
        plain = self._notes.plain
        if plain.issuperset(map(type, items)):
            return
        if isinstance(copy, list) and len(copy) > _FEW:  # results so far, or a copy of each weight
            self.uncopied += [item for item in copy[:-1] if type(item) is Tensor]
            items = copy[-1:]
        for item in items:
            if type(item) not in plain:
                self._visit(item)

    def _visit(self, value: Any) -> None:
        if isinstance(value, dict | list | tuple | set | deque):
            self._container(value)
        elif isinstance(value, Tensor):
            if value.numel() <= _SMALL and value.layout == torch.strided and self._may_copy():
                self._copies.append((value, value.detach().clone()))
            else:
                self.uncopied.append(value)
        elif isinstance(value, np.ndarray):
            if value.size <= _SMALL and self._may_copy():
                self._copies.append((value, value.copy()))
            elif value.nbytes <= _LARGEST_ARRAY and value.flags.writeable and not isinstance(value, np.memmap):
                self._note_large(value)
        elif not can_open(value) or self._notes.is_closed(value):
            self._notes.plain.add(type(value))
        elif not isinstance(value, nn.Module) or hasattr(value, "_defaults"):  # a metric's states are attributes
            self._container(vars(value), isinstance(value, nn.Module))
        else:
            self.uncopied += self._notes.tensors_of(value)

    def _may_copy(self) -> bool:
        return len(self._copies) < _MOST_COPIES

    def _note_large(self, live: Any) -> None:
        known = self._notes.large.get(id(live))
        if known is None or (isinstance(live, list) and len(live) < len(known[1])):
            known = self._notes.large[id(live)] = live, _crc(live) if isinstance(live, np.ndarray) else _shallow(live)
        self._large.append((*known, len(live)))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within the block, the objects are as they were."""
        earlier = list(self._containers)
        for live, known, length in self._large:
            if isinstance(live, list) and len(live) >= length and all(map(is_, live, known)):  # it only grows
                earlier.append((live, live[:length]))
            elif not (_crc(live) == known if isinstance(live, np.ndarray) else _is_same(live, known)):
                raise Irreversible(f"a {type(live).__name__} of {len(live)} items")
        containers = [(live, copy, _shallow(live)) for live, copy in earlier if not _is_same(live, copy)]
        arrays = [(live, copy, _clone(live)) for live, copy in self._copies if _bytes(live) != _bytes(copy)]
        try:
            for live, then, _ in (*containers, *arrays):
                _assign(live, then)
            yield
        finally:
            for live, _, now in (*containers, *arrays):
                _assign(live, now)


def with_unsaved_buffers(layer: nn.Module) -> list[Any]:
    """The roots for a layer. Its other buffers are the caller's to look after."""
    return [layer, layer._buffers] if layer._non_persistent_buffers_set else [layer]


def versions(tensors: Collection[Tensor]) -> list[int]:
    """They count changes in place, except those through ``.data``. Reading them waits for nothing."""
    with torch._C.DisableTorchFunctionSubclass():  # a weight that is on its way would be waited for
        try:
            return list(map(_version, tensors))
        except RuntimeError:
            return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def has_words(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_meta and not tensor.is_quantized and tensor.numel() > 0


def word_sums(tensors: Iterable[Tensor]) -> list[Tensor]:
    """For each, a number on its device that all but surely changes with its contents."""
    sums = []
    for tensor in filter(has_words, tensors):
        words = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,))
        kind = {1: torch.uint8, 2: torch.int16}.get(tensor.element_size(), torch.int32)
        sums.append(words.view(kind).sum(dtype=torch.int32))
    return sums


def as_numbers(sums: Sequence[Tensor]) -> list[int]:
    return torch.stack([value.to(sums[0].device) for value in sums]).tolist() if sums else []


def _shallow(live: Any) -> Any:
    return dict(live) if isinstance(live, dict) else set(live) if isinstance(live, set) else list(live)


def _is_same(live: Any, copy: Any) -> bool:
    if isinstance(live, dict):
        return list(live) == list(copy) and all(map(is_, live.values(), copy.values()))
    return live == copy if isinstance(live, set) else len(live) == len(copy) and all(map(is_, live, copy))


def _clone(live: Any) -> Any:
    return live.detach().clone() if isinstance(live, Tensor) else live.copy()


def _bytes(array: Any) -> tuple[Any, bytes]:
    if isinstance(array, Tensor):
        flat = array.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
        return array.shape, flat.view(torch.uint8).numpy().tobytes()
    return array.shape, array.tobytes()


def _crc(array: np.ndarray) -> int:
    return zlib.crc32(array.tobytes())


def _assign(live: Any, content: Any) -> None:
    if isinstance(live, Tensor):
        with torch.inference_mode(live.is_inference()):
            live.data.copy_(content)
    elif isinstance(live, np.ndarray | list):
        live[... if isinstance(live, np.ndarray) else slice(None)] = content  # type: ignore[index]
    elif isinstance(live, dict):
        for key in live.keys() - content.keys():
            del live[key]
        for key, value in content.items():
            live[key] = value
    else:
        live.clear()
        (live.update if isinstance(live, set) else live.extend)(content)
