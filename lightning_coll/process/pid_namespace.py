"""Tells whether two processes know each other by pid. Host names cannot: containers and clones share them."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path


@cache
def pid_namespace() -> str | None:
    """Equal in processes that share a kernel and a numbering of processes. ``None`` without Linux's ``/proc``."""
    with suppress(OSError):
        if os.readlink("/proc/self") == str(os.getpid()):  # else /proc belongs to another namespace
            return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    return None
