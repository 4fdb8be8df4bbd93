"""Brings the ranks together: finds where they meet, and creates torch's default group."""

import atexit
import os
import resource
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from lightning_coll.comm.abort import abort_groups, all_groups, close_sockets, run_at_once
from lightning_coll.comm.groups import groups
from lightning_coll.comm.interfaces import address_towards, keep_to_loopback, loopback_address, steer_gloo
from lightning_coll.comm.mpi import abort_mpi_at_exit, mpi_meeting_point
from lightning_coll.errors import CollError, ConfigError
from lightning_coll.process.logs import get_logger
from lightning_coll.process.placement import MPI_LAUNCHERS, Placement, joined
from lightning_coll.ranks import get_master_addr, get_master_port

PATIENCE_S = 60.0
CLOSE_S = 30.0
"""How long an exiting process waits for its collectives to finish, or for an abort."""
_FILES_PER_RANK = 8  # rank 0 has two connections to the store for each, and one in each gloo group

_stores: dict[tuple[object, ...], dist.Store] = {}
_variables_set: list[str] = []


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
    backend: str,
    rank: int,
    size: int,
    meeting: tuple[str, int] | None,
    device: torch.device,
    timeout: timedelta,
    one_host: bool = False,
) -> None:
    """Create torch's default group. A single rank needs no ``meeting`` point.

    Ranks that are all on ``one_host`` and meet on loopback listen nowhere else.
    """
    if ":" not in backend and not dist.is_backend_available(backend):
        raise ConfigError(f"torch {torch.__version__} has no backend {backend!r}. Use 'gloo', or 'nccl' on GPUs.")
    store: dist.Store = dist.HashStore()
    loopback = loopback_address(meeting[0]) if meeting and one_host else None
    if loopback or meeting is None:
        _variables_set.extend(keep_to_loopback())
    if meeting is not None:
        _allow_open_files(1024 + _FILES_PER_RANK * size)
        os.environ.update(MASTER_ADDR=meeting[0], MASTER_PORT=str(meeting[1]))
        address = address_towards(meeting[0])
        with _explained(meeting, rank, size):
            store = _meet(_store(meeting, rank, size, timeout, loopback), rank, size, address, timeout)
            # Rank 0's host may know its own name as loopback only; it then takes the route to another rank.
            other = store.get("outside").decode()
        if address := address or (address_towards(other) if other else None):
            steer_gloo(address)
    bound = None if device.type == "cpu" else device
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout, device_id=bound)
    atexit.unregister(_close_at_exit)
    atexit.register(_close_at_exit, os.getpid())


def reopen_world(name: str) -> None:
    """Replace every group with a new one, which has nothing in flight. Collective, and ``name`` must be new."""
    world, config = dist.distributed_c10d._get_default_group(), dist.get_backend_config()
    backend = config if dist.get_backend() == dist.Backend.UNDEFINED else dist.get_backend()
    store = dist.PrefixStore(name, dist.distributed_c10d._get_default_store())
    rank, size, device = world.rank(), world.size(), world.bound_device_id
    named, timeout, excepthook = groups.group_info(), groups.timeout, sys.excepthook
    abort_groups(CLOSE_S)
    groups.detach()
    dist.destroy_process_group()
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout, device_id=device)
    sys.excepthook = excepthook  # torch has wrapped it again, which would tag each line of a traceback twice
    groups.attach(timeout)
    groups.create_groups(named)


def close_world(failed: bool = False) -> None:
    """Destroy torch's default group and all others. ``failed``: this rank may be the only one to leave."""
    if groups.repair is not None and not groups.inherited:
        abort_groups(CLOSE_S)  # or gloo would wait for collectives that only this rank has launched
    groups.detach()
    joined.device = joined.local_rank = None
    while _variables_set:
        os.environ.pop(_variables_set.pop(), None)
    # NCCL would wait for ranks that are still waiting for this one, so its groups are left to the process's exit.
    if dist.is_initialized() and not (failed and _is_nccl()):
        dist.destroy_process_group()


def _close_at_exit(pid: int) -> None:
    """NCCL warns of a group that is left, and gloo's threads can abort the interpreter's shutdown."""
    if pid != os.getpid():
        return
    raised = hasattr(sys, "last_value") and not hasattr(sys, "ps1")  # an exception is ending the script
    if raised:
        abort_mpi_at_exit()
    # sys.exit(1), which is how Hydra fails, leaves no such trace. A run that has parted the ranks leaves one.
    failed = raised or groups.repair is not None
    if failed or not _is_nccl():
        return close_world(failed)
    # torch cannot abort a group that it has begun to destroy, so choose first.
    if not run_at_once([_wait_for_device], CLOSE_S):
        return abort_groups(CLOSE_S)
    # NCCL may now wait for the host's other ranks. They may be at work, or in turn be waiting for this one.
    release_others = threading.Timer(CLOSE_S, close_sockets, (CLOSE_S, all_groups()))
    with suppress(RuntimeError):  # early releases of Python 3.12 start no thread here
        release_others.start()
    try:
        close_world()
    finally:
        release_others.cancel()


def _wait_for_device() -> None:
    torch.cuda.synchronize(groups.world.device)


def _is_nccl() -> bool:
    return dist.is_initialized() and "nccl" in dist.get_backend_config()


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


def _store(meeting: tuple[str, int], rank: int, size: int, timeout: timedelta, loopback: str | None) -> dist.Store:
    """The job's store. It outlives the group, or a fast rank could join again just as rank 0 closes it."""
    key = (meeting, rank, size, os.getpid())
    if key not in _stores:
        for earlier in list(_stores):
            if earlier[-1] == os.getpid():  # a parent's is not ours to close
                del _stores[earlier]
        if (listener := _listen(loopback, meeting[1]) if loopback and rank == 0 else None) is not None:
            _stores[key] = dist.TCPStore(*meeting, size, True, timeout, multi_tenant=True, master_listen_fd=listener)
        else:
            _stores[key], _, _ = next(dist.rendezvous("env://", rank, size, timeout=timeout))
    _stores[key].set_timeout(timeout)
    return _stores[key]


def _listen(address: str, port: int) -> int | None:
    """A socket for the store, which by itself listens everywhere. None if the port has a server, such as torchrun's."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        with suppress(OSError):
            return socket.create_server((address, port), backlog=socket.SOMAXCONN).detach()
    return None


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:  # no limit is -1 on Linux
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 <= hard < count else count, hard))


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
