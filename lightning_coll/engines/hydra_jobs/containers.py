"""Turns OmegaConf's containers into ones that ``torch.load(weights_only=True)`` accepts."""

import copy
import dataclasses
import sys
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Callable, Mapping
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

from torch import Tensor

_NUMERIC = frozenset({int, float, bool, Tensor})


def map_leaves(value: Any, change: Callable[[Any, Any], Any], key: Any = None, above: tuple[int, ...] = ()) -> Any:
    """``value`` with ``change(leaf, key)`` for each leaf, but for numbers and tensors. It is copied where needed."""
    if type(value) is str:
        return change(value, key)
    if type(value) in (list, tuple) and _NUMERIC.issuperset(map(type, value)):  # a sampler's order may hold millions
        return value
    if type(value) is dict and _NUMERIC.issuperset(map(type, value.values())):  # there is one for each parameter
        return value
    items = _items(value)
    if items is None:
        return change(value, key)
    if id(value) in above:
        return value
    above = (*above, id(value))
    changed = {
        name: new
        for name, item in items.items()
        if type(item) not in _NUMERIC and (new := map_leaves(item, change, name, above)) is not item
    }
    if not changed:
        return value
    if isinstance(value, list | tuple):
        return type(value)((items | changed).values())
    if isinstance(value, partial):
        return partial(value.func, *changed.get("args", value.args), **changed.get("keywords", value.keywords))
    value = copy.copy(value)
    if isinstance(value, dict):
        value.update(changed)
        changed = {name: new for name, new in changed.items() if name in getattr(value, "__dict__", ())}
    for name, new in changed.items():
        object.__setattr__(value, name, new)
    return value


def _items(value: Any) -> dict[Any, Any] | None:
    """The entries of what holds settings, as `instantiate` and argument parsers make them."""
    if isinstance(value, dict):
        return value
    if type(value) in (list, tuple):
        return dict(enumerate(value))
    if type(value) is partial:
        return {"args": value.args, "keywords": value.keywords}
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def dotted(items: Mapping[Any, Any]) -> OrderedDict[Any, Any]:
    """A dict whose entries can also be read as attributes, as in ``cfg.model.width``.

    ``OrderedDict`` is the one mapping whose attributes a weights-only load restores, with no class of ours installed.
    """
    mapping = OrderedDict(items)
    vars(mapping).update(
        {key: item for key, item in items.items() if isinstance(key, str) and not hasattr(mapping, key)}
    )
    return mapping


def without_omegaconf(
    value: Any,
    read: Callable[[Any, Any], Any] = lambda config, key: config[key],
    mapping: Callable[[dict[Any, Any]], Any] = dotted,
) -> Any:
    """``value`` with each config in it made plain, and each of its entries resolved by ``read(config, key)``."""
    if (omegaconf := sys.modules.get("omegaconf")) is None:
        return value

    def entry(config: Any, key: Any) -> Any:
        try:
            return _leaf(map_leaves(read(config, key), plain))
        except omegaconf.errors.OmegaConfBaseException:
            # "???" or a broken interpolation, which the run never read, must not stop a save.
            return omegaconf.OmegaConf.to_container(config)[key]

    def plain(leaf: Any, _: Any) -> Any:
        if isinstance(leaf, omegaconf.DictConfig):
            return mapping({_leaf(key): entry(leaf, key) for key in leaf})
        if isinstance(leaf, omegaconf.ListConfig):
            return [entry(leaf, index) for index in range(len(leaf))]
        return leaf

    return map_leaves(value, plain)


def _leaf(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.name
    return str(value) if isinstance(value, PurePath) else value
