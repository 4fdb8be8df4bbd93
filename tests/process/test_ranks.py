"""The rank helpers before any connection, from the variables that each launcher sets."""

import inspect
import io
import logging
import os
import pty
import sys

import pytest
import torch

from lightning_coll import ConfigError, GroupError, collectives, ranks
from lightning_coll.process.placement import export_layout, joined
from tests.collectives.helpers import place, set_launch_variables
from tests.harness import run_command, run_ranks

TORCHRUN = {"TORCHELASTIC_RUN_ID": "x", "RANK": 5, "LOCAL_RANK": 1, "WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 4}
SBATCH = {"SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NODEID": 0, "SLURM_NTASKS": 8, "SLURM_JOB_ID": 123456}
SRUN = SBATCH | {"SLURM_PROCID": 6, "SLURM_LOCALID": 2, "SLURM_NODEID": 1, "SLURM_STEP_ID": 0}
SRUN |= {"SLURM_STEP_NUM_TASKS": 8, "SLURM_STEP_TASKS_PER_NODE": "4(x2)", "SLURM_STEP_NODELIST": "gpu[07-09,12],b"}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": 3, "OMPI_COMM_WORLD_SIZE": 4, "OMPI_COMM_WORLD_LOCAL_RANK": 1}
MPICH = {"PMI_RANK": 3, "PMI_SIZE": 6, "MPI_LOCALRANKID": 0}
MVAPICH = {"MV2_COMM_WORLD_RANK": 3, "MV2_COMM_WORLD_SIZE": 6, "MV2_COMM_WORLD_LOCAL_RANK": 2}
VIRTUAL = TORCHRUN | {"LOCAL_RANK": 0, "GROUP_RANK": 1, "GROUP_WORLD_SIZE": 2, "CUDA_VISIBLE_DEVICES": 1}
LAYOUT = {"LIGHTNING_COLL_LAYOUT": "2 4 1"}

CASES = {
    "alone": ({}, "none", (0, 0, 1)),
    "torchrun": (TORCHRUN, "torchrun", (5, 1, 8)),
    "torchrun inside srun": (SRUN | TORCHRUN, "torchrun", (5, 1, 8)),
    "torchrun --virtual-local-rank": (VIRTUAL, "torchrun", (5, 1, 8)),
    "torchrun on hosts of 5 and 4 ranks": (VIRTUAL | {"WORLD_SIZE": 9}, "torchrun", (5, 0, 9)),
    "by hand": ({"RANK": 2, "WORLD_SIZE": 3}, "environment", (2, 0, 3)),
    "RANK copied from srun": (SRUN | {"RANK": 6, "WORLD_SIZE": 8}, "environment", (6, 2, 8)),
    "stock subprocess": ({"LOCAL_RANK": 1, "NODE_RANK": 0, "WORLD_SIZE": 2}, "lightning", (1, 1, 2)),
    "subprocess on the second node": (LAYOUT | {"LOCAL_RANK": 1, "NODE_RANK": 1}, "lightning", (5, 1, 8)),
    "subprocess inside one srun task": (SRUN | LAYOUT | {"LOCAL_RANK": 3, "NODE_RANK": 1}, "lightning", (7, 3, 8)),
    "some other child of a script": (LAYOUT, "none", (0, 0, 1)),
    "srun": (SRUN, "srun", (6, 2, 8)),
    "srun with its PMI plugin": (SRUN | {"PMI_RANK": 6, "PMI_SIZE": 8}, "srun", (6, 2, 8)),
    "sbatch shell": (SBATCH, "none", (0, 0, 1)),
    "salloc's interactive step": (SRUN | {"SLURM_STEP_ID": 4294967290}, "none", (0, 0, 1)),
    "Open MPI": (OPEN_MPI, "openmpi", (3, 1, 4)),
    "Open MPI inside sbatch": (SBATCH | OPEN_MPI, "openmpi", (3, 1, 4)),
    "MPICH, whose proxy srun started": (SRUN | MPICH, "mpich", (3, 0, 6)),
    "Cray PALS": ({"PMI_RANK": 5, "PMI_SIZE": 8, "PMI_LOCAL_RANK": 1}, "mpich", (5, 1, 8)),
    "MVAPICH": (MVAPICH, "mvapich", (3, 2, 6)),
}


@pytest.fixture(autouse=True)
def no_earlier_trainer(monkeypatch):
    monkeypatch.setattr(joined, "trainer_devices", ())
    monkeypatch.setattr(joined, "device", None)


@pytest.mark.parametrize("case", CASES)
def test_place_under_each_launcher(case):
    variables, launcher, expected = CASES[case]
    set_launch_variables(**variables)
    info = ranks.dist_info()
    assert place() == (info.rank, info.local_rank, info.world_size) == expected
    assert (info.launcher, info.backend) == (launcher, None)
    assert (ranks.rank0(), ranks.local_rank0()) == (expected[0] == 0, expected[1] == 0)


def test_a_node_knows_its_first_rank_once_the_trainer_exists():
    set_launch_variables(NODE_RANK=1)
    assert not ranks.rank0()
    export_layout(3, 4)
    assert place() == (4, 0, 12)


def test_the_shell_of_srun_pty_is_no_job_step():
    def in_terminal():
        os.close(os.open(os.ttyname(pty.openpty()[1]), os.O_RDWR))  # a session's first terminal becomes its own
        seen = []
        for task in (os.getpid(), os.getppid()):
            set_launch_variables(**SRUN, SLURM_PTY_PORT=1, SLURM_TASK_PID=task)
            seen.append(place())
        return seen

    assert run_ranks(in_terminal, 1) == [[(6, 2, 8), (0, 0, 1)]]


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        (TORCHRUN | {"RANK": "one"}, "RANK='one'"),
        (TORCHRUN | {"RANK": 8}, "RANK=8 must be below WORLD_SIZE=8"),
        (TORCHRUN | {"WORLD_SIZE": 0}, "WORLD_SIZE='0'"),
        ({"LOCAL_RANK": -1}, "LOCAL_RANK='-1'"),
        ({"LOCAL_RANK": ""}, "LOCAL_RANK=''"),
        ({"LOCAL_RANK": 2, "WORLD_SIZE": 2}, "LOCAL_RANK=2"),
        (SRUN | {"SLURM_PROCID": "1.5"}, "SLURM_PROCID='1.5'"),
        (OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_RANK": "x"}, "OMPI_COMM_WORLD_LOCAL_RANK='x'"),
        ({"PMI_RANK": 0}, "PMI_SIZE"),
        ({"MASTER_PORT": 70000}, "MASTER_PORT='70000'"),
    ],
)
def test_a_malformed_variable_is_named(variables, named):
    set_launch_variables(**variables)
    with pytest.raises(ConfigError, match=named):
        ranks.dist_info()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SRUN, ("gpu07", 18456)),
        (SRUN | {"SLURM_STEP_NODELIST": "a1,gpu[07-09]"}, ("a1", 18456)),
        (SRUN | {"MASTER_ADDR": "head", "MASTER_PORT": 29500}, ("head", 29500)),
        (SBATCH, (None, None)),
    ],
)
def test_master_address(variables, expected):
    set_launch_variables(**variables)
    assert (ranks.get_master_addr(), ranks.get_master_port()) == expected


