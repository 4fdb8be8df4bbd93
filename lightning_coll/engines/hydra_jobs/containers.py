"""Turns OmegaConf's containers into ones that ``torch.load(weights_only=True)`` accepts."""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from enum import Enum
from pathlib import PurePath
from typing import Any

from omegaconf import Container, DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException


def without_omegaconf(value: Any) -> Any:
    """``value`` with each config in it resolved and made plain. It is never changed, and copied only where needed."""
    if isinstance(value, DictConfig):
        return dotted({_leaf(key): _resolved(value, key) for key in value})
    if isinstance(value, ListConfig):
        return [_resolved(value, index) for index in range(len(value))]
    if isinstance(value, dict):
        changed = {key: plain for key, item in value.items() if (plain := without_omegaconf(item)) is not item}
        if changed:
            value = copy.copy(value)
            value.update(changed)
    elif type(value) in (list, tuple):
        items = [without_omegaconf(item) for item in value]
        if any(plain is not item for plain, item in zip(items, value, strict=True)):
            return type(value)(items)
    return value


def dotted(items: Mapping[Any, Any]) -> OrderedDict[Any, Any]:
    """A dict whose entries can also be read as attributes, as in ``cfg.model.width``.

    ``OrderedDict`` is the one mapping whose attributes a weights-only load restores, with no class of ours installed.
    """
    mapping = OrderedDict(items)
    vars(mapping).update(
        {key: item for key, item in items.items() if isinstance(key, str) and not hasattr(mapping, key)}
    )
    return mapping


def _resolved(config: Container, key: Any) -> Any:
    try:
        return _leaf(without_omegaconf(config[key]))
    except OmegaConfBaseException:  # "???" or a broken interpolation, which the run never read, must not stop a save
        raw: Any = OmegaConf.to_container(config)
        return raw[key]


def _leaf(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.name
    return str(value) if isinstance(value, PurePath) else value
