"""The same script or command, on whatever ranks the launcher has."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from torch.utils.data import DataLoader

from lightning_coll import CollStrategy
from lightning_coll.callbacks import RankZeroCheckpoint
from lightning_coll.comm.ports import ReservedPort
from lightning_coll.fabric.common.cluster import launched_hardware
from tests.cli.commands import QUIET as QUIET_KEYS
from tests.cli.commands import final_digest, launched, succeeded
from tests.collectives.helpers import QUIET, set_launch_variables
from tests.harness import run_ranks


def torchrun(hosts, rank, host, local):
    values = {"RANK": rank, "WORLD_SIZE": sum(hosts), "LOCAL_RANK": local, "LOCAL_WORLD_SIZE": hosts[host]}
    return values | {"TORCHELASTIC_RUN_ID": "x", "GROUP_RANK": host, "GROUP_WORLD_SIZE": len(hosts)}


def srun(hosts, rank, host, local):
    values = {"PROCID": rank, "LOCALID": local, "NODEID": host, "NTASKS": sum(hosts), "NTASKS_PER_NODE": hosts[0]}
    values |= {"NNODES": len(hosts), "STEP_ID": 0, "STEP_TASKS_PER_NODE": f"{hosts[0]}(x{len(hosts)})", "JOB_ID": 7}
    return {f"SLURM_{name}": value for name, value in values.items()} | {"SLURM_JOB_NAME": "train"}


def start_as(launcher, hosts):
    rank, meeting = int(os.environ["RANK"]), {name: os.environ[name] for name in ("MASTER_ADDR", "MASTER_PORT")}
    places = [(host, local) for host, size in enumerate(hosts) for local in range(size)]
    set_launch_variables(**launcher(hosts, rank, *places[rank]), **meeting)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
        self.steps, self.validated = [], []

    def training_step(self, batch):
        self.steps.append(self.global_step)
        return self.net(batch[:, None] / 100).square().mean()

    def validation_step(self, batch):
        self.validated += batch.tolist()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def script(launcher, hosts, folder, steps):
    start_as(launcher, hosts)
    pl.seed_everything(0)
    strategy = CollStrategy(deterministic="invariant", micro_batches_per_step=12, pin_cpus=False)
    callbacks = [RankZeroCheckpoint(dirpath=folder, every_n_train_steps=1)]
    quiet = QUIET | {"enable_checkpointing": True}
    trainer = pl.Trainer(strategy=strategy, accelerator="cpu", callbacks=callbacks, max_steps=steps, **quiet)
    trainer.fit(model := Model(), DataLoader(range(240), 2, shuffle=True), ckpt_path="last")
    return (trainer.num_nodes, trainer.num_devices), model.steps[0], strategy.state_digest()


@pytest.mark.parametrize(
    ("launcher", "starts"), [(torchrun, [(2, 2), (2, 1), (2,)]), (srun, [(2, 2), (2,)])], ids=["torchrun", "srun"]
)
def test_a_script_with_no_device_count_goes_on_with_the_ranks_that_are_left(launcher, starts):
    for number, hosts in enumerate(starts):
        results = run_ranks(script, sum(hosts), launcher, hosts, "run", 2 * number + 2)
        assert [shape for shape, _, _ in results] == [(len(hosts), size) for size in hosts for _ in range(size)]
        assert {first for _, first, _ in results} == {2 * number}
    ((_, _, unbroken),) = run_ranks(script, 1, torchrun, (1,), "unbroken", 2 * len(starts))
    assert {digest for _, _, digest in results} == {unbroken}


def test_unequal_hosts_share_the_evaluation_data():
    def validate():
        start_as(torchrun, (2, 1))
        strategy = CollStrategy(exact_eval=False, pin_cpus=False)
        pl.Trainer(strategy=strategy, accelerator="cpu", **QUIET).validate(model := Model(), DataLoader(range(12)))
        return model.validated

    assert run_ranks(validate, 3) == [list(range(rank, 12, 3)) for rank in range(3)]


def test_the_launcher_decides_only_what_the_user_has_left_open():
    def shapes():
        def shape(strategy="ddp_coll", **arguments):
            trainer = pl.Trainer(strategy=strategy, accelerator="cpu", **arguments, **QUIET)
            return trainer.num_nodes, trainer.num_devices

        set_launch_variables(**srun((2, 2), 3, 1, 1))
        apart = CollStrategy(cluster_environment=LightningEnvironment())
        found = [shape(), shape("ddp"), shape(plugins=LightningEnvironment()), shape(apart)]
        torch.cuda.device_count = lambda: 1
        found.append(launched_hardware(False, 1))
        torch.cuda.device_count = lambda: 8
        found.append(launched_hardware(False, 1))
        set_launch_variables(**srun((1, 1), 1, 1, 0), NODE_RANK=1)  # it is to start a rank for each GPU
        return [*found, launched_hardware(False, 2)]

    expected = [(2, 2), (1, 1), (1, 1), (1, 1), {"num_nodes": 2}, {"devices": 2, "num_nodes": 2}, {}]
    assert run_ranks(shapes, 1) == [expected]


def wait_for(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, Path("0.log").read_text()
        time.sleep(0.05)


def children_of(pid):
    return [int(each) for task in Path(f"/proc/{pid}/task").glob("*/children") for each in task.read_text().split()]


def kill_host(agent):
    for pid in [*children_of(agent.pid), agent.pid] if agent.poll() is None else ():
        os.kill(pid, signal.SIGKILL)
    agent.wait()


@pytest.mark.slow
def test_the_elastic_example_outlives_a_host():
    root, port = Path(__file__).parents[2], ReservedPort()
    arguments = [*QUIET_KEYS, "recipe=digits", "trainer.max_steps=40", "callbacks.checkpoint.every_n_train_steps=5"]
    set_launch_variables()
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(root),
        "CUDA_VISIBLE_DEVICES": "",
        "HEAD": f"127.0.0.1:{port.number}",
        "RANKS_PER_HOST": "1",
        "PET_LOCAL_ADDR": "127.0.0.1",
    }
    agents = []
    try:
        for host in range(2):
            # The first start waits for both hosts, and the second only briefly for the lost one.
            settings = f"is_host={int(not host)},keep_alive_interval=2,last_call_timeout=15"
            with open(f"{host}.log", "w") as log:
                command = [root / "examples/elastic.sh", *arguments, "hydra.run.dir=run"]
                variables = environment | {"PET_RDZV_CONF": settings}
                agents.append(subprocess.Popen(command, env=variables, stdout=log, stderr=log))
        wait_for(Path("run/checkpoints/last.ckpt").exists, 240)
        kill_host(agents[1])
        wait_for(lambda: agents[0].poll() is not None, 400)
    finally:
        for agent in agents:
            kill_host(agent)
    output = Path("0.log").read_text()
    assert agents[0].returncode == 0, output
    assert Path("run/rank1.log").exists() and "Connected 1 rank(s)" in output, output
    unbroken = launched(1, *arguments, "strategy=invariant", "strategy.micro_batches_per_step=16")
    assert final_digest(output) == final_digest(succeeded(*unbroken))