@pytest.mark.parametrize(
    ("gpus", "of_trainer", "expected"),
    [(0, [], "cpu"), (4, [], "cuda:1"), (1, [], "cuda:0"), (4, ["cuda:2", "cuda:3"], "cuda:3"), (4, ["cpu"], "cpu")],
)
def test_device_before_it_is_bound(monkeypatch, gpus, of_trainer, expected):
    set_launch_variables(**TORCHRUN)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    joined.trainer_devices = [torch.device(name) for name in of_trainer]
    assert ranks.get_device() == torch.device(expected)


def test_rank0_wrapper_keeps_the_signature_and_reads_the_rank_at_each_call():
    def scale(value: int, *, by: int = 2) -> int:
        """Scales."""
        return value * by

    wrapped = ranks.rank0_wrapper(scale)
    assert (inspect.signature(wrapped), wrapped.__name__, wrapped.__doc__) == (
        inspect.signature(scale),
        "scale",
        "Scales.",
    )
    set_launch_variables()
    assert wrapped(2, by=3) == 6
    set_launch_variables(**OPEN_MPI)
    assert wrapped(2) is None


@pytest.mark.parametrize(
    ("variables", "expected"),
    [({}, "printed\nlogged 1\n[rank 0/1] a 2\n[rank 0/1] b\n"), (SRUN, "[rank 6/8] a 2\n[rank 6/8] b\n")],
)
def test_who_speaks(variables, expected):
    set_launch_variables(**variables)
    out, logger = io.StringIO(), logging.Logger("test")
    logger.addHandler(logging.StreamHandler(out))
    ranks.rank0_print("printed", file=out)
    ranks.rank0_log("logged %d", 1, logger=logger)
    collectives.rank_print("a", "2\nb", file=out, flush=True)
    assert out.getvalue() == expected


def test_an_unconnected_rank_does_not_act_as_a_lone_process():
    set_launch_variables(**OPEN_MPI)
    ranks.barrier_if_distributed()
    assert not collectives.is_distributed()
    with pytest.raises(GroupError, match=r"Rank 3 of 4 is not connected.*collectives\.init\(\)"):
        collectives.all_reduce(torch.ones(1))


def test_the_command_line_reads_the_placement_without_importing_torch():
    script = "import sys, lightning_coll.process.placement; print('torch' in sys.modules)"
    assert run_command([sys.executable, "-c", script]).stdout.split() == ["False"]


@pytest.mark.slow
def test_ranks_and_collectives_import_neither_lightning_nor_dynamo():
    script = "import sys; from lightning_coll import collectives, ranks; ranks.rank0_log('%s', ranks.dist_info())\n"
    script += "collectives.barrier(); print([m for m in ('lightning', 'hydra', 'torch._dynamo') if m in sys.modules])"
    set_launch_variables()
    assert run_command([sys.executable, "-c", script]).stdout.splitlines()[-1] == "[]"
