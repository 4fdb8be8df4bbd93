"""Spells any state in tensors and exact built-in types, which every ``torch.load`` accepts, and rebuilds it.

An object is spelled as what pickle would store: a maker's name, its arguments and a state. Rebuilding calls only the
makers listed here, and none of the user's code, unless the file is trusted.
"""

import array
import collections
import copyreg
import dataclasses
import datetime
import decimal
import fractions
import importlib
import io
import pathlib
import random
import sys
import sysconfig
import types
import uuid
from collections.abc import Callable
from enum import Enum
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_coll.engines.hydra_jobs.environment import concealed
from lightning_coll.process.logs import get_logger

log = get_logger(__name__)

_TAG = "__kind__"
_ATOMS = frozenset({type(None), bool, int, float, str})
_BASES: tuple[Any, ...] = (collections.OrderedDict, dict, list, tuple, str, int, float)
_DATA_TYPES = (
    *(*_BASES, bool, complex, bytearray, set, frozenset, range, slice, array.array, types.SimpleNamespace),
    *(collections.defaultdict, collections.deque, collections.Counter, decimal.Decimal, fractions.Fraction, uuid.UUID),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone, random.Random),
    *(pathlib.PosixPath, pathlib.PurePosixPath, torch.Size, torch.device, torch.Generator),
)
_NEW = copyreg.__newobj__  # type: ignore[attr-defined]
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class NeedsTrust(Exception):
    """Only code that is not known to be harmless can rebuild the thing of this name."""


def to_plain(value: Any, within: tuple[int, ...] = ()) -> Any:
    """``value`` as it is stored. What is plain stays as it is. ``within`` has the ids of the objects around it."""
    kind = type(value)
    if kind in _ATOMS:
        return value
    if kind in (list, tuple):
        return value if _ATOMS.issuperset(map(type, value)) else kind(to_plain(item, within) for item in value)
    if kind is dict:
        if _TAG not in value and _ATOMS.issuperset(map(type, value)):
            return {key: to_plain(item, within) for key, item in value.items()}
        return {_TAG: "dict", "pairs": to_plain(list(value.items()), within)}
    if isinstance(value, Tensor):
        return _spell_tensor(value)
    try:
        if id(value) in within:
            raise ValueError("it refers to itself")
        return _spell(value, partial(to_plain, within=(*within, id(value))))
    except Exception as error:  # an open file, a lambda or a cycle must not cost the whole checkpoint
        log.warning("The checkpoint holds None in place of a %s, which cannot be saved: %s", kind.__name__, error)
        return None


def from_plain(value: Any, trusted: bool) -> Any:
    """Undo ``to_plain``."""
    kind = type(value)
    if kind in (list, tuple):
        return value if _ATOMS.issuperset(map(type, value)) else kind(from_plain(item, trusted) for item in value)
    if kind is not dict:
        return value
    parts = {key: from_plain(item, trusted) for key, item in value.items()}
    match parts.get(_TAG):
        case "dict":
            return dict(parts["pairs"])
        case "bytes":
            return parts["content"].numpy().tobytes()
        case "numpy":
            content = np.load(io.BytesIO(parts["content"]), allow_pickle=False)
            return content[()] if parts["scalar"] else content
        case "numpy objects":
            return np.fromiter(parts["items"], dtype=object).reshape(parts["shape"])
        case "numpy dtype":
            return parts["of"].dtype
        case "tensor":
            return parts["content"].as_subclass(_find(parts["class"], trusted, _is_subclass_of(Tensor)))
        case "enum":
            return _find(parts["class"], trusted, _is_subclass_of(Enum))(parts["value"])
        case "name":
            return _find(parts["name"], trusted, _is_harmless)
        case "object":
            return _rebuild(parts, trusted)
    return parts


def loads_without_code(value: Any) -> bool:
    """Whether a file that holds ``value`` as it is can be loaded with ``weights_only=True``."""
    if _is_plain(value):
        return True
    try:
        torch.save(value, file := io.BytesIO())
        torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True)
    except Exception:
        return False
    return True


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return type(value) in _ATOMS or (type(value) is Tensor and not vars(value))


# Spelling


def _spell_tensor(value: Tensor) -> Any:
    kind = type(value)
    if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:  # it has no plain form, and registers itself to load
        return value
    content = value if kind is Tensor and not vars(value) else value.as_subclass(Tensor).detach()
    name = None if kind in (Tensor, torch.nn.Parameter) else _name(kind)
    return {_TAG: "tensor", "class": name, "content": content} if name else content


