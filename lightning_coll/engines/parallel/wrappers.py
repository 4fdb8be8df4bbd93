"""Optimizers that leave their work to others, as one that holds a Muon and an AdamW. It is those that are sharded.

The wrapper's own code runs on every rank and sees whole things, so its ``state_dict`` may have any layout.
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim import Optimizer

from lightning_coll.engines.parallel.replicas import parameters_of
from lightning_coll.engines.parallel.state_dtypes import wrapped_optimizers

_parts: WeakKeyDictionary[Optimizer, list[Optimizer]] = WeakKeyDictionary()


def parts_of(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers that are sharded in its place, or else itself. That outlives the run, as their shards do."""
    return _parts.get(optimizer) or [optimizer]


def take_apart(wrapper: Optimizer) -> None:
    _parts[wrapper] = wrapped_optimizers(wrapper)


def lends_its_state(wrapper: Optimizer) -> bool:
    """Whether all that it wraps work on its own ``state``, so that it can be sharded as one optimizer."""
    state = vars(wrapper).get("state")
    is_lent = all(getattr(part, "state", None) is state for part in wrapped_optimizers(wrapper))
    return is_lent and type(wrapper).state_dict is Optimizer.state_dict


def inseparable(wrapper: Optimizer) -> str:
    """Why the optimizers that it wraps cannot be sharded behind its back; empty if they can."""
    parts = wrapped_optimizers(wrapper)
    if set(parameters_of(wrapper)) != {param for part in parts for param in parameters_of(part)}:
        return "its parameters are not those of the optimizers that it wraps"
    held = [value for holder in (wrapper, *parts) for value in vars(holder).values()]
    held += [mapping for value in held for mapping in getattr(value, "maps", ())]  # those of a ChainMap
    if any(sum(value is part.state for value in held) > 1 for part in parts):
        return "it keeps the state of an optimizer that it wraps, and would find only a shard there. Use a property"
    return ""


def call(optimizer: Optimizer, method: str, action: Callable[..., Any], *args: Any) -> Any:
    """``action(optimizer, *args)``. For a wrapper: its ``method``, with ``action`` in place of that of each part."""
    if optimizer not in _parts:
        return action(optimizer, *args)

    def redirect(part: Optimizer, *args: Any, **kwargs: Any) -> Any:
        delattr(part, method)
        try:
            return action(part, *args, *kwargs.values())
        finally:
            setattr(part, method, partial(redirect, part))

    for part in _parts[optimizer]:
        setattr(part, method, partial(redirect, part))
    try:
        return getattr(optimizer, method)(*args)
    finally:
        for part in _parts[optimizer]:
            delattr(part, method)
