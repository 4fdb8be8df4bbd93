"""The port on which the ranks will meet stays theirs until rank 0 listens on it."""

import os
import socket
import sys
from types import SimpleNamespace

from lightning_coll import collectives
from lightning_coll.comm.mpi import mpi_meeting_point
from lightning_coll.local.placement import read_placement
from lightning_coll.local.ports import ReservedPort
from tests.collectives.helpers import set_launch_variables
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
