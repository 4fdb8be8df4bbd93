"""Keeps Lightning from starting MPI in a process that no MPI launcher has started, and tells it the rank in the others.

With mpi4py installed, each new Trainer initialises MPI to ask for its size. That takes seconds, raises on a host with
no MPI library, and can abort the process under ``srun``. It happens before any hook of a strategy, so this one change
is made on a class.
"""

import os
from contextlib import suppress

from lightning.fabric.plugins.environments import MPIEnvironment
from lightning.pytorch.utilities import rank_zero_only

from lightning_coll.errors import ConfigError
from lightning_coll.process.placement import MPI_LAUNCHERS, read_placement

_LAUNCHER_PREFIXES = ("OMPI_COMM_", "PMI_", "PMIX_", "MV2_COMM_", "MPIRUN_", "MPI_LOCAL", "PALS_", "ALPS_")


def detect_mpi_only_under_a_launcher() -> None:
    detect = MPIEnvironment.detect

    def detect_if_launched() -> bool:
        # The ranks that Lightning starts inherit these variables, and MPI aborts a second process that claims them.
        launched = any(name.startswith(_LAUNCHER_PREFIXES) for name in os.environ)
        return launched and read_placement().launcher != "lightning" and detect()

    MPIEnvironment.detect = staticmethod(detect_if_launched)  # type: ignore[method-assign]


def adopt_mpi_rank() -> None:
    """Until a Trainer exists, Lightning reads no MPI variable, so that ``rank_zero_only`` code runs on every rank."""
    with suppress(ConfigError):  # an import is no place for it; the first use of the rank raises it again
        placement = read_placement()
        if placement.launcher in MPI_LAUNCHERS:
            rank_zero_only.rank = placement.rank  # type: ignore[attr-defined]
