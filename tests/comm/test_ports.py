"""The ports and sockets of a job: who can reach them, and that they are given back."""

import os
import resource
import socket
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch.distributed as dist

from lightning_coll import CollStrategy, collectives
from lightning_coll.comm import startup
from lightning_coll.comm.mpi import mpi_meeting_point
from lightning_coll.comm.ports import ReservedPort
from lightning_coll.engines.watchdog.processes import wait_until
from lightning_coll.process.placement import read_placement
from tests.collectives.helpers import QUIET, Probe, set_launch_variables
from tests.harness import run_ranks


def is_taken(port):
    with socket.socket() as other:
        try:
            other.bind(("127.0.0.1", port))
        except OSError:
            return True
    return False


def test_a_port_is_reserved_while_its_object_lives():
    port = ReservedPort()
    number = port.number
    assert is_taken(number)
    del port
    assert not is_taken(number)


def test_the_ranks_meet_on_a_port_that_was_kept_for_them():
    def meet():
        kept = is_taken(int(os.environ["MASTER_PORT"])) if os.environ["RANK"] == "0" else True
        with collectives.init("gloo"):
            return collectives.all_gather_object(kept)

    assert run_ranks(meet, 2) == [[True, True]] * 2


def test_the_port_that_mpi_announces_is_reserved():
    def announce():
        set_launch_variables(PMI_RANK=0, PMI_SIZE=2, MPI_LOCALRANKID=0, MPI_LOCALNRANKS=2)
        world = SimpleNamespace(Get_size=lambda: 2, allgather=lambda host: [host] * 2, bcast=lambda value: value)
        sys.modules["mpi4py"] = SimpleNamespace(MPI=SimpleNamespace(COMM_WORLD=world))
        address, port = mpi_meeting_point(read_placement())
        return address, is_taken(port)

    assert run_ranks(announce, 1) == [("127.0.0.1", True)]


def listening_addresses():
    """Of this process's TCP sockets, in the hexadecimal form of /proc."""
    own = {os.path.realpath(link).rpartition("[")[2][:-1] for link in Path("/proc/self/fd").iterdir()}
    rows = [row.split() for table in Path("/proc/net").glob("tcp*") for row in table.read_text().splitlines()[1:]]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and row[9] in own}


def test_ranks_that_are_started_on_one_machine_listen_on_loopback_only():
    class Looks(Probe):
        def on_train_end(self):
            assert listening_addresses() == {"0100007F"}
            assert os.environ["NCCL_SOCKET_IFNAME"] == "lo"

    def parent():
        set_launch_variables(MASTER_ADDR=socket.gethostname())
        del os.environ["GLOO_SOCKET_IFNAME"]
        strategy = CollStrategy(start_method="fork", pin_cpus=False)
        pl.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_steps=1, **QUIET).fit(Looks())

    run_ranks(parent, 1)


def test_jobs_on_fresh_ports_leave_nothing_open_and_get_enough_descriptors():
    ports = [ReservedPort() for _ in range(4)]

    def sweep():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        counts = []
        for port in ports:
            os.environ["MASTER_PORT"] = str(port.number)
            with collectives.init("gloo"):
                collectives.barrier()
                counts.append(len(os.listdir("/proc/self/fd")))
                collectives.barrier()
        assert counts[-1] <= counts[0] + 2, counts
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 1024
        assert "NCCL_SOCKET_IFNAME" not in os.environ

    run_ranks(sweep, 2)


def exit_as_on_nccl(calls, device_is_stuck=False, destroy_returns=lambda: True):
    """As in torch, an abort must not follow the start of a destroy."""
    startup.CLOSE_S, startup._is_nccl = 1.0, lambda: True
    startup._wait_for_device = lambda: device_is_stuck and time.sleep(1e6)
    dist.destroy_process_group = lambda: wait_until(destroy_returns, 100) or calls.append("destroyed")
    dist.ProcessGroup.abort = lambda group: calls.append("abort")
    startup._close_at_exit(os.getpid())  # as after sys.exit(1)
    return set(calls)


def test_an_exit_aborts_collectives_that_will_not_finish():
    def leave(parted):
        collectives.init("gloo")
        collectives.groups.repair = print if parted else None
        return exit_as_on_nccl([], device_is_stuck=not parted)

    assert [run_ranks(leave, 1, parted)[0] for parted in (False, True)] == [{"abort"}] * 2


def test_an_exit_that_nccl_holds_up_frees_ranks_that_wait_for_it():
    def leave():
        collectives.init("gloo")
        if dist.get_rank() == 1:
            return exit_as_on_nccl([], destroy_returns=Path("freed").exists)
        with pytest.raises(RuntimeError):
            collectives.barrier()
        Path("freed").touch()

    assert run_ranks(leave, 2, timeout=60)[1] == {"destroyed"}
