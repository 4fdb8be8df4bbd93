"""Checks, before any rank starts, that this release of Lightning has the private names that we use.

A method that we override or replace, or an attribute that we write, would otherwise go missing in silence.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from lightning.pytorch import Trainer

from lightning_coll.errors import ConfigError
from lightning_coll.process.packages import package_of
from lightning_coll.strategy import lightning_names as names
from lightning_coll.strategy import lightning_subclasses as subclasses
from lightning_coll.strategy import loop_events
from lightning_coll.strategy.lightning_versions import describe_missing

_ABSENT = object()


def check_lightning(trainer: Trainer) -> None:
    """Raise an error that lists all that is missing."""
    used = [*loop_events.REPLACED, *names.USED]
    missing = {name for owner, path in used if (name := _missing(trainer, owner, path))}
    for ours in vars(subclasses).values():
        if isinstance(ours, type) and ours.__module__ == subclasses.__name__:
            missing.update(_missing_in_base(ours))
    if missing:
        raise ConfigError(describe_missing(sorted(missing)))


def _missing(trainer: Trainer, owner: names.Owner, path: str) -> str | None:
    if not isinstance(owner, str):
        name = path.rpartition(".")[2]
        return None if _instances_have(owner, name) else f"{owner.__name__}.{name}"
    found: Any = trainer
    steps = f"{owner}.{path}".lstrip(".").split(".")
    for depth, name in enumerate(steps, 1):
        # The last may be a property that cannot be read yet.
        found = (inspect.getattr_static if depth == len(steps) else getattr)(found, name, _ABSENT)
        if found is _ABSENT:
            return ".".join(["trainer", *steps[:depth]])
    return None


def _missing_in_base(ours: type) -> Iterator[str]:
    """The private names that a subclass overrides or uses, and overrides that cannot take Lightning's arguments."""
    base = ours.__mro__[1]
    for name in {*vars(ours), *_names_in_methods(ours)}:
        if not name.startswith("_") or name.startswith(("__", "_abc_")):
            continue
        override, stock = vars(ours).get(name), getattr(base, name, None)
        if not (_instances_have(base, name) if override is None else hasattr(base, name)):
            yield f"{base.__name__}.{name}"
        elif inspect.isfunction(override) and stock is not None and not _takes_arguments_of(override, stock):
            yield f"the parameters of {base.__name__}.{name}"


def _takes_arguments_of(override: Callable[..., Any], stock: Callable[..., Any]) -> bool:
    parameters = inspect.signature(stock).parameters
    if any(one.kind is one.VAR_POSITIONAL for one in parameters.values()):  # another library has wrapped it
        return True
    try:
        inspect.signature(override).bind(*parameters)
    except TypeError:
        return False
    return True


def _instances_have(kind: Any, name: str) -> bool:
    """An attribute that a constructor sets shows only in the code."""
    stock = (one for one in getattr(kind, "__mro__", ()) if package_of(one) in ("lightning", "torchmetrics"))
    return hasattr(kind, name) or any(name in _names_in_methods(one) for one in stock)


@cache
def _names_in_methods(kind: type) -> frozenset[str]:
    methods = (getattr(member, "fget", getattr(member, "__func__", member)) for member in vars(kind).values())
    functions = (inspect.unwrap(method) for method in methods if inspect.isfunction(method))
    return frozenset(name for one in functions if inspect.isfunction(one) for name in one.__code__.co_names)
