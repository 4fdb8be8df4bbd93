"""Keeps Lightning from starting MPI in a process that no MPI launcher has started.

With mpi4py installed, each new Trainer initialises MPI to ask for its size. That takes seconds, raises on a host with
no MPI library, and can abort the process under ``srun``. It happens before any hook of a strategy, so this one change
is made on a class.
"""

import os

from lightning.fabric.plugins.environments import MPIEnvironment

_LAUNCHER_PREFIXES = ("OMPI_COMM_", "PMI_", "PMIX_", "MV2_COMM_", "MPIRUN_", "MPI_LOCAL", "PALS_", "ALPS_")


def detect_mpi_only_under_a_launcher() -> None:
    detect = MPIEnvironment.detect

    def detect_if_launched() -> bool:
        return any(name.startswith(_LAUNCHER_PREFIXES) for name in os.environ) and detect()

    MPIEnvironment.detect = staticmethod(detect_if_launched)  # type: ignore[method-assign]
