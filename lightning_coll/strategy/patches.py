"""Replaces methods on single objects, and puts them back."""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

_ABSENT = object()


class _Replacement(partial):
    """Pickles as what it replaced, so that a Trainer in mid-run can travel to a loader's worker."""

    reduced: tuple

    def __reduce__(self) -> tuple:
        return self.reduced


def _same(value: Any) -> Any:
    return value


class Patches:
    """Instance-level replacements that last until ``undo``. Classes are never touched."""

    def __init__(self) -> None:
        self._saved: list[tuple[object, str, Any]] = []

    def __bool__(self) -> bool:
        return bool(self._saved)

    def set(self, target: object, name: str, value: Any) -> None:
        """Shadow ``target.name`` with ``value``."""
        replaced = getattr(target, name)  # fails now if a Lightning release renamed it
        if isinstance(value, FunctionType | partial):
            value = _Replacement(value)
            value.reduced = (_same, (replaced,)) if name in vars(target) else (getattr, (target, name))
        self._saved.append((target, name, vars(target).get(name, _ABSENT)))
        vars(target)[name] = value

    def wrap(self, target: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Turn ``target.name(...)`` into ``wrapper(original, ...)``."""
        self.set(target, name, partial(wrapper, getattr(target, name)))

    def undo(self) -> None:
        while self._saved:
            target, name, value = self._saved.pop()
            if value is _ABSENT:
                vars(target).pop(name, None)
            else:
                vars(target)[name] = value
