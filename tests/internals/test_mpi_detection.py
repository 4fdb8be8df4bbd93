import importlib
import sys
from types import SimpleNamespace

import lightning.pytorch as pl
from lightning.fabric.plugins.environments import MPIEnvironment, mpi

from lightning_coll.strategy.internals.mpi_detection import detect_mpi_only_under_a_launcher
from tests.collectives.helpers import QUIET, error_of, set_launch_variables
from tests.harness import run_ranks


def test_a_trainer_starts_mpi_only_under_its_launcher():
    def no_library():
        raise RuntimeError("cannot load MPI library")

    def build(**variables):
        set_launch_variables(**variables)
        return error_of(lambda: pl.Trainer(accelerator="cpu", **QUIET))

    def with_broken_mpi():
        MPIEnvironment.detect = staticmethod(importlib.reload(mpi).MPIEnvironment.detect)  # Lightning's own
        mpi._MPI4PY_AVAILABLE = True
        sys.modules["mpi4py"] = SimpleNamespace(MPI=SimpleNamespace(COMM_WORLD=SimpleNamespace(Get_size=no_library)))
        stock = build()
        detect_mpi_only_under_a_launcher()
        return stock, build(), build(PMIX_RANK=0)

    started = "RuntimeError: cannot load MPI library"
    assert run_ranks(with_broken_mpi, 1) == [(started, "no error", started)]
