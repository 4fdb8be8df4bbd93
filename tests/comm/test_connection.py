"""Real ranks that connect and train, forked with the variables that each launcher would have set."""

import os
import socket
import sys

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment

from lightning_coll import CollStrategy, collectives, ranks
from lightning_coll.comm import startup
from tests.collectives.helpers import QUIET, Probe, error_of, place, set_launch_variables
from tests.harness import launch, make_trainer, run_ranks


def open_mpi(rank):
    names = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    return {f"OMPI_COMM_WORLD_{name}": value for name, value in zip(names, (rank, 2, rank, 2), strict=True)}


def mpich(rank):
    return {"PMI_RANK": rank, "PMI_SIZE": 2, "MPI_LOCALRANKID": rank, "MPI_LOCALNRANKS": 2}


def sbatch(rank=0):
    values = {"PROCID": rank, "LOCALID": rank, "NODEID": 0, "NTASKS": 2, "NTASKS_PER_NODE": 2, "JOB_NAME": "train"}
    return {f"SLURM_{name}": value for name, value in values.items()}


def srun(rank):
    return sbatch(rank) | {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_TASKS_PER_NODE": 2}


def virtual_local_rank(rank):
    torchrun = {"TORCHELASTIC_RUN_ID": "x", "RANK": rank, "WORLD_SIZE": 2, "GROUP_RANK": 0, "GROUP_WORLD_SIZE": 1}
    return torchrun | {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 2, "CUDA_VISIBLE_DEVICES": rank}


LAUNCHERS = {
    "torchrun --virtual-local-rank": virtual_local_rank,
    "Open MPI": open_mpi,
    "MPICH": mpich,
    "Open MPI inside sbatch": lambda rank: sbatch() | open_mpi(rank),
    "srun": srun,
    "srun inside salloc": lambda rank: srun(rank) | {"SLURM_JOB_NAME": "interactive"},
}


def start_as(launcher, address=True):
    """Turn a rank of the harness into one of ``launcher``, on a host without mpi4py."""
    meeting = {name: os.environ[name] for name in ("MASTER_ADDR", "MASTER_PORT")} if address else {}
    set_launch_variables(**launcher(int(os.environ["RANK"])), **meeting)
    sys.modules["mpi4py"] = None


def trainer(devices=2, plugins=None, **options):
    strategy = CollStrategy(pin_cpus=False, **options)
    return pl.Trainer(accelerator="cpu", devices=devices, strategy=strategy, plugins=plugins, max_steps=1, **QUIET)


@pytest.mark.parametrize("name", LAUNCHERS)
def test_the_ranks_of_each_launcher_train_together(name):
    def train():
        start_as(LAUNCHERS[name])
        before = place()
        trainer().fit(model := Probe())
        return {before, model.observed, place()}, model.weight.item()

    assert run_ranks(train, 2) == [({(rank, rank, 2)}, -1.5) for rank in range(2)]


def test_launches_that_cannot_work_are_refused():
    def attempt():
        start_as(open_mpi, address=False)
        errors = [error_of(collectives.init), error_of(lambda: trainer().fit(Probe()))]
        errors += [error_of(lambda: trainer(devices=1)), error_of(lambda: trainer(start_method="spawn"))]
        errors.append(error_of(lambda: pl.Trainer(accelerator="cpu", devices=1, num_nodes=2, strategy="coll")))
        set_launch_variables(**sbatch())
        errors.append(error_of(lambda: pl.Trainer(accelerator="cpu", devices=1, num_nodes=2, strategy="coll")))
        set_launch_variables(RANK=0, WORLD_SIZE=1, LOCAL_RANK=0)
        errors.append(error_of(trainer))
        set_launch_variables(RANK=1, WORLD_SIZE=2)
        errors += [error_of(collectives.init), error_of(lambda: collectives.init(timeout_s=0))]
        set_launch_variables()
        errors.append(error_of(lambda: collectives.init("glu")))
        collectives.init("gloo")
        return [*errors, error_of(trainer)]

    expected = ["lightning-coll[mpi]', or pass MASTER_ADDR"] * 2
    expected += ["of 2 (openmpi), with 2 on this host, but the Trainer has devices=1", "Remove start_method"]
    expected += ["with 2 on this host, but the Trainer has devices=1 and num_nodes=2"]
    expected += ["`srun --nodes=2 --ntasks-per-node=1`", "rank 0 of 1 (environment), but the Trainer has devices=2"]
    expected += ["Set MASTER_ADDR", "timeout_s=0", "no backend 'glu'", "already rank 0 of 1"]
    for errors in run_ranks(attempt, 2):
        for error, part in zip(errors, expected, strict=True):
            assert error.startswith("ConfigError") and part in error, error


class Reporter(Probe):
    def on_train_end(self):
        seen = collectives.all_gather_object(self.observed)
        ranks.rank0_print("trained", seen, self.weight.item())


@pytest.mark.parametrize("variables", [{}, sbatch(), {"RANK": 0, "WORLD_SIZE": 1}], ids=["alone", "sbatch", "pod"])
def test_lightning_forks_the_ranks(variables):
    def parent():
        set_launch_variables(**variables)
        trainer(start_method="fork").fit(Reporter())
        return place(), collectives.all_reduce(torch.ones(1)).item()

    (outcome,) = launch(parent, 1)
    assert "trained [(0, 0, 2), (1, 1, 2)] -1.5" in outcome.output, outcome.output
    assert outcome.value == ((0, 0, 1), 1)


@pytest.mark.parametrize(
    "how", [{"plugins": [LightningEnvironment()]}, {"cluster_environment": LightningEnvironment()}]
)
def test_the_tasks_of_srun_can_be_kept_apart(how):
    def train():
        start_as(srun, address=False)
        trainer(devices=1, **how).fit(model := Probe())
        return model.observed, model.weight.item()

    assert run_ranks(train, 2) == [((0, 0, 1), -1)] * 2


def test_init_and_finalize_can_be_repeated(backend):
    def cycle():
        seen = []
        for _ in range(3):
            collectives.init(backend)
            with collectives.init():  # it leaves open what it did not open
                total = collectives.all_reduce(torch.ones(1)).item()
            seen.append((total, collectives.is_distributed(), ranks.dist_info().backend))
            collectives.finalize()
            collectives.finalize()
            assert not dist.is_initialized() and not collectives.is_distributed()
        return seen

    assert run_ranks(cycle, 2, backend=backend) == [[(2, True, backend)] * 3] * 2


def test_a_script_can_use_collectives_around_a_trainer():
    def script():
        with collectives.init("gloo"):
            pair = collectives.groups.create("pair", [0, 1])
            make_trainer(max_steps=1).fit(model := Probe())
            return collectives.all_gather_object(model.weight.item(), group=pair)

    assert run_ranks(script, 2) == [[-1.5, -1.5]] * 2


@pytest.mark.parametrize(("grad_sync", "federated"), [("all_reduce", False), ("local_sgd", True)])
def test_is_federated_during_local_sgd(grad_sync, federated):
    def train():
        make_trainer({"grad_sync": grad_sync}, max_steps=1).fit(model := Probe(collectives.is_federated))
        return model.observed, collectives.is_federated()

    assert run_ranks(train, 2) == [(federated, False)] * 2


def test_a_rank_that_fails_does_not_wait_for_the_others():
    def script():
        with collectives.init("gloo"):
            if ranks.rank0():
                raise KeyError("the first fault")
            collectives.all_reduce(torch.ones(1))

    first, second = launch(script, 2)
    assert (first.code, second.code) == (1, 1) and "the first fault" in first.output
    assert "Another rank exited while this one waited in all_reduce(float32[1], op='sum')" in second.output


def test_a_meeting_that_fails_or_is_late_is_explained():
    def attempt():
        startup.PATIENCE_S = 0.05
        set_launch_variables(RANK=0, WORLD_SIZE=2, MASTER_ADDR="127.0.0.1", MASTER_PORT=os.environ["MASTER_PORT"])
        nobody_comes = error_of(lambda: collectives.init("gloo", timeout_s=1))
        with socket.create_server(("", 0)) as taken:
            os.environ["MASTER_PORT"] = str(taken.getsockname()[1])
            return nobody_comes, error_of(lambda: collectives.init("gloo", timeout_s=1))

    (outcome,) = launch(attempt, 1)
    assert "for the others at 127.0.0.1:" in outcome.output and "keeps waiting" in outcome.output
    for error, cause in zip(outcome.value, ["1/2 clients joined", "address already in use"], strict=True):
        assert error.startswith("CollError: Rank 0 of 2 could not meet the others at 127.0.0.1:") and cause in error
