"""Brings the ranks together: finds where they meet, and creates torch's default group."""

import atexit
import functools
import importlib
import os
import socket
import sys
import time
import uuid
from datetime import timedelta

import torch
import torch.distributed as dist

from lightning_coll.comm.groups import groups
from lightning_coll.comm.interfaces import address_towards, steer_gloo
from lightning_coll.errors import CollError, ConfigError
from lightning_coll.local.placement import MPI_LAUNCHERS, Placement, joined
from lightning_coll.ranks import get_master_addr, get_master_port

_inherited: list[object] = []
_stores: dict[tuple[object, ...], dist.Store] = {}


def meeting_point(placement: Placement) -> tuple[str, int]:
    """The address and port of rank 0's store. Under MPI with no address given, every rank must call this."""
    under_mpi = placement.launcher in MPI_LAUNCHERS
    address, port = get_master_addr(), get_master_port()
    if under_mpi:  # mpirun may start its remote ranks, and those only, through srun
        address, port = os.environ.get("MASTER_ADDR"), port if "MASTER_PORT" in os.environ else None
    if address and port is not None:
        return address, port
    if under_mpi:
        return _ask_mpi(placement, address, port)
    raise ConfigError(
        f"Rank {placement.rank} of {placement.world_size} does not know where to meet the others. Set MASTER_ADDR "
        "(rank 0's host) and MASTER_PORT (a free port on it) on every rank, or start the job with torchrun."
    )


def open_world(
    backend: str, rank: int, size: int, meeting: tuple[str, int] | None, device: torch.device, timeout: timedelta
) -> None:
    """Create torch's default group. A single rank needs no ``meeting`` point."""
    store: dist.Store = dist.HashStore()
    if meeting is not None:
        os.environ.update(MASTER_ADDR=meeting[0], MASTER_PORT=str(meeting[1]))
        store = _store(meeting, rank, size, os.getpid(), timeout)
        address = address_towards(meeting[0])
        store = _meet(store, rank, size, address, timeout)
        # Rank 0's host may know its own name as loopback only; it then takes the route to another rank.
        other = store.get("outside").decode()
        if address := address or (address_towards(other) if other else None):
            steer_gloo(address)
    bound = None if device.type == "cpu" else device
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout, device_id=bound)
    atexit.unregister(_close_at_exit)
    atexit.register(_close_at_exit, os.getpid())


def close_world() -> None:
    """Destroy torch's default group and all others, without waiting for any rank."""
    if groups.inherited:  # freeing a parent's groups would wait for threads that were not forked
        _inherited.append(dist.group.WORLD)
    groups.detach()
    joined.device = joined.local_rank = None
    if dist.is_initialized():
        dist.destroy_process_group()


def _close_at_exit(pid: int) -> None:
    if pid != os.getpid():
        return
    failed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")  # an exception is ending the script
    if failed and "mpi4py.MPI" in sys.modules:  # finalizing MPI would wait for ranks that wait for this one
        importlib.import_module("mpi4py.run").set_abort_status(1)
    # NCCL warns of a group that is left, and gloo's threads can abort an interpreter that is shutting down.
    # But NCCL first finishes its collectives, which it never will if this rank has failed alone.
    if not (failed and dist.is_initialized() and "nccl" in dist.get_backend_config()):
        close_world()


def _store(meeting: tuple[str, int], rank: int, size: int, pid: int, timeout: timedelta) -> dist.Store:
    """The job's store. It outlives the group, or a fast rank could join again just as rank 0 closes it."""
    key = (meeting, rank, size, pid)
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
            raise CollError(
                f"Rank 0 waited {timeout.total_seconds():g} s, and only {arrived} of {size} ranks joined. "
                "Look at the output of the others."
            )
        for _ in range(store.add("lightning_coll/tickets", 0) - answered):
            answered = store.add("lightning_coll/answered", 1)
            store.set(f"lightning_coll/answer/{answered}", prefix)
        time.sleep(0.005)
    fresh = dist.PrefixStore(prefix, store)
    fresh.set("outside", store.get(f"{prefix}/address").decode())
    return fresh


@functools.cache
def _ask_mpi(placement: Placement, address: str | None, port: int | None) -> tuple[str, int]:
    advice = "or pass MASTER_ADDR (rank 0's host) and MASTER_PORT (a free port on it) to every rank."
    who = f"MPI started this process as rank {placement.rank} of {placement.world_size}"
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ConfigError(
            f"{who}, but it cannot find the others ({error}). "
            f"Install mpi4py, with pip install 'lightning-coll[mpi]', {advice}"
        ) from None
    world = MPI.COMM_WORLD
    if world.Get_size() != placement.world_size:
        raise ConfigError(
            f"{who}, but mpi4py sees {world.Get_size()} rank(s): it uses another MPI than this mpirun's. "
            f"Use the matching mpirun, {advice}"
        )
    names = world.allgather(socket.gethostname())
    if placement.rank == 0:
        address = address or ("127.0.0.1" if len(set(names)) == 1 else names[0])
        port = port or _free_port()
    return world.bcast((address, port))


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]
