"""Readers that take a value as people type it (``BF16``, ``off``, ``1e3``, ``"25"``) or say what they expected."""

import difflib
import math
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any

from lightning_coll.errors import ConfigError

_WORDS = {
    **dict.fromkeys(("true", "on", "yes"), True),
    **dict.fromkeys(("false", "off", "no"), False),
    **dict.fromkeys(("none", "null"), None),
}
Reader = Callable[[Any], Any]


class Expected(Exception):
    """A value was refused; the message says what would have been taken."""


def _word(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    word = value.strip().lower().replace("-", "_")
    return _WORDS.get(word, word)


def one_of(*allowed: Any) -> Reader:
    def read(value: Any) -> Any:
        word = _word(value)
        if word in ("0", "1") or (type(word) is int and word in (0, 1)):
            word = bool(int(word))
        if word is False and False not in allowed:
            word = None
        if word in allowed:
            return word
        names = [str(choice) for choice in allowed]
        hint = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(str(word), names, 1))
        raise Expected(f"one of {', '.join(map(repr, allowed))}.{hint}")

    return read


def number(kind: type, least: float, below: float = math.inf, *, exclusive: bool = False) -> Reader:
    def read(value: Any) -> Any:
        try:
            parsed = value.total_seconds() if isinstance(value, timedelta) else float(value)
        except (TypeError, ValueError):
            parsed = math.nan
        in_range = least <= parsed < below and not (exclusive and parsed == least)
        if isinstance(value, bool) or not in_range or (kind is int and not parsed.is_integer()):
            bounds = f"{'above' if exclusive else 'of at least'} {least}" + (f", below {below}" * (below < math.inf))
            raise Expected(f"{'an integer' if kind is int else 'a number'} {bounds}.")
        return value if type(value) is kind else kind(parsed)

    return read


def optional(read: Reader) -> Reader:
    return lambda value: None if _word(value) is None or _word(value) is False else read(value)


def list_of(read: Reader) -> Reader:
    def read_all(value: Any) -> list[Any]:
        if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
            raise Expected("a list.")
        return [read(item) for item in value]

    return read_all


def mapping_of(read: Reader) -> Reader:
    def read_all(value: Any) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            raise Expected("a mapping from names to values.")
        return {str(name): read(item) for name, item in value.items()}

    return read_all


flag = one_of(True, False)
index = number(int, 0)
count = number(int, 1)
positive = number(float, 0, exclusive=True)


def read_argument(callback: object, name: str, value: Any, reader: Reader) -> Any:
    """Return ``value`` as ``reader`` takes it, or raise an error that names the callback and the argument."""
    try:
        return reader(value)
    except Expected as expected:
        raise ConfigError(f"{type(callback).__name__}({name}={value!r}): expected {expected}") from None
