"""Finds the innermost line of the user's own code on a stack."""

import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from lightning_coll.process.packages import source_name

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NEVER_THE_USERS = (_PACKAGE, sysconfig.get_path("stdlib") + os.sep, "<")
_FRAMEWORKS = ("torch", "lightning", "lightning_utilities", "torchmetrics", "hydra", "lightning_coll")
_OWN, _INSTALLED, _LIBRARY = range(3)


class FrameCopy(NamedTuple):
    """Stands in for a frame, and keeps none of its locals alive."""

    f_code: CodeType
    f_globals: dict[str, Any]


Stack = Iterable[tuple[FrameType | FrameCopy, int]]
"""Frames and their line numbers, innermost first."""


def user_line(frame: FrameType | None = None) -> str | None:
    """Return ``file.py:LINE`` for the innermost user frame at or above ``frame`` (default: the caller)."""
    return user_line_among(outwards(frame or sys._getframe(1)))


def user_line_among(stack: Stack) -> str | None:
    """The same for a given stack.

    Where the user's code is itself an installed package, the innermost package that is no framework stands in.
    """
    fallback = None
    for frame, line in stack:
        path = frame.f_code.co_filename
        origin = _origin(path)
        if origin == _OWN:
            return f"{os.path.basename(path)}:{line}"
        if origin == _INSTALLED and fallback is None:
            fallback = f"{os.path.basename(path)}:{line}"
    return fallback


def outwards(frame: FrameType | None) -> Iterator[tuple[FrameType, int]]:
    """Each frame with its line number, from ``frame`` to the outermost."""
    while frame is not None:
        yield frame, frame.f_lineno
        frame = frame.f_back


@lru_cache(maxsize=4096)
def _origin(path: str) -> int:
    if path.startswith(f"{_PACKAGE}examples{os.sep}"):
        return _OWN
    for folder in ("site-packages", "dist-packages"):
        _, installed, inside = path.rpartition(f"{os.sep}{folder}{os.sep}")
        if installed:
            package = source_name(inside.partition(os.sep)[0]).partition(".")[0]
            return _LIBRARY if package in _FRAMEWORKS else _INSTALLED
    is_entry_point = os.path.dirname(path) == sysconfig.get_path("scripts") and not path.endswith(".py")
    return _LIBRARY if is_entry_point or path.startswith(_NEVER_THE_USERS) else _OWN
