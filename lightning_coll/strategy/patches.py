"""Replaces methods on single objects, and puts them back."""

from collections.abc import Callable
from functools import partial
from typing import Any

_ABSENT = object()


class Patches:
    """Instance-level replacements that last until ``undo``. Classes are never touched."""

    def __init__(self) -> None:
        self._saved: list[tuple[object, str, Any]] = []

    def set(self, target: object, name: str, value: Any) -> None:
        """Shadow ``target.name`` with ``value``."""
        getattr(target, name)  # fail now if a Lightning release renamed it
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
