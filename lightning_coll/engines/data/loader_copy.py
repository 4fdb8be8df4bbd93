"""Copies of a ``DataLoader`` that read other indices."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader


def index_sampler(loader: DataLoader) -> Iterable[Any]:
    """What gives the loader one index per batch: lists from its batch sampler, or items with ``batch_size=None``."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def can_copy(loader: object) -> bool:
    """False for a subclass that started iterating in its constructor: a copy would go on with the old indices."""
    return isinstance(loader, DataLoader) and not any(
        isinstance(value, Iterator) and name not in ("_iterator", "dataset", "sampler", "batch_sampler")
        for name, value in vars(loader).items()
    )


def with_index_sampler(loader: DataLoader, indices: Iterable[Any]) -> DataLoader:
    """A shallow copy of ``loader`` that loads ``indices``. No constructor runs, so any subclass's signature will do."""
    copy = object.__new__(type(loader))
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    vars(copy).update(vars(loader), _iterator=None, **{name: indices})
    return copy