def _spell(value: Any, inner: Callable[[Any], Any]) -> Any:
    kind = type(value)
    if kind is bytes:
        return {_TAG: "bytes", "content": torch.from_numpy(np.frombuffer(value, np.uint8).copy())}
    if isinstance(value, np.ndarray | np.generic):
        return _spell_numpy(value, inner)
    if isinstance(value, np.dtype):
        return {_TAG: "numpy dtype", "of": inner(np.empty(0, value))}
    if isinstance(value, Enum):
        name = _name(kind)
        return {_TAG: "enum", "class": name, "value": inner(value.value)} if name else inner(value.value)
    if isinstance(value, torch.dtype):
        return {_TAG: "name", "name": str(value).replace(".", ":")}
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        return {_TAG: "name", "name": _required_name(value)}
    if kind.__module__.startswith("omegaconf"):
        return inner(concealed(value)[0])
    if not _name(kind) and not callable(value):  # as for a class inside a function, no later process could find it
        base = next((base for base in _BASES if isinstance(value, base)), None)
        if base is not None:
            return inner(base(value))
        if vars(value):
            return inner(types.SimpleNamespace(**vars(value)))
    recipe: list[Any] = [*value.__reduce_ex__(2), None, None, None]
    maker, arguments, state, items, pairs = recipe[:5]
    is_bare = maker is _NEW
    if is_bare:
        maker, *arguments = arguments
    parts = {"arguments": list(arguments), "state": state, "items": list(items or ()), "pairs": list(pairs or ())}
    return {_TAG: "object", "maker": _required_name(maker), "bare": is_bare, **inner(parts)}


def _spell_numpy(value: Any, inner: Callable[[Any], Any]) -> dict[str, Any]:
    if value.dtype.hasobject:
        return {_TAG: "numpy objects", "items": inner(value.ravel().tolist()), "shape": value.shape}
    content = io.BytesIO()
    np.save(content, value, allow_pickle=False)
    return {_TAG: "numpy", "content": inner(content.getvalue()), "scalar": isinstance(value, np.generic)}


def _name(thing: Any) -> str | None:
    name = f"{getattr(thing, '__module__', '')}:{getattr(thing, '__qualname__', '')}"
    return name if _look_up(name) == thing else None


def _required_name(thing: Any) -> str:
    if (name := _name(thing)) is None:
        raise TypeError(f"{thing!r} cannot be found by its name")
    return name


# Rebuilding


def _rebuild(parts: dict[str, Any], trusted: bool) -> Any:
    maker = _find(parts["maker"], trusted, lambda found: _is_harmless(found) or _is_record(found))
    arguments, state = parts["arguments"], parts["state"]
    if trusted or _is_harmless(maker):
        made = _NEW(maker, *arguments) if parts["bare"] else maker(*arguments)
        owner = type(made)
    else:
        owner = next((base for base in _BASES if issubclass(maker, base)), object)
        is_namedtuple = owner is tuple and hasattr(maker, "_fields")
        if not parts["bare"] and arguments:
            raise NeedsTrust(parts["maker"])
        made = owner.__new__(maker, *([arguments] if is_namedtuple else arguments))
    for item in parts["items"]:
        owner.append(made, item)
    for key, item in parts["pairs"]:
        owner.__setitem__(made, key, item)
    if state is not None and hasattr(type(made), "__setstate__"):
        made.__setstate__(state)
    elif state is not None:
        for attributes in state if isinstance(state, tuple) else (state,):  # the second holds the slots
            for name, item in (attributes or {}).items():
                object.__setattr__(made, name, item)
    return made


def _find(name: str, trusted: bool, allows: Callable[[Any], bool]) -> Any:
    importlib.import_module(name.partition(":")[0] if trusted else "numpy.random")  # NumPy imports it at first use
    found = _look_up(name)
    if found is None or not (trusted or allows(found)):
        raise NeedsTrust(name)
    return found


def _look_up(name: str) -> Any:
    """Imports nothing, not even through a module's ``__getattr__``."""
    module, _, path = name.partition(":")
    return reduce(
        lambda owner, part: getattr(owner, "__dict__", {}).get(part), path.split("."), sys.modules.get(module)
    )


def _is_subclass_of(base: type) -> Callable[[Any], bool]:
    return lambda found: isinstance(found, type) and issubclass(found, base)


def _is_harmless(found: Any) -> bool:
    if str(getattr(found, "__module__", "")).startswith("numpy.random."):  # its generators, and their makers
        return isinstance(found, type) or found.__name__.startswith("__")
    listed = (*_DATA_TYPES, *torch.serialization.get_safe_globals())
    return isinstance(found, torch.dtype) or any(found is one for one in listed)


def _is_record(found: Any) -> bool:
    """A class whose instances are nothing but their attributes. Among a library's, only those made to hold data."""
    if not isinstance(found, type) or {"__del__", "__call__"} & set(dir(found)):
        return False
    if dataclasses.is_dataclass(found):
        return getattr(found, "__setstate__", dataclasses.field).__module__ == "dataclasses"
    file = getattr(sys.modules.get(found.__module__), "__file__", None)
    is_users = found.__module__ == "__main__" or (file is not None and not file.startswith(_LIBRARIES))
    is_namespace = (found.__module__, found.__name__) == ("argparse", "Namespace")
    return (is_users or is_namespace or issubclass(found, _BASES)) and not hasattr(found, "__setstate__")
