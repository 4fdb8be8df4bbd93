"""Announced long work, and the backend timeouts that would cut it short."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from lightning_coll.comm.groups import groups

_NO_LIMIT = timedelta(days=20)  # below 2**31 milliseconds


@dataclass(eq=False)
class _Allowance:
    seconds: float


_allowances: list[_Allowance] = []


@contextmanager
def allowance(seconds: float) -> Iterator[None]:
    """It belongs to the process, so it may span several runs."""
    granted = _Allowance(seconds)
    _allowances.append(granted)
    try:
        yield
    finally:
        _allowances.remove(granted)


def spend(elapsed_s: float = 0.0) -> float:
    """Count time against the open allowances, and return the most that is left of any."""
    left_s = 0.0
    for granted in _allowances.copy():
        granted.seconds -= elapsed_s
        left_s = max(left_s, granted.seconds)
    return left_s


def set_backend_timeouts(timeout: timedelta | None) -> None:
    """For later collectives on our groups. ``None`` leaves the limit to the watchdog.

    The ranks that wait cannot know beforehand that another will announce long work, and a timeout is fixed when its
    collective is launched.
    """
    for group in (groups.world, groups.host, groups.leaders, *groups):
        if group.is_member:
            for process_group in (group.process_group, group.control.process_group):
                if isinstance(process_group, dist.ProcessGroup):
                    with suppress(RuntimeError):  # a backend that cannot change it keeps its own
                        process_group.set_timeout(timeout or _NO_LIMIT)
