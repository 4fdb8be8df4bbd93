"""Brings the ranks together: finds where they meet, and creates torch's default group."""

import atexit
import os
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from lightning_coll.comm.groups import groups
from lightning_coll.comm.interfaces import address_towards, steer_gloo
from lightning_coll.comm.mpi import abort_mpi_at_exit, mpi_meeting_point
from lightning_coll.errors import CollError, ConfigError
from lightning_coll.local.logs import get_logger
from lightning_coll.local.placement import MPI_LAUNCHERS, Placement, joined
from lightning_coll.ranks import get_master_addr, get_master_port

PATIENCE_S = 60.0

_inherited: list[object] = []
_stores: dict[tuple[object, ...], dist.Store] = {}


def meeting_point(placement: Placement) -> tuple[str, int]:
    """The address and port of rank 0's store. Under MPI, every rank must make the first call."""
    if placement.launcher in MPI_LAUNCHERS:
        return mpi_meeting_point(placement)
    address, port = get_master_addr(), get_master_port()
    if address and port is not None:
        return address, port
    raise ConfigError(
        f"Rank {placement.rank} of {placement.world_size} does not know where to meet the others. Set MASTER_ADDR "
        "(rank 0's host) and MASTER_PORT (a free port on it) on every rank, or start the job with torchrun."
    )


def open_world(
    backend: str, rank: int, size: int, meeting: tuple[str, int] | None, device: torch.device, timeout: timedelta
) -> None:
    """Create torch's default group. A single rank needs no ``meeting`` point."""
    if ":" not in backend and not dist.is_backend_available(backend):
        raise ConfigError(f"torch {torch.__version__} has no backend {backend!r}. Use 'gloo', or 'nccl' on GPUs.")
    store: dist.Store = dist.HashStore()
    if meeting is not None:
        os.environ.update(MASTER_ADDR=meeting[0], MASTER_PORT=str(meeting[1]))
        address = address_towards(meeting[0])
        with _explained(meeting, rank, size):
            store = _meet(_store(meeting, rank, size, timeout), rank, size, address, timeout)
            # Rank 0's host may know its own name as loopback only; it then takes the route to another rank.
            other = store.get("outside").decode()
        if address := address or (address_towards(other) if other else None):
            steer_gloo(address)
    bound = None if device.type == "cpu" else device
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout, device_id=bound)
    atexit.unregister(_close_at_exit)
    atexit.register(_close_at_exit, os.getpid())


def close_world(failed: bool = False) -> None:
    """Destroy torch's default group and all others. ``failed``: this rank may be the only one to leave."""
    if groups.inherited:  # freeing a parent's groups would wait for threads that were not forked
        _inherited.append(dist.group.WORLD)
    groups.detach()
    joined.device = joined.local_rank = None
    # NCCL would wait for ranks that are still waiting for this one, so its groups are left to the process's exit.
    if dist.is_initialized() and not (failed and "nccl" in dist.get_backend_config()):
        dist.destroy_process_group()


def _close_at_exit(pid: int) -> None:
    if pid != os.getpid():
        return
    failed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")  # an exception is ending the script
    if failed:
        abort_mpi_at_exit()
    close_world(failed)  # NCCL warns of a group that is left, and gloo's threads can abort the interpreter's shutdown


@contextmanager
def _explained(meeting: tuple[str, int], rank: int, size: int) -> Iterator[None]:
    """No watchdog runs before the ranks have met, so say here why a meeting is late or has failed."""
    who, where = f"Rank {rank} of {size}", f"{meeting[0]}:{meeting[1]}"
    advice = (
        f"Check that all {size} ranks were started with the same MASTER_ADDR and MASTER_PORT, that the port is free "
        "on rank 0's host, and that the other hosts can reach it."
    )
    message = f"{who} has waited {PATIENCE_S:g} s for the others at {where}, and keeps waiting. {advice}"
    reminder = threading.Timer(PATIENCE_S, get_logger(__name__).warning, [message])
    reminder.start()
    try:
        yield
    except (dist.DistError, TimeoutError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise CollError(f"{who} could not meet the others at {where}: {cause}. {advice}") from error
    finally:
        reminder.cancel()
        reminder.join()


def _store(meeting: tuple[str, int], rank: int, size: int, timeout: timedelta) -> dist.Store:
    """The job's store. It outlives the group, or a fast rank could join again just as rank 0 closes it."""
    key = (meeting, rank, size, os.getpid())
    if key not in _stores:
        _stores[key], _, _ = next(dist.rendezvous("env://", rank, size, timeout=timeout))
    _stores[key].set_timeout(timeout)
    return _stores[key]


def _meet(store: dist.Store, rank: int, size: int, address: str | None, timeout: timedelta) -> dist.Store:
    """Return a part of ``store`` that no earlier group has used. Its key "outside" holds some rank's ``address``.

    torchrun keeps its store across restarts, and a new worker that reads a dead one's address fails. Its restart
    count will not serve, as it can differ by node. So each rank draws a new ticket, and rank 0 answers the tickets.
    """
    if rank > 0:
        ticket = store.add("lightning_coll/tickets", 1)
        prefix = store.get(f"lightning_coll/answer/{ticket}").decode()
        if address:
            store.set(f"{prefix}/address", address)
        store.add(f"{prefix}/arrived", 1)
        return dist.PrefixStore(prefix, store)
    prefix = f"lightning_coll/{uuid.uuid4().hex}"
    store.set(f"{prefix}/address", address or "")
    answered = store.add("lightning_coll/answered", 0)
    deadline = time.monotonic() + timeout.total_seconds()
    while (arrived := 1 + store.add(f"{prefix}/arrived", 0)) < size:
        if time.monotonic() > deadline:
            raise TimeoutError(f"only {arrived} joined within {timeout.total_seconds():g} s")
        for _ in range(store.add("lightning_coll/tickets", 0) - answered):
            answered = store.add("lightning_coll/answered", 1)
            store.set(f"lightning_coll/answer/{answered}", prefix)
        time.sleep(0.005)
    fresh = dist.PrefixStore(prefix, store)
    fresh.set("outside", store.get(f"{prefix}/address").decode())
    return fresh
