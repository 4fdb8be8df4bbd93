import importlib
import os
import sys
from types import SimpleNamespace

import lightning.pytorch as pl
from lightning.fabric.plugins.environments import MPIEnvironment, mpi
from lightning.pytorch.utilities import rank_zero_only

import lightning_coll
from lightning_coll.strategy.process.mpi_detection import detect_mpi_only_under_a_launcher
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
        lightnings_child = build(OMPI_COMM_WORLD_RANK=0, OMPI_COMM_WORLD_SIZE=1, LOCAL_RANK=1)
        return stock, build(), build(PMIX_RANK=0), lightnings_child

    started = "RuntimeError: cannot load MPI library"
    assert run_ranks(with_broken_mpi, 1) == [(started, "no error", started, "no error")]


def test_rank_zero_only_knows_the_mpi_rank_before_any_trainer_exists():
    def speaks():
        set_launch_variables(OMPI_COMM_WORLD_RANK=os.environ["RANK"], OMPI_COMM_WORLD_SIZE=2)
        rank_zero_only.rank = 0  # as importing Lightning leaves it
        lightning_coll._prepare_trainer("lightning.pytorch", "lightning_coll")
        return rank_zero_only(lambda: True)()

    assert run_ranks(speaks, 2) == [True, None]
