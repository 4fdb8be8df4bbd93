"""Lets ranks that ``mpirun`` has started find each other. MPI carries the address only, never any data."""

import functools
import importlib
import os
import socket
import sys

from lightning_coll.comm.ports import ReservedPort
from lightning_coll.errors import ConfigError
from lightning_coll.process.placement import MPI_LAUNCHERS, Placement, integer, read_placement


@functools.cache
def mpi_meeting_point(placement: Placement) -> tuple[str, int]:
    """The address and port of rank 0's store. Every rank must make the first call.

    MPI is asked even if the environment has both: ``mpirun`` passes variables on to its own host only, by default.
    """
    address, port = os.environ.get("MASTER_ADDR"), integer("MASTER_PORT", least=1, below=2**16)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # the latter: it found no MPI library
        cause, fix = str(error).partition("\n")[0], "Install mpi4py with pip install 'lightning-coll[mpi]'"
    else:
        world = MPI.COMM_WORLD
        if world.Get_size() == placement.world_size:
            hosts = world.allgather(socket.gethostname())
            if placement.rank == 0:
                address = address or ("127.0.0.1" if len(set(hosts)) == 1 else hosts[0])
                port = port or _own_port().number
            return world.bcast((address, port))
        cause, fix = "mpi4py uses another MPI than this mpirun's", "Use the matching mpirun"
    if address and port:
        return address, port
    raise ConfigError(
        f"MPI started this process as rank {placement.rank} of {placement.world_size}, but it cannot find the others: "
        f"{cause}. {fix}, or pass MASTER_ADDR (rank 0's host) and MASTER_PORT (a free port on it) to every rank."
    )


def abort_mpi_at_exit() -> None:
    """Finalizing MPI would wait for ranks that are waiting for this one."""
    if "mpi4py.MPI" in sys.modules and read_placement().launcher in MPI_LAUNCHERS:
        importlib.import_module("mpi4py.run").set_abort_status(1)


@functools.cache
def _own_port() -> ReservedPort:
    """The cache keeps it reserved for as long as the process lives."""
    return ReservedPort()
