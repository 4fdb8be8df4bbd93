"""Reads config values as people type them, going by the annotations of the constructor that takes them."""

import inspect
import math
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

from lightning_coll.cli.mistakes import unknown
from lightning_coll.errors import ConfigError
from lightning_coll.process.readers import Expected, flag

_NONE = type(None)
_PLAIN = {bool: "true or false", int: "an integer", float: "a number", str: "text", Path: "a path", _NONE: "null"}


def read_arguments(prefix: str, target: Callable[..., Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """``given`` as ``target`` wants it. Errors name a key as ``prefix`` + key."""
    parameters, is_open = parameters_of(target)
    for key in given:
        if key not in parameters and not is_open:
            raise ConfigError(unknown("key", f"{prefix}{key}", [prefix + name for name in parameters]))
    return {key: _read(f"{prefix}{key}", value, parameters.get(key, Any)) for key, value in given.items()}


def parameters_of(target: Callable[..., Any]) -> tuple[dict[str, Any], bool]:
    """The annotation of each keyword argument, with those of base classes, and whether others are taken too."""
    functions = [target]
    if isinstance(target, type):
        functions = [vars(base)["__init__"] for base in target.__mro__ if "__init__" in vars(base)]
    annotations: dict[str, Any] = {}
    for depth, function in enumerate(functions):
        parameters = list(inspect.signature(function).parameters.values())[isinstance(target, type) :]
        named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        annotations = {each.name: _annotation(function, each) for each in named} | annotations
        if not any(each.kind == each.VAR_KEYWORD for each in parameters):
            return annotations, depth > 0
    return annotations, True


def _annotation(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    try:
        hint = typing.get_type_hints(function).get(parameter.name, Any)
    except (NameError, TypeError):  # a name that is imported for type checkers only
        return Any
    return typing.Union[hint, None] if parameter.default is None else hint  # noqa: UP007


def _read(key: str, value: Any, annotation: Any) -> Any:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    choices = typing.get_args(annotation) if is_union else [annotation]
    kinds = [typing.get_origin(choice) or choice for choice in choices if typing.get_origin(choice) is not Literal]
    words = [word for choice in choices if typing.get_origin(choice) is Literal for word in typing.get_args(choice)]
    is_plain = all(kind in _PLAIN for kind in kinds)
    if Any in kinds or object in kinds:
        return value
    if isinstance(value, bool | int | float | str | _NONE):
        for reading in _readings(value, kinds, words):
            return reading
    if not is_plain:
        return value  # the constructor knows best
    if words:
        others = [_PLAIN[kind] for kind in kinds]
        raise ConfigError(unknown(key, str(value), [*dict.fromkeys(map(str, words)), *others]))
    raise ConfigError(f"{key}={value}: expected {' or '.join(_PLAIN[kind] for kind in kinds)}.")


def _readings(value: Any, kinds: list[Any], words: list[Any]) -> Iterator[Any]:
    """What ``value`` may stand for, the likeliest first."""
    is_count = type(value) is float and int in kinds and value > 1 and value.is_integer()  # 1e3
    if type(value) in kinds and not isinstance(value, str) and not is_count:
        yield value
    yield from (word for word in words if _folded(word) == _folded(value))
    if (number := _number(value)) is not None:
        is_fraction = "." in str(value) and not is_count  # to Lightning, 1.0 is all and 1 is one
        if int in kinds and number.is_integer() and not (is_fraction and float in kinds):
            yield int(value) if str(value).isdecimal() else int(number)
        if float in kinds:
            yield number
        if timedelta in kinds and str not in kinds:
            yield timedelta(seconds=number)
    with suppress(Expected):
        if bool in kinds:
            yield flag(value)
    if str in kinds and isinstance(value, str | int | float) and not isinstance(value, bool):
        yield str(value)
    if Path in kinds and isinstance(value, str):
        yield Path(value)
    if _NONE in kinds and _folded(value) in ("none", "null", "off", "false", "no"):
        yield None


def _folded(value: Any) -> str:
    return str(value).strip().lower().replace("_", "-")


def _number(value: Any) -> float | None:
    with suppress(TypeError, ValueError):
        if not isinstance(value, bool) and not math.isnan(number := float(value)):
            return number
    return None
