"""Frees this process from collectives that the other ranks will never join. Nothing here needs another rank."""

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

_UNUSED_TAG = 3


def all_groups() -> list[dist.ProcessGroup]:
    """Every group of which this process is a member, whoever made it. torch has no public list."""
    return list(dist.distributed_c10d._world.pg_map)


def abort_groups(within_s: float) -> None:
    """Make the pending and later collectives of all groups fail. Safe on any thread, unless one is destroying them."""
    groups = all_groups()
    # gloo first: an aborted NCCL collective just ends, and the rank must not get past its next all_max with the result.
    close_sockets(within_s, groups)
    run_at_once([group.abort for group in groups], within_s)  # one NCCL abort can wait for another


def close_sockets(within_s: float, groups: Iterable[dist.ProcessGroup]) -> None:
    """Make gloo's collectives fail, here and on the ranks that wait for this one."""
    run_at_once([partial(_close_sockets, group) for group in groups], within_s)


def run_at_once(actions: Iterable[Callable[[], object]], within_s: float) -> bool:
    """Run each on a thread that can be abandoned, and ignore its errors. Returns whether all have ended."""

    def run(action: Callable[[], object]) -> None:
        with suppress(Exception):
            action()

    threads, deadline = [], time.monotonic() + within_s
    for action in actions:
        thread = threading.Thread(target=run, args=(action,), name="lightning-coll-abort", daemon=True)
        try:
            thread.start()
            threads.append(thread)
        except RuntimeError:  # early releases of Python 3.12 start no thread in an atexit handler
            run(action)
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return not any(thread.is_alive() for thread in threads)


def _close_sockets(group: dist.ProcessGroup) -> None:
    """gloo's ``abort`` does nothing, but it closes all of a group's connections when one receive times out."""
    if "cpu:" not in dist.get_backend_config(group):
        return
    for peer in set(range(group.size())) - {group.rank()}:
        with suppress(RuntimeError):  # also raised at once for a connection that is closed already
            group.recv([torch.zeros(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
