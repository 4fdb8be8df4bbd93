"""A ``pickle_module`` for ``torch.save``. Its files load as the default one's do, and take less time per tensor."""

import copyreg
import io
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import ModuleType
from typing import IO, Any

import torch
from torch import Tensor

_STORAGES = (torch.TypedStorage, torch.UntypedStorage)


@cache
def if_it_works() -> ModuleType:
    """This module leans on torch's private ways. Unless a sample comes back intact, give the default one."""
    whole, file = torch.arange(6, dtype=torch.float32, device="cpu").view(2, 3), io.BytesIO()
    sample = [whole, whole.T[1:], whole[1, 2]]

    def facts(tensors: list[Tensor]) -> list[tuple]:
        return [(one.tolist(), one.dtype, one.stride(), one.data_ptr() - tensors[0].data_ptr()) for one in tensors]

    with suppress(Exception):
        torch.save(sample, file, sys.modules[__name__])
        file.seek(0)
        if facts(torch.load(file, weights_only=True, mmap=False)) == facts(sample):
            return sys.modules[__name__]
    return pickle


class Pickler:
    """torch derives a class from this one, and adds the ``persistent_id`` that takes out the storages."""

    persistent_id: Callable[[Any], Any]

    def __init__(self, file: IO[bytes], protocol: int) -> None:
        self._file, self._protocol = file, protocol
        self._rebuilders: dict[torch.dtype, Any] = {}
        self._forms: dict[tuple, tuple] = {}
        """Equal shapes and strides are stored once, which also shortens a load with ``weights_only=True``."""

    def dump(self, value: Any) -> None:
        pickler = _Filtering(self._file, self._protocol)
        pickler.storage_id = self.persistent_id
        pickler.dispatch_table = {**copyreg.dispatch_table, Tensor: self._reduce}
        pickler.dump(value)

    def _reduce(self, tensor: Tensor) -> Any:
        """torch tries a dozen special cases first. It still decides for each dtype whether this short way is right."""
        if not is_plain(tensor) or not tensor.is_cpu or tensor.requires_grad or vars(tensor):
            return tensor.__reduce_ex__(self._protocol)
        storage = tensor._typed_storage()
        form = tuple(tensor.shape), tensor.stride()
        # No gradient, and no hooks. torch's empty table of them would be an object to build for each tensor.
        arguments = storage, tensor.storage_offset(), *self._forms.setdefault(form, form), False, None
        if tensor.dtype not in self._rebuilders:
            rebuild, theirs = tensor.__reduce_ex__(self._protocol)
            is_same = type(theirs[0]) is type(storage) and theirs[1:] == (*arguments[1:-1], {})
            self._rebuilders[tensor.dtype] = rebuild if is_same else None
        rebuild = self._rebuilders[tensor.dtype]
        return (rebuild, arguments) if rebuild else tensor.__reduce_ex__(self._protocol)


class _Filtering(pickle.Pickler):
    """Pickle asks about every object, twenty for each tensor, and torch's answer is slow."""

    storage_id: Callable[[Any], Any]

    def persistent_id(self, value: Any) -> Any:
        return self.storage_id(value) if isinstance(value, _STORAGES) else None


def is_plain(value: Any) -> bool:
    """Others pickle themselves; parameters, sparse tensors and most subclasses do so in terms of plain ones."""
    return (
        type(value) is Tensor
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_meta or value.is_nested or value.is_conj() or value.is_neg())
    )
