"""Finds the innermost line of the user's own code on a stack."""

import os
import sys
import sysconfig
from types import FrameType

_LIBRARY_FOLDERS = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
)


def user_line(frame: FrameType | None = None) -> str | None:
    """Return ``file.py:LINE`` for the innermost user frame at or above ``frame`` (default: the caller)."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        path = frame.f_code.co_filename
        if not (path.startswith((*_LIBRARY_FOLDERS, "<")) or f"{os.sep}site-packages{os.sep}" in path):
            return f"{os.path.basename(path)}:{frame.f_lineno}"
        frame = frame.f_back
    return None
